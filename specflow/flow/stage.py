"""Define `Stage`, the base class of a pipeline's steps, and the `Context` that it runs with."""

import json
import time
from abc import abstractmethod
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

from specflow.base.checksums import changed_files
from specflow.base.errors import UserError
from specflow.base.files import digest, json_line, write_jsonl
from specflow.base.settings import Plugin
from specflow.flow.manifest import read_manifest, read_metrics
from specflow.flow.metrics import Metrics, Result, stored_result, with_quoted_commands
from specflow.flow.nodes import Node

# What a stage reports to the terminal and the logger. Its "kind" is "start", "note", "progress",
# "curve" or "finish".
Event = dict[str, Any]
HISTORY = "history.jsonl"  # the stage's curves, in its artifact
_SECONDS_BETWEEN_PROGRESS = 0.2


class Stage(Plugin):
    """One step of a pipeline, whose result depends only on its settings and its inputs.

    The settings are the fields of the subclass. The result is a folder, which the store keeps under
    a key made from both, so that it is never computed twice.
    """

    version: ClassVar[int] = 1  # raise it when the same settings come to give another result
    inputs: ClassVar[tuple[str, ...]] = ()  # the roles that the pipeline's `needs` must provide
    result_type: ClassVar[type[Result]] = Result  # what its stored metrics are read as
    isolated: ClassVar[bool] = True  # run in a child process
    resumable: ClassVar[bool] = False  # keep the folder of an unfinished attempt
    distributed: ClassVar[bool] = False  # run on every node of the job
    is_product: ClassVar[bool] = False  # a run must end with it stored, even if no stage reads it
    disposable_entries: ClassVar[tuple[str, ...]] = ()  # of its folder, which only serve to resume

    def uses(self, role: str) -> bool:
        """Return whether these settings call for the input that the pipeline offers as `role`."""
        return True

    def resolve(self) -> Self:
        """Settings that have a method `for_stage` then settle what depends on the other ones."""
        stage = super().resolve()
        parts = {name: value for name, value in stage if hasattr(value, "for_stage")}
        settled = {name: part.for_stage(stage) for name, part in parts.items()}
        return stage.model_copy(update=settled)

    def materialise(self, store: Path, claims: ExitStack, note: Callable[[str], None]) -> Self:
        """Return a copy in which each setting that has this method is what the method returns.

        A LoRA target builds its merged model in `store` that way, just before the stage runs.
        """
        parts = {name: value for name, value in self if hasattr(value, "materialise")}
        built = {name: part.materialise(store, claims, note) for name, part in parts.items()}
        return self.model_copy(update=built)

    def check(self, store: Path) -> None:
        """Raise `UserError` if the stage cannot succeed. Runs before any stage does."""

    def check_cached(self, folder: Path, metrics: Metrics) -> None:
        """Raise `UserError` if a cached result breaks a limit that is not part of its key."""

    def cautions(self) -> list[str]:
        """Return warnings to show before this stage runs. They stop nothing."""
        return []

    def rejection(self, metrics: Metrics) -> str | None:
        """Return why the run must not go on from this result, which is stored all the same.

        The stages that need this one are skipped, and the run exits with status 3.
        """
        return None

    @abstractmethod
    def run(self, context: "Context") -> Result | Metrics | None:
        """Write the artifact into `context.folder`, and return its result or a dict of metrics."""


@dataclass
class Context:
    """What a running stage is given: its inputs, its output folder, and ways to report progress."""

    folder: Path  # to write into
    inputs: dict[str, Path]  # each input's folder, by role
    store: Path
    stamp: str  # empty, unless the stage is forced: then no shared folder's work may be reused
    emit: Callable[[Event], None]
    job_file: Path | None = None  # from which further processes of this stage are started
    is_worker: bool = False  # whether this is such a further process
    node: Node = field(default_factory=Node)
    # Raises if a file in the stage's key has changed. Call it before saving work to resume from.
    check_inputs: Callable[[], None] = lambda: None
    logs: Path | None = None  # its folder in the run's, if it runs in the run's own process
    _last_progress: float = field(default=0.0, init=False)

    @property
    def destination(self) -> Path:
        """Where `folder` will be once the stage has finished."""
        return self.folder.with_suffix("")

    def metrics_of(self, role: str) -> Metrics:
        """Return the metrics of the stage that made the input `role`, as results.json has them."""
        return with_quoted_commands(read_metrics(self.inputs[role]))

    def result_of(self, role: str) -> Result:
        return stored_result(self.inputs[role], read_manifest(self.inputs[role]) or {})

    def note(self, text: str, quote: str | None = None) -> None:
        """Tell the user something. A `quote` from their data is shown only where they allow it."""
        self.emit({"kind": "note", "text": text} | ({"quote": quote} if quote else {}))

    def progress(self, label: str, done: int, total: int | None = None) -> None:
        """Move the stage's progress bar."""
        now = time.monotonic()
        if done in (0, total) or now - self._last_progress > _SECONDS_BETWEEN_PROGRESS:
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


class InputsChanged(UserError):
    """Whatever the stage has written may be from other files than its key says."""


def check_identity(stage: Stage, expected_digest: str) -> None:
    if digest(stage.identity()) != expected_digest:
        raise InputsChanged("A file that this stage reads changed while it ran. Run again.")


def read_history(folder: Path) -> list[dict[str, Any]]:
    """Return the points that a stage gave to `Context.log`, or none if their file is damaged."""
    path, manifest = folder / HISTORY, read_manifest(folder) or {}
    others = {name.partition("/")[0] for name in manifest.get("files", {})} - {HISTORY}
    if changed_files(folder, manifest, skip=others):
        return []
    points = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError, KeyError, TypeError):
            point = json.loads(line)
            points.append({"step": point["step"], "values": dict(point["values"])})
    return points
