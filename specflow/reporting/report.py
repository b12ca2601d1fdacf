"""`report.html`: one file, with no script and nothing to fetch."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from specflow.base.files import atomic, read_json
from specflow.flow.results import Results
from specflow.flow.runner import StageResult
from specflow.flow.stage import read_history
from specflow.reporting import charts, figures
from specflow.reporting.ranking import RankedJob, Ranking

FILE = "report.html"
_MOST_CURVES = 8
_MOST_BARS = 30
_MOST_POINTS = 500
_TITLES = {"loss": "Loss", "val_acceptance_length": "Predicted acceptance length (validation)"}


@dataclass
class Section:
    title: str
    note: str = ""
    table: tuple[list[str], list[list[str]]] | None = None
    links: dict[str, str] = field(default_factory=dict)  # for the table's second column
    facts: list[tuple[str, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    command: str | None = None
    charts: dict[str, str] = field(default_factory=dict)  # description -> picture
    samples: list[dict[str, Any]] = field(default_factory=list)


def write_run_report(folder: Path, results: Results) -> Path:
    outcome = Section("", warnings=[results.error] if results.error else [])
    outcome.command = results.serve_command()
    sections = [outcome, *_job_sections(results)]
    return _write(folder, f"specflow run: {results.status}", " ".join(results.overrides), sections)


def write_sweep_report(folder: Path, ranking: Ranking) -> Path:
    scored = [entry for entry in ranking.entries if entry.score is not None]
    section = Section("Ranking", table=ranking.table())
    section.links = {entry.job: f"./{quote(entry.job)}/{FILE}" for entry in ranking.entries}
    section.warnings = [f"Job {e.job} failed: {e.results.error}" for e in ranking.failed]
    sections = [section]
    if winner := ranking.winner:
        section.command = winner.results.serve_command()
        section.charts = _comparisons(ranking.objective, scored)
        sections += _job_sections(winner.results, f"The winner, job {winner.job}: ")
    shared = [
        override
        for override in ranking.entries[0].results.overrides
        if all(override in entry.results.overrides for entry in ranking.entries)
    ]
    return _write(
        folder, f"specflow sweep: {len(ranking.entries)} jobs", " ".join(shared), sections
    )


def _comparisons(objective: str, scored: list[RankedJob]) -> dict[str, str]:
    labels = [f"{entry.job}: {entry.label}" for entry in scored]
    scores = {objective: [entry.score or 0.0 for entry in scored[:_MOST_BARS]]}
    drawn = {objective: charts.bars(objective, labels[:_MOST_BARS], scores, 3)}
    names = ("evaluate.predicted_acceptance_length", "evaluate.acceptance_length")
    points: dict[str, Any] = {
        entry.job: tuple(map(entry.results.metric, names))
        for entry in scored
        if entry.results.metric("evaluate.comparable")
    }
    if points:
        drawn["Served against predicted"] = charts.agreement(points)
    trainings: dict[object, tuple[str, Any]] = {}  # jobs that share one get one curve
    for label, entry in zip(labels, scored, strict=True):
        if stage := entry.results.stages.get("train"):
            trainings.setdefault(stage.key, (label, stage))
    curves = {label: _curves(stage) for label, stage in list(trainings.values())[:_MOST_CURVES]}
    for name, title in _TITLES.items():
        if series := {label: own[name] for label, own in curves.items() if name in own}:
            drawn[f"{title} by job"] = charts.lines(title, "step", series)  # type: ignore[arg-type]
    return drawn


def _job_sections(results: Results, prefix: str = "") -> list[Section]:
    sections = []
    if results.stages:
        boxes = {name: (s.status, _time(s), s.needs) for name, s in results.stages.items()}
        rows = [
            [name, stage.status + _time(stage), figures.gist(stage.metrics), stage.key or ""]
            for name, stage in results.stages.items()
        ]
        section = Section(f"{prefix}stages", table=(["stage", "status", "result", "key"], rows))
        section.charts["The graph of stages"] = charts.graph(boxes)
        sections.append(section)
    if compared := figures.side_by_side({n: s.metrics for n, s in results.stages.items()}):
        sections.append(Section(f"{prefix}engines", table=compared))
    for name, stage in results.stages.items():
        section = Section(f"{prefix}{name}")
        curves = _curves(stage)
        for metric in [own for own in _TITLES if own in curves] or list(curves)[:_MOST_CURVES]:
            title = _TITLES.get(metric, metric)
            section.charts[title] = charts.lines(title, "step", {metric: curves[metric]})
        if figures.is_measurement(stage.metrics):
            _add_measurement(section, stage)
        if figures.is_tuning(stage.metrics):
            section.note, section.table = stage.metrics["advice"], figures.grid(stage.metrics)
            section.charts["Speed-up"] = charts.speedups(stage.metrics["grid"])
        if section != Section(section.title):
            sections.append(section)
    return sections


def _time(stage: StageResult) -> str:
    """For a cached stage, the time that it once took."""
    seconds = stage.seconds
    if stage.status == "cached":
        with suppress(OSError, ValueError):
            return f" (took {read_json(Path(stage.path or '') / 'manifest.json')['seconds']:.0f} s)"
    return f" in {seconds:.0f} s" if stage.status in ("ran", "failed") else ""


def _curves(stage: StageResult) -> dict[str, list[tuple[float, float]]]:
    curves: dict[str, list[tuple[float, float]]] = {}
    for point in read_history(Path(stage.path)) if stage.path else []:
        for name, value in point["values"].items():
            if isinstance(value, int | float):
                curves.setdefault(name, []).append((point["step"], value))
    return {name: points[:: len(points) // _MOST_POINTS + 1] for name, points in curves.items()}


def _add_measurement(section: Section, stage: StageResult) -> None:
    metrics = stage.metrics
    section.note, section.facts = figures.setting(metrics), figures.facts(metrics)
    section.warnings = metrics["warnings"]
    shares = {"served": metrics["acceptance_by_position"]}
    if predicted := metrics.get("predicted_acceptance_by_position"):
        shares["predicted"] = predicted
    title = "Share of steps that accept each draft token"
    positions = [f"token {index + 1}" for index in range(len(shares["served"]))]
    section.charts[title] = charts.bars(title, positions, shares)
    if metrics["speedup"] is not None:
        title = f"Tokens per second: {metrics['speedup']:.2f}x"
        speeds = {"": [metrics["tokens_per_second"], metrics["baseline_tokens_per_second"]]}
        section.charts[title] = charts.bars(title, ["with the draft", "without"], speeds, 1)
    for kind in ("category", "prompt length"):
        if groups := list(metrics.get(f"acceptance_by_{kind.replace(' ', '_')}", {}).items()):
            title = f"Acceptance length by {kind} (prompts)"
            names = [f"{name[:34]} ({own['prompts']})" for name, own in groups[:_MOST_BARS]]
            lengths = {"": [own["acceptance_length"] for _, own in groups[:_MOST_BARS]]}
            section.charts[title] = charts.bars(title, names, lengths)
    with suppress(FileNotFoundError):
        section.samples = read_json(Path(stage.path or "") / "samples.json")


def _write(folder: Path, title: str, subtitle: str, sections: list[Section]) -> Path:
    from jinja2 import Environment, StrictUndefined

    source = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined).from_string(source)
    with atomic(folder / FILE) as temporary:
        page = template.render(title=title, subtitle=subtitle, sections=sections)
        temporary.write_text(page, encoding="utf-8", errors="replace")
    return folder / FILE
