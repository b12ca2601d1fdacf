"""Print the store's entries: many as a table, or one with its settings, lineage and command."""

import json
import os
import shlex
import time
from collections.abc import Iterator
from pathlib import Path

from specflow.base.files import human_size
from specflow.base.settings import flatten_keys
from specflow.cli.repeating import command_for, recipe_of_run
from specflow.evaluation.results import Measurement
from specflow.evaluation.tuning import TuneResult
from specflow.flow.inventory import Entry, Store
from specflow.flow.manifest import provenance_of
from specflow.flow.metrics import stored_result
from specflow.reporting.terminal import say
from specflow.stages.train import TrainResult

_COLUMNS = ["kind", "key", "state", "target", "data", "draft", "score", "age", "unused", "size"]
_SHORT_KEY = 10  # characters, which are enough to tell a store's keys apart
_SECONDS_PER_UNIT = {"d": 86400, "h": 3600, "min": 60}
_WHY_NO_RECORD = {
    "finished": "Its release recorded no settings. `specflow store migrate` carries it over.",
    "unfinished": "Settings are recorded when a stage has finished.",
    "cache": "Stages share this folder, and fill it again when they need it.",
    "damaged": "Its manifest cannot be read. Run its command again, or prune it.",
    "newer": "A newer specflow made it. Upgrade to read it.",
}


def print_entries(chosen: list[Entry], store: Store) -> None:
    """Print one line for each entry, never folded, so that it can be piped into grep or sort."""
    rows = [_COLUMNS, *(_row(entry, store) for entry in chosen)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        say(line.rstrip(), "bold" if row is _COLUMNS else "")


def _row(entry: Entry, store: Store) -> list[str]:
    provenance = provenance_of(entry.manifest)
    subject = provenance.subject if provenance else {}
    cells = [
        entry.kind,
        entry.key[:_SHORT_KEY],
        entry.state + (", pinned" if entry.is_pinned else ""),
        *(subject.get(name) for name in ("target", "data", "draft")),
        _score_of(entry, store),
        _time_since(entry.created),
        _time_since(entry.last_used),
        human_size(entry.size),
    ]
    return [cell or "-" for cell in cells]


def _score_of(entry: Entry, store: Store) -> str:
    """Return the acceptance length. A converted draft has that of the training it comes from."""
    if entry.kind == "convert":
        entry = store.get(entry.inputs.get("train", ""), entry)
    result = stored_result(entry.path, entry.manifest)
    if isinstance(result, TrainResult | Measurement):
        return f"{result.acceptance_length:.3f}"
    return f"{result.speedup:.2f}x" if isinstance(result, TuneResult) else ""


def _time_since(moment: float) -> str:
    seconds = max(time.time() - moment, 0)
    unit = next((unit for unit, length in _SECONDS_PER_UNIT.items() if seconds >= length), "min")
    return f"{seconds // _SECONDS_PER_UNIT[unit]:.0f} {unit}"


def show_entry(entry: Entry, store: Store) -> None:
    print_entries([entry], store)
    say(f"\nFolder: {entry.path}")
    if entry.manifest.get("metrics"):
        say(f"Result: {_summary_of(entry)}")
    if entry.inputs:
        say("\nMade from:", "bold")
        for depth, name in _lineage(entry, store, seen=set()):
            say(f"{'  ' * depth}{name}  {_summary_of(store.get(name))}")
    if products := [other for other in store.values() if entry.name in other.inputs.values()]:
        say("\nUsed by:", "bold")
        for product in products:
            say(f"  {product.name}  {_summary_of(product)}")
    provenance = provenance_of(entry.manifest)
    if provenance is None:
        say(f"\n{_WHY_NO_RECORD[entry.state]}")
        return
    say("\nSettings:", "bold")
    for name, value in flatten_keys(provenance.settings).items():
        if value not in (None, {}, []):
            say(f"  {name}: {json.dumps(value, ensure_ascii=False)}")
    recipe, store_folder = provenance.recipe, entry.path.parent.parent
    command = command_for(recipe.config, until=provenance.stage, store=str(store_folder))
    if os.access(recipe.folder, os.X_OK):
        command = f"cd {shlex.quote(recipe.folder)} && {command}"
    else:
        say(f"\nIts relative paths begin at {recipe.folder}, which is gone or closed to you.")
    say("\nThe command that makes it:", "bold")
    say(command)


def _lineage(entry: Entry, store: Store, seen: set[str]) -> Iterator[tuple[int, str]]:
    """Yield the depth and name of each artifact that this one comes from, once, depth first."""
    for name in reversed(entry.inputs.values()):  # the last input has the longest chain
        if name not in seen:
            seen.add(name)
            yield 1, name
            sources = _lineage(store[name], store, seen) if name in store else []
            yield from ((depth + 1, source) for depth, source in sources)


def _summary_of(entry: Entry | None) -> str:
    if entry is None:
        return "(not in the store)"
    return stored_result(entry.path, entry.manifest).summary() or f"({entry.state})"


def show_run(folder: Path) -> None:
    recipe = recipe_of_run(folder)
    say(f"The run was started in {recipe.folder}, which is where its relative paths begin.")
    say("\nThe command that repeats it:", "bold")
    say(command_for(recipe.config))
