"""Read and write `results.json`, and find the objective by which a job is ranked."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from specflow.base.errors import UserError, suggest
from specflow.base.files import digest, read_json, write_json
from specflow.base.quotes import shown
from specflow.flow.forcing import Forcer
from specflow.flow.metrics import Metrics, Result, read_result

FORMAT = 1
FILE = "results.json"
REJECTED_STATUS = 3  # to exit with if a draft is rejected; 1 is an error, and 2 a faulty flag


@dataclass
class StageResult:
    """One stage's entry in `results.json`."""

    status: Literal["ran", "cached", "failed", "skipped"] = "skipped"
    key: str | None = None
    path: str | None = None
    seconds: float = 0.0
    metrics: Metrics = field(default_factory=dict)
    needs: list[str] = field(default_factory=list)
    error: str | None = None
    kind: str = ""  # of its result; empty for a stage that has no class for that

    @property
    def result(self) -> Result:
        return read_result(self.kind, self.metrics)


@dataclass
class Results:
    """The outcome of one job, field for field as `results.json` has it."""

    # These two defaults are saved as the job starts, so a job that is killed leaves them behind.
    status: str = "failed"
    error: str | None = "The job did not finish. Run the same command again to go on."
    rejected: bool = False  # it failed only because a stage, such as a gate, rejected the draft
    invocation: str = ""  # the same for the jobs of one sweep
    overrides: list[str] = field(default_factory=list)
    objective: dict[str, Any] | None = None  # name, goal and value
    versions: dict[str, str] = field(default_factory=dict)  # of specflow and its main libraries
    warnings: list[str] = field(default_factory=list)  # those that are in no stage's metrics
    stages: dict[str, StageResult] = field(default_factory=dict)

    def save(self, folder: Path) -> None:
        with suppress(OSError):  # on a full disk, the terminal still has the error
            write_json(folder / FILE, {"format": FORMAT, **shown(asdict(self))})

    @classmethod
    def load(cls, folder: Path) -> "Results":
        values = read_json(folder / FILE)
        del values["format"]
        stages = {name: StageResult(**stage) for name, stage in values.pop("stages").items()}
        return cls(**values, stages=stages)

    def metric(self, name: str) -> float | None:
        """Look up a number by its dotted name, such as `evaluate.acceptance_by_position.0`."""
        stage, _, path = name.partition(".")
        return self._numbers(stage).get(path)

    def _numbers(self, stage: str) -> dict[str, float]:
        metrics = self.stages[stage].metrics if stage in self.stages else {}
        by_path = flatten_numbers(metrics, prefix="", separator=".")
        return {path.removeprefix("."): value for path, value in by_path.items()}

    def set_objective(self, name: str | None, goal: str, defaults: Sequence[str]) -> None:
        """Record the objective's value. It is an error to lack one that the user has named."""
        for candidate in [name] if name else defaults:
            if (value := self.metric(candidate)) is not None:
                self.objective = {"name": candidate, "goal": goal, "value": value}
                return
        if name:
            stage, _, metric = name.partition(".")
            hint = suggest(metric, self._numbers(stage), prefix=f"{stage}.")
            raise UserError(f"objective: the job has no number '{name}'. {hint}")


@dataclass
class Job:
    """One run of a pipeline, alone or in a sweep."""

    folder: Path
    results: Results  # filled in as the stages finish
    config: dict[str, Any] = field(default_factory=dict)  # Hydra's, resolved
    sweep: Path | None = None  # the sweep's folder, if the job is part of one
    parallel: bool = False  # whether other jobs share this machine and terminal
    is_nested: bool = False  # a stage runs it, and decides what is served
    rejections: dict[str, str] = field(default_factory=dict)  # see `Stage.rejection`
    with_samples: bool = False  # whether its report may show prompts and replies

    @property
    def forcer(self) -> Forcer:
        """It is named by its overrides, so that it is the same job with `force=` and without."""
        overrides = self.results.overrides
        words = [word for word in overrides if not word.lstrip("+").startswith("force=")]
        return Forcer(self.results.invocation, digest(sorted(words)))


def flatten_numbers(values: Any, prefix: str, separator: str = "/") -> dict[str, float]:
    """Flatten nested metrics to their numbers: `{"a": [5]}` gives `{"PREFIX/a/0": 5}`."""
    if not isinstance(values, dict | list):
        return {prefix: values} if isinstance(values, int | float) else {}
    items = values.items() if isinstance(values, dict) else enumerate(values)
    flat: dict[str, float] = {}
    for name, value in items:
        flat |= flatten_numbers(value, f"{prefix}{separator}{name}", separator)
    return flat
