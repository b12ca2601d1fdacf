"""Hours, peak GPU memory and disk for each of the built-in stages."""

import math
from dataclasses import dataclass

from specflow.base.hardware import gpus
from specflow.data.own_prompts import MAX_PROMPT_TOKENS
from specflow.flow.nodes import this_node
from specflow.generation import disk
from specflow.generation.config import Generation
from specflow.generation.placement import generating_copies, gpus_per_copy
from specflow.generation.workload import Tokens, Workload
from specflow.planning.config import Device, cpu
from specflow.planning.costs import DraftCosts, kv_bytes, target_flops, weight_bytes
from specflow.stages import Convert, Evaluate, Generate, Prepare, Train
from specflow.target.config import Target
from specflow.training.config import Training

DISK_BYTES_PER_SECOND = 2e9
_START_SECONDS = 90  # to load a large target, and compile or capture its kernels
_ROWS_PER_SECOND = 300  # that `prepare` reads and tokenises
_PYTHON_SECONDS_PER_LAYER = 4e-4  # of a decoding step in Transformers
_ENGINE_BYTES = 1.5e9  # of activations and logits in decoding
_ENGINE_SHARE = 0.9  # of a GPU, that an engine fills at most
_BYTES_PER_TOKEN = 16  # as text and as an id, with its mask
_SMALL_FILES = 50e3  # bytes of manifests, configs and reports
_CHECKPOINTS = 3  # on disk while the newest is written
_FULLEST_PASS = 1.15  # of the mean pass, as samples are not split
_USUAL_PROMPTS = Tokens(samples=100, tokens=100 * 456, reply_tokens=100 * 256)  # in eval.prompts


@dataclass
class Estimate:
    hours: float = 0.0
    gpu_memory_gb: float = 0.0  # on the fullest GPU
    disk_gb: float = 0.0  # at most
    flops: float = 0.0
    least_gpu_memory_gb: float = 0.0  # with which it can run at all
    likely_disk_gb: float = 0.0


def _estimate(
    seconds: float, disk_bytes: float, memory: tuple[float, float] = (0, 0), flops: float = 0
) -> Estimate:
    """`memory` is the peak, and the least that will do."""
    disk_gb = (disk_bytes + _SMALL_FILES) / 1e9
    return Estimate(seconds / 3600, memory[0] / 1e9, disk_gb, flops, memory[1] / 1e9, disk_gb)


@dataclass(frozen=True)
class _Copy:
    """A copy of the target that decodes."""

    target: Target
    device: Device
    in_vllm: bool
    gpus: int = 1

    @property
    def start_seconds(self) -> float:
        return _START_SECONDS if self.target.shape().parameters > 1e9 else 15

    @property
    def _weights(self) -> float:
        return weight_bytes(self.target, self.in_vllm)

    def memory(self, sequences: int, length: float, longest: int) -> tuple[float, float]:
        if not self.target.on_gpu():
            return 0, 0
        weights = self._weights / self.gpus - 1e9 * self.target.vllm_args.get("cpu_offload_gb", 0)
        per_token = kv_bytes(self.target) / self.gpus
        least = weights + _ENGINE_BYTES + per_token * longest
        wanted = least + per_token * sequences * (length if self.in_vllm else longest)
        peak = max(least, min(wanted, _ENGINE_SHARE * self.device.memory_gb * 1e9))
        return peak, 0 if self.target.device_map else least  # which spills over to the CPU

    def prefill_seconds(self, tokens: Tokens) -> float:
        return target_flops(self.target.shape(), tokens) / self.device.flops / self._speedup

    @property
    def _speedup(self) -> int:
        return self.gpus if self.in_vllm else 1  # with a device map, one GPU works at a time

    def reply_seconds(self, tokens: Tokens, batch_size: int) -> float:
        """Each step reads all the weights and the batch's KV cache, besides its arithmetic."""
        shape, length = self.target.shape(), tokens.tokens / max(tokens.samples, 1)
        room = _ENGINE_SHARE * self.device.memory_gb * 1e9 * self.gpus - self._weights
        reserved = (length if self.in_vllm else tokens.longest) * kv_bytes(self.target)
        batch = max(min(batch_size, tokens.samples, room / max(reserved, 1)), 1)
        steps = tokens.reply_tokens / batch
        context = length - tokens.reply_tokens / max(tokens.samples, 1) / 2
        read = steps * self._weights + tokens.reply_tokens * context * kv_bytes(self.target)
        head = 2 * shape.vocab_size * shape.hidden_size * tokens.reply_tokens
        busy = (read / self.device.bandwidth + head / self.device.flops) / self._speedup
        python = 0 if self.in_vllm else steps * shape.layers * _PYTHON_SECONDS_PER_LAYER
        return busy + python + self.prefill_seconds(tokens)


def _generating_copy(target: Target, settings: Generation, gpu: Device, available: int) -> _Copy:
    if not target.on_gpu():
        return _Copy(target, cpu(), settings.backend == "vllm")
    return _Copy(
        target, gpu, settings.backend == "vllm", gpus_per_copy(target, settings, available)
    )


def estimate_prepare(stage: Prepare, workload: Workload, gpu: Device) -> Estimate:
    seconds, memory = workload.rows / _ROWS_PER_SECOND, (0.0, 0.0)
    if not stage.data.sources():
        copy, prompts = _generating_copy(stage.target, stage.generate, gpu, len(gpus())), Tokens()
        prompts.add(2 * MAX_PROMPT_TOKENS, MAX_PROMPT_TOKENS, workload.rows)
        seconds += copy.start_seconds + copy.reply_seconds(prompts, stage.generate.batch_size)
        memory = copy.memory(stage.generate.batch_size, prompts.longest, prompts.longest)
    return _estimate(seconds, 2 * workload.data_bytes, memory)  # it splits a copy of all rows


def estimate_generate(stage: Generate, workload: Workload, gpu: Device) -> Estimate:
    """The cache of hybrid mode counts here, though it is training that fills it."""
    target, settings = stage.target, stage.generate
    copy = _generating_copy(target, settings, gpu, len(gpus()))
    copies = this_node().count * (
        len(generating_copies(target, settings)) if copy.device is gpu else 1
    )
    splits = [workload.train, workload.validation, workload.held_out]
    written = splits if settings.replies == "target" else splits[1:]
    seconds = 0.0
    if not settings.server.url:
        seconds = sum(copy.reply_seconds(split, settings.batch_size) for split in written) / copies
    per_token = stage.bytes_per_token()
    if settings.mode == "stored":
        come_with_replies = settings.writer() == "transformers" and settings.replies == "target"
        prefill = 0 if come_with_replies else sum(map(copy.prefill_seconds, splits)) / copies
        seconds += prefill + per_token * workload.likely_tokens / DISK_BYTES_PER_SECOND

    def on_disk(tokens: float) -> float:  # the replies are kept in the artifact and beside it
        return disk.on_disk(per_token * tokens, settings) + 2 * _BYTES_PER_TOKEN * tokens

    length = workload.train.tokens / max(workload.train.samples, 1)
    runs_target = settings.mode == "stored" or not settings.server.url
    memory = copy.memory(settings.batch_size, length, workload.most.longest)
    estimate = _estimate(
        copy.start_seconds + seconds,
        on_disk(workload.most.tokens),
        memory if runs_target else (0, 0),
    )
    estimate.likely_disk_gb = on_disk(workload.likely_tokens) / 1e9
    return estimate


def estimate_train(stage: Train, workload: Workload, gpu: Device) -> Estimate:
    target, settings, tokens = stage.target, stage.train, workload.train
    costs = DraftCosts.of(stage.draft.trained(), target, settings)
    node, placement, on_gpu = this_node(), stage.placement(), stage.trainer.on_gpu()
    ranks = stage.ranks(node) * node.count
    device, devices = (gpu, ranks) if on_gpu else (cpu(), node.count)
    steps_per_epoch = math.ceil(tokens.tokens / settings.batch_tokens) or 1
    steps = min(steps_per_epoch * settings.epochs, settings.max_steps or math.inf)
    epochs = steps / steps_per_epoch

    flops = epochs * (costs.flops(tokens) + placement.colocated * target_flops(costs.shape, tokens))
    seconds = (flops / devices + steps * costs.optimizer_flops(devices)) / device.flops
    if ranks > 1:
        seconds += steps * costs.collective_bytes() / (device.link_gbs * 1e9 / 2)
    flops += steps * costs.optimizer_flops(ranks=1)
    memory = trainer_memory(stage, workload, ranks) if on_gpu else 0.0
    peak_and_least = (memory, memory)
    # Ranks and their source of states work side by side, so the slower one sets the pace.
    states = (
        disk.bytes_per_token(target, stage.generate, costs.states_per_token - 1) * tokens.tokens
    )
    if placement.servers:
        server = _generating_copy(target, stage.generate, gpu, len(gpus()) - ranks // node.count)
        cached = disk.on_disk(states, stage.generate) / max(states, 1)
        passes = min(epochs, 1) + max(epochs - 1, 0) * (1 - cached)
        servers = len(placement.servers) * node.count
        seconds = max(seconds, passes * server.prefill_seconds(tokens) / servers)
        peak, least = server.memory(1, tokens.longest, workload.most.longest)
        peak_and_least = (max(memory, peak), max(memory, least))
    elif not placement.colocated:
        seconds = max(seconds, epochs * states / DISK_BYTES_PER_SECOND)

    weights = 4 * costs.parameters
    timed = seconds / 60 // stage.trainer.checkpoint_minutes
    by_step = steps // min(
        stage.trainer.checkpoint_steps or steps, settings.validate_every or steps
    )
    checkpoints = min(_CHECKPOINTS, math.ceil(epochs) + timed + by_step - 1)
    on_disk = checkpoints * (weights + costs.optimizer_bytes) + 2 * weights  # the best, the draft
    start = 2 * _START_SECONDS if on_gpu else 15
    return _estimate(start + seconds, on_disk, peak_and_least, flops)


def trainer_memory(stage: Train, workload: Workload, ranks: int) -> float:
    """Bytes on each rank's GPU, with the target if that is beside it."""
    costs, tokens = DraftCosts.of(stage.draft.trained(), stage.target, stage.train), workload.train
    value_bytes = 4 if stage.train.precision == "float32" else 2
    batch_tokens = min(stage.train.batch_tokens, tokens.tokens)
    mean_pass = batch_tokens / ranks / stage.trainer.passes(stage.train.batch_tokens, ranks)
    pass_tokens = max(_FULLEST_PASS * mean_pass, tokens.longest)
    reply_tokens = pass_tokens * tokens.reply_tokens / max(tokens.tokens, 1)
    memory = costs.weights_memory(ranks if stage.trainer.strategy == "fsdp" else 1, value_bytes)
    memory += costs.pass_memory(pass_tokens, reply_tokens, value_bytes)
    return memory + stage.placement().colocated * weight_bytes(stage.target, in_vllm=False)


def estimate_convert(stage: Convert, workload: Workload | None, gpu: Device) -> Estimate:
    """Each format is taken to hold the draft in float32, and the target's embedding."""
    costs = DraftCosts.of(stage.draft.trained(), stage.target, Training())
    config = stage.target.read_file("config.json")
    in_float32 = "float32" in (config.get("dtype"), config.get("torch_dtype"))
    embedding = costs.shape.vocab_size * (costs.shape.hidden_size * (4 if in_float32 else 2) + 1)
    size = len(stage.formats()) * (4 * costs.parameters + embedding)
    return _estimate(10 + size / DISK_BYTES_PER_SECOND, size)


def estimate_evaluate(stage: Evaluate, workload: Workload | None, gpu: Device) -> Estimate:
    """With and without the draft, whose run is taken to be no faster."""
    if stage.eval.url:
        return _estimate(0, 0)
    in_vllm = stage.engine.name == "vllm"
    target = stage.target.model_copy(
        update={"vllm_args": stage.target.vllm_args | (stage.engine.args if in_vllm else {})}
    )
    backend = Generation(backend="vllm" if in_vllm else "transformers")
    copy, prompts = _generating_copy(target, backend, gpu, len(gpus())), Tokens()
    held_out = workload.held_out if workload else _USUAL_PROMPTS
    count = min(held_out.samples, stage.eval.max_prompts or math.inf)
    prompt = (held_out.tokens - held_out.reply_tokens) / max(held_out.samples, 1)
    reply = stage.eval.max_new_tokens or held_out.reply_tokens / max(held_out.samples, 1)
    prompts.add(round(prompt + reply), round(reply), count)
    seconds = 2 * (copy.start_seconds + copy.reply_seconds(prompts, stage.eval.concurrency))
    memory = copy.memory(stage.eval.concurrency, prompts.longest, prompts.longest)
    if stage.engine.name not in ("vllm", "torch"):  # the others load a target of their own
        memory = (0, 0)
    return _estimate(seconds, 2 * _BYTES_PER_TOKEN * prompts.tokens, memory)
