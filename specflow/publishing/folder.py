"""Puts a draft in its folder, so that the folder holds a whole draft at every instant.

The work is done beside the folder, in a hidden one that has these entries at times:

    scratch/        a draft that is being written or deleted
    spare/          a whole draft: the new one until it is exchanged with the folder, then the old
    replaced.json   the file list of the draft that is to become FOLDER.previous

They show how far a killed process got, so the next one to publish there can finish its work.
"""

import ctypes
import errno
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from specflow.base.errors import UserError
from specflow.base.files import TEMPORARY, check_disk, copy_file, file_digest, sync
from specflow.base.hub import FILE_LIST
from specflow.publishing.contents import Digests, first_edit, names_in, read_file_list

_SCRATCH, _SPARE, _REPLACED = "scratch", "spare", "replaced.json"
_ACCESS_LISTS = ("system.posix_acl_access", "system.posix_acl_default")
_SWAP = 2  # RENAME_EXCHANGE on Linux, and RENAME_SWAP on macOS
_AT_FDCWD = -100


def previous_of(folder: Path) -> Path:
    """Where the draft that was last replaced is kept."""
    return folder.with_name(f"{folder.name}.previous")


def check_destination(folder: Path, store: Path, needed_bytes: float = 0) -> None:
    """Raise `UserError` unless a draft can be published to `folder`."""
    if folder.is_relative_to(store.resolve()):
        raise UserError(f"publish.path={folder} is in the store, which is pruned. Name another.")
    if store.resolve().is_relative_to(folder) or Path.cwd().is_relative_to(folder):
        raise UserError(f"publish.path={folder} cannot be replaced. Name a new folder inside it.")
    parent = next(path for path in folder.parents if os.path.lexists(path))
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise UserError(f"publish.path: nothing can be written in {parent}. Name another folder.")
    check_disk("publish.path", needed_bytes, parent, "Free some space, or name another folder.")
    if parent == folder.parent:
        with _locked(folder) as work:
            _check_replaceable(folder, work / _SPARE)
            if _holds_files(folder):
                _try_replacing(folder, work / _SCRATCH)


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yield an empty folder. Once it is filled, file list included, it takes `folder`'s place."""
    with _locked(folder) as work:
        scratch, spare = work / _SCRATCH, work / _SPARE
        _check_replaceable(folder, spare)
        _finish(folder, work)
        make_like(folder, scratch)
        yield scratch

        for path in [*scratch.rglob("*"), scratch]:
            sync(path)
        _check_replaceable(folder, spare)  # an upload may have taken hours
        if not _holds_files(folder):
            scratch.replace(folder)
            sync(folder.parent)
            return
        for path in scratch.rglob("*"):
            old = folder / path.relative_to(scratch)
            if not old.exists():
                old = folder if path.is_dir() else folder / FILE_LIST
            _copy_permissions(old, path)
        # Publishing the same weights again must not push the real predecessor out.
        is_same_draft = weights_of(folder).items() <= weights_of(scratch).items()
        try:
            if not is_same_draft:
                copy_file(folder / FILE_LIST, work / _REPLACED)
            scratch.rename(spare)
            sync(work)
            exchange(spare, folder)
            sync(folder.parent)
        finally:
            _finish(folder, work)


def weights_of(folder: Path) -> Digests:
    """The listed files that a draft has learned: its weights, and the record of its prompts."""
    listed = read_file_list(folder / FILE_LIST)
    return {name: listed[name] for name in listed if name.endswith((".safetensors", ".bin", ".pt"))}


@contextmanager
def _locked(folder: Path) -> Iterator[Path]:
    """Yield the hidden folder to work in, to one process at a time."""
    work = folder.with_name(f".{folder.name}.publishing")
    lock = folder.with_name(f"{work.name}.lock")
    try:
        with FileLock(lock):
            try:
                work.mkdir(mode=0o700, exist_ok=True)
                shutil.rmtree(work / _SCRATCH, ignore_errors=True)
                yield work
            finally:
                shutil.rmtree(work / _SCRATCH, ignore_errors=True)
                with suppress(OSError):  # it stays if there is something left to finish
                    work.rmdir()
                lock.unlink()  # a process that waits for it makes a new one
    except OSError as error:
        raise UserError(
            f"publish.path={folder} cannot be written ({error}). Mend that, or name another folder."
        ) from None


def _finish(folder: Path, work: Path) -> None:
    """Make the replaced draft the previous one, and delete whichever draft is left over."""
    spare, previous = work / _SPARE, previous_of(folder)
    replaced = read_file_list(work / _REPLACED)
    if replaced and read_file_list(spare / FILE_LIST) == replaced:
        if _holds_files(previous):
            exchange(spare, previous)
        else:
            spare.replace(previous)
        sync(folder.parent)
    (work / _REPLACED).unlink(missing_ok=True)
    if spare.exists():
        check_unedited(spare)  # in case a file was saved just before an exchange
        spare.rename(work / _SCRATCH)
    for leftover in work.glob(f".*{TEMPORARY}"):
        leftover.unlink()
    shutil.rmtree(work / _SCRATCH, ignore_errors=True)


def _holds_files(folder: Path) -> bool:
    return folder.exists() and any(folder.iterdir())


def _check_replaceable(folder: Path, spare: Path) -> None:
    for path in (folder, previous_of(folder), spare):
        if path.is_symlink():
            raise UserError(
                f"publish.path: {path} is a link, and what it points to may be a draft to keep. "
                "Publish to a new folder, and point the link there."
            )
        if path.is_mount() or (path.exists() and not os.access(path, os.W_OK)):
            raise UserError(
                f"publish.path: {path} is write-protected or a mount point, and cannot be "
                "replaced. Name a new folder."
            )
        if path.exists():
            check_unedited(path)


def check_unedited(folder: Path) -> None:
    def digest_of(name: str) -> str | None:
        file = folder / name
        return file_digest(file) if stat.S_ISREG(file.lstat().st_mode) else None

    edit: str | None = "is a file that specflow did not publish"
    if folder.is_dir():
        edit = first_edit(names_in(folder), read_file_list(folder / FILE_LIST), digest_of)
    if edit:
        raise UserError(f"publish.path: {folder} {edit}. Move it away, or name a new folder.")


def _try_replacing(folder: Path, scratch: Path) -> None:
    """Do to two empty folders what will be done to this one."""
    first, second = scratch / "first", scratch / "second"
    second.mkdir(parents=True)
    make_like(folder, first)
    try:
        exchange(first, second)
    except OSError:
        raise UserError(
            f"publish.path={folder} holds a draft, and its file system cannot replace a folder in "
            "one step, so a server could find none there. Name a new folder for each draft."
        ) from None


def make_like(folder: Path, new: Path) -> None:
    """Make a folder that no more people can read than `folder`, from its first file on."""
    new.mkdir(exist_ok=True)
    if folder.exists():
        _copy_permissions(folder, new)


def _copy_permissions(old: Path, new: Path) -> None:
    """Copy the mode, the group, any access lists and, where that is allowed, the owner."""
    owner, group = old.stat().st_uid, old.stat().st_gid
    with suppress(PermissionError):
        os.chown(new, owner, group)
    if new.stat().st_gid != group:
        try:
            os.chown(new, -1, group)
        except PermissionError:
            raise UserError(
                f"publish.path: {old} belongs to a group that you are not in, so its permissions "
                "cannot be kept. Name a new folder."
            ) from None
    for name in _ACCESS_LISTS:  # those that it has inherited, and `old` may not have
        with suppress(OSError, AttributeError):
            os.removexattr(new, name)
    shutil.copystat(old, new)
    os.utime(new)  # with the old time, rsync would take new weights for the old ones


def exchange(first: Path, second: Path) -> None:
    """Swap two folders in one step. Raise `OSError` on a file system that cannot, such as NFS."""
    libc = ctypes.CDLL(None, use_errno=True)
    if sys.platform == "darwin":
        result = libc.renamex_np(bytes(first), bytes(second), _SWAP)
    elif hasattr(libc, "renameat2"):
        result = libc.renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _SWAP)
    else:
        raise OSError(errno.ENOSYS, "this system has no renameat2")
    if result != 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), str(second))
