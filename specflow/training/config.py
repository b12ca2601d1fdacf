"""What is trained, and on what devices. Imports no torch."""

import inspect
import math
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from specflow.base.errors import UserError, suggest
from specflow.base.hardware import gpus
from specflow.base.settings import Settings, locate, source_digests
from specflow.flow.nodes import Node

LOSSES = ("kl", "ce", "soft_ce", "tv", "lk", "lk_hybrid")  # in losses.py
PASS_TOKENS = 8192  # enough to keep a GPU busy, and to hold several samples


class Training(Settings):
    """The `train` settings, which decide the result."""

    epochs: PositiveInt = 3
    max_steps: PositiveInt | None = None  # shortens the run, and its schedule with it
    batch_tokens: PositiveInt = 16384  # per optimizer step, over all devices
    optimizer: Literal["muon", "adamw"] = "muon"
    lr: PositiveFloat | Literal["auto"] = "auto"
    momentum: float = Field(default=0.8, ge=0, lt=1)  # Muon's
    weight_decay: NonNegativeFloat = 0.01
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    warmup: float = Field(default=0.03, ge=0, le=1)  # share of the steps
    clip: PositiveFloat | None = 1.0  # gradient norm
    loss: str | dict[str, PositiveFloat] = "kl"  # a name or module.function, or several weighted
    teacher_temperature: PositiveFloat = 0.5
    input_noise: NonNegativeFloat = 0.0  # as a share of each channel's RMS
    train_head: bool = False
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    validate_every: PositiveInt | None = None  # steps; each epoch's end is validated anyway

    @field_validator("loss")
    @classmethod
    def _known(cls, loss: str | dict[str, float]) -> str | dict[str, float]:
        for name in [loss] if isinstance(loss, str) else loss or [""]:
            if name not in LOSSES and not ("." in name and inspect.isfunction(locate(name))):
                raise ValueError(f"train.loss: there is no '{name}'. {suggest(name, LOSSES)}")
        return loss

    def peak_lr(self, hidden_size: int, new: bool) -> float:
        """Muon's update has the same RMS at any width, so a wider draft needs a lower rate."""
        if self.lr != "auto":
            return self.lr
        return min(4 / hidden_size, 8e-3) if new and self.optimizer == "muon" else 1e-3

    def _weights(self) -> dict[str, float]:
        return {self.loss: 1.0} if isinstance(self.loss, str) else self.loss

    def loss_terms(self) -> list[tuple[Any, float]]:
        """Each function, with its weight."""
        ours = {name: f"specflow.training.losses.{name}" for name in LOSSES}
        return [(locate(ours.get(k, k)), v) for k, v in sorted(self._weights().items())]

    def identity(self) -> dict[str, Any]:
        users = [source_digests(locate(name)) for name in sorted(self._weights()) if "." in name]
        return super().identity() | ({"loss_sources": users} if users else {})


class TrainerSettings(Settings):
    """The `trainer` settings, which do not."""

    strategy: Literal["single", "ddp", "fsdp"] = "single"
    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    devices: PositiveInt | Literal["auto"] = "auto"  # per node
    accumulate: PositiveInt | Literal["auto"] = "auto"  # passes over a device's share of a batch
    compile: bool | Literal["auto"] = "auto"  # with torch.compile; auto: on GPUs
    checkpoint_minutes: PositiveFloat = 10.0
    checkpoint_steps: PositiveInt | None = None
    log_every: PositiveInt = 10  # steps
    validate_minutes: PositiveFloat | None = 3.0  # for the curves; these never pick the best draft

    def passes(self, batch_tokens: int, world_size: int) -> int:
        if self.accumulate != "auto":
            return self.accumulate
        return math.ceil(batch_tokens / world_size / PASS_TOKENS)

    def compiles(self) -> bool:
        return self.on_gpu() if self.compile == "auto" else self.compile

    def on_gpu(self) -> bool:
        return self.accelerator == "cuda" or (self.accelerator == "auto" and bool(gpus()))

    def ranks(self, free_gpus: int, node: Node) -> int:
        """Training processes on this node, checked against what it has."""
        if self.devices != "auto":
            count = self.devices
        elif node.processes > 1:  # torchrun's --nproc-per-node
            count = node.processes
        else:
            count = max(free_gpus, 1) if self.on_gpu() and self.strategy != "single" else 1
        if self.strategy == "single" and count * node.count > 1:
            raise UserError(f"{count * node.count} devices need trainer=ddp or trainer=fsdp.")
        if self.on_gpu() and count > free_gpus:
            raise UserError(
                f"Training asks for {count} GPUs, and {free_gpus} are left for it. "
                "Lower trainer.devices, or set trainer.accelerator=cpu."
            )
        return count
