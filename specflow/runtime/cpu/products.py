"""Multiply large float32 matrices with the kernel that is fastest on this CPU.

torch multiplies them with Intel's MKL, which leaves AVX-512 unused on AMD's CPUs. torch also
contains oneDNN, which uses it and is about twice as fast on a Zen 5. So AMD CPUs with AVX-512 get
oneDNN, and all other devices keep torch's default kernel.
"""

import os
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

# oneDNN builds a kernel for each new shape, which a smaller product would not repay.
_MIN_MULTIPLICATIONS = 1 << 24
_KEPT_KERNELS = 64


def limit_kernel_caches() -> None:
    """Shrink the two caches of oneDNN's kernels. Call this before the first product.

    oneDNN has one cache and torch another, each for 1,024 kernels by default. Nearly every training
    step has new shapes, so old kernels are never used again, but they fragment the heap until it is
    gigabytes larger.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, str(_KEPT_KERNELS))


def product(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` for two matrices, with its gradients."""
    if _suits_onednn(left, right):
        return _OneDnnProduct.apply(left, right)
    return left @ right


class Linear(nn.Linear):
    """A linear layer without a bias, which multiplies as `product` does."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if not _suits_onednn(x, self.weight.T):
            return super().forward(x)
        rows = x.reshape(-1, self.in_features)
        return _OneDnnProduct.apply(rows, self.weight.T).view(*x.shape[:-1], self.out_features)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return (
        left.is_cpu
        and left.dtype == right.dtype == torch.float32
        and left.numel() * right.shape[1] >= _MIN_MULTIPLICATIONS
        and not torch.is_autocast_enabled("cpu")
        and bool(torch.backends.mkldnn.enabled)
        and _is_amd_with_avx512()
    )


@cache
def _is_amd_with_avx512() -> bool:
    features = torch.cpu.get_capabilities()
    is_amd = features.get("sse4a", False)  # no Intel CPU has these instructions
    return bool(is_amd and features.get("avx512_f", False) and torch.backends.mkldnn.is_available())


class _OneDnnProduct(torch.autograd.Function):
    """oneDNN's product, for which torch defines no gradient."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (gradient,) = output_gradients
        left, right = ctx.saved_tensors
        left_is_needed, right_is_needed = ctx.needs_input_grad
        return (
            product(gradient, right.T) if left_is_needed else None,
            # `right` is usually a transposed weight, and this order gives the weight's own layout.
            product(gradient.T, left).T if right_is_needed else None,
        )
