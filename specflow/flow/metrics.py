"""Define `Result`, the typed form of a stage's metrics."""

from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any, Self

Metrics = dict[str, Any]  # a result as manifests and `results.json` have it
Facts = list[tuple[str, str]]  # (label, text)


class _Absent:
    def __bool__(self) -> bool:
        return False


# The default of a metric that only some results have. It is not stored, whereas None is, as null.
ABSENT: Any = _Absent()


@dataclass(kw_only=True)
class Result:
    """What a stage returns. A subclass has a field for each metric, and puts them into words.

    This class itself stands for a user's stage, which may return a dict of anything.
    """

    warnings: list[str] = ABSENT
    other: Metrics = field(default_factory=dict)  # the metrics that have no field

    @classmethod
    def from_metrics(cls, metrics: Metrics) -> Self:
        names = {entry.name for entry in fields(cls)} - {"other"}
        known = {name: value for name, value in metrics.items() if name in names}
        return cls(**known, other={name: metrics[name] for name in metrics if name not in names})

    def metrics(self) -> Metrics:
        values = {name: value for name, value in vars(self).items() if value is not ABSENT}
        other = values.pop("other")
        return values | other

    @classmethod
    def kind(cls) -> str:
        """What `read_result` finds the class by, such as "train" for `TrainResult`."""
        return cls.__name__.removesuffix("Result").lower()

    def summary(self) -> str:
        """The result in one line."""
        names = [name for name in self.other if name != "serve_command"]
        return ", ".join(f"{name} {_abbreviate(self.other[name])}" for name in names[:4])

    def conditions(self) -> str:
        """How the `facts` were measured."""
        return ""

    def facts(self) -> Facts:
        """The figures that the terminal and the report show below the summary."""
        return []


def read_result(kind: str | None, metrics: Metrics) -> Result:
    """Give stored metrics their class. Those that lack one of its fields get a plain `Result`."""
    for result_class in Result.__subclasses__():
        if result_class.kind() == kind:
            with suppress(TypeError):
                return result_class.from_metrics(metrics)
    result = Result.from_metrics(metrics)
    if not isinstance(result.warnings, list):  # a user's stage may mean anything by that name
        result.warnings = ABSENT
    return result


def _abbreviate(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_abbreviate, value[:8]))
    return f"{value:.4g}" if isinstance(value, float) else str(value)[:40]
