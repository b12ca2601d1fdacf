"""The Lightning callback that logs, validates, saves checkpoints, resumes and stops a run."""

import math
import resource
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from specflow.base.acceptance import greedy_length
from specflow.base.errors import Interrupted, UserError
from specflow.base.transfers import to_device
from specflow.flow.stage import Context
from specflow.states.files import read_metadata
from specflow.training import checkpoints
from specflow.training.config import CHECKPOINTS, TrainerSettings
from specflow.training.distributed import summed
from specflow.training.module import DraftModule
from specflow.training.validation import predict

# Samples with NaN or infinite states are skipped. The run stops once they pass both these limits.
_MAX_SKIPPED_SHARE = 0.05
_MAX_SKIPPED_PER_EPOCH = 3
# The most steps between two readings of the device's metrics, by device type; 1 for any other.
# Reading them waits for a GPU, which then has no work queued.
_READ_EVERY = {"cuda": 10}


class TrainingCallback(Callback):
    """Does everything that happens between optimizer steps.

    Every rank runs it, but only the first writes files and reports. If the stage's folder holds a
    checkpoint, the constructor moves the module and the data module to that checkpoint's step.
    """

    def __init__(
        self,
        module: DraftModule,
        trainer_settings: TrainerSettings,
        context: Context,
        measured_tokens: int,
        draft_tokens: int,
    ) -> None:
        self.module = module
        self.data_module = module.data_module
        self.trainer_settings = trainer_settings
        self.context = context
        self.measured_tokens = measured_tokens  # how much of each reply an engine will measure
        self.draft_tokens = draft_tokens  # and how many it will draft in a step
        self.is_first_rank = self.data_module.rank.is_first
        self.folder = context.folder / CHECKPOINTS
        self.best_file = self.folder / "best.safetensors"
        self.history: list[dict[str, Any]] = []  # every point of the curves: "step" and "values"
        self._stop_requested = False
        # The best draft may be newer than the checkpoint that we resume from. It still counts.
        self.best = checkpoints.read_progress(self.best_file) or {"score": 0.0, "step": 0}

        self._resume_from, damaged = checkpoints.latest_checkpoint(self.folder)
        progress = read_metadata(self._resume_from) if self._resume_from else None
        if progress:
            module.step = self.data_module.first_step = progress["step"]
            self.history = progress["history"]
            module.samples = progress["samples"]
            module.skipped_samples = progress["skipped"]
        if self.is_first_rank:
            for path in damaged:
                context.note(f"{path.name} is damaged, and is passed over.")
            if self._resume_from:
                context.note(f"Resuming from step {module.step} of {self.data_module.steps}.")
            context.restore_history(self.history)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.context.check_inputs()  # now that the target and the first weights have been read
        if self._resume_from:
            draft = self.module.distillation.draft
            checkpoints.restore_optimizer(self._resume_from, draft, trainer.optimizers[0])
        # Lightning puts the earlier handlers back when training ends.
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, self._request_stop)
        self._saved_at = self._validated_at = time.monotonic()
        self.meter = ThroughputMeter(self.module)

    def _request_stop(self, *_: Any) -> None:
        self._stop_requested = True

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # Lightning calls this after every micro-batch. Only a step's last updates the weights.
        if (batch_idx + 1) % self.data_module.passes == 0:
            self._after_step(trainer)

    def _after_step(self, trainer: Trainer) -> None:
        step, last_step = self.module.step, self.data_module.steps
        should_log = step in (1, last_step) or _is_due(step, self.trainer_settings.log_every)
        should_validate = (
            step == last_step
            or step in self.data_module.epoch_ends
            or _is_due(step, self.module.settings.validate_every)
        )
        should_save = should_validate or _is_due(step, self.trainer_settings.checkpoint_steps)
        is_halfway = step == self.data_module.halfway_step
        should_read = _is_due(step, _READ_EVERY.get(self.module.device.type, 1))
        if not (should_log or should_save or should_read or is_halfway):
            return  # everything below waits for the device

        metrics = self.module.read_steps()
        self._check_skipped()
        stop, save_by_clock, validate_by_clock = self._vote()
        values = metrics | self.meter.read() if should_log else {}
        if self.is_first_rank:
            label = f"loss {metrics['loss']:.3f}{self.meter.summary}"
            self.context.progress(label, step, last_step)

        paused_at = time.monotonic()
        if should_validate or validate_by_clock or is_halfway:
            values |= self._validate(may_be_best=should_validate)
        if self.is_first_rank and validate_by_clock and "val_acceptance_length" in values:
            score = values["val_acceptance_length"]
            self.context.note(f"Step {step}: validation acceptance length {score:.2f}.")
        if values:
            self.history.append({"step": step, "values": values})
            if self.is_first_rank:
                self.context.log(step, values)
        if should_save or save_by_clock or stop:
            self._checkpoint(trainer)
        # Validating and saving are left out of the speed. They still count toward the time left.
        self.meter.start_time += time.monotonic() - paused_at
        if stop:
            if self.is_first_rank:
                self.context.note(f"Saved a checkpoint at step {step}.")
            trainer.strategy.barrier()
            raise Interrupted

    def _vote(self) -> list[bool]:
        """Return whether any rank asks to stop, to save and to validate.

        Clocks and signals differ between ranks, which must act as one.
        """
        now, settings = time.monotonic(), self.trainer_settings
        save = now - self._saved_at > 60 * settings.checkpoint_minutes
        validate = now - self._validated_at > 60 * (settings.validate_minutes or math.inf)
        votes = torch.tensor([self._stop_requested, save, validate]).float()
        return [count > 0 for count in summed(to_device(votes, self.module.device)).tolist()]

    def _check_skipped(self) -> None:
        """Stop the run if too many samples had hidden states that are not finite."""
        step, skipped = self.module.step, self.module.skipped_samples
        seen = self.module.samples + skipped
        epochs_begun = 1 + sum(end < step for end in self.data_module.epoch_ends)
        tolerated = max(_MAX_SKIPPED_PER_EPOCH * epochs_begun, _MAX_SKIPPED_SHARE * seen)
        trained_on_nothing = step == self.data_module.steps and not self.module.samples
        if skipped > tolerated or trained_on_nothing:
            raise UserError(
                f"{skipped} of {seen} samples have NaN or infinite hidden states. The target "
                "probably overflows: set target.dtype to bfloat16 or float32."
            )

    def _validate(self, may_be_best: bool) -> dict[str, float]:
        """Score the draft on the validation split, and save it if it is the best so far.

        `may_be_best` is false when the clock asked for the validation, so that the machine's speed
        cannot change which draft a run ends with.
        """
        loss, predictions = predict(
            self.module.distillation,
            self.data_module.in_order("validation"),
            depth=self.draft_tokens,
            measured_tokens=self.measured_tokens,
            bf16=self.module.bf16,
        )
        self._validated_at = time.monotonic()
        score = greedy_length([row.runs for row in predictions], self.draft_tokens)
        # Without validation rows all the scores are equal, and the latest draft wins.
        if may_be_best and score >= self.best["score"]:
            self.best = {"score": score, "step": self.module.step}
            draft = self.module.distillation.draft
            tensors = checkpoints.gather_state(draft, optimizer=None, keep=self.is_first_rank)
            if self.is_first_rank:
                checkpoints.save_state(self.best_file, tensors, self.best)
        return {"val_loss": loss, "val_acceptance_length": score} if predictions else {}

    def _checkpoint(self, trainer: Trainer) -> None:
        draft = self.module.distillation.draft
        tensors = checkpoints.gather_state(draft, trainer.optimizers[0], keep=self.is_first_rank)
        if self.is_first_rank:
            progress = {
                "step": self.module.step,
                "history": self.history,
                "samples": self.module.samples,
                "skipped": self.module.skipped_samples,
            }
            checkpoints.save_checkpoint(self.folder, tensors, progress)
        self._saved_at = time.monotonic()

    def best_weights(self) -> Path:
        """Return the file with the best weights, or the last checkpoint if that file is lost."""
        if checkpoints.read_progress(self.best_file):
            return self.best_file
        latest, _ = checkpoints.latest_checkpoint(self.folder)
        assert latest
        self.best = {"score": None, "step": self.module.step}
        return latest


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


class ThroughputMeter:
    """Measures training in intervals: each call of `read` covers the steps since the last one."""

    def __init__(self, module: DraftModule) -> None:
        self._module = module
        self._first_reading: tuple[int, float] | None = None  # its step and its time
        self.summary = ""  # of the last reading, for the progress bar
        self._start_interval()

    def _start_interval(self) -> None:
        self.start_time = time.monotonic()
        self._start_step, self._start_tokens = self._module.step, self._module.tokens
        self._waited_at_start = self._module.data_module.waited_seconds

    def read(self) -> dict[str, float]:
        """End the current interval, and return its metrics."""
        now, step, data_module = time.monotonic(), self._module.step, self._module.data_module
        steps, seconds = step - self._start_step, now - self.start_time
        if self._first_reading:
            # The steps before the first reading include compiling, so they are left out.
            first_step, first_time = self._first_reading
            seconds_per_step = (now - first_time) / (step - first_step)
        else:
            seconds_per_step = seconds / steps
            self._first_reading = (step, now)
        values = {
            "tokens_per_second": (self._module.tokens - self._start_tokens) / seconds,
            "states_wait_seconds": (data_module.waited_seconds - self._waited_at_start) / steps,
            "peak_memory_gb": _peak_memory_bytes(data_module.rank.device) / 1e9,
            "seconds_left": seconds_per_step * (data_module.steps - step),
        }
        self._start_interval()
        time_left = timedelta(seconds=round(values["seconds_left"]))
        self.summary = f", {values['tokens_per_second']:.0f} tokens/s, {time_left} left"
        return values


def _peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024  # macOS counts in bytes, and Linux in KiB
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
