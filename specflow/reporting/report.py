"""Write `report.html` for a run or a sweep: one file, with no script and nothing to fetch."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from specflow.base.files import atomic, read_json
from specflow.base.quotes import shown
from specflow.evaluation.evaluating import SAMPLES
from specflow.evaluation.forecast import PLAN_FILE, Forecast
from specflow.evaluation.gating import GateResult
from specflow.evaluation.results import CAUSES, EvaluateResult, Groups
from specflow.evaluation.tuning import TuneResult
from specflow.flow.manifest import read_manifest
from specflow.flow.results import Results
from specflow.flow.runner import StageResult
from specflow.flow.stage import read_history
from specflow.reporting import charts, figures
from specflow.reporting.charts import Pictures
from specflow.reporting.ranking import ERROR_BARS, RankedJob, Ranking, error_bars
from specflow.stages.prepare import PrepareResult

FILE = "report.html"
_MAX_CURVES = 8
_MAX_BARS = 30
_MAX_POINTS = 500  # of one curve
# The curves to show, with their titles. A stage that has none of them shows its first few.
_MAIN_CURVES = {"loss": "Loss", "val_acceptance_length": "Predicted acceptance length (validation)"}
_DIAGNOSIS_CHARTS = {
    "by_cause": "cause",
    "by_position": "the first wrong guess",
    "by_part": "part of the reply",
    "by_category": "category",
    "by_prompt_length": "prompt length",
}


@dataclass
class Section:
    """One part of the page. `report.html.jinja` shows the fields that are set, in this order."""

    title: str
    note: str = ""
    table: figures.Table | None = None
    links: dict[str, str] = field(default_factory=dict)  # text in the table's second column -> URL
    facts: list[tuple[str, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    command: str | None = None
    charts: Pictures = field(default_factory=dict)
    samples: list[dict[str, Any]] = field(default_factory=list)


def write_run_report(folder: Path, results: Results, with_samples: bool = False) -> Path:
    """Write a job's report. Samples are a few of the measured prompts, with their replies."""
    errors = [results.error] if results.error else []
    command = figures.serve_command(results)
    outcome = Section("", warnings=errors + results.warnings, command=command)
    sections = [outcome, *_job_sections(results, with_samples=with_samples)]
    with suppress(FileNotFoundError, ValueError):  # only a dry run's plan has a forecast
        sections += _forecast_sections(Forecast.model_validate(read_json(folder / PLAN_FILE)))
    return _write_page(folder, f"specflow run: {results.status}", results.overrides, sections)


def write_sweep_report(folder: Path, ranking: Ranking) -> Path:
    """The ranking, which links to each job's report, and then the winner's sections."""
    overview = Section(
        title="Ranking",
        table=ranking.table(),
        note=" ".join(ranking.notes()),
        links={entry.job: f"./{quote(entry.job)}/{FILE}" for entry in ranking.entries},
        warnings=[f"Job {entry.job} failed: {entry.results.error}" for entry in ranking.failed],
    )
    sections = [overview]
    if winner := ranking.winner:
        scored = [entry for entry in ranking.entries if entry.score is not None]
        overview.warnings += winner.results.warnings
        overview.command = figures.serve_command(winner.results)
        overview.charts = _sweep_charts(ranking.objective, scored)
        sections += _job_sections(winner.results, prefix=f"The winner, job {winner.job}: ")
    shared_overrides = [
        override
        for override in ranking.entries[0].results.overrides
        if all(override in entry.results.overrides for entry in ranking.entries)
    ]
    title = f"specflow sweep: {len(ranking.entries)} jobs"
    return _write_page(folder, title, shared_overrides, sections)


def _forecast_sections(forecast: Forecast) -> list[Section]:
    tables = figures.forecast_tables(forecast)
    sections = [Section(title, table=table) for title, table in tables.items()]
    sections[0].note = " ".join([forecast.conclusion(), *forecast.serving_assumptions])
    for section, series in [
        (sections[0], {"": forecast.best}),
        (sections[-1], forecast.algorithms),
    ]:
        points = {
            name: [(cell.concurrency, cell.speedup, *cell.speedup_range) for cell in cells]
            for name, cells in series.items()
        }
        title = f"Speed-up against the load: {section.title}"
        section.charts = charts.speedups(title, "requests at once", points, is_log=True)
    return sections


def _sweep_charts(objective: str, entries: list[RankedJob]) -> Pictures:
    """Compare the jobs by their objective, predictions and curves. A shared training gets one."""
    pictures, best = {}, entries[:_MAX_BARS]
    if len(best) > 1:
        labels, scores = [entry.label for entry in best], [entry.score or 0.0 for entry in best]
        intervals = [error_bars(entry.results, objective) for entry in best]
        pictures = charts.estimates(objective, labels, scores, intervals)
        points: dict[str, Any] = {
            entry.job: (
                entry.results.metric("evaluate.predicted_acceptance_length"),
                entry.results.metric("evaluate.acceptance_length"),
            )
            for entry in entries
            if entry.results.metric("evaluate.comparable")
        }
        if points:
            pictures |= charts.served_against_predicted("Served against predicted", points)

    trainings: dict[str | None, tuple[str, StageResult]] = {}  # by key
    for entry in entries:
        if stage := entry.results.stages.get("train"):
            trainings.setdefault(stage.key, (entry.label, stage))
    by_job = {label: _read_curves(stage) for label, stage in list(trainings.values())[:_MAX_CURVES]}
    for metric, title in _MAIN_CURVES.items():
        series = {label: curves[metric] for label, curves in by_job.items() if metric in curves}
        if series:
            pictures |= charts.lines(f"{title} by job", series)
    return pictures


def _job_sections(results: Results, prefix: str = "", with_samples: bool = False) -> list[Section]:
    """An overview of one job's stages, and a section for each that has something to show."""
    rows = []
    for name, stage in results.stages.items():
        status: str = stage.status
        if status in ("ran", "failed"):
            status += f" in {stage.seconds:.0f} s"
        elif status == "cached":  # show the time that it first took
            manifest = read_manifest(Path(stage.path or "")) or {}
            status += f" (took {manifest['seconds']:.0f} s)" if "seconds" in manifest else ""
        rows.append([name, status, stage.result.summary(), stage.key or ""])
    sections = []
    if rows:
        header = ["stage", "status", "result", "key"]
        sections.append(Section(f"{prefix}stages", table=(header, rows)))
    if compared := figures.side_by_side(results):
        sections.append(Section(prefix + compared[0], table=compared[1]))
    for name, stage in results.stages.items():
        section = _stage_section(f"{prefix}{name}", stage, with_samples)
        is_empty = section == Section(section.title)
        if not is_empty:
            sections.append(section)
    return sections


def _stage_section(title: str, stage: StageResult, with_samples: bool) -> Section:
    result, curves = stage.result, _read_curves(stage)
    warnings = result.warnings or []
    section = Section(title, result.conditions(), facts=result.facts(), warnings=warnings)
    main_metrics = [metric for metric in _MAIN_CURVES if metric in curves]
    for metric in main_metrics or list(curves)[:_MAX_CURVES]:
        section.charts |= charts.lines(_MAIN_CURVES.get(metric, metric), {metric: curves[metric]})
    if isinstance(result, PrepareResult):
        section.facts = [("read as", form) for form in result.forms or []]
    elif isinstance(result, EvaluateResult):
        section.charts |= _acceptance_charts(result) | _diagnosis_charts(result.diagnosis or {})
        section.table = figures.advice_table(result) if result.advice else None
        with suppress(FileNotFoundError, ValueError):
            section.samples = read_json(Path(stage.path or "") / SAMPLES) if with_samples else []
    elif isinstance(result, GateResult):
        title = "Change in acceptance length by category"
        section.charts |= _groups_chart(title, result.by_category, is_change=True)
    elif isinstance(result, TuneResult):
        section.note, section.table = result.advice, figures.tuning_table(result)
        by_load: dict[str, list[charts.Band]] = {}
        for cell in result.grid:
            point = cell["draft_tokens"], cell["speedup"], cell["speedup_min"], cell["speedup_max"]
            by_load.setdefault(f"concurrency {cell['concurrency']}", []).append(point)
        section.charts |= charts.speedups("Speed-up: median and range", "draft tokens", by_load)
    return section


def _read_curves(stage: StageResult) -> charts.Series:
    """Each metric that the stage logged, as (step, value), thinned out if it is long."""
    if not stage.path:
        return {}
    curves: charts.Series = {}
    for point in read_history(Path(stage.path)):
        for name, value in point["values"].items():
            if isinstance(value, int | float):
                curves.setdefault(name, []).append((point["step"], value))
    return {name: points[:: len(points) // _MAX_POINTS + 1] for name, points in curves.items()}


def _acceptance_charts(result: EvaluateResult) -> Pictures:
    shares = {"served": result.acceptance_by_position}
    if result.predicted_acceptance_by_position:
        shares["predicted"] = result.predicted_acceptance_by_position
    title = "Share of steps that accept each draft token"
    positions = [f"token {index + 1}" for index in range(len(shares["served"]))]
    pictures = charts.bars(title, positions, shares) if len(positions) > 1 else {}
    for grouping, groups in result.groupings().items():
        pictures |= _groups_chart(f"Acceptance length by {grouping.replace('_', ' ')}", groups)
    return pictures


def _groups_chart(title: str, groups: Groups, is_change: bool = False) -> Pictures:
    """Chart each group's acceptance length, or its change from a baseline. One group gets none."""
    if len(groups) < 2:
        return {}
    value = "difference" if is_change else "acceptance_length"
    first = dict(list(groups.items())[:_MAX_BARS])
    return charts.estimates(
        f"{title} (prompts)",
        names=[f"{name[:34]} ({group['prompts']})" for name, group in first.items()],
        values=[group[value] for group in first.values()],
        intervals=[group.get(ERROR_BARS[value]) for group in first.values()],
        reference=0 if is_change else None,
    )


def _diagnosis_charts(diagnosis: dict[str, Any]) -> Pictures:
    """A chart for each way of dividing the lost tokens, unless that puts them all in one group."""
    pictures: Pictures = {}
    for key, grouping in _DIAGNOSIS_CHARTS.items():
        lost = dict(list(diagnosis.get(key, {}).items())[:_MAX_BARS])
        if len(lost) > 1:
            title = f"Lost tokens in a step, by {grouping}"
            names = [CAUSES[name] for name in lost] if key == "by_cause" else list(lost)
            pictures |= charts.bars(title, names, {"lost": list(lost.values())})
    return pictures


def _write_page(folder: Path, title: str, overrides: list[str], sections: list[Section]) -> Path:
    from jinja2 import Environment, StrictUndefined

    source = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    environment = Environment(autoescape=True, undefined=StrictUndefined, finalize=shown)
    template = environment.from_string(source)
    page = template.render(title=title, subtitle=" ".join(overrides), sections=sections)
    with atomic(folder / FILE) as temporary:
        temporary.write_text(page, encoding="utf-8", errors="replace")
    return folder / FILE
