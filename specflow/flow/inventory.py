"""What the store holds, and removing some of it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from specflow.base.files import file_size, read_json
from specflow.flow.store import ATTEMPT, MANIFEST, last_used, remove, sole_use

_ENTRY = re.compile(r"[0-9a-f]{20}(\.partial|\.removed)?")


@dataclass(frozen=True)
class Entry:
    path: Path
    state: str  # finished, unfinished or cache
    size: int
    last_used: float

    @property
    def kind(self) -> str:
        return self.path.parent.name


def entries(store: Path) -> Iterator[Entry]:
    """Only folders that specflow made, so that pruning the wrong folder removes nothing."""
    for path in sorted(store.glob("*/*")):
        if not (_ENTRY.fullmatch(path.name) and path.is_dir()) or path.is_symlink():
            continue
        with suppress(FileNotFoundError, ValueError):  # a running job has just renamed it
            if path.suffix == ".removed" or (path.suffix and (path / ATTEMPT).exists()):
                state = "unfinished"
            else:
                state = "cache" if read_json(path / MANIFEST).get("shared") else "finished"
            size = sum(file_size(file) or 0 for file in path.rglob("*") if file.is_file())
            yield Entry(path, state, size, last_used(path))


def prune(entry: Entry) -> bool:
    """Remove an entry. False if a running job is using it."""
    with sole_use(entry.path) as alone:
        if alone and entry.path.exists():
            remove(entry.path)
        return alone
