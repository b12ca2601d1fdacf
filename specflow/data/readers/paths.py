"""Tells a hub name from a path, finds the files that a path stands for, and says what each is."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from specflow.base.errors import UserError
from specflow.base.text import printable_name
from specflow.flow.store import ATTEMPT, ENTRY_NAME, MANIFEST

HUB_PREFIX = "hf://datasets/"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_EXTENSION = re.compile(r"\.([a-z]+|bz2|lz4|7z)$", re.IGNORECASE)

_KINDS = ("jsonl", "json", "parquet", "csv", "tsv", "text", "log")  # each is also a suffix
_OTHER_SUFFIXES = {"ndjson": "jsonl", "jsonlines": "jsonl", "pq": "parquet", "txt": "text"}
_KIND_BY_SUFFIX = {kind: kind for kind in _KINDS} | _OTHER_SUFFIXES
# As in requests.jsonl, requests.jsonl.2.gz and server.log-2026-12-30_10.zst.
_DATA_NAME = re.compile(
    rf"(?P<live_name>.*\.(?P<suffix>{'|'.join(_KIND_BY_SUFFIX)}))"
    r"([._-](?P<rotation>\d[\d._:tz-]*))?(\.(gz|bz2|xz|zst))?",
    re.IGNORECASE,
)

# What folders and globs leave out. Every other file is read, or stops the run.
_HIDDEN_PREFIXES = (".", "__MACOSX", "__pycache__", "~$")  # the last starts Excel's lock files
_LICENCE_OR_README = r"(.*[._-])?(readme|licen[cs]es?|notice|copying)([._-][a-z\d.-]+?)??"
_NEVER_DATA = re.compile(
    r"(readme|licen[cs]e|notice|copying|changelog|citation|authors|requirements"
    r"|(md5|sha\d*|check)sums?)(\.txt|\.md|\.rst|\.cff)?"
    rf"|{_LICENCE_OR_README}\.(md|rst)|.*[._-]licen[cs]e|licen[cs]e-\w+|thumbs\.db|desktop\.ini"
    r"|(manifest|metadata|state|config|stats|schema|croissant|dataset_(infos?|dict))\.json"
    r"|[0-9a-f]{20}\.(used|forced|pinned|migrated)"  # beside an entry of a store
    r"|.*\.(py|sh|ipynb|lock|pid|crc|md5|sha\d+|png|jpe?g|gif|webp|bmp|tiff?|avif"
    r"|wav|mp3|flac|mp4)",
    re.IGNORECASE,
)
_MAY_BE_LICENCE = re.compile(rf"{_LICENCE_OR_README}\.te?xt", re.IGNORECASE)


def is_hub_name(path: str) -> bool:
    """Tell whether `path` is owner/name, and neither a file's name nor inside a local folder."""
    if path.startswith(HUB_PREFIX):
        return True
    if not _HUB_NAME.fullmatch(path) or _EXTENSION.search(path) or _DATA_NAME.fullmatch(path):
        return False
    owner = path.partition("/")[0]
    return not os.path.isdir(owner)  # noqa: PTH112 - Path's raises on a long name


def file_kind(file: Path, format: str = "auto") -> str:
    """Return what a file is, such as "jsonl", by its suffix and the setting `data.format`."""
    match = _DATA_NAME.fullmatch(file.name)
    kind = _KIND_BY_SUFFIX[match["suffix"].lower()] if match else None
    if format == "text" and kind != "parquet":
        return "text"
    if format == "vllm" and kind in (None, "text"):
        return "log"
    if kind is None:
        raise UserError(
            f"{printable_name(file)} does not end in .jsonl, .json, .parquet, .csv, .tsv, .txt or "
            ".log.\nConvert or rename it, or leave it out with a glob such as 'data/*.jsonl'. For "
            "a prompt per line, set data.format=text, and for vLLM's log, data.format=vllm."
        )
    return kind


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
        files = {
            file for entry in location.iterdir() for file in _walk(entry, {location.resolve()})
        }
    elif location.exists():
        raise UserError(f"{path} is not a regular file. Save the data to a file first.")
    elif any(character in path for character in "*?["):
        matches = glob.glob(path, recursive=True)  # noqa: PTH207 - the pattern may be absolute
        files = {file for match in matches for file in _walk(Path(match), set())}
        # A pattern that finds nothing but specflow's own files is meant for them.
        files = {file for file in files if not any(map(_is_own_output, file.parents))} or files
    else:
        raise UserError(
            f"Data path '{path}' does not exist (looked for {location.absolute()}). "
            f"Check the path; a hub data set is written owner/name or {HUB_PREFIX}owner/name."
        )
    if not files:
        raise UserError(f"No data files found at '{path}'. Point it at files that are not empty.")
    ordered = sorted(files, key=_reading_order)
    for file in ordered:
        if _MAY_BE_LICENCE.fullmatch(file.name):
            raise UserError(
                f"{printable_name(file)} may be a licence or a README, or may be data. Rename it "
                "if it is data, and otherwise leave it out with a glob such as 'data/*.jsonl'."
            )
    return ordered


def _walk(entry: Path, ancestors: set[Path]) -> Iterator[Path]:
    """Yield a file, or those below a folder, except what is never data."""
    if entry.name.startswith(_HIDDEN_PREFIXES):
        return
    if not entry.is_dir():
        # By convention, a folder of just this name has a text file per licence, such as MIT.txt.
        is_licence = (
            entry.parent.name.lower() in ("licenses", "licences") and entry.suffix == ".txt"
        )
        if not is_licence and not _NEVER_DATA.fullmatch(entry.name) and entry.stat().st_size:
            yield entry
        return
    is_model = (entry / "config.json").exists() and any(entry.glob("*.safetensors"))
    leads_back_up = entry.resolve() in ancestors
    if not (is_model or leads_back_up or (ancestors and _is_own_output(entry))):
        for child in entry.iterdir():
            yield from _walk(child, ancestors | {entry.resolve()})


def _is_own_output(folder: Path) -> bool:
    """Whether specflow wrote this folder: that of a run or a sweep, or an entry of a store."""
    is_store_entry = ENTRY_NAME.fullmatch(folder.name)
    markers = (MANIFEST, ATTEMPT) if is_store_entry else (".hydra", "multirun.yaml")
    return any((folder / marker).exists() for marker in markers)


def _reading_order(file: Path) -> tuple[Path, int, int, str]:
    """Sort by name, and a log's parts from old to new: a.log-20261230, a.log.2, a.log.1, a.log."""
    match = _DATA_NAME.fullmatch(file.name)
    if not match or not match["rotation"]:
        return file, 1, 0, ""
    rotation = match["rotation"]
    is_counter = rotation.isdigit() and len(rotation) < 6
    age = int(rotation) if is_counter else 10**6
    return file.with_name(match["live_name"]), 0, -age, file.name
