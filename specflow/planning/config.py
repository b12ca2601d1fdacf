"""The `plan` settings, which say what hardware to estimate for, and a table of known GPUs."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from specflow.base.errors import suggest
from specflow.base.hardware import Gpu, assume_gpus, cores, gpus
from specflow.base.settings import Settings

# The shares of their peaks that long runs are taken to reach. `make test-gpu` measures the first.
FLOPS_SHARE = 0.5
BANDWIDTH_SHARE = 0.75
_USABLE_MEMORY = 0.94  # of what the driver reports; CUDA's context and fragmentation take the rest


@dataclass(frozen=True)
class Device:
    """A GPU's figures, as its maker gives them."""

    name: str
    memory_gb: float
    tflops: float  # dense, in bfloat16
    bandwidth_gbs: float  # of its memory
    link_gbs: float  # to the other GPUs, one way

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
        Device("b200", 180, 2250, 8000, 900),
        Device("h200", 141, 989, 4800, 450),
        Device("h100", 80, 989, 3350, 450),
        Device("h100-pcie", 80, 756, 2000, 64),
        Device("a100", 80, 312, 2039, 300),
        Device("a100-40gb", 40, 312, 1555, 300),
        Device("l40s", 45, 362, 864, 32),
        Device("l4", 22.5, 121, 300, 32),
        Device("a10g", 22.5, 70, 600, 32),
        Device("rtx-pro-6000", 96, 500, 1600, 64),
        Device("rtx-a6000", 48, 155, 768, 32),
        Device("rtx-5090", 32, 210, 1792, 64),
        Device("rtx-4090", 24, 165, 1008, 32),
    ]
}
_UNKNOWN_GPU = GPUS["a100"]


def cpu() -> Device:
    """Describe all this machine's cores as one device, roughly, and in float32."""
    return Device("CPU", memory_gb=math.inf, tflops=0.1 * cores(), bandwidth_gbs=30, link_gbs=10)


class Planning(Settings):
    """The `plan` settings. They change the estimates and checks, and never a stage's result."""

    gpu: str | None = None  # null: this machine's
    gpus: PositiveInt | None = None  # null: one, or as many as this machine has
    # Your own figures for one GPU, in the place of the known ones.
    memory_gb: PositiveFloat | None = None
    tflops: PositiveFloat | None = None
    bandwidth_gbs: PositiveFloat | None = None
    link_gbs: PositiveFloat | None = None
    disk_gb: PositiveFloat | None = None  # free for the store
    rows: PositiveInt | None = None  # of the whole set, if data.path is a sample of it
    reply_tokens: PositiveInt | None = None  # the mean length of the target's replies

    @model_validator(mode="after")
    def _gpu_is_described(self) -> Self:
        described = self.memory_gb and self.tflops and self.bandwidth_gbs
        if self.gpu and self.gpu.lower() not in GPUS and not described:
            raise ValueError(
                f"plan.gpu: there is no '{self.gpu}'. {suggest(self.gpu.lower(), GPUS)} "
                "For another, add plan.memory_gb, plan.tflops and plan.bandwidth_gbs."
            )
        if self.gpus and not (self.gpu or described or gpus()):
            raise ValueError("plan.gpus needs a kind of GPU. Add one, such as plan.gpu=h100.")
        return self

    def names_hardware(self) -> bool:
        """Return whether the plan is for GPUs that the user names, and not this machine's."""
        return bool(self.gpu or self.gpus)

    def device(self) -> Device:
        """Return the kind of GPU that the plan is for. Of mixed GPUs, the smallest counts."""
        if self.gpu or not gpus():
            name = (self.gpu or "GPU").lower()
            known = GPUS.get(name, replace(_UNKNOWN_GPU, name=name, link_gbs=32))
        else:
            gpu = min(gpus(), key=lambda gpu: gpu.memory_gb)
            # It is known by the longest name whose words are all in the driver's name for it.
            words = set(re.split(r"[ -]", gpu.name.lower()))
            matches = [name for name in GPUS if set(name.split("-")) <= words]
            unknown = replace(_UNKNOWN_GPU, name=f"{gpu.name} (taken to be as fast as an A100)")
            known = GPUS[max(matches, key=len)] if matches else unknown
            known = replace(known, memory_gb=_USABLE_MEMORY * gpu.memory_gb)
        figures = ("memory_gb", "tflops", "bandwidth_gbs", "link_gbs")
        overrides = {figure: getattr(self, figure) for figure in figures if getattr(self, figure)}
        return replace(known, **overrides)

    @contextmanager
    def assumed(self) -> Iterator[None]:
        """Within this block, `gpus()` returns the GPUs that these settings name, if any."""
        if not self.names_hardware():
            yield
            return
        device = self.device()
        memory_gb = device.memory_gb / _USABLE_MEMORY
        named_gpus = [Gpu(str(index), device.name, memory_gb) for index in range(self.gpus or 1)]
        with assume_gpus(named_gpus):
            yield
