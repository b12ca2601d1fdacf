"""What happens between steps: curves, validation, checkpoints, resuming and stopping."""

import math
import signal
import time
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer

from specflow.base.acceptance import DRAFT_TOKENS
from specflow.base.errors import Interrupted, UserError
from specflow.base.transfers import to_device
from specflow.flow.stage import Context
from specflow.states.files import read_metadata, save_tensors
from specflow.training import checkpoints
from specflow.training.config import TrainerSettings
from specflow.training.data_module import DraftDataModule
from specflow.training.meter import ThroughputMeter
from specflow.training.module import DraftModule
from specflow.training.sharding import summed
from specflow.training.validation import predict, predicted_acceptance

CHECKPOINTS = "checkpoints"
MAX_NOT_FINITE = 0.05  # share of samples
_ALWAYS_TOLERATED = 3  # samples an epoch
_LOOK_EVERY = {"cuda": 10}  # steps; reading a GPU's figures leaves it with no work queued


class TrainingCallback(Callback):
    """Every rank runs this; only the first writes or reports."""

    def __init__(
        self,
        module: DraftModule,
        data_module: DraftDataModule,
        devices: TrainerSettings,
        context: Context,
        measured_tokens: int,
    ) -> None:
        self.module, self.data_module, self.devices, self.context = (
            module,
            data_module,
            devices,
            context,
        )
        self.measured_tokens = measured_tokens  # of a reply, as an engine will be limited
        self.first = data_module.rank.is_first
        self.folder = context.folder / CHECKPOINTS
        self.best_file = self.folder / "best.safetensors"
        self.history: list[dict[str, Any]] = []
        self.samples = self.skipped = 0
        self._stopping = False
        self.resumed, damaged = checkpoints.latest_checkpoint(self.folder)
        if about := self.resumed and read_metadata(self.resumed):
            module.step = data_module.first_step = about["step"]
            self.history, self.samples, self.skipped = (
                about[name] for name in ("history", "samples", "skipped")
            )
        # The best may be from after the checkpoint. It still counts: those steps were trained.
        self.best = read_metadata(self.best_file) or {"score": 0.0, "step": 0}
        if self.first:
            for path in damaged:
                context.note(f"{path.name} is damaged, and is passed over.")
            if self.resumed:
                context.note(f"Resuming from step {module.step} of {data_module.steps}.")
            context.restore_history(self.history)

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        if self.resumed:
            checkpoints.restore_optimizer(
                self.resumed, self.module.distillation.draft, trainer.optimizers[0]
            )
        for number in (signal.SIGTERM, signal.SIGINT):  # Lightning puts the old ones back
            signal.signal(number, self._stop_after_step)
        self._saved_at = self._validated_at = time.monotonic()
        self.meter = ThroughputMeter(self.data_module, self.module.step)

    def _stop_after_step(self, *_: Any) -> None:
        self._stopping = True

    def on_train_batch_end(self, trainer: Trainer, *arguments: Any) -> None:
        if (arguments[-1] + 1) % self.data_module.passes:
            return
        step, devices = self.module.step, self.devices
        logging = step in (1, self.data_module.steps) or _due(step, devices.log_every)
        validating = step in (*self.data_module.epoch_ends, self.data_module.steps)
        validating |= _due(step, self.module.settings.validate_every)
        saving = validating or _due(step, devices.checkpoint_steps)
        if not (logging or saving or _due(step, _LOOK_EVERY.get(self.module.device.type, 1))):
            return
        for report in self.module.reports():
            self.meter.count(report.tokens)
            self.samples += report.samples
            self.skipped += report.skipped
        self._check_skipped()
        stopping, save_overdue, validation_overdue = self._vote()
        values = {}
        if logging:
            values = {
                name: getattr(report, name) for name in ("loss", "accuracy", "grad_norm", "lr")
            }
            values |= self.meter.read(step)
        if self.first:
            self.context.progress(
                f"loss {report.loss:.3f}{self.meter.gist}", step, self.data_module.steps
            )
        with self.meter.paused():
            if validating or validation_overdue:
                values |= self._validate(may_be_best=validating)
            if self.first and validation_overdue and "val_acceptance_length" in values:
                score = values["val_acceptance_length"]
                self.context.note(f"Step {step}: validation acceptance length {score:.2f}.")
            if values:
                self.history.append({"step": step, "values": values})
                if self.first:
                    self.context.log(step, values)
            if stopping or save_overdue or saving:
                self._checkpoint(trainer)
        if stopping:
            if self.first:
                self.context.note(f"Saved a checkpoint at step {step}.")
            trainer.strategy.barrier()
            raise Interrupted

    def _vote(self) -> list[bool]:
        """Whether to stop, save and validate. Clocks and signals differ between ranks."""
        now, devices = time.monotonic(), self.devices
        votes = [
            self._stopping,
            now - self._saved_at > 60 * devices.checkpoint_minutes,
            now - self._validated_at > 60 * (devices.validate_minutes or math.inf),
        ]
        counts = summed(to_device(torch.tensor(votes).float(), self.module.device))
        return [count > 0 for count in counts.tolist()]

    def _check_skipped(self) -> None:
        seen = self.samples + self.skipped
        epochs = 1 + sum(end < self.module.step for end in self.data_module.epoch_ends)
        if self.skipped > max(_ALWAYS_TOLERATED * epochs, MAX_NOT_FINITE * seen) or (
            self.module.step == self.data_module.steps and not self.samples
        ):
            raise UserError(
                f"{self.skipped} of {seen} samples have NaN or infinite hidden states. The target "
                "probably overflows: set target.dtype to bfloat16 or float32."
            )

    def _validate(self, may_be_best: bool) -> dict[str, float]:
        """Only validations at set steps pick the best draft, so that speed cannot change it."""
        loss, found = predict(
            self.module.distillation,
            self.data_module.in_order("validation"),
            depth=DRAFT_TOKENS,
            limit=self.measured_tokens,
            bf16=self.module.bf16,
        )
        self._validated_at = time.monotonic()
        score = predicted_acceptance(found)["acceptance_length"]
        if may_be_best and score >= self.best["score"]:  # with no rows, the latest wins
            self.best = {"score": score, "step": self.module.step}
            tensors = checkpoints.collect(self.module.distillation.draft, None, self.first)
            if self.first:
                save_tensors(self.best_file, tensors, self.best)
        return {"val_loss": loss, "val_acceptance_length": score} if found else {}

    def _checkpoint(self, trainer: Trainer) -> None:
        tensors = checkpoints.collect(
            self.module.distillation.draft, trainer.optimizers[0], self.first
        )
        about = {"history": self.history, "samples": self.samples, "skipped": self.skipped}
        if self.first:
            checkpoints.save_checkpoint(self.folder, tensors, about | {"step": self.module.step})
        self._saved_at = time.monotonic()

    def best_weights(self) -> Path:
        """The file of the best weights; the last checkpoint, if that file is lost."""
        if read_metadata(self.best_file):
            return self.best_file
        latest, _ = checkpoints.latest_checkpoint(self.folder)
        assert latest
        self.best = {"score": None, "step": self.module.step}
        return latest


def _due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
