"""The `plan` settings, which say what hardware and what traffic to estimate for."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from specflow.base.devices import GPUS, UNKNOWN_GPU, USABLE_MEMORY, Device, installed_device
from specflow.base.errors import suggest
from specflow.base.hardware import Gpu, assume_gpus, gpus
from specflow.base.settings import Settings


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
    # For the forecast of serving.
    prompt_tokens: PositiveInt | None = None  # the mean length of a prompt; null: as in the data
    concurrency: list[PositiveInt] = Field(default=[1, 4, 16, 64, 256], min_length=1, max_length=64)
    acceptance: float | None = Field(default=None, ge=1)  # the length at eval.num_draft_tokens
    price: PositiveFloat | None = None  # of one GPU for an hour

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
        """Return the kind of GPU that the plan is for, or the CPU of a machine without one."""
        known = installed_device()
        if self.gpu or (self.gpus and not gpus()):
            name = (self.gpu or "GPU").lower()
            known = GPUS.get(name, replace(UNKNOWN_GPU, name=name, link_gbs=32))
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
        memory_gb = device.memory_gb / USABLE_MEMORY
        named_gpus = [Gpu(str(index), device.name, memory_gb) for index in range(self.gpus or 1)]
        with assume_gpus(named_gpus):
            yield
