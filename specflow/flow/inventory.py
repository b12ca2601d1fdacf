"""List what the store holds, pin entries, and remove them."""

import fcntl
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.base.files import file_size, read_json, write_json
from specflow.flow.manifest import MANIFEST, read_manifest
from specflow.flow.store import ATTEMPT, ENTRY_NAME, in_use, remove


@dataclass(frozen=True)
class Entry:
    """One folder of the store: an artifact, an unfinished attempt at one, or a shared cache."""

    path: Path
    state: str  # finished, unfinished, cache, damaged or newer
    manifest: dict[str, Any]  # empty unless it is finished or a cache
    created: float  # as time.time() counts
    last_used: float  # when a job last changed or used it

    @property
    def kind(self) -> str:
        return self.path.parent.name

    @property
    def key(self) -> str:
        return self.path.stem

    @property
    def name(self) -> str:
        """KIND/KEY, which is how a manifest names its inputs."""
        return f"{self.kind}/{self.path.name}"

    @property
    def inputs(self) -> dict[str, str]:
        """The `name` of each artifact that this one was made from, by role."""
        return dict(self.manifest.get("inputs", {}))

    @property
    def pin_file(self) -> Path:
        return self.path.with_suffix(".pinned")

    @property
    def is_pinned(self) -> bool:
        return self.path.suffix != ".removed" and self.pin_file.exists()

    @cached_property
    def size(self) -> int:
        """In bytes."""
        with suppress(FileNotFoundError):  # a job has just renamed it
            return sum(file_size(file) or 0 for file in self.path.rglob("*") if file.is_file())
        return 0


Store = dict[str, Entry]  # by `Entry.name`


def entries(store: Path, kind: str = "*") -> Iterator[Entry]:
    """Yield only the folders that specflow made, so that pruning a wrong path removes nothing."""
    for path in sorted(store.glob(f"{kind}/*")):
        if not (ENTRY_NAME.fullmatch(path.name) and path.is_dir()) or path.is_symlink():
            continue
        # A job may have just renamed it, and in a shared store it may be closed to this user.
        with suppress(FileNotFoundError, PermissionError):
            state, manifest = _inspect(path)
            if state:
                created = manifest.get("created")
                created = created if isinstance(created, float) else path.stat().st_mtime
                marker = path.with_suffix(".used")
                dated = [path, marker] if marker.exists() else [path]
                last_used = max(file.stat().st_mtime for file in dated)
                yield Entry(path, state, manifest, created, last_used)


def _inspect(path: Path) -> tuple[str | None, dict[str, Any]]:
    """Return a folder's state and manifest. The state is None if specflow did not make it."""
    if path.suffix == ".removed" or (path.suffix == ".partial" and (path / ATTEMPT).exists()):
        return "unfinished", {}
    try:
        manifest = read_manifest(path)
    except UserError:
        return "newer", {}
    if manifest:
        return "cache" if manifest.get("shared") else "finished", manifest
    traces = [path / MANIFEST, path.with_suffix(".used")]
    return "damaged" if any(trace.exists() for trace in traces) else None, {}


def migration_notes(folder: Path) -> dict[str, str] | None:
    """Return what `store migrate` did with a folder, or None if it has never seen it.

    For each artifact that asked for the folder, that is its new name, or "" if it was left behind.
    """
    file = folder.with_name(f"{folder.name}.migrated")
    return dict(read_json(file)) if file.exists() else None


def note_migration(folder: Path, notes: dict[str, str]) -> None:
    all_notes = (migration_notes(folder) or {}) | notes
    write_json(folder.with_name(f"{folder.name}.migrated"), all_notes)


def new_names(entry: Entry) -> list[str]:
    return sorted(set((migration_notes(entry.path) or {}).values()) - {""})


def pin(entry: Entry) -> None:
    """Keep an entry's key from being pruned."""
    with in_use(entry.path):  # so that a prune is either over, or sees the pin
        if not entry.path.exists():
            raise UserError(f"{entry.name} has just been removed.")
        entry.pin_file.touch()


def prune(entry: Entry) -> bool:
    """Remove an entry, unless it is pinned or a running job uses it. Return whether it is gone."""
    with entry.path.with_suffix(".used").open("a+b") as marker:
        try:  # while this lock is held, no job can enter `in_use`
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        if entry.is_pinned:
            return False
        remove(entry.path)
        return True
