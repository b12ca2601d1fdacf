"""`results.json`, and the figure that a job is ranked by."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError, suggest
from specflow.base.files import read_json, write_json
from specflow.flow.runner import StageResult

FORMAT = 1
FILE = "results.json"
# With no objective set, the first of these that the job has.
DEFAULT_OBJECTIVES = ("evaluate.acceptance_length", "tune.speedup", "train.acceptance_length")


@dataclass
class Results:
    # Until the job ends; so a job that is killed leaves this behind.
    status: str = "failed"
    error: str | None = "The job did not finish. Run the same command again to go on."
    invocation: str = ""  # the same for the jobs of one sweep
    overrides: list[str] = field(default_factory=list)
    objective: dict[str, Any] | None = None  # name, goal and value
    versions: dict[str, str] = field(default_factory=dict)  # of specflow and its main libraries
    warnings: list[str] = field(default_factory=list)  # those known before any stage ran
    stages: dict[str, StageResult] = field(default_factory=dict)

    def save(self, folder: Path) -> None:
        with suppress(OSError):  # on a full disk, the terminal still has the error
            write_json(folder / FILE, {"format": FORMAT, **asdict(self)})

    @classmethod
    def load(cls, folder: Path) -> "Results":
        values = read_json(folder / FILE)
        del values["format"]
        stages = {name: StageResult(**stage) for name, stage in values.pop("stages").items()}
        return cls(**values, stages=stages)

    def metric(self, name: str) -> float | None:
        """A number by its dotted name, such as `evaluate.acceptance_by_position.0`."""
        stage, _, path = name.partition(".")
        return self._numbers(stage).get(path)

    def _numbers(self, stage: str) -> dict[str, float]:
        metrics = self.stages[stage].metrics if stage in self.stages else {}
        return {name[1:]: value for name, value in numbers(metrics, "", ".").items()}

    def set_objective(self, name: str | None, goal: str) -> None:
        for candidate in [name] if name else DEFAULT_OBJECTIVES:
            if (value := self.metric(candidate)) is not None:
                self.objective = {"name": candidate, "goal": goal, "value": value}
                return
        if name:
            stage = name.partition(".")[0]
            known = [f"{stage}.{metric}" for metric in self._numbers(stage)]
            raise UserError(f"objective: the job has no number '{name}'. {suggest(name, known)}")

    def serve_command(self) -> str | None:
        """The last stage's, which knows the most about how to serve the draft."""
        commands = [s.metrics for s in self.stages.values() if "serve_command" in s.metrics]
        return commands[-1]["serve_command"] if commands else None


def numbers(values: Any, prefix: str, separator: str = "/") -> dict[str, float]:
    """The numbers in nested metrics, named by their paths."""
    if isinstance(values, dict | list):
        items = values.items() if isinstance(values, dict) else enumerate(values)
        nested = (numbers(value, f"{prefix}{separator}{name}", separator) for name, value in items)
        return {name: value for part in nested for name, value in part.items()}
    return {prefix: values} if isinstance(values, int | float) else {}
