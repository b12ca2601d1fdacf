"""What the terminal and the report both show of a job, beyond its stages' own words."""

import math
import shlex

from specflow.base.intervals import speedup_with_range
from specflow.evaluation.forecast import Cell, Forecast
from specflow.evaluation.results import EvaluateResult, group_acceptance
from specflow.evaluation.suites import SUITES
from specflow.evaluation.tuning import TuneResult
from specflow.flow.results import Results

Table = tuple[list[str], list[list[str]]]  # the header and the rows


def serve_command(results: Results) -> str | None:
    """The command of the last stage that has one, which knows the most. A failed job has none."""
    for stage in reversed(results.stages.values()):
        if results.status == "ok" and "serve_command" in stage.metrics:
            return stage.metrics["serve_command"]
    return None


def side_by_side(results: Results) -> tuple[str, Table] | None:
    """A title and a table of a job's measurements, if it has several."""
    typed = {name: stage.result for name, stage in results.stages.items()}
    measured = {name: each for name, each in typed.items() if isinstance(each, EvaluateResult)}
    on_suites = {name: result for name, result in measured.items() if result.suite}
    if len(on_suites) > 1 and len({result.suite for result in on_suites.values()}) == 1:
        return "suite", _suite_table(list(on_suites), list(on_suites.values()))
    return ("engines", _engines_table(list(measured.values()))) if len(measured) > 1 else None


def _suite_table(names: list[str], results: list[EvaluateResult]) -> Table:
    """A column for each measurement of one suite."""
    groups = [result.acceptance_by_category for result in results]
    rows = [
        [name, *(group_acceptance(group[name]) if name in group else "" for group in groups)]
        for name in SUITES[results[0].suite].sizes
    ]
    rows += [
        ["mean", *(result.category_mean_text() for result in results)],
        ["by its protocol", *("no" if result.suite_departures else "yes" for result in results)],
        ["speed-up", *(result.speedup_text() for result in results)],
    ]
    return [results[0].suite, *names], rows


def _engines_table(results: list[EvaluateResult]) -> Table:
    rows = [
        [
            result.method(),
            result.acceptance(),
            f"{result.predicted_acceptance_length:.3f}" if result.comparable else "",
            f"{result.tokens_per_second:.1f}",
            result.speedup_text(),
            "" if result.identical_outputs is None else f"{result.identical_outputs:.0%}",
        ]
        for result in results
    ]
    return ["engine", "acceptance", "predicted", "tokens/s", "speed-up", "identical"], rows


def advice_table(result: EvaluateResult) -> Table:
    rows = [
        [f"{advice['expected_gain']:+.2f}", shlex.join(advice["overrides"]), advice["because"]]
        for advice in result.advice
    ]
    return ["expected gain", "overrides", "because"], rows


def tuning_table(result: TuneResult) -> Table:
    """A row for each concurrency and number of draft tokens that `tune` tried."""
    columns = {
        "concurrency": "{concurrency}",
        "draft tokens": "{draft_tokens}",
        "acceptance": "{acceptance_length:.2f}",
        "tokens/s": "{tokens_per_second:.1f}",
        "plain": "{baseline_tokens_per_second:.1f}",
    }
    rows = [
        [
            *(pattern.format(**cell) for pattern in columns.values()),
            speedup_with_range(cell["speedup"], [cell["speedup_min"], cell["speedup_max"]]),
        ]
        for cell in result.grid
    ]
    return [*columns, "speed-up"], rows


def _forecast_table(forecast: Forecast) -> Table:
    """A row for each load, at its best draft length."""
    header = ["load", "draft", "accepts/needs", "tokens/s", "speed-up", "verdict"]
    rows = []
    for cell in forecast.best:
        row = [
            str(cell.concurrency),
            str(cell.draft_tokens),
            f"{cell.acceptance_length:.2f} / {cell.break_even_acceptance or math.inf:.2f}",
            f"{cell.baseline_tokens_per_second:,.0f} to {cell.tokens_per_second:,.0f}",
            _forecast_speedup(cell),
            cell.verdict,
        ]
        rows.append(row)
    return header, rows


def _price_table(forecast: Forecast) -> Table:
    """The last column is left out for a run that does not fit, and so has no cost."""
    header, rows = ["load", "saving per 1M tokens"], []
    for cell in forecast.best:
        rows.append([str(cell.concurrency), f"{cell.saving_per_million_tokens:.3f}"])
        if forecast.run_cost is not None:
            tokens = cell.tokens_to_pay_back
            rows[-1].append("never" if tokens is None else f"{tokens / 1e6:,.1f}M tokens")
    if forecast.run_cost is not None:
        header.append(f"repays the run's {forecast.run_cost:,.2f} after")
    return header, rows


def _algorithms_table(forecast: Forecast) -> Table:
    """A column for each algorithm's published draft, with its best speed-up and draft length."""
    rows = [
        [
            str(cells[0].concurrency),
            *(f"{_forecast_speedup(cell)} at {cell.draft_tokens}" for cell in cells),
        ]
        for cells in zip(*forecast.algorithms.values(), strict=True)
    ]
    return ["load", *(f"published {name}" for name in forecast.algorithms)], rows


def forecast_tables(forecast: Forecast) -> dict[str, Table]:
    """All of the forecast's tables, by their titles."""
    tables = {"forecast": _forecast_table(forecast)}
    if forecast.best[0].saving_per_million_tokens is not None:
        tables["savings"] = _price_table(forecast)
    return tables | {"algorithms": _algorithms_table(forecast)}


def _forecast_speedup(cell: Cell) -> str:
    return "{:.1f}x ({:.1f}-{:.1f})".format(cell.speedup, *cell.speedup_range)
