"""Linear layers and matrix multiplication, with the kernels that are fastest on this CPU.

Training multiplies large float32 matrices. torch does that with Intel's MKL, which leaves AVX-512
unused on AMD's CPUs. torch also contains oneDNN, which uses it and is about twice as fast on a
Zen 5. So AMD CPUs with AVX-512 get oneDNN, and all other devices keep torch's default kernel.

Decoding has few rows, so reading the weights is most of its work. `pack_linears` repacks them.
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


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` for two matrices, with its gradients."""
    if _suits_onednn(left, right):
        return _OneDnnMatmul.apply(left, right)
    return left @ right


class Linear(nn.Linear):
    """A linear layer without a bias, which multiplies as `matmul` does."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if not _suits_onednn(x, self.weight.T):
            return super().forward(x)
        rows = x.reshape(-1, self.in_features)
        return _OneDnnMatmul.apply(rows, self.weight.T).view(*x.shape[:-1], self.out_features)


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


class _OneDnnMatmul(torch.autograd.Function):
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
            matmul(gradient, right.T) if left_is_needed else None,
            # `right` is usually a transposed weight, and this order gives the weight's own layout.
            matmul(gradient.T, left).T if right_is_needed else None,
        )


class PackedLinear(nn.Module):
    """A linear layer with its weights in oneDNN's layout, which is quicker for few rows."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), None)
        self.bias = linear.bias

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, "none", [], "")


class HalfLinear(nn.Module):
    """A linear layer that reads float16 weights, half as many bytes, and computes in float32."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.quantized.linear_prepack_fp16(linear.weight.detach(), linear.bias)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.quantized.linear_dynamic_fp16(x, self.packed)


def pack_linears(model: nn.Module) -> None:
    """Replace a model's float32 `nn.Linear` layers on a CPU, in place and for inference only."""
    for parent in model.modules():
        if type(parent).__name__.endswith(("Router", "Gate")):  # some read their layer's weight
            continue
        for name, child in parent.named_children():
            # No other subclass, whose `forward` may do more.
            if not (type(child) is nn.Linear or type(child) is Linear):
                continue
            if child.weight.dtype == torch.float32 and child.weight.is_cpu:
                setattr(parent, name, _fastest_equivalent(child))


def _fastest_equivalent(linear: nn.Linear) -> nn.Module:
    uses_fbgemm = torch.backends.quantized.engine in ("x86", "fbgemm")
    has_half_kernel = uses_fbgemm and hasattr(torch.ops.quantized, "linear_prepack_fp16")
    if has_half_kernel and _fits_half(linear.weight):
        return HalfLinear(linear)
    if torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_reorder_linear_weight"):
        return PackedLinear(linear)
    return linear


def _fits_half(weight: Tensor) -> bool:
    """Whether float16 holds it to within float32's rounding of its largest value.

    That is usual for weights that were saved in 16 bits.
    """
    largest_error = (weight.half() - weight).abs_().max()
    return bool(largest_error <= torch.finfo(torch.float32).eps * weight.abs().max())
