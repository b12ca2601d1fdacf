"""Compile the element-wise parts of a Transformers decoder, for passes over [1, tokens, ...]."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from specflow.base.compiling import compile_for_any_rows

_ROPE = "apply_rotary_pos_emb"  # as each family's module names its own function


def compile_norms_and_mlps(decoder: nn.Module) -> None:
    for module in decoder.modules():
        class_name = type(module).__name__
        is_dense_mlp = class_name.endswith("MLP") and hasattr(module, "gate_proj")
        if is_dense_mlp or class_name.endswith("RMSNorm"):
            module.forward = _compiled_over_rows(module)


def _compiled_over_rows(module: nn.Module) -> Callable[..., Any]:
    """The module's `forward`, compiled for a row of each token, or of each of a token's heads."""
    eager = module.forward
    compiled = compile_for_any_rows(_call_module, dim=1)
    weight = getattr(module, "weight", None)
    treats_heads_alike = isinstance(weight, Tensor) and weight.ndim == 1

    def forward(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if len(x) > 1 or args or kwargs:
            return eager(x, *args, **kwargs)
        if x.ndim == 4 and treats_heads_alike:
            return compiled(x.flatten(1, 2), module).view(x.shape)
        return compiled(x, module) if x.ndim == 3 else eager(x)

    return forward


def _call_module(x: Tensor, module: nn.Module) -> Tensor:
    return type(module).forward(module, x)  # the class's, as the instance's has been replaced


@contextmanager
def compiled_rope(decoder: nn.Module) -> Iterator[None]:
    """Compile RoPE within the block. It is a global of the family's module, and not a layer."""
    family = vars(sys.modules[type(decoder).__module__])
    if _ROPE not in family:
        yield
        return
    eager = family[_ROPE]
    compiled = compile_for_any_rows(eager, varying=4, dim=-2)

    def rope(*args: Any, **kwargs: Any) -> Any:
        # Queries and keys [1, heads, tokens, D], and their cosines and sines [1, tokens, D].
        is_usual = [getattr(argument, "ndim", 0) for argument in args] == [4, 4, 3, 3]
        return compiled(*args) if is_usual and not kwargs else eager(*args, **kwargs)

    family[_ROPE] = rope
    try:
        yield
    finally:
        family[_ROPE] = eager
