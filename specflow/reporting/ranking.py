"""A sweep's jobs, ranked by their objective."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specflow.flow.results import FILE, Results

_ALSO_SHOWN = {"predicted": "train.acceptance_length", "speed-up": "evaluate.speedup"}


@dataclass
class RankedJob:
    job: str  # its folder, within the sweep's
    results: Results
    settings: dict[str, str]  # only those that varied

    @property
    def score(self) -> float | None:
        objective = self.results.objective
        return objective["value"] if objective and self.results.status == "ok" else None

    @property
    def label(self) -> str:
        return " ".join(f"{key}={shorten(value)}" for key, value in self.settings.items())


@dataclass
class Ranking:
    entries: list[RankedJob]  # the best first, failed jobs last

    @property
    def winner(self) -> RankedJob | None:
        return next((entry for entry in self.entries if entry.score is not None), None)

    @property
    def objective(self) -> str:
        objective = self.winner.results.objective if self.winner else None
        return objective["name"] if objective else "objective"

    @property
    def failed(self) -> list[RankedJob]:
        return [entry for entry in self.entries if entry.results.status != "ok"]

    def table(self) -> tuple[list[str], list[list[str]]]:
        extra = {
            title: name
            for title, name in _ALSO_SHOWN.items()
            if name != self.objective and any(e.results.metric(name) for e in self.entries)
        }
        rows = [
            [
                "" if entry.score is None else str(rank),
                entry.job,
                *map(shorten, entry.settings.values()),
                _number(entry.score) if entry.results.status == "ok" else "failed",
                *(_number(entry.results.metric(name)) for name in extra.values()),
            ]
            for rank, entry in enumerate(self.entries, 1)
        ]
        return ["rank", "job", *self.entries[0].settings, self.objective, *extra], rows

    def as_json(self) -> dict[str, Any]:
        jobs = [
            {"job": e.job, "status": e.results.status, "settings": e.settings, "objective": e.score}
            for e in self.entries
        ]
        command = self.winner.results.serve_command() if self.winner else None
        return {"format": 1, "objective": self.objective, "serve_command": command, "jobs": jobs}


def rank(sweep: Path, invocation: str) -> Ranking:
    """The jobs that this invocation ran; its folder may also hold those of an earlier one."""
    jobs: dict[str, Results] = {}
    for path in sweep.rglob(FILE):
        with suppress(ValueError, TypeError, KeyError):  # some other program's file
            if (results := Results.load(path.parent)).invocation == invocation:
                jobs[str(path.parent.relative_to(sweep))] = results
    settings = {job: dict(map(_split, results.overrides)) for job, results in jobs.items()}
    keys = dict.fromkeys(key for own in settings.values() for key in own)
    varied = [key for key in keys if len({own.get(key) for own in settings.values()}) > 1]
    entries = [
        RankedJob(job, results, {key: settings[job].get(key, "") for key in varied})
        for job, results in jobs.items()
    ]
    return Ranking(sorted(entries, key=_order))


def _order(entry: RankedJob) -> tuple[Any, ...]:
    goal = (entry.results.objective or {}).get("goal")
    score = (entry.score or 0) * (1 if goal == "minimize" else -1)
    return entry.results.status != "ok", entry.score is None, score, len(entry.job), entry.job


def _split(override: str) -> tuple[str, str]:
    key, _, value = override.partition("=")
    return key.lstrip("+~"), value


def shorten(value: str) -> str:
    """A sampled float has 17 digits; `ranking.json` keeps them."""
    with suppress(ValueError):
        if "." in value:
            return f"{float(value):.4g}"
    return value


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"
