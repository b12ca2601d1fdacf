"""The arithmetic of a plan: FLOPs and bytes, from the sizes of the target and of its draft.

docs/gpus.md works through it for Llama-3.1-8B, and `make rehearse` checks it against the code.
"""

from dataclasses import dataclass

from specflow.drafts.config import Algorithm, DraftWork
from specflow.generation.workload import Tokens
from specflow.target.config import Target, TargetShape
from specflow.training.config import Training

_LOSS_CHUNK_BYTES = 0.9e9  # the logits of one chunk, and what is computed from them
_MUON_FLOPS = 22.5  # five Newton-Schulz steps, for each weight and each channel of the hidden size


def target_flops(shape: TargetShape, tokens: Tokens) -> float:
    """Of one pass over the tokens, without the head."""
    attention = 4 * shape.layers * shape.heads * shape.head_dim * tokens.attended
    return 2 * shape.active_parameters * tokens.tokens + attention


def kv_bytes(target: Target) -> int:
    """Of one token, in all the layers."""
    shape = target.shape()
    return 2 * shape.layers * shape.kv_heads * shape.head_dim * target.bytes_per_value()


def weight_bytes(target: Target, in_vllm: bool) -> float:
    """Transformers runs a quantised target unquantised, if at all."""
    method = target.quantisation() or target.vllm_args.get("quantization")
    if method and in_vllm:  # methods that may have 4 or 8 bits count as 4, so as not to refuse
        return target.shape().parameters * (1.0 if "fp8" in method else 0.55)
    return target.shape().parameters * target.bytes_per_value()


@dataclass(frozen=True)
class DraftCosts:
    shape: TargetShape
    work: DraftWork
    settings: Training
    states_per_token: int  # the layers that it reads, and the last state
    vocab_size: int

    @classmethod
    def of(cls, algorithm: Algorithm, target: Target, settings: Training) -> "DraftCosts":
        shape, work = target.shape(), algorithm.work()
        vocab_size = min(algorithm.vocab_size or shape.vocab_size, shape.vocab_size)
        if algorithm.source(target):
            saved = algorithm.header(target).architecture
            vocab_size = saved["draft_vocab_size"]
            work = work._replace(
                layers=saved.get("num_hidden_layers", work.layers),
                intermediate_size=saved.get("intermediate_size"),
            )
        return cls(shape, work, settings, len(algorithm.layers(target)) + 1, vocab_size)

    @property
    def _width(self) -> int:
        return self.work.intermediate_size or self.shape.intermediate_size

    @property
    def input_parameters(self) -> int:
        """Of the layer that fuses the target's states."""
        return max(self.states_per_token - 1, 2) * self.shape.hidden_size**2

    @property
    def _kv_parameters(self) -> int:
        inputs = self.work.layers + self.work.attention_inputs - 1
        return inputs * self.shape.hidden_size * 2 * self.shape.kv_heads * self.shape.head_dim

    @property
    def layer_parameters(self) -> int:
        shape, layers = self.shape, self.work.layers
        query_and_output = (2 * layers + self.work.attention_inputs - 1) * shape.heads
        rest = query_and_output * shape.head_dim + 3 * layers * self._width
        return self._kv_parameters + shape.hidden_size * rest

    @property
    def head_parameters(self) -> int:
        return self.vocab_size * self.shape.hidden_size

    @property
    def parameters(self) -> int:
        return self.input_parameters + self.layer_parameters + self.head_parameters

    @property
    def trained_parameters(self) -> int:
        return self.parameters - (0 if self.settings.train_head else self.head_parameters)

    @property
    def optimizer_bytes(self) -> int:
        """Muon keeps one float32 for each weight of the layers, and AdamW two."""
        by_muon = (self.settings.optimizer == "muon") * (self.parameters - self.head_parameters)
        return 8 * self.trained_parameters - 4 * by_muon

    def flops(self, tokens: Tokens) -> float:
        """Forward and backward: 2 for each weight and row, and 2 for each of its gradients."""
        shape, work = self.shape, self.work
        rows, guesses = work.rows * tokens.reply_tokens, work.guesses * tokens.reply_tokens
        context = (4 * self.input_parameters + 6 * self._kv_parameters) * tokens.tokens
        keys_per_row = tokens.attended / max(tokens.tokens, 1)
        attention = 14 * work.layers * shape.heads * shape.head_dim * keys_per_row * rows
        head = (6 if self.settings.train_head else 4) * guesses + 2 * tokens.reply_tokens
        return context + 6 * self.layer_parameters * rows + attention + head * self.head_parameters

    def optimizer_flops(self, ranks: int) -> float:
        """Of a step, on the busiest rank. A matrix is never split, and a layer has five large."""
        if self.settings.optimizer != "muon":
            return 0
        matrices = self.parameters - self.head_parameters
        return _MUON_FLOPS * self.shape.hidden_size * matrices / min(ranks, 5 * self.work.layers)

    def collective_bytes(self) -> int:
        """Of a step, in bfloat16: weights and gradients, and Muon's updates there and back."""
        return 2 * (4 if self.settings.optimizer == "muon" else 2) * self.trained_parameters

    def weights_memory(self, shards: int, value_bytes: int) -> float:
        """What a rank holds throughout a step. `shards` is 1 without FSDP."""
        sharded = 8 * self.trained_parameters + self.optimizer_bytes  # with the gradients
        working_copies = 2 * value_bytes * self.trained_parameters  # of weights and gradients
        heads = (4 + 2 * value_bytes) * self.head_parameters  # with the teacher's
        embedding = 2 * self.shape.vocab_size * self.shape.hidden_size
        return sharded / shards + working_copies + heads + embedding

    def pass_memory(self, tokens: float, reply_tokens: float, value_bytes: int) -> float:
        """What a pass keeps for its gradients."""
        size, work = self.shape.hidden_size, self.work
        per_token = (2 * self.states_per_token + 10) * size
        per_row = work.layers * (3 * self._width + 12 * size) + 6 * size
        values = per_token * tokens + per_row * work.rows * reply_tokens
        return value_bytes * values + _LOSS_CHUNK_BYTES
