"""Estimate the hours, peak GPU memory and disk of each built-in stage.

Every `estimate_*` function takes the stage, the size of its data, and the kind of GPU to plan for.
"""

import math
from dataclasses import dataclass, replace

from specflow.base.devices import Device, cpu
from specflow.base.hardware import gpus
from specflow.chat.messages import measured_points
from specflow.data.own_prompts import MAX_DOCUMENT_TOKENS, MAX_PROMPT_TOKENS
from specflow.drafts.size import DraftSize
from specflow.evaluation.speedup import DEFAULT_REPEATS, can_share
from specflow.flow.nodes import this_node
from specflow.generation.placement import generating_copies
from specflow.planning.costs import (
    LARGE_START_SECONDS,
    SMALL_START_SECONDS,
    DraftCosts,
    GpuMemory,
    TargetCosts,
    target_flops,
)
from specflow.planning.workload import TokenTotals, Workload
from specflow.stages import Convert, Evaluate, Generate, Prepare, Train
from specflow.target.size import loaded_bytes, tower_bytes

DISK_BYTES_PER_SECOND = 2e9
# That `prepare` reads and tokenises. Chats of 945 words, about UltraChat's, gave this on two cores.
_ROWS_PER_SECOND = 550
_SECONDS_PER_DRAWING = 0.1  # of an image for `data.own_images`
_BYTES_PER_TOKEN = 16  # as text and as an id, with its mask
_SMALL_FILES_BYTES = 50e3  # of a stage's manifests, configs and reports
_MAX_CHECKPOINTS = 3  # on disk while the newest is written
_FULLEST_PASS = 1.15  # times the mean pass, as samples are not split
# What `eval.prompts` is taken to hold in a run that has no data of its own.
_USUAL_PROMPTS = TokenTotals(samples=100, tokens=100 * 456, reply_tokens=100 * 256)
_SUITE_REPLY_TOKENS = 1024  # assumed, as few replies reach a suite's own limit
_NO_GPU = GpuMemory()


@dataclass
class Estimate:
    """What one stage will cost."""

    seconds: float
    disk_bytes: float  # at most, without the stage's small files
    memory: GpuMemory = _NO_GPU
    flops: float = 0.0  # counted only for training
    engine_starts: int = 0  # times that the target is loaded, except by the ranks themselves
    likely_disk_bytes: float | None = None  # if that is less
    guessed_disk_bytes: float = 0  # the part of that which depends on the replies' length

    def figures(self) -> dict[str, float]:
        """Return the stage's entry in plan.json."""
        return {
            "hours": self.seconds / 3600,
            "gpu_memory_gb": self.memory.peak / 1e9,
            "disk_gb": (self.disk_bytes + _SMALL_FILES_BYTES) / 1e9,
            "flops": self.flops,
            "engine_starts": self.engine_starts,
        }


def estimate_prepare(stage: Prepare, workload: Workload, gpu: Device) -> Estimate:
    seconds, memory, starts = workload.rows / _ROWS_PER_SECOND, _NO_GPU, 0
    if not stage.data.sources():
        seconds += workload.rows * (stage.data.own_images or 0) * _SECONDS_PER_DRAWING
    if stage.data.target_writes_prompts():
        costs = TargetCosts(stage.target, stage.generate.backend, gpu, available_gpus=len(gpus()))
        batch_size, prompts = stage.generate.batch_size, TokenTotals()
        documents = workload.rows * (stage.data.own_documents or 0)
        questions = workload.rows * (1 - (stage.data.own_images or 0)) - documents
        prompts.add(2 * MAX_PROMPT_TOKENS, MAX_PROMPT_TOKENS, times=questions)
        if documents:
            prompts.add(MAX_PROMPT_TOKENS + MAX_DOCUMENT_TOKENS, MAX_DOCUMENT_TOKENS, documents)
        starts = 1
        seconds += costs.start_seconds + costs.reply_seconds(prompts, batch_size)
        memory = costs.memory(batch_size, mean_length=prompts.longest, longest=prompts.longest)
    # It writes all the rows once, and then again as splits.
    return Estimate(seconds, 2 * workload.data_bytes, memory, engine_starts=starts)


def estimate_generate(stage: Generate, workload: Workload, gpu: Device) -> Estimate:
    """The cache of hybrid mode counts toward this stage's disk, though training fills it."""
    target, settings = stage.target, stage.generate
    costs = TargetCosts(target, settings.backend, gpu, len(gpus()), workload.has_images)
    splits = [workload.train, workload.validation, workload.held_out]
    shards = sum(math.ceil(split.samples / settings.shard_rows) for split in splits)
    # A copy that finds no shard left loads nothing.
    busy_copies = min(this_node().count * len(generating_copies(target, settings)), shards) or 1
    # On a CPU, several copies would only share the same cores.
    copies = busy_copies if target.on_gpu() else this_node().count
    state_bytes = stage.bytes_per_token()

    # Each copy loads a writer and then an extractor, unless Transformers does both jobs at once.
    # If a server writes, the first is loaded to check that server.
    loads_extractor = settings.mode == "stored" and settings.writer() != "transformers"
    reads_replies = settings.replies == "auto" and workload.has_replies
    starts_per_copy = 1 + loads_extractor
    verifications = int(stage.verifies_extractor() or reads_replies)
    seconds: float = (starts_per_copy + verifications) * costs.start_seconds
    if not settings.server.url:
        answered = splits[1:] if settings.replies == "data" else splits
        writing = sum(costs.reply_seconds(split, settings.batch_size) for split in answered)
        seconds += writing / copies
    if settings.mode == "stored":
        come_with_replies = settings.writer() == "transformers" and settings.replies != "data"
        prefill = 0 if come_with_replies else sum(map(costs.prefill_seconds, splits)) / copies
        seconds += prefill + state_bytes * workload.likely_tokens / DISK_BYTES_PER_SECOND

    def disk_bytes(tokens: float) -> float:
        # The replies are kept twice: in the artifact, and in the folder that artifacts share.
        # An image is also kept twice: in its chat, and beside its sample's tokens.
        text_and_images = _BYTES_PER_TOKEN * tokens + workload.most.image_bytes
        return settings.on_disk(state_bytes * tokens) + 2 * text_and_images

    starts = starts_per_copy * busy_copies + verifications
    memory = costs.memory(settings.batch_size, workload.train.mean_length, workload.most.longest)
    most, likely = disk_bytes(workload.most.tokens), disk_bytes(workload.likely_tokens)
    guessed = likely - disk_bytes(workload.likely_tokens - workload.guessed_tokens)
    return Estimate(
        seconds,
        most,
        memory,
        engine_starts=starts,
        likely_disk_bytes=likely,
        guessed_disk_bytes=guessed,
    )


def estimate_train(stage: Train, workload: Workload, gpu: Device) -> Estimate:
    target, settings, tokens = stage.target, stage.train, workload.train
    costs = DraftCosts(stage.draft.trained(), target, settings)
    node, placement, on_gpu = this_node(), stage.placement(), stage.trainer.on_gpu()
    ranks_per_node = stage.ranks(node)
    ranks = ranks_per_node * node.count
    # On a CPU, the ranks of a node share its cores, and so count as one device.
    device, device_count = (gpu, ranks) if on_gpu else (cpu(), node.count)
    steps_per_epoch = math.ceil(tokens.tokens / settings.batch_tokens) or 1
    steps = min(steps_per_epoch * settings.epochs, settings.max_steps or math.inf)
    epochs = steps / steps_per_epoch

    as_text, text_share = replace(tokens, reply_tokens=tokens.tokens), settings.text_share or 0
    epoch_flops = (1 - text_share) * costs.flops(tokens) + text_share * costs.flops(as_text)
    if placement.colocated:
        epoch_flops += target_flops(costs.shape, tokens)
    pass_flops = epochs * epoch_flops
    flops_per_device = pass_flops / device_count + steps * costs.optimizer_flops(device_count)
    seconds = flops_per_device / device.flops
    if ranks > 1:
        seconds += steps * costs.collective_bytes() / (device.link_gbs * 1e9 / 2)
    fullest = as_text if text_share else tokens
    memory = _rank_memory(stage, costs, fullest, ranks) if on_gpu else _NO_GPU

    # Ranks and their source of states work side by side, so the slower one sets the pace.
    layers = costs.states_per_token - 1
    epoch_bytes = stage.generate.bytes_per_token(target, layers) * tokens.tokens
    if placement.servers:
        free_gpus = len(gpus()) - ranks_per_node
        server = TargetCosts(target, stage.generate.backend, gpu, free_gpus, workload.has_images)
        server_count = len(placement.servers) * node.count
        # After the first epoch, the servers compute only what hybrid mode has not cached.
        cached_share = stage.generate.on_disk(epoch_bytes) / max(epoch_bytes, 1)
        served_epochs = min(epochs, 1) + max(epochs - 1, 0) * (1 - cached_share)
        seconds = max(seconds, served_epochs * server.prefill_seconds(tokens) / server_count)
        server_memory = server.memory(1, mean_length=tokens.longest, longest=workload.most.longest)
        memory = GpuMemory(*map(max, memory, server_memory))
    elif not placement.colocated:
        seconds = max(seconds, epochs * epoch_bytes / DISK_BYTES_PER_SECOND)

    weights = 4 * costs.parameters  # bytes: in each checkpoint, the best draft and the finished one
    start_seconds = 2 * LARGE_START_SECONDS if on_gpu else SMALL_START_SECONDS
    return Estimate(
        start_seconds + seconds,
        disk_bytes=_MAX_CHECKPOINTS * (weights + costs.optimizer_bytes) + 2 * weights,
        memory=memory,
        flops=pass_flops + steps * costs.optimizer_flops(ranks=1),
        engine_starts=len(placement.servers) * node.count,
    )


def _rank_memory(stage: Train, costs: DraftCosts, tokens: TokenTotals, ranks: int) -> GpuMemory:
    """Return the bytes on each rank's GPU, the target's included if it runs there."""
    value_bytes = 4 if stage.train.precision == "float32" else 2
    batch_tokens = min(stage.train.batch_tokens, tokens.tokens)
    mean_pass_tokens = batch_tokens / ranks / stage.trainer.passes(stage.train.batch_tokens, ranks)
    pass_tokens = max(_FULLEST_PASS * mean_pass_tokens, tokens.longest)
    reply_tokens = pass_tokens * tokens.reply_tokens / max(tokens.tokens, 1)
    certain = costs.state_memory(shards=ranks if stage.trainer.strategy == "fsdp" else 1)
    if stage.placement().colocated:
        certain += loaded_bytes(stage.target, in_vllm=False)
        certain += tower_bytes(stage.target) if tokens.image_bytes else 0
    peak = certain + costs.copies_memory(value_bytes)
    peak += costs.pass_memory(pass_tokens, reply_tokens, value_bytes)
    return GpuMemory(peak=peak, least=peak, certain=certain)


def estimate_convert(stage: Convert, workload: Workload | None, gpu: Device) -> Estimate:
    """Each format is taken to hold the draft in float32, and the target's embedding."""
    costs = DraftSize(stage.draft.trained(), stage.target)
    config = stage.target.read_file("config.json")
    value_bytes = 4 if "float32" in (config.get("dtype"), config.get("torch_dtype")) else 2
    # One more byte for each token is for the mask of the draft's vocabulary.
    embedding_bytes = costs.shape.vocab_size * (costs.shape.hidden_size * value_bytes + 1)
    disk_bytes = len(stage.formats()) * (4 * costs.parameters + embedding_bytes)
    return Estimate(seconds=10 + disk_bytes / DISK_BYTES_PER_SECOND, disk_bytes=disk_bytes)


def estimate_evaluate(stage: Evaluate, workload: Workload | None, gpu: Device) -> Estimate:
    """The prompts are decoded with and without the draft, which is taken to save no time."""
    held_out = workload.held_out if workload else _USUAL_PROMPTS
    suite_chats = stage.eval.suite_chats()
    suite_requests = sum(len(measured_points(chat, stage.eval.turns)) for chat in suite_chats)
    prompt_count = min(suite_requests or held_out.samples, stage.eval.max_prompts or math.inf)
    prompt_length = (held_out.tokens - held_out.reply_tokens) / max(held_out.samples, 1)
    reply_length = stage.eval.max_new_tokens or held_out.reply_tokens / max(held_out.samples, 1)
    if suite_chats:
        reply_length = min(reply_length, _SUITE_REPLY_TOKENS)
    tokens = TokenTotals()
    tokens.add(round(prompt_length + reply_length), round(reply_length), times=prompt_count)
    if workload and not suite_chats:
        tokens.tower_flops = prompt_count * workload.prompt_tower_flops
    target, has_images = stage.engine.served_target(stage.target), tokens.tower_flops > 0
    costs = TargetCosts(target, stage.engine.name, gpu, len(gpus()), has_images)

    concurrency = stage.eval.concurrency
    repeats = stage.eval.repeats or DEFAULT_REPEATS
    passes = 1 if can_share(prompt_count, concurrency, repeats) else repeats  # over the prompts
    starts = repeats + 1  # neighbouring turns share one
    if stage.eval.temperature and stage.draft.is_trained:
        starts += 1  # for the hidden states from which sampled acceptance is predicted
    if stage.eval.turns in ("last", "all"):
        starts += 1  # for the earlier replies, if the rows lack them
    seconds = starts * costs.start_seconds + 2 * passes * costs.reply_seconds(tokens, concurrency)
    memory = _NO_GPU
    if stage.engine.name in ("vllm", "torch"):  # the others load a target of their own
        memory = costs.memory(concurrency, mean_length=tokens.longest, longest=tokens.longest)
    return Estimate(seconds, 2 * _BYTES_PER_TOKEN * tokens.tokens, memory, engine_starts=starts)
