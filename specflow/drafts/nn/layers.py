"""Building blocks that drafts share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from specflow.base.compiling import compile_for_any_rows
from specflow.base.transfers import to_device
from specflow.drafts.architecture import Layers


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x.float(), x.shape[-1:], eps=eps).to(weight.dtype) * weight


def _gate(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def _rotate(x: Tensor, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    angles = positions[:, None, None].float() * frequencies
    cos, sin = angles.cos() * scale, angles.sin() * scale
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps, self.kernel = eps, _rms_norm

    def forward(self, x: Tensor) -> Tensor:
        return self.kernel(x, self.weight, self.eps)


class GatedMLP(nn.Module):
    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(size, width, bias=False)
        self.up_proj = nn.Linear(size, width, bias=False)
        self.down_proj = nn.Linear(width, size, bias=False)
        self.kernel = _gate

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.kernel(self.gate_proj(x), self.up_proj(x)))


class Rotary:
    """Not a module, so that casting a draft to bfloat16 leaves the frequencies exact."""

    def __init__(self, head_dim: int, parameters: dict[str, Any], max_positions: int) -> None:
        self.scale, self.kernel = 1.0, _rotate
        if parameters.get("rope_type", "default") == "default":
            steps = torch.arange(0, head_dim, 2, dtype=torch.float32, device="cpu") / head_dim
            self.frequencies = 1.0 / parameters["rope_theta"] ** steps
        else:  # only in drafts from elsewhere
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
    """The projections alone: training and decoding attend in different ways between them."""

    def __init__(self, shape: Layers, inputs: int, head_norms: bool) -> None:
        super().__init__()
        size, eps = shape.head_dim, shape.rms_norm_eps
        self.q_proj = nn.Linear(inputs, shape.num_attention_heads * size, bias=False)
        self.k_proj = nn.Linear(inputs, shape.num_key_value_heads * size, bias=False)
        self.v_proj = nn.Linear(inputs, shape.num_key_value_heads * size, bias=False)
        self.o_proj = nn.Linear(shape.num_attention_heads * size, shape.hidden_size, bias=False)
        self.q_norm = RMSNorm(size, eps) if head_norms else nn.Identity()
        self.k_norm = RMSNorm(size, eps) if head_norms else nn.Identity()
        self.rotate = Rotary(size, shape.rope_parameters, shape.max_position_embeddings)
        self.head_dim = size

    def query(self, x: Tensor, positions: Tensor) -> Tensor:
        """[N, heads, D]"""
        return self.rotate(
            self.q_norm(self.q_proj(x).unflatten(-1, (-1, self.head_dim))), positions
        )

    def key_value(self, x: Tensor, positions: Tensor) -> Tensor:
        """[2, N, kv heads, D]"""
        key = self.rotate(self.k_norm(self.k_proj(x).unflatten(-1, (-1, self.head_dim))), positions)
        value = self.v_proj(x).unflatten(-1, (-1, self.head_dim))
        return torch.stack([key.to(value.dtype), value])


class Layer(nn.Module):
    """A Llama layer or, with `head_norms`, a Qwen3 one."""

    def __init__(self, shape: Layers, inputs: int | None = None, head_norms: bool = False) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(shape.hidden_size, shape.rms_norm_eps)
        self.self_attn = Attention(shape, inputs or shape.hidden_size, head_norms)
        self.post_attention_layernorm = RMSNorm(shape.hidden_size, shape.rms_norm_eps)
        self.mlp = GatedMLP(shape.hidden_size, shape.intermediate_size)

    def leave(self, attended: Tensor, residual: Tensor) -> Tensor:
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
    """Validation is too short to pay for graphs of its own."""
    compiled = compile_for_any_rows(function, varying)
    return lambda *inputs: (compiled if torch.is_grad_enabled() else function)(*inputs)
