"""Define `Result`, the typed form of a stage's metrics."""

import shlex
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, Self

Metrics = dict[str, Any]  # a result as manifests and `results.json` have it
Facts = list[tuple[str, str]]  # (label, text)


class _Absent:
    def __bool__(self) -> bool:
        return False


# The default of a metric that only some results have. It is not stored, whereas None is, as null.
ABSENT: Any = _Absent()
_CLASSES: dict[str, type["Result"]] = {}  # by kind


@dataclass(kw_only=True)
class Result:
    """What a stage returns. A subclass has a field for each metric, and puts them into words.

    This class itself stands for a user's stage, which may return a dict of anything.
    """

    kind: ClassVar[str] = ""  # stored beside the metrics, so that `read_result` finds the class

    warnings: list[str] = ABSENT
    other: Metrics = field(default_factory=dict)  # the metrics that have no field

    def __init_subclass__(cls) -> None:
        cls.kind = cls.__name__.removesuffix("Result").lower()
        _CLASSES[cls.kind] = cls

    @classmethod
    def from_metrics(cls, metrics: Metrics) -> Self:
        names = {entry.name for entry in fields(cls)} - {"other"}
        known = {name: value for name, value in metrics.items() if name in names}
        return cls(**known, other={name: metrics[name] for name in metrics if name not in names})

    def metrics(self) -> Metrics:
        values = {name: value for name, value in vars(self).items() if value is not ABSENT}
        other = values.pop("other")
        return values | other

    def summary(self) -> str:
        """The result in one line."""
        first = list(self.other.items())[:4]
        return ", ".join(f"{name} {_abbreviate(value)}" for name, value in first)

    def conditions(self) -> str:
        """How the `facts` were measured."""
        return ""

    def facts(self) -> Facts:
        """The figures that the terminal and the report show below the summary."""
        return []


def read_result(kind: str, metrics: Metrics) -> Result:
    """Give stored metrics their class. Those that lack one of its fields get a plain `Result`."""
    with suppress(KeyError, TypeError):
        return _CLASSES[kind].from_metrics(metrics)
    result = Result.from_metrics(metrics)
    if not isinstance(result.warnings, list):  # a user's stage may mean anything by that name
        result.warnings = ABSENT
    return result


def stored_result(folder: Path, manifest: dict[str, Any]) -> Result:
    """An artifact's result. If its manifest names no kind, that is the kind of its stage."""
    return read_result(manifest.get("result", folder.parent.name), manifest.get("metrics", {}))


def with_quoted_commands(metrics: Metrics) -> Metrics:
    """A metric named `..._command` is stored as a list of arguments, and shown as one line."""
    return metrics | {
        name: shlex.join(map(str, value))
        for name, value in metrics.items()
        if name.endswith("_command") and isinstance(value, list)
    }


def _abbreviate(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_abbreviate, value[:8]))
    return f"{value:.4g}" if isinstance(value, float) else str(value)[:40]
