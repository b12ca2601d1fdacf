"""The data-sheet figures of known GPUs, and those of this machine. Imports no torch."""

import math
import re
from dataclasses import dataclass, replace

from specflow.base.hardware import cores, gpus

# The shares of their peaks that long runs are taken to reach. `make test-gpu` measures the first.
FLOPS_SHARE = 0.5
BANDWIDTH_SHARE = 0.75
USABLE_MEMORY = 0.94  # of what the driver reports; CUDA's context and fragmentation take the rest


@dataclass(frozen=True)
class Device:
    """A GPU's figures, as its maker gives them."""

    name: str
    memory_gb: float
    tflops: float  # dense, in bfloat16
    bandwidth_gbs: float  # of its memory
    link_gbs: float  # to the other GPUs, one way
    has_fp8: bool = False  # it multiplies 8-bit numbers at twice the speed

    @property
    def flops(self) -> float:
        """The FLOPs per second that a long run is taken to reach."""
        return FLOPS_SHARE * self.tflops * 1e12

    @property
    def bandwidth(self) -> float:
        """The bytes per second that a long run is taken to read from memory."""
        return BANDWIDTH_SHARE * self.bandwidth_gbs * 1e9


GPUS = {
    device.name: device
    for device in [
        # name, memory_gb, tflops, bandwidth_gbs, link_gbs
        Device("b200", 180, 2250, 8000, 900, has_fp8=True),
        Device("h200", 141, 989, 4800, 450, has_fp8=True),
        Device("h100", 80, 989, 3350, 450, has_fp8=True),
        Device("h100-pcie", 80, 756, 2000, 64, has_fp8=True),
        Device("h20", 96, 148, 4000, 450, has_fp8=True),
        Device("a100", 80, 312, 2039, 300),
        Device("a100-40gb", 40, 312, 1555, 300),
        Device("l40s", 45, 362, 864, 32, has_fp8=True),
        Device("l4", 22.5, 121, 300, 32, has_fp8=True),
        Device("a10g", 22.5, 70, 600, 32),
        Device("rtx-pro-6000", 96, 500, 1600, 64, has_fp8=True),
        Device("rtx-a6000", 48, 155, 768, 32),
        Device("rtx-5090", 32, 210, 1792, 64, has_fp8=True),
        Device("rtx-4090", 24, 165, 1008, 32, has_fp8=True),
    ]
}
UNKNOWN_GPU = GPUS["a100"]


def cpu() -> Device:
    """Describe all this machine's cores as one device, roughly, and in float32."""
    return Device("CPU", memory_gb=math.inf, tflops=0.1 * cores(), bandwidth_gbs=30, link_gbs=10)


def installed_device() -> Device:
    """Describe this machine's kind of GPU, or else its CPU. Of mixed GPUs, the smallest counts."""
    if not gpus():
        return cpu()
    gpu = min(gpus(), key=lambda gpu: gpu.memory_gb)
    # It is known by the longest name whose words are all in the driver's name for it.
    words = set(re.split(r"[ -]", gpu.name.lower()))
    matches = [name for name in GPUS if set(name.split("-")) <= words]
    unknown = replace(UNKNOWN_GPU, name=f"{gpu.name} (taken to be as fast as an A100)")
    known = GPUS[max(matches, key=len)] if matches else unknown
    return replace(known, memory_gb=USABLE_MEMORY * gpu.memory_gb)
