"""Rank a sweep's jobs by their objective."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specflow.base.intervals import (
    Interval,
    difference_interval,
    read_counts,
    speedup_with_range,
    with_interval,
)
from specflow.evaluation.gating import GateResult
from specflow.flow.results import FILE, Results
from specflow.flow.runner import StageResult
from specflow.reporting.figures import Table, serve_command

_EXTRA_COLUMNS = {"predicted": "train.acceptance_length", "speed-up": "evaluate.speedup"}
_TIMED_METRICS = ("speedup", "tokens_per_second", "baseline_tokens_per_second")
# The metrics that have error bars, each with the metric that holds them.
ERROR_BARS = {
    "acceptance_length": "acceptance_interval",
    "difference": "interval",
    "speedup": "speedup_range",
}


@dataclass
class RankedJob:
    """One job of a sweep, with what set it apart from the others."""

    job: str  # its folder, within the sweep's
    results: Results
    settings: dict[str, str]  # only those that varied
    rank: int | None = None  # shared with the jobs that it is tied with

    @property
    def score(self) -> float | None:
        """Its objective's value, unless it failed or has none."""
        objective = self.results.objective
        return objective["value"] if objective and self.results.status == "ok" else None

    @property
    def failure(self) -> str | None:
        """How it ended, if not well. An inconclusive draft is rejected, but may be as good."""
        if self.results.status == "ok":
            return None
        if not self.results.rejected:
            return "failed"
        gate = self.results.stages.get("gate", StageResult()).result
        is_open = isinstance(gate, GateResult) and gate.verdict == "inconclusive"
        return "inconclusive" if is_open else "rejected"

    @property
    def label(self) -> str:
        settings = " ".join(f"{key}={shorten(value)}" for key, value in self.settings.items())
        return f"{self.job}: {settings}"


@dataclass
class Ranking:
    """A sweep's outcome, for the terminal, the report and `ranking.json`."""

    entries: list[RankedJob]  # the best first, failed jobs last

    @property
    def winner(self) -> RankedJob | None:
        return next((entry for entry in self.entries if entry.score is not None), None)

    @property
    def objective(self) -> str:
        """The name of the metric that the jobs are ranked by."""
        objective = self.winner.results.objective if self.winner else None
        return objective["name"] if objective else "objective"

    @property
    def failed(self) -> list[RankedJob]:
        return [entry for entry in self.entries if entry.results.status != "ok"]

    def is_tied(self, entry: RankedJob) -> bool:
        return bool(entry.rank) and sum(other.rank == entry.rank for other in self.entries) > 1

    def has_earlier_timings(self, entry: RankedJob) -> bool:
        """Whether it was timed in another run, when the machine may have been faster or slower."""
        stages = [stage for other in self.entries for stage in other.results.stages.values()]
        computed_now = {stage.key for stage in stages if stage.status == "ran"}
        return any(
            entry.results.metric(f"{name}.speedup") and stage.key not in computed_now
            for name, stage in entry.results.stages.items()
        )

    def notes(self) -> list[str]:
        """Explain the signs that the table has, and what else could mislead."""
        notes = []
        stage, _, metric = self.objective.partition(".")
        lengths = {entry.results.metric(f"{stage}.num_draft_tokens") for entry in self.entries}
        if metric == "acceptance_length" and len(lengths - {None}) > 1:
            notes.append(
                "The jobs draft different numbers of tokens, and more tokens always give a higher "
                "acceptance length. Set eval.num_draft_tokens, or objective=evaluate.speedup."
            )
        if any(map(self.is_tied, self.entries)):
            notes.append("= Tied: chance could explain the gap to the first job of this rank.")
        if any(map(self.has_earlier_timings, self.entries)):
            notes.append(
                "* A cached timing from another run. To time all jobs together, add "
                "force=[evaluate], or force=[tune]."
            )
        return notes

    def _cell(self, entry: RankedJob, name: str) -> str:
        value, metric = entry.results.metric(name), name.partition(".")[2]
        if value is None:
            return ""
        bars, is_signed = error_bars(entry.results, name), metric == "difference"
        if metric == "speedup":
            text = speedup_with_range(value, bars) if bars else f"{value:.1f}x"
        else:
            text = with_interval(value, bars if name == self.objective else None, is_signed)
        return text + "*" * (metric in _TIMED_METRICS and self.has_earlier_timings(entry))

    def table(self) -> Table:
        extra_columns = {
            title: metric
            for title, metric in _EXTRA_COLUMNS.items()
            if metric != self.objective
            and any(entry.results.metric(metric) for entry in self.entries)
        }
        header = ["rank", "job", *self.entries[0].settings, self.objective, *extra_columns]
        rows = [
            [
                f"{entry.rank or ''}{'=' * self.is_tied(entry)}",
                entry.job,
                *map(shorten, entry.settings.values()),
                entry.failure or self._cell(entry, self.objective),
                *(self._cell(entry, metric) for metric in extra_columns.values()),
            ]
            for entry in self.entries
        ]
        return header, rows

    def as_json(self) -> dict[str, Any]:
        jobs = [
            {
                "job": entry.job,
                "status": entry.results.status,
                "settings": entry.settings,
                "objective": entry.score,
                "interval": error_bars(entry.results, self.objective),
                "rank": entry.rank,
                "tied": self.is_tied(entry),
                "timed_in_another_run": self.has_earlier_timings(entry),
            }
            for entry in self.entries
        ]
        command = serve_command(self.winner.results) if self.winner else None
        return {"format": 1, "objective": self.objective, "serve_command": command, "jobs": jobs}


def rank(sweep: Path, invocation: str) -> Ranking:
    """Rank the jobs that this invocation ran. The folder may also hold those of an earlier one."""
    jobs: dict[str, Results] = {}
    for path in sweep.rglob(FILE):
        with suppress(ValueError, TypeError, KeyError):  # some other program's file
            results = Results.load(path.parent)
            if results.invocation in (invocation, ""):  # a launcher may drop the environment
                jobs[str(path.parent.relative_to(sweep))] = results
    overrides: dict[str, dict[str, str]] = {job: {} for job in jobs}
    for job, results in jobs.items():
        for override in results.overrides:
            key, _, value = override.partition("=")
            overrides[job][key.lstrip("+~")] = value
    keys = dict.fromkeys(key for values in overrides.values() for key in values)
    varied = [key for key in keys if len({values.get(key) for values in overrides.values()}) > 1]
    entries = [
        RankedJob(job, results, settings={key: overrides[job].get(key, "") for key in varied})
        for job, results in jobs.items()
    ]
    ranking = Ranking(sorted(entries, key=_sort_key))

    # A job gets the rank of the one above it, if it is tied with the first job of that rank.
    leader = None
    for position, entry in enumerate(ranking.entries, 1):
        if entry.score is None:
            break
        if leader and are_tied(leader.results, entry.results, ranking.objective):
            entry.rank = leader.rank
        else:
            entry.rank, leader = position, entry
    return ranking


def _sort_key(entry: RankedJob) -> tuple[Any, ...]:
    goal = (entry.results.objective or {}).get("goal")
    score = entry.score or 0
    return (
        entry.results.status != "ok",
        entry.score is None,
        score if goal == "minimize" else -score,
        len(entry.job),  # so that job 2 comes before job 10
        entry.job,
    )


def shorten(value: str) -> str:
    """Round a float for display, as a sampled one has 17 digits. `ranking.json` keeps them all."""
    with suppress(ValueError):
        if "." in value:
            return f"{float(value):.4g}"
    return value


def error_bars(results: Results, name: str) -> Interval | None:
    """The interval or range of a metric such as `evaluate.speedup`, if it has one."""
    stage, _, metric = name.partition(".")
    if stage not in results.stages or metric not in ERROR_BARS:
        return None
    return results.stages[stage].metrics.get(ERROR_BARS[metric])


def are_tied(first: Results, second: Results, objective: str) -> bool:
    """Whether chance could explain the gap between two jobs.

    Acceptance on the same prompts is compared prompt by prompt, which resolves far smaller gaps.
    Anything else ties if its error bars overlap.
    """
    stage, _, metric = objective.partition(".")
    paths = [job.stages.get(stage, StageResult()).path for job in (first, second)]
    if metric == "acceptance_length" and all(paths):
        ours, theirs = (read_counts(Path(str(path))) for path in paths)
        if ours and ours.keys() == theirs.keys():
            low, high = difference_interval(ours, theirs)
            return low <= 0 <= high
    our_bars, their_bars = error_bars(first, objective), error_bars(second, objective)
    if our_bars and their_bars:
        return our_bars[0] <= their_bars[1] and their_bars[0] <= our_bars[1]
    return first.metric(objective) == second.metric(objective)
