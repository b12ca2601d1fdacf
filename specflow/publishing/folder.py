"""Puts a published folder in place, so that it is whole or absent, and loses nothing of the user's.

Each has a list of its files, `published.json`. Only a folder that matches its list is replaced.
"""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from specflow.base.errors import UserError
from specflow.base.files import file_digest, nearest_existing, read_json, sync, write_json

_FILE_LIST = "published.json"
_FORMAT_VERSION = 1


def previous_of(folder: Path) -> Path:
    """Where the draft that was last replaced is kept."""
    return folder.with_name(f"{folder.name}.previous")


def check_destination(folder: Path, store: Path) -> None:
    if folder.is_relative_to(store.resolve()):
        raise UserError(f"publish.path={folder} is in the store, which is pruned. Name another.")
    parent = nearest_existing(folder.parent)
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise UserError(f"publish.path: nothing can be written in {parent}. Name another folder.")
    if folder.is_mount() or folder == Path.cwd():
        raise UserError(f"publish.path={folder} cannot be replaced. Name a new folder inside it.")
    for path in (folder, previous_of(folder)):
        if path.exists() and not _is_replaceable(path):
            raise UserError(
                f"publish.path: {path} holds something that specflow did not publish. Move it "
                "away, or name a new folder."
            )


def _is_replaceable(folder: Path) -> bool:
    if not folder.is_dir():
        return False
    return {path.name for path in folder.iterdir()} <= {_FILE_LIST, *_listed_files(folder)}


def _listed_files(folder: Path) -> dict[str, str]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return dict(read_json(folder / _FILE_LIST)["sha256"])
    return {}


def write_file_list(folder: Path) -> None:
    digests = {path.name: file_digest(path) for path in sorted(folder.iterdir())}
    write_json(folder / _FILE_LIST, {"format": _FORMAT_VERSION, "sha256": digests})


@contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """Yield an empty, hidden folder. Whatever is still in that place at the end is removed."""
    folder = parent / f".publishing-{uuid.uuid4().hex[:8]}"
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def move_into_place(staged: Path, folder: Path) -> Path | None:
    """Rename `staged` to `folder`. If another draft was there, return where that is now."""
    for file in staged.iterdir():
        sync(file)
    if not (folder.exists() and any(folder.iterdir())):
        staged.replace(folder)
        return None
    # Publishing the same weights again must not push the real predecessor out.
    is_same_draft = _weights_of(folder) == _weights_of(staged)
    with staging_folder(folder.parent) as discarded:
        replaced = discarded / "same" if is_same_draft else previous_of(folder)
        if replaced.exists():
            replaced.rename(discarded / "older")
        folder.rename(replaced)
        try:
            staged.rename(folder)
        except BaseException:
            replaced.rename(folder)
            raise
    return None if is_same_draft else replaced


def _weights_of(folder: Path) -> dict[str, str]:
    return {path.name: file_digest(path) for path in folder.glob("*.safetensors")}
