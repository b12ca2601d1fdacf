"""`specflow store list` and `specflow store prune`."""

import argparse
import time
from pathlib import Path

from specflow.base.errors import UserError, suggest
from specflow.base.files import human_size
from specflow.cli.config import Config
from specflow.flow.inventory import Entry, entries, prune
from specflow.reporting.terminal import print_table, say

_DAY = 86400


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("specflow store", description="List or prune the store.")
    parser.add_argument("action", choices=["list", "prune"])
    parser.add_argument("--store", type=Path, default=Config().store, metavar="DIR")
    parser.add_argument("--kind", action="append", help="such as generate or cache; may repeat")
    parser.add_argument("--key", action="append", help="a key, or its beginning; may repeat")
    parser.add_argument("--unused-days", type=float, metavar="N", help="not used for N days")
    parser.add_argument("--unfinished", action="store_true", help="what stopped runs left")
    parser.add_argument("--yes", action="store_true", help="remove; otherwise prune only lists")
    # `store=DIR`, as a run takes it, works here too.
    options = parser.parse_args([f"--{a}" if a.startswith("store=") else a for a in arguments])
    store = options.store.expanduser()
    if not store.is_dir():
        raise UserError(f"There is no store at {store}. Name it with store=DIR.")
    chosen = _choose(list(entries(store)), options)
    print_table(["kind", "key", "state", "size", "last used"], map(_row, chosen))
    say(f"{len(chosen)} entries, {human_size(sum(entry.size for entry in chosen))}.")
    if options.action == "prune" and not options.yes:
        say("Nothing was removed. Add --yes to remove these.")
    elif options.action == "prune":
        removed = [entry for entry in chosen if prune(entry)]
        say(f"Removed {len(removed)}, which freed {human_size(sum(e.size for e in removed))}.")
        if kept := len(chosen) - len(removed):
            say(f"Kept {kept} that a running job is using.")


def _row(entry: Entry) -> list[str]:
    used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
    return [entry.kind, entry.path.stem, entry.state, human_size(entry.size), used]


def _choose(found: list[Entry], options: argparse.Namespace) -> list[Entry]:
    """The entries that meet every condition."""
    filtered = options.kind or options.key or options.unfinished or options.unused_days is not None
    if options.action == "prune" and not filtered:
        raise UserError("Say what to prune: --kind, --key, --unused-days or --unfinished.")
    kinds = {entry.kind for entry in found}
    for kind in options.kind or []:
        if found and kind not in kinds:
            raise UserError(f"The store has no kind '{kind}'. {suggest(kind, kinds)}")
    return [
        entry
        for entry in found
        if entry.kind in (options.kind or kinds)
        and (not options.key or any(key and entry.path.name.startswith(key) for key in options.key))
        and (entry.state == "unfinished" or not options.unfinished)
        and (not options.unused_days or time.time() - entry.last_used >= options.unused_days * _DAY)
    ]
