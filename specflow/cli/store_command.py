"""`specflow store list` shows what the store holds, and `specflow store prune` frees space."""

import argparse
import time
from pathlib import Path

from specflow.base.errors import UserError, suggest
from specflow.base.files import human_size
from specflow.cli.config import Config
from specflow.flow.inventory import Entry, entries, prune
from specflow.reporting.terminal import print_table, say

_SECONDS_PER_DAY = 86400


def _parse_arguments(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("specflow store", description="List or prune the store.")
    parser.add_argument("action", choices=["list", "prune"])
    parser.add_argument("--store", type=Path, default=Config().store, metavar="DIR")
    parser.add_argument("--kind", action="append", help="such as generate or cache; may repeat")
    parser.add_argument("--key", action="append", help="a key, or its beginning; may repeat")
    parser.add_argument("--unused-days", type=float, metavar="N", help="not used for N days")
    parser.add_argument("--unfinished", action="store_true", help="what stopped runs left")
    parser.add_argument("--yes", action="store_true", help="remove; otherwise prune only lists")
    # `store=DIR`, as a run takes it, works here too.
    words = [f"--{word}" if word.startswith("store=") else word for word in arguments]
    return parser.parse_args(words)


def main(arguments: list[str]) -> None:
    options = _parse_arguments(arguments)
    store = options.store.expanduser()
    if not store.is_dir():
        raise UserError(f"There is no store at {store}. Name it with store=DIR.")
    chosen = _choose(list(entries(store)), options)
    print_table(["kind", "key", "state", "size", "last used"], map(_row, chosen))
    say(f"{len(chosen)} entries, {_total_size(chosen)}.")
    if options.action == "prune" and not options.yes:
        say("Nothing was removed. Add --yes to remove these.")
    elif options.action == "prune":
        removed = [entry for entry in chosen if prune(entry)]
        say(f"Removed {len(removed)}, which freed {_total_size(removed)}.")
        if kept := len(chosen) - len(removed):
            say(f"Kept {kept} that a running job is using.")


def _total_size(chosen: list[Entry]) -> str:
    return human_size(sum(entry.size for entry in chosen))


def _row(entry: Entry) -> list[str]:
    last_used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
    return [entry.kind, entry.path.stem, entry.state, human_size(entry.size), last_used]


def _choose(stored: list[Entry], options: argparse.Namespace) -> list[Entry]:
    """Return the entries that meet every condition on the command line."""
    filtered = options.kind or options.key or options.unfinished or options.unused_days is not None
    if options.action == "prune" and not filtered:
        raise UserError("Say what to prune: --kind, --key, --unused-days or --unfinished.")
    kinds = {entry.kind for entry in stored}
    for kind in options.kind or []:
        if stored and kind not in kinds:
            raise UserError(f"The store has no kind '{kind}'. {suggest(kind, kinds)}")
    return [entry for entry in stored if _matches(entry, options)]


def _matches(entry: Entry, options: argparse.Namespace) -> bool:
    if options.kind and entry.kind not in options.kind:
        return False
    # An empty key, as an unset shell variable gives, must not match everything.
    if options.key and not any(key and entry.path.name.startswith(key) for key in options.key):
        return False
    if options.unfinished and entry.state != "unfinished":
        return False
    unused_seconds = time.time() - entry.last_used
    return not options.unused_days or unused_seconds >= options.unused_days * _SECONDS_PER_DAY
