"""Have a Transformers model call specflow's attention, and say what each of its layers asks for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface

from specflow.runtime.attention import AttentionOptions

# (layer, queries, keys, values, options) -> output. Each tensor is [tokens, (kv) heads, D].
Attend = Callable[[int, Tensor, Tensor, Tensor, AttentionOptions], Tensor]
IMPLEMENTATION = "specflow"  # its name among Transformers' attention implementations
# Not all families hand a pass's keyword arguments down to their attention.
_current_pass: ContextVar[tuple[Attend, Tensor]] = ContextVar("current_pass")


@contextmanager
def attending_with(attend: Attend, positions: Tensor) -> Iterator[None]:
    """Have the layers call `attend`, during a pass over tokens at these [N] positions."""
    token = _current_pass.set((attend, positions))
    try:
        yield
    finally:
        _current_pass.reset(token)


def _delegate_attention(
    module: Any,
    query: Tensor,  # [1, heads, N, D]
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """An attention implementation for Transformers, which calls the pass's `attend`."""
    if attention_mask is not None:  # Transformers builds none for this implementation
        raise NotImplementedError("its layers make masks of their own")
    attend, positions = _current_pass.get()
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    if vars(module).get("attn_temperature_tuning") and not module.use_rope:
        query = _with_temperature_at(positions, query, module)
    # Some families say how far a layer sees only in their config, from which they build masks.
    config, layer_type = module.config, _layer_type(module)
    options = AttentionOptions(
        scale=scaling,
        window=config.sliding_window if layer_type == "sliding_attention" else sliding_window,
        chunk=config.attention_chunk_size if layer_type == "chunked_attention" else None,
        sinks=s_aux,
        softcap=softcap,
    )

    value_size = value.shape[-1]
    if value_size < key.shape[-1]:  # as in latent attention. The cache and kernels need them alike.
        value = pad(value, (0, key.shape[-1] - value_size))
    output = attend(module.layer_idx, query, key, value, options)
    return output[None, ..., :value_size].contiguous(), None


def _layer_type(module: Any) -> str | None:
    layer_types = vars(module.config).get("layer_types")  # `getattr` on a config is slow
    return str(layer_types[module.layer_idx]) if layer_types else None


def _with_temperature_at(positions: Tensor, query: Tensor, module: Any) -> Tensor:
    """Correct Llama 4's scale on its queries, for which it took a token's index as its position."""

    def temperature(at: Tensor) -> Tensor:
        return torch.log1p((at + 1) // module.floor_scale) * float(module.attn_scale) + 1

    indices = torch.arange(len(query), device=query.device)
    correction = temperature(positions.to(query.device)) / temperature(indices)
    return (query * correction[:, None, None]).to(query.dtype)


AttentionInterface.register(IMPLEMENTATION, _delegate_attention)
