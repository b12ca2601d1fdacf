"""The Llama-style building blocks that drafts share.

Element-wise work is in plain functions, which modules call through their `kernel` attribute. That
is where `compile_layers` puts the compiled versions.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from specflow.base.compiling import compile_for_any_rows
from specflow.base.transfers import to_device
from specflow.drafts.layered import Layers
from specflow.runtime.cpu.linear import Linear


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x.float(), x.shape[-1:], eps=eps).to(weight.dtype) * weight


def _gate(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def _rotate(x: Tensor, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    angles = positions[:, None, None].float() * frequencies
    cos, sin = angles.cos() * scale, angles.sin() * scale
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


def look_up(table: Tensor, tokens: Tensor) -> Tensor:
    """Return a table's rows, for a hook of `Draft`.

    The gradient is sparse. A hook runs on each chunk of guesses, and would otherwise give each a
    gradient as large as the whole table.
    """
    return functional.embedding(tokens, table, sparse=True)


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps
        self.kernel = _rms_norm

    def forward(self, x: Tensor) -> Tensor:
        return self.kernel(x, self.weight, self.eps)


class GatedMLP(nn.Module):
    def __init__(self, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        self.gate_proj = Linear(hidden_size, intermediate_size)
        self.up_proj = Linear(hidden_size, intermediate_size)
        self.down_proj = Linear(intermediate_size, hidden_size)
        self.kernel = _gate

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.kernel(self.gate_proj(x), self.up_proj(x)))


class Rotary:
    """RoPE. It is not a module, so casting a draft to bfloat16 leaves its frequencies exact."""

    def __init__(self, head_dim: int, parameters: dict[str, Any], max_positions: int) -> None:
        self.scale = 1.0
        self.kernel = _rotate
        if parameters.get("rope_type", "default") == "default":
            exponents = torch.arange(0, head_dim, 2, dtype=torch.float32, device="cpu") / head_dim
            self.frequencies = 1.0 / parameters["rope_theta"] ** exponents
        else:  # only in drafts that other tools trained
            from transformers import LlamaConfig
            from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

            config = LlamaConfig(
                head_dim=head_dim, rope_parameters=parameters, max_position_embeddings=max_positions
            )
            self.frequencies, self.scale = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config)

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        """Rotate [N, heads, D] to its [N] positions."""
        self.frequencies = to_device(self.frequencies, x.device)
        return self.kernel(x, positions, self.frequencies, self.scale)


class Attention(nn.Module):
    """An attention's projections. Training and decoding attend in different ways between them."""

    def __init__(self, shape: Layers, input_size: int, head_norms: bool) -> None:
        super().__init__()
        self.head_dim = head_dim = shape.head_dim
        query_size = shape.num_attention_heads * head_dim
        key_size = shape.num_key_value_heads * head_dim
        self.q_proj = Linear(input_size, query_size)
        self.k_proj = Linear(input_size, key_size)
        self.v_proj = Linear(input_size, key_size)
        self.o_proj = Linear(query_size, shape.hidden_size)
        self.q_norm = RMSNorm(head_dim, shape.rms_norm_eps) if head_norms else nn.Identity()
        self.k_norm = RMSNorm(head_dim, shape.rms_norm_eps) if head_norms else nn.Identity()
        self.rotate = Rotary(head_dim, shape.rope_parameters, shape.max_position_embeddings)

    def query(self, x: Tensor, positions: Tensor) -> Tensor:
        """Return the rotated queries: [N, heads, D]."""
        return self.rotate(self.q_norm(self._split_heads(self.q_proj(x))), positions)

    def key_value(self, x: Tensor, positions: Tensor) -> Tensor:
        """Return the rotated keys and the values, stacked: [2, N, kv heads, D]."""
        key = self.rotate(self.k_norm(self._split_heads(self.k_proj(x))), positions)
        value = self._split_heads(self.v_proj(x))
        return torch.stack([key.to(value.dtype), value])

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_dim))


class Layer(nn.Module):
    """A Llama decoder layer or, with `head_norms`, a Qwen3 one.

    It has no `forward`. A draft computes queries and keys, attends, and calls `after_attention`.
    """

    def __init__(
        self, shape: Layers, input_size: int | None = None, head_norms: bool = False
    ) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(shape.hidden_size, shape.rms_norm_eps)
        self.self_attn = Attention(shape, input_size or shape.hidden_size, head_norms)
        self.post_attention_layernorm = RMSNorm(shape.hidden_size, shape.rms_norm_eps)
        self.mlp = GatedMLP(shape.hidden_size, shape.intermediate_size)

    def after_attention(self, attended: Tensor, residual: Tensor) -> Tensor:
        """Apply the output projection to [N, heads, D], and then the MLP. Return [N, H]."""
        state = residual + self.self_attn.o_proj(attended.flatten(1))
        return state + self.mlp(self.post_attention_layernorm(state))


def compile_layers(draft: nn.Module) -> None:
    """Fuse the work between the matrix products, in the passes that training learns from."""
    for module in draft.modules():
        if isinstance(module, RMSNorm):
            module.kernel = _compiled_for_training(_rms_norm, varying=1)
        elif isinstance(module, GatedMLP):
            module.kernel = _compiled_for_training(_gate, varying=2)
        elif isinstance(module, Attention):
            module.rotate.kernel = _compiled_for_training(_rotate, varying=2)


def _compiled_for_training(function: Callable[..., Tensor], varying: int) -> Any:
    compiled = compile_for_any_rows(function, varying)

    def kernel(*inputs: Any) -> Tensor:
        # Validation is too short to pay for graphs of its own.
        return compiled(*inputs) if torch.is_grad_enabled() else function(*inputs)

    return kernel
