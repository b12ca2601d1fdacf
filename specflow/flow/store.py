"""Keep stages' results in the store: a folder for each key, which is either whole or absent.

Under STORE/KIND/, one key may have these entries:

    KEY/            the finished artifact, with its manifest.json
    KEY.partial/    an attempt, which is renamed to KEY/ once it has finished
    KEY.removed/    a folder that is being deleted
    KEY.lock        locked by the process that computes the key
    KEY.used        locked by every job that uses the key, and dated by its last use
    KEY.forced      names the last command that had this stage in `force`
"""

import errno
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from specflow.base.errors import UserError
from specflow.base.files import (
    TEMPORARY,
    digest,
    file_size,
    nearest_existing,
    read_json,
    sync,
    write_json,
)
from specflow.base.versions import versions

FORMAT = 1
MANIFEST = "manifest.json"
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
        try:
            manifest: dict[str, Any] = read_json(self.path / MANIFEST)
        except (FileNotFoundError, ValueError):
            return None
        if manifest["format"] > FORMAT:
            raise UserError(f"{self.path} is from a newer specflow. Upgrade, or set another store.")
        return manifest if manifest["stamp"] == self.stamp else None

    def damaged_files(self) -> list[str]:
        """Return the files that are gone, or no longer have the size that the manifest gives."""
        sizes = (self.manifest() or {}).get("files", {})
        return [name for name, size in sizes.items() if file_size(self.path / name) != size]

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
            if resume and marker.exists() and read_json(marker) == self.stamp:
                for leftover in self.partial.rglob(f".*{TEMPORARY}"):
                    leftover.unlink()
                return self.partial
            remove(self.partial)
        write_json(marker, self.stamp)
        return self.partial

    def publish(self, details: dict[str, Any]) -> None:
        """Make the partial folder the artifact, in one rename. The caller holds the lock."""
        file_sizes = {}
        for file in sorted(self.partial.rglob("*")):
            name = str(file.relative_to(self.partial))
            if file.is_file() and name not in (MANIFEST, ATTEMPT):
                sync(file)
                file_sizes[name] = file.stat().st_size
        manifest = {
            "format": FORMAT,
            "kind": self.kind,
            "key": self.key,
            "stamp": self.stamp,
            "created": time.time(),
            "versions": versions(),
            **details,
            "files": file_sizes,
        }
        write_json(self.partial / MANIFEST, manifest)
        if self.path.exists():
            remove(self.path)
        self.partial.rename(self.path)
        (self.path / ATTEMPT).unlink()

    def reopen(self, damaged: list[str]) -> None:
        """Turn a damaged artifact into an unfinished attempt. The caller holds the lock."""
        if self.partial.exists():
            remove(self.partial)
        self.path.rename(self.partial)
        for name in [*damaged, MANIFEST]:
            (self.partial / name).unlink(missing_ok=True)
        write_json(self.partial / ATTEMPT, self.stamp)

    def last_force(self) -> str:
        """Return the name of the last invocation that forced this key, or "" if none has."""
        path = self.path.with_suffix(".forced")
        return str(read_json(path)) if path.exists() else ""

    def record_force(self, invocation: str) -> None:
        write_json(self.path.with_suffix(".forced"), invocation)


def check_locks(store: Path) -> None:
    """Refuse a file system without `flock`, on which jobs would overwrite each other's work."""
    try:
        # The store is not made yet, since a run that is refused should leave none behind.
        with tempfile.TemporaryFile(dir=nearest_existing(store)) as probe:
            fcntl.flock(probe, fcntl.LOCK_EX)
    except OSError as error:
        # A store that is read-only or full can still be read.
        if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise UserError(
                f"The file system of {store} has no file locks ({error.strerror}). Mount it with "
                "them (Lustre: -o flock; NFS: a running lock daemon), or set store=DIR elsewhere."
            ) from None


def is_from_first_release(manifest: dict[str, Any]) -> bool:
    """Return whether version 0.1 made an artifact. It alone recorded no versions."""
    return "versions" not in manifest


def shared_path(store: Path, kind: str, identity: Any) -> Path:
    return store / kind / digest(identity)[:20]


@contextmanager
def shared_folder(store: Path, kind: str, identity: Any) -> Iterator[Path]:
    """Yield a cache folder that all stages with the same `identity` share.

    It is never published as a whole, so each file in it must be written atomically.
    """
    folder = shared_path(store, kind, identity)
    with in_use(folder):
        if not (folder / MANIFEST).exists():
            manifest = {"format": FORMAT, "kind": kind, "key": folder.name, "created": time.time()}
            write_json(folder / MANIFEST, manifest | {"versions": versions(), "shared": True})
        yield folder


@contextmanager
def build_once(
    store: Path, kind: str, identity: Any, make: Callable[[Path], None]
) -> Iterator[Path]:
    """Yield a shared folder, after calling `make` to fill it unless some process has done so."""
    with shared_folder(store, kind, identity) as shared:
        finished, partial = shared / "model", shared / "partial"
        with FileLock(shared / "lock"):
            if not finished.is_dir():
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                make(partial)
                for file in partial.iterdir():
                    sync(file)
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
