"""The curves that show how fast a run goes, and what it needs."""

import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch

from specflow.training.data_module import DraftDataModule


class ThroughputMeter:
    """Each reading covers the steps since the last one."""

    def __init__(self, data_module: DraftDataModule, step: int) -> None:
        self._feed = data_module
        self._step, self._time, self._waited, self._tokens = (
            step,
            time.monotonic(),
            data_module.waited,
            0,
        )
        self._steady_from: tuple[int, float] | None = None  # a step, and when it ended
        self.gist = ""  # of the last reading, for the progress bar

    def count(self, supervised_tokens: int) -> None:
        self._tokens += supervised_tokens

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Validating and saving count toward the time left, and not toward the speed."""
        started = time.monotonic()
        yield
        self._time += time.monotonic() - started

    def read(self, step: int) -> dict[str, float]:
        now = time.monotonic()
        steps, seconds = step - self._step, now - self._time
        if self._steady_from:
            seconds_per_step = (now - self._steady_from[1]) / (step - self._steady_from[0])
        else:  # the first steps also compile, so later readings leave them out
            seconds_per_step, self._steady_from = seconds / steps, (step, now)
        values = {
            "tokens_per_second": self._tokens / seconds,
            "states_wait_seconds": (self._feed.waited - self._waited) / steps,
            "peak_memory_gb": _peak_memory(self._feed.rank.device) / 1e9,
            "seconds_left": seconds_per_step * (self._feed.steps - step),
        }
        self._step, self._time, self._waited, self._tokens = step, now, self._feed.waited, 0
        left = timedelta(seconds=round(values["seconds_left"]))
        self.gist = f", {values['tokens_per_second']:.0f} tokens/s, {left} left"
        return values


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
