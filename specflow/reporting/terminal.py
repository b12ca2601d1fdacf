"""Progress bars, the plan and the closing summary. Users' text is never read as markup."""

import re
import time
from collections.abc import Iterable, Sequence
from typing import Self

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from specflow.flow.plan import Plan
from specflow.flow.results import Results
from specflow.flow.stage import Event
from specflow.reporting import figures

_PLAIN_PROGRESS_SECONDS = 30  # where the output is a file, and bars cannot move
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_COLOURS = {"ran": "green", "cached": "cyan", "failed": "red", "skipped": "dim"}


def plain(value: object, style: str = "") -> Text:
    return Text(_CONTROL.sub("?", str(value)), style)


def say(text: object, style: str = "", stderr: bool = False) -> None:
    """Print without wrapping, so that a path or a command can be copied."""
    Console(stderr=stderr).print(plain(text, style), soft_wrap=True)


def table(*columns: str) -> Table:
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column in columns:
        result.add_column(plain(column), overflow="fold")
    return result


class ProgressBars:
    """Shows the running stage's events."""

    def __init__(self, live: bool) -> None:
        self._console = Console()
        self._live = live and self._console.is_terminal
        columns = (TextColumn("{task.description}", markup=False), BarColumn())
        self._bars = Progress(
            *columns,
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=2,
        )
        self._printed_at = time.monotonic()

    def __enter__(self) -> Self:
        if self._live:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bars.stop()

    def observe(self, stage: str, event: Event) -> None:
        if event["kind"] == "start":
            self._task = self._bars.add_task(stage, total=None)
        elif event["kind"] == "progress":
            label = f"{stage}: {event['label']}"
            self._bars.update(
                self._task, description=label, completed=event["done"], total=event["total"]
            )
            overdue = time.monotonic() - self._printed_at > _PLAIN_PROGRESS_SECONDS
            if overdue and not self._live:
                self._print(f"{label} {event['done']}/{event['total'] or '?'}")
        elif event["kind"] == "note":
            self._print(f"{stage}: {event['text']}")
        elif event["kind"] == "finish":
            self._bars.remove_task(self._task)
            if event["result"].status == "ran":
                self._print(f"{stage}: done in {event['result'].seconds:.0f} s")

    def _print(self, line: str) -> None:
        self._printed_at = time.monotonic()
        self._console.print(plain(line), soft_wrap=True)


def print_plan(plan: Plan) -> None:
    rows = table("stage", "would", "key", "needs")
    for step in plan.values():
        key = step.artifact.key if step.artifact else ""
        action = "be cached" if step.action == "cached" else step.action
        rows.add_row(*map(plain, (step.name, action, key, ", ".join(step.needs.values()))))
    Console().print(rows)


def print_table(header: list[str], rows: Iterable[Sequence[str]]) -> None:
    shown = table(*header)
    for row in rows:
        shown.add_row(*map(plain, row))
    Console().print()
    Console().print(shown)


def print_summary(results: Results) -> None:
    rows = table("stage", "status", "seconds", "result")
    for name, stage in results.stages.items():
        status, gist = plain(stage.status, _COLOURS[stage.status]), figures.gist(stage.metrics)
        rows.add_row(plain(name), status, f"{stage.seconds:.0f}", plain(gist))
    Console().print()
    Console().print(rows)
    for name, stage in results.stages.items():
        if figures.is_measurement(stage.metrics):
            print_table([name, figures.setting(stage.metrics)], figures.facts(stage.metrics))
            for warning in stage.metrics["warnings"]:
                say(f"Warning: {warning}", "yellow")
        if figures.is_tuning(stage.metrics):
            print_table(*figures.grid(stage.metrics))
            say(f"\n{stage.metrics['advice']}", "bold")
    if compared := figures.side_by_side({n: s.metrics for n, s in results.stages.items()}):
        print_table(*compared)
    if command := results.serve_command():
        say(f"\nServe it: {command}")
