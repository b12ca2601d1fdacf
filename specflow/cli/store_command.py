"""`specflow store`: list what the store holds, show or pin an entry, and prune to free space."""

import argparse
import time
from pathlib import Path

from specflow.base.errors import UserError, suggest
from specflow.base.files import human_size
from specflow.cli.config import Config
from specflow.cli.store_show import print_entries, show_entry, show_run
from specflow.flow.inventory import Entry, Store, entries, new_names, pin, prune, unpin
from specflow.reporting.terminal import say

_SECONDS_PER_DAY = 86400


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
        return
    if options.action == "migrate":
        from specflow.cli.store_migrate import migrate

        _read_store(options.store)
        folders = [Path(name).expanduser() for name in options.keys]
        migrate(options.store.expanduser().absolute(), folders)
        return
    if not options.keys:
        raise UserError(f"Name a key: specflow store {options.action} KEY. `store list` has them.")
    if options.action == "show":
        for name in options.keys:
            _show(name, options.store)
        return
    store = _read_store(options.store)
    for entry in [_find(key, store) for key in options.keys]:
        (pin if options.action == "pin" else unpin)(entry)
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
        store: Store = {entry.name: entry for entry in entries(path.parent.parent)}
        if entry := store.get(f"{path.parent.name}/{path.name}"):
            show_entry(entry, store)
        else:
            show_run(path)
    else:
        store = _read_store(store_folder)
        show_entry(_find(name, store), store)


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
    print_entries(sorted(chosen, key=lambda entry: entry.created), store)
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
    return not options.unused_days or unused_seconds >= options.unused_days * _SECONDS_PER_DAY
