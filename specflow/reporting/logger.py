"""The interface to an experiment tracker, and the one that writes a CSV file."""

import csv
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from specflow.base.settings import Plugin
from specflow.flow.results import Job, flatten_numbers
from specflow.flow.runner import Observer
from specflow.flow.stage import Event


class Logger(Plugin):
    """The `logger` settings. A subclass sends a job's events to one experiment tracker."""

    @abstractmethod
    def open(self, job: Job) -> AbstractContextManager[Observer]:
        """A context that lasts for one job, and gives the function to call with each event."""


class Csv(Logger):
    """Writes `metrics.csv`: curves with their steps, and results without."""

    @contextmanager
    def open(self, job: Job) -> Iterator[Observer]:
        def append(rows: list[list[object]]) -> None:
            path = job.folder / "metrics.csv"
            with suppress(OSError), path.open("a", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows(rows)

        def observe(stage: str, event: Event) -> None:
            if event["kind"] == "curve":
                step, values = event["step"], event["values"]
            elif event["kind"] == "finish":
                step, values = "", event["result"].metrics
            else:
                return
            # Each name starts with its stage's, so no spreadsheet takes it for a formula.
            append([[name, step, value] for name, value in flatten_numbers(values, stage).items()])

        append([["name", "step", "value"]])
        yield observe
