"""Count the FLOPs, bytes and seconds of running a target and training its draft, from their sizes.

docs/gpus.md works through it for Llama-3.1-8B, and `make rehearse` checks it against the code.
"""

from typing import NamedTuple

from specflow.base.devices import Device, cpu
from specflow.drafts.config import Algorithm
from specflow.drafts.size import DraftSize
from specflow.engines.vllm.client import GPU_MEMORY_SHARE
from specflow.generation.placement import gpus_per_copy
from specflow.planning.workload import TokenTotals
from specflow.target.config import Target
from specflow.target.shape import TargetShape
from specflow.target.size import loaded_bytes, tower_bytes
from specflow.training.config import Training

# To load a model, and to compile or capture its kernels.
LARGE_START_SECONDS = 90
SMALL_START_SECONDS = 15
_PYTHON_SECONDS_PER_LAYER = 4e-4  # of a decoding step in Transformers
_ENGINE_BYTES = 1.5e9  # of activations and logits in decoding
_LOSS_CHUNK_BYTES = 0.9e9  # the logits of one chunk, and what is computed from them
_MUON_FLOPS = 22.5  # five Newton-Schulz steps, for each weight and each channel of the hidden size


def target_flops(shape: TargetShape, tokens: TokenTotals) -> float:
    """Count the FLOPs of the target's forward pass over the tokens and images, without its head."""
    attention = 4 * shape.layers * shape.heads * shape.head_dim * tokens.attended
    return 2 * shape.active_parameters * tokens.tokens + attention + tokens.tower_flops


class GpuMemory(NamedTuple):
    """Bytes on the fullest GPU."""

    peak: float = 0  # that will be used if they are there
    least: float = 0  # without which the work is estimated not to run
    certain: float = 0  # without which it cannot: the weights, and an optimizer's state


class TargetCosts:
    """The time and GPU memory that one copy of the target takes, in vLLM or in Transformers."""

    def __init__(
        self,
        target: Target,
        backend: str,
        gpu: Device,
        available_gpus: int,
        has_images: bool = False,
    ) -> None:
        self.target = target
        self.shape = shape = target.shape()
        self.in_vllm = backend == "vllm"
        self.device = gpu if target.on_gpu() else cpu()
        self.gpus = gpus_per_copy(target, backend, available_gpus) if target.on_gpu() else 1
        self.speedup = self.gpus if self.in_vllm else 1  # with a device map, they take turns
        self.start_seconds = LARGE_START_SECONDS if shape.parameters > 1e9 else SMALL_START_SECONDS
        self.weight_bytes = loaded_bytes(target, self.in_vllm)
        self.tower_bytes = tower_bytes(target) if has_images else 0  # no decoding step reads it
        self.usable_bytes = GPU_MEMORY_SHARE * self.device.memory_gb * 1e9  # of each GPU
        # One token's keys and values, in all the layers.
        self.kv_bytes = len(shape.windows) * shape.kv_values * target.bytes_per_value()

    def memory(self, batch_size: int, mean_length: float, longest: int) -> GpuMemory:
        """Estimate the memory for a batch. The least that will do holds one longest sequence."""
        if not self.target.on_gpu():
            return GpuMemory()
        offloaded = 1e9 * self.target.vllm_args.get("cpu_offload_gb", 0)
        weights = (self.weight_bytes + self.tower_bytes) / self.gpus - offloaded
        kv_per_token = self.kv_bytes / self.gpus
        least = weights + _ENGINE_BYTES + kv_per_token * longest
        with_batch = least + kv_per_token * batch_size * self._cached_tokens(mean_length, longest)
        peak = max(least, min(with_batch, self.usable_bytes))
        # A device map spills over to the CPU, and so runs with any GPU.
        return GpuMemory(peak) if self.target.device_map else GpuMemory(peak, least, weights)

    def _cached_tokens(self, mean_length: float, longest: int) -> float:
        """vLLM pages its KV cache. The built-in decoder sizes every slot for the longest."""
        return mean_length if self.in_vllm else longest

    def prefill_seconds(self, tokens: TokenTotals) -> float:
        """Estimate one forward pass over the tokens, which is limited by arithmetic."""
        return target_flops(self.shape, tokens) / self.device.flops / self.speedup

    def reply_seconds(self, tokens: TokenTotals, batch_size: int) -> float:
        """Estimate writing the replies among `tokens`.

        Besides the arithmetic of a prefill, each decoding step reads all the weights and the
        batch's KV cache from memory.
        """
        shape, kv_per_token = self.shape, self.kv_bytes
        cache_bytes = self.usable_bytes * self.gpus - self.weight_bytes - self.tower_bytes
        sequence_bytes = self._cached_tokens(tokens.mean_length, tokens.longest) * kv_per_token
        batch = max(min(batch_size, tokens.samples, cache_bytes / max(sequence_bytes, 1)), 1)
        steps = tokens.reply_tokens / batch

        # On average, a token is written halfway through its reply.
        context = tokens.mean_length - tokens.reply_tokens / max(tokens.samples, 1) / 2
        bytes_read = steps * self.weight_bytes + tokens.reply_tokens * context * kv_per_token
        head_flops = 2 * shape.vocab_size * shape.hidden_size * tokens.reply_tokens
        device_seconds = bytes_read / self.device.bandwidth + head_flops / self.device.flops
        python_seconds = 0 if self.in_vllm else steps * shape.layers * _PYTHON_SECONDS_PER_LAYER
        return device_seconds / self.speedup + python_seconds + self.prefill_seconds(tokens)


class DraftCosts(DraftSize):
    """The FLOPs and memory of training one draft, which is new or is fine-tuned."""

    def __init__(self, algorithm: Algorithm, target: Target, settings: Training) -> None:
        super().__init__(algorithm, target)
        self.settings = settings
        frozen = 0 if settings.train_head else self.head_parameters
        self.trained_parameters = self.parameters - frozen

        # Muon keeps one float32 for each parameter. AdamW has the rest, with the head, and two.
        self.muon_parameters = self.matrix_parameters if settings.optimizer == "muon" else 0
        adamw_parameters = self.trained_parameters - self.muon_parameters
        self.optimizer_bytes = 4 * self.muon_parameters + 8 * adamw_parameters

    def flops(self, tokens: TokenTotals) -> float:
        """Count the FLOPs of the forward and backward passes over the tokens.

        For each row that it is applied to, a weight costs 2 going forward, 2 for its own gradient
        and 2 for its input's. A frozen weight, or one that reads the target's states, costs 4.
        """
        shape, work = self.shape, self.work
        rows = work.rows * tokens.reply_tokens  # that go through the layers
        guesses = work.guesses * tokens.reply_tokens  # that go through the head
        # Every token gives keys and values, whether it is in a prompt or in a reply.
        context = (4 * self.input_parameters + 6 * self.kv_parameters) * tokens.tokens
        layers = 6 * self.layer_parameters * rows
        # Attention costs 4 going forward, and 2.5 times as much going back.
        keys_per_row = tokens.attended / max(tokens.tokens, 1)
        attention = 14 * work.layers * shape.heads * shape.head_dim * keys_per_row * rows
        draft_head = (6 if self.settings.train_head else 4) * guesses
        teacher_head = 2 * tokens.reply_tokens
        heads = (draft_head + teacher_head) * self.head_parameters
        heads += 6 * guesses * work.bias_rank * self.vocab_size
        return context + layers + attention + heads

    def optimizer_flops(self, ranks: int) -> float:
        """Count the FLOPs of one optimizer step on the busiest rank. AdamW's are negligible."""
        # One rank orthogonalises a whole matrix, and a layer has five large ones.
        busy_ranks = min(ranks, 5 * self.work.layers)
        return _MUON_FLOPS * self.shape.hidden_size * self.muon_parameters / busy_ranks

    def collective_bytes(self) -> int:
        """Count the bytes that the ranks exchange in one step."""
        # Weights travel in bfloat16 and gradients in float32. Muon's updates go there and back.
        updates = 2 * 2 if self.settings.optimizer == "muon" else 0
        return (2 + 4 + updates) * self.trained_parameters

    def state_memory(self, shards: int) -> float:
        """Count a rank's bytes of trained weights, gradients and optimizer. FSDP shards them."""
        return (8 * self.trained_parameters + self.optimizer_bytes) / shards

    def copies_memory(self, value_bytes: int) -> float:
        """Count the other bytes that a rank holds throughout a step."""
        working_copies = 2 * value_bytes * self.trained_parameters  # of weights and gradients
        heads = (4 + 2 * value_bytes) * self.head_parameters  # the draft's and the teacher's
        embedding = 2 * self.shape.vocab_size * self.shape.hidden_size
        return working_copies + heads + embedding

    def pass_memory(self, tokens: float, reply_tokens: float, value_bytes: int) -> float:
        """Count the bytes of the activations that one compiled pass keeps for its backward pass."""
        hidden_size, work = self.shape.hidden_size, self.work
        per_token = (2 * self.states_per_token + 10) * hidden_size
        per_layer = 3 * self.intermediate_size + (7 + work.extra_activations) * hidden_size
        per_row = work.layers * per_layer + 6 * hidden_size
        values = per_token * tokens + per_row * work.rows * reply_tokens
        return value_bytes * values + _LOSS_CHUNK_BYTES
