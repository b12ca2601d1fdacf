"""The interface to an experiment tracker, and the one that writes a CSV file."""

import csv
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from specflow.base.settings import Plugin
from specflow.flow.results import Results, numbers
from specflow.flow.runner import Observer
from specflow.flow.stage import Event


@dataclass
class Job:
    folder: Path
    results: Results
    config: dict[str, Any] = field(default_factory=dict)  # resolved
    sweep: Path | None = None  # its folder
    parallel: bool = False  # whether other jobs share this machine and terminal


class Logger(Plugin):
    @abstractmethod
    def open(self, job: Job) -> AbstractContextManager[Observer]:
        """Something to tell every event of every stage of one job."""


class Csv(Logger):
    """Writes `metrics.csv`: curves with their steps, and results without."""

    @contextmanager
    def open(self, job: Job) -> Iterator[Observer]:
        def write(rows: list[list[object]]) -> None:
            path = job.folder / "metrics.csv"
            with suppress(OSError), path.open("a", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows(rows)

        # A name starts with its stage's, which cannot start a spreadsheet's formula.
        def observe(stage: str, event: Event) -> None:
            if event["kind"] == "curve":
                write(
                    [
                        [name, event["step"], x]
                        for name, x in numbers(event["values"], stage).items()
                    ]
                )
            elif event["kind"] == "finish":
                write(
                    [[name, "", x] for name, x in numbers(event["result"].metrics, stage).items()]
                )

        write([["name", "step", "value"]])
        yield observe
