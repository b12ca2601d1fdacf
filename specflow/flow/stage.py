"""What a stage is, and what it is given when it runs."""

import time
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from specflow.base.files import json_line, read_json, read_jsonl, write_jsonl
from specflow.base.settings import Plugin
from specflow.flow.nodes import Node
from specflow.flow.store import MANIFEST

Metrics = dict[str, Any]
Event = dict[str, Any]  # has a "kind"
HISTORY = "history.jsonl"


class Stage(Plugin):
    """A function of its settings (the fields of the subclass) and its inputs."""

    version: ClassVar[int] = 1  # raise it when the same settings come to give another result
    inputs: ClassVar[tuple[str, ...]] = ()  # what `needs` must provide
    isolated: ClassVar[bool] = True  # run in a child process
    resumable: ClassVar[bool] = False  # keep the folder of an unfinished attempt
    distributed: ClassVar[bool] = False  # run on every node of the job

    def uses(self, role: str) -> bool:
        """Whether these settings call for the input that the pipeline offers as `role`."""
        return True

    def check(self, store: Path) -> None:
        """Raise `UserError` if the stage cannot succeed. Runs before any stage does."""

    def cautions(self) -> list[str]:
        """What the user should know before this stage runs, though it stops nothing."""
        return []

    def outdated_because(self, manifest: dict[str, Any]) -> str | None:
        """Why a stored result is suspect, if a fault has been mended since it was made."""
        return None

    @abstractmethod
    def run(self, context: "Context") -> Metrics | None:
        """Write the artifact into `context.folder`, and return its metrics."""


@dataclass
class Context:
    """A running stage's inputs, its output folder and its line to the user."""

    folder: Path
    inputs: dict[str, Path]
    store: Path
    stamp: str
    emit: Callable[[Event], None]
    job_file: Path | None = None
    is_worker: bool = False
    node: Node = field(default_factory=Node)
    _last_progress: float = field(default=0.0, init=False)

    @property
    def destination(self) -> Path:
        """Where `folder` will be once the stage has finished."""
        return self.folder.with_suffix("")

    def metrics_of(self, role: str) -> Metrics:
        """The metrics that an input's stage returned."""
        return dict(read_json(self.inputs[role] / MANIFEST)["metrics"])

    def note(self, text: str) -> None:
        """Tell the user something."""
        self.emit({"kind": "note", "text": text})

    def progress(self, label: str, done: int, total: int | None = None) -> None:
        """Move the stage's progress bar."""
        now = time.monotonic()
        if done in (0, total) or now - self._last_progress > 0.2:
            self._last_progress = now
            self.emit({"kind": "progress", "label": label, "done": done, "total": total})

    def log(self, step: int, values: dict[str, float]) -> None:
        """Add a point to the stage's curves, which are stored with its artifact."""
        with (self.folder / HISTORY).open("a", encoding="utf-8") as file:
            file.write(json_line({"step": step, "values": values}))
        self.emit({"kind": "curve", "step": step, "values": values})

    def restore_history(self, points: list[dict[str, Any]]) -> None:
        """Replace the curves with those that a resumed attempt starts from."""
        write_jsonl(self.folder / HISTORY, points)
        for point in points:
            self.emit({"kind": "curve", **point})


def read_history(folder: Path) -> list[dict[str, Any]]:
    path = folder / HISTORY
    return list(read_jsonl(path)) if path.exists() else []
