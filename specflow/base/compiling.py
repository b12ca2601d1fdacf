"""Apply torch.compile to functions whose inputs have a different number of rows at every call."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

# One function serves many widths and dtypes, each with a graph of its own. Past Dynamo's default
# limit of 8 it would silently run uncompiled.
_MAX_GRAPHS = 64

# Inductor would fuse the two sums of a norm's backward pass, but only for some numbers of rows. So
# a pack of another size would stop training for a new graph. At a width of 8,192, that kernel also
# needs up to 192 KB of shared memory, which an A100 or an L40S does not have.
_OPTIONS: dict[str, Any] = {"triton.mix_order_reduction": False}


def allow_enough_graphs() -> None:
    """Raise Dynamo's limit on the graphs that one function may have."""
    config: Any = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, _MAX_GRAPHS)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    allow_enough_graphs()
    return torch.compile(function, dynamic=False, options=_OPTIONS)


def compile_for_any_rows(function: Function, varying: int = 1, dim: int = 0) -> Function:
    """Compile `function` into one graph for all sizes of `dim` in its first `varying` arguments.

    All other sizes are fixed in the graph, which makes for faster kernels than leaving all open.
    """

    def call(*arguments: Any) -> Any:
        varying_tensors = arguments[:varying]
        # Dynamo would compile further graphs just for the sizes 0 and 1.
        if any(tensor.shape[dim] < 2 for tensor in varying_tensors):
            return function(*arguments)
        for tensor in varying_tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, dim % tensor.ndim)
        return _compiled(function)(*arguments)

    return cast(Function, call)
