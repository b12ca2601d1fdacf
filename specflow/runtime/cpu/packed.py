"""Linear layers with their weights packed for a CPU, where reading them is most of the work."""

import torch
from torch import Tensor, nn


class PackedLinear(nn.Module):
    """In oneDNN's layout, which is quicker for few rows."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), None)
        self.bias = linear.bias

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, "none", [], "")


class HalfLinear(nn.Module):
    """FBGEMM keeps the weights in 16 bits, so half as much is read, and computes in float32."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.quantized.linear_prepack_fp16(linear.weight.detach(), linear.bias)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.quantized.linear_dynamic_fp16(x, self.packed)


def _fits_half(weight: Tensor) -> bool:
    """Whether it loses no more than float32 rounds off its largest value, as 16-bit weights do."""
    lost = (weight.half() - weight).abs_().max()
    return bool(lost <= torch.finfo(torch.float32).eps * weight.abs().max())


def _packed(linear: nn.Linear) -> nn.Module:
    has_fbgemm = torch.backends.quantized.engine in ("x86", "fbgemm")
    if (
        has_fbgemm
        and hasattr(torch.ops.quantized, "linear_prepack_fp16")
        and _fits_half(linear.weight)
    ):
        return HalfLinear(linear)
    if torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_reorder_linear_weight"):
        return PackedLinear(linear)
    return linear


def pack_linears(model: nn.Module) -> None:
    """For inference only. Layers that are not plain float32 ones on a CPU are left as they are."""
    for parent in model.modules():
        for name, child in parent.named_children():
            plain = type(child) is nn.Linear and child.weight.dtype == torch.float32
            if plain and child.weight.is_cpu:
                setattr(parent, name, _packed(child))  # type: ignore[arg-type]
