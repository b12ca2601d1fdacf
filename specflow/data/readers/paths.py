"""Tells a hub name from a path, and finds the data files that a path stands for."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from specflow.base.errors import UserError

HUB_PREFIX = "hf://datasets/"
_KINDS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".txt", ".text"), "text"),
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
}
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_EXTENSION = re.compile(r"\.([a-z]+|bz2|lz4|7z)$", re.IGNORECASE)
_NOT_DATA = re.compile(
    r"(.*[._-])?(readme|licen[cs]es?|notice|copying)(-[\w.-]+)?(\.te?xt|\.md|\.rst)?"
    r"|(changelog|citation|authors|requirements|(md5|sha\d*|check)sums?)(\.txt|\.md)?"
    r"|(manifest|metadata|state|config|stats|schema|croissant|dataset_(infos?|dict))\.json",
    re.IGNORECASE,
)


def is_hub_name(path: str) -> bool:
    if path.startswith(HUB_PREFIX):
        return True
    if not _HUB_NAME.fullmatch(path) or _EXTENSION.search(path):
        return False
    return not os.path.isdir(path.partition("/")[0])  # noqa: PTH112 - Path's raises on a long name


def kind_by_name(file: Path) -> str | None:
    return _KINDS.get(Path(file.name.lower().removesuffix(".gz")).suffix)


def data_files(path: str) -> list[Path]:
    """The files to read, in order."""
    if "://" in path:
        raise UserError(
            f"Data is not read from addresses such as '{path}'. Download the file, or name a hub "
            "data set as owner/name."
        )
    if not path.strip():
        raise UserError("The data path is empty. Name a file, a folder, a glob or a hub data set.")
    try:
        return _find(os.path.expanduser(path))  # noqa: PTH111 - Path's raises on an unknown user
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or path}: {error.strerror}.") from error


def _find(path: str) -> list[Path]:
    location = Path(path)
    if location.is_file():
        return [location]
    if location.is_dir():
        files = list(_in_folder(location))
    elif location.exists():
        raise UserError(f"{path} is not a regular file. Save the data to a file first.")
    elif any(character in path for character in "*?["):
        files = _matching(path)
    else:
        raise UserError(
            f"Data path '{path}' does not exist (looked for {location.absolute()}). "
            f"Check the path; a hub data set is written owner/name or {HUB_PREFIX}owner/name."
        )
    # Writers of shards leave empty files behind.
    if files := [file for file in files if file.stat().st_size]:
        return files
    raise UserError(
        f"No data files found at '{path}'. Point it at .jsonl, .json, .parquet, .csv, .tsv or .txt "
        "files, gzipped or not, that are not empty."
    )


def _matching(pattern: str) -> list[Path]:
    found = sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207 - may be absolute
    matches = [match for match in found if _may_be_data(match.name)]
    files = [match for match in matches if match.is_file()]
    known = [file for file in files if kind_by_name(file)]
    nested = [file for match in matches if match.is_dir() for file in _in_folder(match)]
    return sorted({*known, *nested}) or files


def _in_folder(folder: Path, parents: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if (real := folder.resolve()) in parents:  # a link that leads back up
        return
    for entry in sorted(folder.iterdir()):
        if not _may_be_data(entry.name):
            continue
        if entry.is_dir():
            yield from _in_folder(entry, parents | {real})
        elif kind_by_name(entry):
            yield entry


def _may_be_data(name: str) -> bool:
    return not (name.startswith((".", "__", "~$")) or _NOT_DATA.fullmatch(name))
