"""Tells a hub name from a path, and finds the data files that a path stands for."""

import glob
import logging
import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from specflow.base.errors import UserError
from specflow.base.text import printable_name
from specflow.flow.store import ATTEMPT, ENTRY_NAME, MANIFEST

log = logging.getLogger(__name__)

HUB_PREFIX = "hf://datasets/"
_KIND_BY_EXTENSION = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".jsonlines": "jsonl",
    ".json": "json",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".csv": "csv",
    ".tsv": "tsv",
    ".txt": "text",
    ".text": "text",
}
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_EXTENSION = re.compile(r"\.([a-z]+|bz2|lz4|7z)$", re.IGNORECASE)

_HIDDEN_PREFIXES = (".", "__", "~$")  # as in .git, __MACOSX, and Excel's lock files
# Files that describe a data set, and come with it.
_DESCRIPTION_FILE = re.compile(
    r"(.*[._-])?(readme|licen[cs]es?|notice|copying)(-[\w.-]+)?(\.te?xt|\.md|\.rst)?"
    r"|(changelog|citation|authors|requirements|(md5|sha\d*|check)sums?)(\.txt|\.md)?"
    r"|(manifest|metadata|state|config|stats|schema|croissant|dataset_(infos?|dict))\.json",
    re.IGNORECASE,
)
# By convention, a folder of just this name has a text file per licence, such as MIT.txt.
_LICENCE_FOLDER = re.compile(r"licen[cs]es?", re.IGNORECASE)


def is_hub_name(path: str) -> bool:
    """Tell whether `path` is owner/name, and neither a file's name nor inside a local folder."""
    if path.startswith(HUB_PREFIX):
        return True
    if not _HUB_NAME.fullmatch(path) or _EXTENSION.search(path):
        return False
    owner = path.partition("/")[0]
    return not os.path.isdir(owner)  # noqa: PTH112 - Path's raises on a long name


def kind_by_name(file: Path) -> str | None:
    """Return the kind of data that the file's extension announces, such as "jsonl"."""
    unzipped_name = file.name.lower().removesuffix(".gz")
    return _KIND_BY_EXTENSION.get(Path(unzipped_name).suffix)


def data_files(path: str) -> list[Path]:
    """List the files that a file name, a folder or a glob stands for, in reading order."""
    if "://" in path:
        raise UserError(
            f"Data is not read from addresses such as '{path}'. Download the file, or name a hub "
            "data set as owner/name."
        )
    if not path.strip():
        raise UserError("The data path is empty. Name a file, a folder, a glob or a hub data set.")
    try:
        return _find_files(os.path.expanduser(path))  # noqa: PTH111 - Path's raises on a bad user
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or path}: {error.strerror}.") from error


def _find_files(path: str) -> list[Path]:
    location = Path(path)
    if location.is_file():
        return [location]
    if location.is_dir():
        files = list(_files_in_folder(location))
    elif location.exists():
        raise UserError(f"{path} is not a regular file. Save the data to a file first.")
    elif any(character in path for character in "*?["):
        files = _files_matching(path)
    else:
        raise UserError(
            f"Data path '{path}' does not exist (looked for {location.absolute()}). "
            f"Check the path; a hub data set is written owner/name or {HUB_PREFIX}owner/name."
        )
    # Writers of shards leave empty files behind.
    files = [file for file in files if file.stat().st_size]
    if not files:
        raise UserError(
            f"No data files found at '{path}'. Point it at .jsonl, .json, .parquet, .csv, .tsv or "
            ".txt files, gzipped or not, that are not empty."
        )
    return files


def _files_matching(pattern: str) -> list[Path]:
    """Expand a glob. Files with an unknown extension count only if there are no others."""
    known_files: set[Path] = set()
    unknown_files = []
    names = glob.glob(pattern, recursive=True)  # noqa: PTH207 - the pattern may be absolute
    for match in sorted(map(Path, names)):
        if match.name.startswith(_HIDDEN_PREFIXES):
            continue
        if match.is_dir():
            known_files.update(_files_in_folder(match, is_named_by_user=False))
        elif not match.is_file():
            continue
        elif _DESCRIPTION_FILE.fullmatch(match.name):
            _warn_if_readable(match)
        elif kind_by_name(match):
            known_files.add(match)
        else:
            unknown_files.append(match)
    # A pattern that finds nothing else is meant for them, as when saved chats are reused.
    own_files = {file for file in known_files if any(map(_is_own_output, file.parents))}
    return sorted(known_files - own_files or own_files) or unknown_files


def _is_own_output(folder: Path) -> bool:
    """Whether specflow wrote this folder: that of a run or a sweep, or an entry of a store."""
    is_store_entry = ENTRY_NAME.fullmatch(folder.name)
    markers = (MANIFEST, ATTEMPT) if is_store_entry else (".hydra", "multirun.yaml")
    return any((folder / marker).exists() for marker in markers)


def _holds_no_data(subfolder: Path) -> bool:
    is_model = (subfolder / "config.json").exists() and any(subfolder.glob("*.safetensors"))
    return is_model or _is_own_output(subfolder)


def _files_in_folder(
    folder: Path, is_named_by_user: bool = True, ancestors: frozenset[Path] = frozenset()
) -> Iterator[Path]:
    real_folder = folder.resolve()
    if real_folder in ancestors:  # a link that leads back up
        return
    holds_licences = not is_named_by_user and _LICENCE_FOLDER.fullmatch(folder.name)
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith(_HIDDEN_PREFIXES):
            continue
        kind = kind_by_name(entry)
        if entry.is_dir():
            if _holds_no_data(entry):
                continue
            yield from _files_in_folder(
                entry, is_named_by_user=False, ancestors=ancestors | {real_folder}
            )
        elif _DESCRIPTION_FILE.fullmatch(entry.name) or (holds_licences and kind == "text"):
            _warn_if_readable(entry)
        elif kind:
            yield entry


@cache  # a run lists each folder several times
def _warn_if_readable(file: Path) -> None:
    """Say that a file is left out, if only its name keeps it from being read as data."""
    if kind_by_name(file):
        log.warning(
            "Leaving out %s, which is named like a licence or a description. If it is data, "
            "rename it or give its path.",
            printable_name(file),
        )
