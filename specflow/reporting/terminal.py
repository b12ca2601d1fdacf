"""Print progress bars, the plan and the closing summary. Users' text is never read as markup."""

import re
import time
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from specflow.base.quotes import may_show_text, shown
from specflow.evaluation.forecast import Forecast
from specflow.evaluation.results import EvaluateResult
from specflow.evaluation.tuning import TuneResult
from specflow.flow.plan import Plan
from specflow.flow.results import Results
from specflow.flow.stage import Event
from specflow.reporting import figures
from specflow.stages.prepare import PrepareResult

_PROGRESS_LINE_SECONDS = 30  # between lines of progress, where the output cannot show bars
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_ADVICE_SHOWN = 3
_COLOURS = {"ran": "green", "cached": "cyan", "failed": "red", "skipped": "dim"}


def plain(value: object, style: str = "") -> Text:
    """Text that is safe to print: it has no markup, no control codes and no unwanted quotes."""
    return Text(_CONTROL_CHARACTERS.sub("?", shown(str(value), printed=True)), style)


def say(text: object, style: str = "", stderr: bool = False) -> None:
    """Print without wrapping, so that a path or a command can be copied."""
    Console(stderr=stderr).print(plain(text, style), soft_wrap=True)


class ProgressBars(Progress):
    """Shows the running stage's events: as a bar if `live` and on a terminal, else as lines."""

    def __init__(self, live: bool) -> None:
        console = Console()
        super().__init__(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=console,
            transient=True,
            refresh_per_second=2,
            disable=not (live and console.is_terminal),
        )
        self._printed_at = time.monotonic()

    def observe(self, stage: str, event: Event) -> None:
        if event["kind"] == "start":
            self._task = self.add_task(stage, total=None)
        elif event["kind"] == "progress":
            label = f"{stage}: {event['label']}"
            self.update(
                self._task, description=label, completed=event["done"], total=event["total"]
            )
            overdue = time.monotonic() - self._printed_at > _PROGRESS_LINE_SECONDS
            if overdue and self.disable:
                self._print(f"{label} {event['done']}/{event['total'] or '?'}")
        elif event["kind"] == "note":
            self._print(f"{stage}: {event['text']}")
            if event.get("quote") and may_show_text(printed=True):
                self._print(event["quote"])
        elif event["kind"] == "finish":
            self.remove_task(self._task)
            if event["result"].status == "ran":
                self._print(f"{stage}: done in {event['result'].seconds:.0f} s")

    def _print(self, line: str) -> None:
        self._printed_at = time.monotonic()
        self.console.print(plain(line), soft_wrap=True)


def print_table(header: list[str], rows: Iterable[Sequence[str | Text]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column in header:
        table.add_column(plain(column), overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    Console().print()
    Console().print(table)


def print_plan(plan: Plan) -> None:
    rows = []
    for step in plan.values():
        key = step.artifact.key if step.artifact else ""
        action = "be cached" if step.action == "cached" else step.action
        rows.append([step.name, action, key, ", ".join(step.needs.values())])
    print_table(["stage", "would", "key", "needs"], rows)


def print_forecast(forecast: Forecast | None) -> None:
    if forecast is None:
        say("\nTo forecast what this draft gains, set plan.acceptance.")
        return
    for table in figures.forecast_tables(forecast).values():
        print_table(*table)
    say(f"\n{forecast.conclusion()}", "bold")
    for assumption in forecast.serving_assumptions:
        say(f"- {assumption}")


def print_summary(results: Results) -> None:
    """Print the end of a job: a line for each stage, and what was measured."""
    rows: list[list[str | Text]] = []
    for name, stage in results.stages.items():
        status = plain(stage.status, _COLOURS[stage.status])
        rows.append([name, status, f"{stage.seconds:.0f}", stage.result.summary()])
    print_table(["stage", "status", "seconds", "result"], rows)

    for name, stage in results.stages.items():
        result = stage.result
        if isinstance(result, PrepareResult) and result.forms and stage.status == "cached":
            say(f"{name} read {'; '.join(result.forms)}.")  # as it says while it runs
        if result.facts():
            print_table([name, result.conditions()], result.facts())
        for warning in result.warnings or []:
            say(f"Warning: {name}: {warning}", "yellow")
        if isinstance(result, EvaluateResult) and result.advice:
            say(f"\nTo raise the acceptance length in {name}, add to your command:", "bold")
            for gain, overrides, because in figures.advice_table(result)[1][:_ADVICE_SHOWN]:
                say(f"{gain}  {overrides}\n       {because}")
        if isinstance(result, TuneResult):
            print_table(*figures.tuning_table(result))
            say(f"\n{result.advice}", "bold")
    if compared := figures.side_by_side(results):
        print_table(*compared[1])
