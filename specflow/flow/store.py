"""Keep stages' results in the store: a folder for each key, which is either whole or absent.

A finished folder never changes, unless it is damaged. Under STORE/KIND/, a key has these entries:

    KEY/            the finished artifact, with its manifest.json
    KEY.partial/    an attempt, which is renamed to KEY/ once it has finished
    KEY.removed/    a folder that is being deleted
    KEY.lock        locked by the process that computes the key
    KEY.used        locked by every job that uses the key, and dated by its last use
    KEY.forced      says that `force=` asked for this key; see `forcing.py`
    KEY.pinned      keeps the key from being pruned
"""

import errno
import fcntl
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import AcquireReturnProxy, FileLock, Timeout

from specflow.base.checksums import changed_files, describe_files
from specflow.base.errors import UserError
from specflow.base.files import (
    TEMPORARY,
    copy_file,
    digest,
    link_file,
    nearest_existing,
    sync,
    write_json,
)
from specflow.base.versions import versions
from specflow.flow.manifest import FORMAT, MANIFEST, SPARE_MANIFEST, read_manifest, write_manifest

KEY_LENGTH = 20
ENTRY_NAME = re.compile(r"[0-9a-f]{20}(\.partial|\.removed)?")  # of a folder under STORE/KIND/
ATTEMPT = ".attempt"  # in a partial folder, with the store's format
OWN_FILES = (MANIFEST, SPARE_MANIFEST, ATTEMPT)  # which the store writes, and no stage


@dataclass(frozen=True)
class Artifact:
    """Where the store keeps the result for one key."""

    store: Path
    kind: str
    key: str
    is_successor: bool = False  # it supersedes an earlier result of the same settings and inputs

    @property
    def name(self) -> str:
        """KIND/KEY, which is how a manifest names its inputs."""
        return f"{self.kind}/{self.key}"

    @property
    def path(self) -> Path:
        return self.store / self.kind / self.key

    @property
    def partial(self) -> Path:
        return self.path.with_suffix(".partial")

    def manifest(self) -> dict[str, Any] | None:
        """Return the manifest, if the artifact is finished and is not being repaired."""
        return None if self.partial.exists() else read_manifest(self.path)

    def damaged_files(self, skip: Collection[str] = (), quick: bool = False) -> list[str]:
        """Return the files that are gone or changed. The options are those of `changed_files`."""
        return changed_files(self.path, read_manifest(self.path) or {}, skip, quick)

    def lock(self, on_wait: Callable[[], None] = lambda: None) -> AcquireReturnProxy:
        """Keep other processes off this key. The lock ends with its holder, however that dies."""
        lock = FileLock(self.path.with_suffix(".lock"))
        try:
            return lock.acquire(blocking=False)
        except Timeout:
            on_wait()
        return lock.acquire()

    def begin(self, resume: bool) -> Path:
        """Return the partial folder to work in. The caller holds the lock.

        With `resume`, it keeps the files of an earlier attempt.
        """
        if not resume:
            remove(self.partial)
        for leftover in self.partial.rglob(f".*{TEMPORARY}"):
            leftover.unlink()
        write_json(self.partial / ATTEMPT, {"format": FORMAT})
        return self.partial

    def publish(self, details: dict[str, Any]) -> None:
        """Make the partial folder the artifact, in one rename. The caller holds the lock.

        Its files are hashed, unless `details` has their checksums already.
        """
        if "files" not in details:
            details = details | describe_files(self.partial, leave_out=OWN_FILES)
            for name in details["files"]:
                sync(self.partial / name)
        where = {"format": FORMAT, "store": self.store, "kind": self.kind, "key": self.key}
        write_manifest(
            self.partial, {"created": time.time(), "versions": versions()} | details | where
        )
        remove(self.path, replacement=self.partial)
        (self.path / ATTEMPT).unlink()

    def begin_repair(self, disposable: Collection[str]) -> None:
        """Begin an attempt that has the damaged artifact's whole files. The caller holds the lock.

        An entry in `disposable` is taken only if all of it is whole, so that no stage resumes from
        half of its checkpoints.
        """
        damaged = self.damaged_files()
        spoilt = {name.partition("/")[0] for name in damaged}.intersection(disposable)
        names = (read_manifest(self.path) or {}).get("files", {}).keys() - set(damaged)
        whole = [name for name in names if name.partition("/")[0] not in spoilt]
        share_files(self.path, self.begin(resume=False), whole)


def share_files(source: Path, attempt: Path, names: Iterable[str]) -> None:
    """Give an attempt some files of another folder, which stays as it is.

    Tensors are linked, as stages only ever replace such files. Others may be appended to.
    """
    for name in names:
        share = link_file if name.endswith((".safetensors", ".ckpt")) else copy_file
        share(source / name, attempt / name)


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


def shared_path(store: Path, kind: str, identity: Any) -> Path:
    return store / kind / digest(identity)[:KEY_LENGTH]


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


def folders_named_in(settings: Any) -> set[Path]:
    """Return the folders, of any store, into which paths among these plain settings lead."""
    if isinstance(settings, dict | list):
        values = settings.values() if isinstance(settings, dict) else settings
        return {folder for value in values for folder in folders_named_in(value)}
    with suppress(TypeError, ValueError, OSError, RuntimeError):  # it is no path
        path = Path(settings).expanduser().resolve()
        folders = [folder for folder in (path, *path.parents) if ENTRY_NAME.fullmatch(folder.name)]
        return {folder for folder in folders if (folder / MANIFEST).exists()}
    return set()


def remove(folder: Path, replacement: Path | None = None) -> None:
    """Delete a folder if it exists. It is renamed first, so that nobody sees it half deleted."""
    renamed = folder.with_suffix(".removed")
    if folder != renamed and folder.exists():
        shutil.rmtree(renamed, ignore_errors=True)
        folder.rename(renamed)
    if replacement:
        replacement.rename(folder)
    if renamed.exists():
        shutil.rmtree(renamed)
