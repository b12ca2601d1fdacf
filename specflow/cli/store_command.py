"""`specflow store`: list what the store holds, show or pin an entry, and prune to free space."""

import argparse
import json
import os
import shlex
import time
from collections.abc import Iterator
from pathlib import Path

from specflow.base.errors import UserError, suggest
from specflow.base.files import human_size
from specflow.base.settings import flatten_keys
from specflow.cli.config import Config
from specflow.cli.recording import command_for, recipe_of_run
from specflow.cli.store_migrate import migrate
from specflow.evaluation.results import Measurement
from specflow.evaluation.tuning import TuneResult
from specflow.flow.inventory import Entry, Store, entries, new_names, pin, prune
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


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("specflow store", description="Look after the store.")
    parser.add_argument("action", choices=["list", "show", "pin", "unpin", "prune", "migrate"])
    parser.add_argument("keys", nargs="*", metavar="KEY", help="or a run's folder")
    parser.add_argument("--store", type=Path, default=Config().store, metavar="DIR")
    parser.add_argument("--kind", action="append", help="such as generate or cache; may repeat")
    parser.add_argument("--key", action="append", help="a key, or its beginning; may repeat")
    parser.add_argument("--unused-days", type=float, metavar="N", help="not used for N days")
    parser.add_argument("--unfinished", action="store_true", help="what stopped runs left")
    parser.add_argument("--damaged", action="store_true", help="with no readable manifest")
    parser.add_argument("--migrated", action="store_true", help="that migrate has carried over")
    parser.add_argument("--yes", action="store_true", help="remove; otherwise prune only lists")
    # `store=DIR`, as a run takes it, works here too.
    words = [f"--{word}" if word.startswith("store=") else word for word in arguments]
    options = parser.parse_intermixed_args(words)
    options.keys = [*options.keys, *(options.key or [])]

    if options.action in ("list", "prune"):
        _list_or_prune(_read_store(options.store), options)
    elif options.action == "migrate":
        _read_store(options.store)
        folders = [Path(name).expanduser() for name in options.keys]
        migrate(options.store.expanduser().absolute(), folders)
    elif not options.keys:
        raise UserError(f"Name a key: specflow store {options.action} KEY. `store list` has them.")
    elif options.action == "show":
        for name in options.keys:
            _show(name, options.store)
    else:
        store = _read_store(options.store)
        for entry in [_find(key, store) for key in options.keys]:
            if options.action == "pin":
                pin(entry)
            else:
                entry.pin_file.unlink(missing_ok=True)
            say(f"{entry.name} is {'pinned' if entry.is_pinned else 'not pinned'}.")


def _read_store(folder: Path) -> Store:
    folder = folder.expanduser()
    if not folder.is_dir():
        raise UserError(f"There is no store at {folder}. Name it with store=DIR.")
    return {entry.name: entry for entry in entries(folder.absolute())}


def _show(name: str, store_folder: Path) -> None:
    path = Path(name).expanduser()
    if name and path.is_dir():
        path = path.resolve()
        store = _read_store(path.parent.parent)
        if entry := store.get(f"{path.parent.name}/{path.name}"):
            _show_entry(entry, store)
        else:
            _show_run(path)
    else:
        store = _read_store(store_folder)
        _show_entry(_find(name, store), store)


def _has_key(entry: Entry, key: str) -> bool:
    """Match KEY or KIND/KEY, or their beginning."""
    kind, _, beginning = key.rpartition("/")
    # An empty key, as an unset shell variable gives, must not match everything.
    return bool(beginning) and entry.path.name.startswith(beginning) and kind in ("", entry.kind)


def _find(key: str, store: Store) -> Entry:
    matches = [entry for entry in store.values() if _has_key(entry, key)]
    if not matches:
        raise UserError(f"The store has no key '{key}'. `specflow store list` shows what it has.")
    if len({entry.key for entry in matches}) > 1:
        names = ", ".join(entry.name for entry in matches[:5])
        raise UserError(f"Several keys begin with '{key}', such as {names}. Give more of it.")
    return matches[0]  # the finished one, if there is also a new attempt


def _list_or_prune(store: Store, options: argparse.Namespace) -> None:
    chosen = _choose(list(store.values()), options)
    pinned = [entry for entry in chosen if entry.is_pinned and options.action == "prune"]
    chosen = [entry for entry in chosen if entry not in pinned]
    _print_entries(sorted(chosen, key=lambda entry: entry.created), store)
    say(f"{len(chosen)} entries, {_total_size(chosen)}.")
    if pinned:
        say(f"Left out {len(pinned)} pinned. `specflow store unpin KEY` releases one.")
    if options.action == "prune" and not options.yes:
        say("Nothing was removed. Add --yes to remove these.")
    elif options.action == "prune":
        removed = [entry for entry in chosen if prune(entry)]
        say(f"Removed {len(removed)}, which freed {_total_size(removed)}.")
        if kept := len(chosen) - len(removed):
            say(f"Kept {kept} that a running job is using.")


def _total_size(chosen: list[Entry]) -> str:
    return human_size(sum(entry.size for entry in chosen))


def _choose(stored: list[Entry], options: argparse.Namespace) -> list[Entry]:
    """Return the entries that meet every condition on the command line."""
    filters = [options.kind, options.keys, options.unfinished, options.damaged, options.migrated]
    if options.action == "prune" and not any(filters) and options.unused_days is None:
        raise UserError(
            "Say what to prune: --kind, --key, --unused-days, --unfinished, --damaged or "
            "--migrated."
        )
    kinds = {entry.kind for entry in stored}
    for kind in options.kind or []:
        if stored and kind not in kinds:
            raise UserError(f"The store has no kind '{kind}'. {suggest(kind, kinds)}")
    return [entry for entry in stored if _matches(entry, options)]


def _matches(entry: Entry, options: argparse.Namespace) -> bool:
    if options.kind and entry.kind not in options.kind:
        return False
    if options.keys and not any(_has_key(entry, key) for key in options.keys):
        return False
    if options.migrated and not new_names(entry):
        return False
    states = [state for state in ("unfinished", "damaged") if getattr(options, state)]
    if states and entry.state not in states:
        return False
    unused_seconds = time.time() - entry.last_used
    return not options.unused_days or unused_seconds >= options.unused_days * _SECONDS_PER_UNIT["d"]


def _print_entries(chosen: list[Entry], store: Store) -> None:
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


def _show_entry(entry: Entry, store: Store) -> None:
    _print_entries([entry], store)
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


def _show_run(folder: Path) -> None:
    recipe = recipe_of_run(folder)
    say(f"The run was started in {recipe.folder}, which is where its relative paths begin.")
    say("\nThe command that repeats it:", "bold")
    say(command_for(recipe.config))
