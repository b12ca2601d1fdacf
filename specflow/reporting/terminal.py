"""Print progress bars, the plan and the closing summary. Users' text is never read as markup."""

import re
import time
from collections.abc import Iterable, Sequence
from typing import Self

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from specflow.base.quotes import may_show_text, shown
from specflow.flow.plan import Plan
from specflow.flow.results import Results
from specflow.flow.stage import Event
from specflow.reporting import figures

_PROGRESS_LINE_SECONDS = 30  # between lines of progress, where the output cannot show bars
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_COLOURS = {"ran": "green", "cached": "cyan", "failed": "red", "skipped": "dim"}


def plain(value: object, style: str = "") -> Text:
    """Text that is safe to print: it has no markup, no control codes and no unwanted quotes."""
    return Text(_CONTROL_CHARACTERS.sub("?", shown(str(value), printed=True)), style)


def say(text: object, style: str = "", stderr: bool = False) -> None:
    """Print without wrapping, so that a path or a command can be copied."""
    Console(stderr=stderr).print(plain(text, style), soft_wrap=True)


def _new_table(*columns: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column in columns:
        table.add_column(plain(column), overflow="fold")
    return table


class ProgressBars:
    """Shows the running stage's events: as a bar if `live` and on a terminal, else as lines."""

    def __init__(self, live: bool) -> None:
        self._console = Console()
        self._live = live and self._console.is_terminal
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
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
            overdue = time.monotonic() - self._printed_at > _PROGRESS_LINE_SECONDS
            if overdue and not self._live:
                self._print(f"{label} {event['done']}/{event['total'] or '?'}")
        elif event["kind"] == "note":
            self._print(f"{stage}: {event['text']}")
            if event.get("quote") and may_show_text(printed=True):
                self._print(event["quote"])
        elif event["kind"] == "finish":
            self._bars.remove_task(self._task)
            if event["result"].status == "ran":
                self._print(f"{stage}: done in {event['result'].seconds:.0f} s")

    def _print(self, line: str) -> None:
        self._printed_at = time.monotonic()
        self._console.print(plain(line), soft_wrap=True)


def print_plan(plan: Plan) -> None:
    table = _new_table("stage", "would", "key", "needs")
    for step in plan.values():
        key = step.artifact.key if step.artifact else ""
        action = "be cached" if step.action == "cached" else step.action
        table.add_row(*map(plain, (step.name, action, key, ", ".join(step.needs.values()))))
    Console().print(table)


def print_table(header: list[str], rows: Iterable[Sequence[str]]) -> None:
    table = _new_table(*header)
    for row in rows:
        table.add_row(*map(plain, row))
    Console().print()
    Console().print(table)


def print_summary(results: Results) -> None:
    """Print the end of a job: a line for each stage, and what was measured."""
    table = _new_table("stage", "status", "seconds", "result")
    for name, stage in results.stages.items():
        table.add_row(
            plain(name),
            plain(stage.status, _COLOURS[stage.status]),
            f"{stage.seconds:.0f}",
            plain(figures.one_line_summary(stage.metrics)),
        )
    Console().print()
    Console().print(table)

    for name, stage in results.stages.items():
        forms = stage.metrics.get("forms")
        if stage.status == "cached" and forms and isinstance(forms, list):  # else it has said so
            say(f"{name} read {'; '.join(map(str, forms))}.")
        if figures.is_gate(stage.metrics):
            header = [name, figures.gate_conditions(stage.metrics)]
            print_table(header, figures.gate_facts(stage.metrics))
        if figures.is_measurement(stage.metrics):
            header = [name, figures.measurement_conditions(stage.metrics)]
            print_table(header, figures.measurement_facts(stage.metrics))
            for warning in stage.metrics["warnings"]:
                say(f"Warning: {warning}", "yellow")
        elif isinstance(warnings := stage.metrics.get("warnings"), list):
            for warning in warnings:
                say(f"Warning: {name}: {warning}", "yellow")
        if figures.is_tuning(stage.metrics):
            print_table(*figures.tuning_table(stage.metrics))
            say(f"\n{stage.metrics['advice']}", "bold")
    by_stage = {name: stage.metrics for name, stage in results.stages.items()}
    if together := figures.suite_table(by_stage) or figures.engines_table([*by_stage.values()]):
        print_table(*together)
