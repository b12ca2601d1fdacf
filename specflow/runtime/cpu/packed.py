"""Repack linear layers' weights for a CPU, where reading them is most of a small pass's work."""

import torch
from torch import Tensor, nn

from specflow.runtime.cpu.products import Linear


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
