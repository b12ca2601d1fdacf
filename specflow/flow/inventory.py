"""List what the store holds, and remove entries from it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from specflow.base.files import file_size, read_json
from specflow.flow.store import ATTEMPT, MANIFEST, last_used, remove, sole_use

_ENTRY_NAME = re.compile(r"[0-9a-f]{20}(\.partial|\.removed)?")


@dataclass(frozen=True)
class Entry:
    """One folder of the store: an artifact, an unfinished attempt at one, or a shared cache."""

    path: Path
    state: str  # finished, unfinished or cache
    size: int  # in bytes
    last_used: float  # as time.time() counts

    @property
    def kind(self) -> str:
        return self.path.parent.name


def entries(store: Path) -> Iterator[Entry]:
    """Yield only the folders that specflow made, so that pruning a wrong path removes nothing."""
    for path in sorted(store.glob("*/*")):
        if not (_ENTRY_NAME.fullmatch(path.name) and path.is_dir()) or path.is_symlink():
            continue
        with suppress(FileNotFoundError, ValueError):  # not ours, or a job has just renamed it
            state = _state_of(path)
            size = sum(file_size(file) or 0 for file in path.rglob("*") if file.is_file())
            yield Entry(path, state, size, last_used(path))


def _state_of(path: Path) -> str:
    """Return an entry's state. A folder that specflow did not make raises FileNotFoundError."""
    if path.suffix == ".removed" or (path.suffix == ".partial" and (path / ATTEMPT).exists()):
        return "unfinished"
    return "cache" if read_json(path / MANIFEST).get("shared") else "finished"


def prune(entry: Entry) -> bool:
    """Remove an entry, unless a running job is using it. Return whether it is gone."""
    with sole_use(entry.path) as is_unused:
        if is_unused and entry.path.exists():
            remove(entry.path)
        return is_unused
