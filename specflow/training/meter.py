"""Measure a training run's speed, peak memory and time left, for its curves and progress bar."""

import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch

from specflow.training.data_module import DraftDataModule


class ThroughputMeter:
    """Measures training in intervals: each call of `read` covers the steps since the last one."""

    def __init__(self, data_module: DraftDataModule, step: int) -> None:
        self._data_module = data_module
        self._first_reading: tuple[int, float] | None = None  # its step and its time
        self.summary = ""  # of the last reading, for the progress bar
        self._start_interval(step, time.monotonic())

    def _start_interval(self, step: int, now: float) -> None:
        self._start_step = step
        self._start_time = now
        self._waited_at_start = self._data_module.waited_seconds
        self._tokens = 0

    def count(self, supervised_tokens: int) -> None:
        """Add a step's tokens to the current interval."""
        self._tokens += supervised_tokens

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave validating and saving out of the speed. They still count toward the time left."""
        paused_at = time.monotonic()
        yield
        self._start_time += time.monotonic() - paused_at

    def read(self, step: int) -> dict[str, float]:
        """End the current interval at `step`, and return its metrics."""
        now, data_module = time.monotonic(), self._data_module
        steps, seconds = step - self._start_step, now - self._start_time
        if self._first_reading:
            # The steps before the first reading include compiling, so they are left out.
            first_step, first_time = self._first_reading
            seconds_per_step = (now - first_time) / (step - first_step)
        else:
            seconds_per_step = seconds / steps
            self._first_reading = (step, now)
        values = {
            "tokens_per_second": self._tokens / seconds,
            "states_wait_seconds": (data_module.waited_seconds - self._waited_at_start) / steps,
            "peak_memory_gb": _peak_memory_bytes(data_module.rank.device) / 1e9,
            "seconds_left": seconds_per_step * (data_module.steps - step),
        }
        self._start_interval(step, now)
        time_left = timedelta(seconds=round(values["seconds_left"]))
        self.summary = f", {values['tokens_per_second']:.0f} tokens/s, {time_left} left"
        return values


def _peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024  # macOS counts in bytes, and Linux in KiB
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
