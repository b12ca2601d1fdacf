"""The `train`, `trainer` and `refresh` settings: how a draft is trained. Imports no torch."""

import inspect
import math
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from specflow.base.errors import UserError, suggest
from specflow.base.hardware import gpus
from specflow.base.settings import Settings, locate
from specflow.base.sources import source_digests
from specflow.data.config import Paths
from specflow.flow.nodes import Node

CHECKPOINTS = "checkpoints"  # the folder, within the stage's
DRAFT = "draft"  # the folder with the trained checkpoint
PREDICTIONS = "predictions.jsonl"  # for the held-out rows, which `evaluate` compares with
TOKEN_ORDER = "token_order.json"  # the target's token ids, the commonest in the replies first
METRICS = "metrics.json"  # carries the metrics from rank 0 to the process that launched it
LOSSES = ("kl", "ce", "soft_ce", "tv", "lk", "lk_hybrid")  # in losses.py
PASS_TOKENS = 8192  # in one forward pass: enough to keep a GPU busy, and to hold several samples


class Training(Settings):
    """The `train` settings. They decide the trained weights, so they enter the stage's key."""

    epochs: PositiveInt = 3
    max_steps: PositiveInt | None = None  # shortens the run, and its schedule with it
    batch_tokens: PositiveInt = 16384  # per optimizer step, over all devices
    # Join a batch's samples into contexts of up to this many tokens.
    join_tokens: PositiveInt | None = None
    # In this share of its steps, the first, a new draft also learns the text of the prompts.
    text_share: float | None = Field(default=None, gt=0, le=1)
    optimizer: Literal["muon", "adamw"] = "muon"
    lr: PositiveFloat | Literal["auto"] = "auto"
    momentum: float = Field(default=0.8, ge=0, lt=1)  # Muon's
    weight_decay: NonNegativeFloat = 0.01
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    warmup: float = Field(default=0.03, ge=0, le=1)  # share of the steps
    clip: PositiveFloat | None = 1.0  # gradient norm
    loss: str | dict[str, PositiveFloat] = "kl"  # a name or module.function, or several weighted
    teacher_temperature: PositiveFloat = 0.5
    # Of the traffic that the draft will serve. It takes the place of `teacher_temperature`.
    serving_temperature: PositiveFloat | None = None
    input_noise: NonNegativeFloat = 0.0  # as a share of each channel's RMS
    train_head: bool = False
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    validate_every: PositiveInt | None = None  # steps; each epoch's end is validated anyway

    @field_validator("loss")
    @classmethod
    def _loss_exists(cls, loss: str | dict[str, float]) -> str | dict[str, float]:
        names = [loss] if isinstance(loss, str) else list(loss)
        for name in names or [""]:  # an empty mapping is refused like an unknown name
            is_user_function = "." in name and inspect.isfunction(locate(name))
            if name not in LOSSES and not is_user_function:
                raise ValueError(f"train.loss: there is no '{name}'. {suggest(name, LOSSES)}")
        return loss

    def peak_lr(self, hidden_size: int, rate_share: float = 1.0) -> float:
        """Resolve `train.lr`. `rate_share` is below 1 when a trained draft is being fine-tuned."""
        if self.lr != "auto":
            return self.lr
        # Muon's update has the same RMS at any width, so a wider draft needs a lower rate.
        return rate_share * (min(4 / hidden_size, 8e-3) if self.optimizer == "muon" else 1e-3)

    def _loss_weights(self) -> dict[str, float]:
        return {self.loss: 1.0} if isinstance(self.loss, str) else self.loss

    def loss_terms(self) -> list[tuple[Any, float]]:
        """Import the functions that `train.loss` names, and return each with its weight."""
        terms = []
        for name, weight in sorted(self._loss_weights().items()):
            path = f"specflow.training.losses.{name}" if name in LOSSES else name
            terms.append((locate(path), weight))
        return terms

    def identity(self) -> dict[str, Any]:
        """Add the source of the user's own losses, so that editing one trains the draft again."""
        user_losses = [name for name in sorted(self._loss_weights()) if "." in name]
        sources = [source_digests(locate(name)) for name in user_losses]
        return super().identity() | ({"loss_sources": sources} if sources else {})


class TrainerSettings(Settings):
    """The `trainer` settings. They say where and how fast to train, and stay out of the key."""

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
        """Resolve `trainer.accumulate`: the forward passes that each rank makes in one step."""
        if self.accumulate != "auto":
            return self.accumulate
        return math.ceil(batch_tokens / world_size / PASS_TOKENS)

    def compiles(self) -> bool:
        return self.on_gpu() if self.compile == "auto" else self.compile

    def on_gpu(self) -> bool:
        return self.accelerator == "cuda" or (self.accelerator == "auto" and bool(gpus()))

    def ranks(self, free_gpus: int, node: Node) -> int:
        """Return the number of training processes on this node, and check that it can run them."""
        if self.devices != "auto":
            count = self.devices
        elif node.processes > 1:  # torchrun's --nproc-per-node
            count = node.processes
        elif self.on_gpu() and self.strategy != "single":
            count = max(free_gpus, 1)
        else:
            count = 1
        if self.strategy == "single" and count * node.count > 1:
            raise UserError(f"{count * node.count} devices need trainer=ddp or trainer=fsdp.")
        if self.on_gpu() and count > free_gpus:
            raise UserError(
                f"Training asks for {count} GPUs, and {free_gpus} are left for it. "
                "Lower trainer.devices, or set trainer.accelerator=cpu."
            )
        return count


class Refreshing(Settings):
    """What `pipeline=refresh` adds to the `train` settings."""

    # The largest share of the draft's vocabulary that the new data's tokens may take over.
    new_tokens: float = Field(default=0.1, ge=0, le=1)
    earlier: Paths | None = None  # what the draft was trained on, to measure what it forgets
    earlier_share: float = Field(default=0.2, ge=0, lt=1)  # of the training rows; 0 only measures
