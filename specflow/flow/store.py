"""Keep stages' results in the store: a folder for each key, which is either whole or absent.

Under STORE/KIND/, one key may have these entries:

    KEY/            the finished artifact, with its manifest.json
    KEY.partial/    an attempt, which is renamed to KEY/ once it has finished
    KEY.removed/    a folder that is being deleted
    KEY.lock        locked by the process that computes the key
    KEY.used        locked by every job that uses the key, and dated by its last use
    KEY.claim       has the stamp with which those jobs use it; see `claims.py`
    KEY.forced      names the last command that had this stage in `force`
    KEY.forcing     says whether that command came to its end; see `forcing.py`
    KEY.pinned      keeps the key from being pruned
"""

import fcntl
import os
import re
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from specflow.base.checksums import changed_files, describe_files
from specflow.base.files import TEMPORARY, digest, read_json, sync, write_json
from specflow.base.versions import versions
from specflow.flow.manifest import FORMAT, MANIFEST, SPARE_MANIFEST, read_manifest, write_manifest

ENTRY_NAME = re.compile(r"[0-9a-f]{20}(\.partial|\.removed)?")  # of a folder under STORE/KIND/
ATTEMPT = ".attempt"  # in a partial folder; holds the stamp with which the attempt began


@dataclass(frozen=True)
class Artifact:
    """One key's place in the store.

    `stamp` changes when this stage or one before it is forced. The key does not, so the stamp is
    what tells a current folder from one that was made from since-replaced inputs.
    """

    store: Path
    kind: str
    key: str
    stamp: str = ""

    @property
    def path(self) -> Path:
        return self.store / self.kind / self.key

    @property
    def partial(self) -> Path:
        return self.path.with_suffix(".partial")

    def manifest(self) -> dict[str, Any] | None:
        """Return the manifest, if the artifact is finished and current."""
        manifest = read_manifest(self.path)
        return manifest if manifest and manifest["stamp"] == self.stamp else None

    def damaged_files(self, skip: Collection[str] = (), quick: bool = False) -> list[str]:
        """Return the files that are gone or changed. The options are those of `changed_files`."""
        return changed_files(self.path, self.manifest() or {}, skip, quick)

    @contextmanager
    def lock(self, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Keep other processes off this key. The lock ends with its holder, however that dies."""
        lock = FileLock(self.path.with_suffix(".lock"))
        try:
            lock.acquire(blocking=False)
        except Timeout:
            on_wait()
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def begin(self, resume: bool) -> Path:
        """Return the partial folder to work in. The caller holds the lock.

        With `resume`, it keeps the files of an earlier attempt that had the same stamp.
        """
        marker = self.partial / ATTEMPT
        if self.partial.exists():
            if resume and _read_note(marker) == self.stamp:
                for leftover in self.partial.rglob(f".*{TEMPORARY}"):
                    leftover.unlink()
                return self.partial
            remove(self.partial)
        write_json(marker, self.stamp)
        return self.partial

    def publish(self, details: dict[str, Any]) -> None:
        """Make the partial folder the artifact, in one rename. The caller holds the lock."""
        contents = describe_files(self.partial, leave_out=(MANIFEST, SPARE_MANIFEST, ATTEMPT))
        for name in contents["files"]:
            sync(self.partial / name)
        manifest = {
            "format": FORMAT,
            "kind": self.kind,
            "key": self.key,
            "stamp": self.stamp,
            "forced_by": self.last_force(),
            "created": time.time(),
            "versions": versions(),
            **details,
            **contents,
        }
        write_manifest(self.partial, manifest)
        if self.path.exists():
            remove(self.path)
        self.partial.rename(self.path)
        (self.path / ATTEMPT).unlink()

    def reopen(self, disposable: Collection[str] = ()) -> None:
        """Turn a damaged artifact into an attempt with its whole files. The caller holds the lock.

        An entry in `disposable` stays only if all of it is whole, so that no stage resumes from
        half of its checkpoints.
        """
        damaged = self.damaged_files()
        spoilt = {name.partition("/")[0] for name in damaged}.intersection(disposable)
        whole = (self.manifest() or {}).get("files", {}).keys() - set(damaged)
        if self.partial.exists():
            remove(self.partial)
        self.path.rename(self.partial)
        for file in list(self.partial.rglob("*")):
            name = file.relative_to(self.partial)
            if file.is_file() and (str(name) not in whole or name.parts[0] in spoilt):
                file.unlink()
        write_json(self.partial / ATTEMPT, self.stamp)

    def last_force(self) -> str:
        """Return the name of the last invocation that forced this key, or "" if none has."""
        recorded = _read_note(self.path.with_suffix(".forced"))
        return str(recorded or (read_manifest(self.path) or {}).get("forced_by", ""))

    def record_force(self, invocation: str) -> None:
        write_json(self.path.with_suffix(".forced"), invocation)


def _read_note(path: Path) -> Any:
    """Return what a small JSON file holds, or None if it is missing or damaged."""
    with suppress(FileNotFoundError, ValueError):
        return read_json(path)
    return None


def shared_path(store: Path, kind: str, identity: Any) -> Path:
    return store / kind / digest(identity)[:20]


@contextmanager
def shared_folder(store: Path, kind: str, identity: Any) -> Iterator[Path]:
    """Yield a cache folder that all stages with the same `identity` share.

    It is never published as a whole, so each file in it must be written atomically.
    """
    folder = shared_path(store, kind, identity)
    with in_use(folder):
        if not read_manifest(folder):
            manifest = {"format": FORMAT, "kind": kind, "key": folder.name, "created": time.time()}
            write_manifest(folder, manifest | {"versions": versions(), "shared": True})
        yield folder


@contextmanager
def build_once(
    store: Path, kind: str, identity: Any, make: Callable[[Path], None]
) -> Iterator[Path]:
    """Yield a shared folder, after calling `make` to fill it unless it is there and whole."""
    with shared_folder(store, kind, identity) as shared:
        finished, partial = shared / "model", shared / "partial"
        with FileLock(shared / "lock"):
            manifest = read_manifest(shared) or {}
            if finished.is_dir() and changed_files(finished, manifest):
                remove(finished)
            if not finished.is_dir():
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                make(partial)
                for file in partial.iterdir():
                    sync(file)
                write_manifest(shared, manifest | describe_files(partial))
                partial.rename(finished)
        yield finished


@contextmanager
def in_use(folder: Path) -> Iterator[None]:
    """Note that a folder is used now, and keep it from being pruned meanwhile."""
    with ExitStack() as stack:
        with suppress(OSError):  # a store that is read-only or full can still be read
            folder.parent.mkdir(parents=True, exist_ok=True)
            marker = stack.enter_context(folder.with_suffix(".used").open("a+b"))
            fcntl.flock(marker, fcntl.LOCK_SH)
            os.utime(marker.name)
        yield


@contextmanager
def sole_use(folder: Path) -> Iterator[bool]:
    """Yield whether no job is using the folder. If none is, none can start until the block ends."""
    with folder.with_suffix(".used").open("a+b") as marker:
        try:
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
        else:
            yield True


def last_used(folder: Path) -> float:
    """Return the time at which a job last changed or used the folder."""
    marker = folder.with_suffix(".used")
    paths = [folder, marker] if marker.exists() else [folder]
    return max(path.stat().st_mtime for path in paths)


def remove(folder: Path) -> None:
    """Delete a folder. It is renamed first, so that nobody sees it half deleted."""
    renamed = folder.with_suffix(".removed")
    if folder != renamed:
        shutil.rmtree(renamed, ignore_errors=True)
        folder.rename(renamed)
    shutil.rmtree(renamed)
