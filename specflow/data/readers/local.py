"""Picks a file's reader by its content. The extension only settles doubts."""

import re
from pathlib import Path
from typing import TextIO

from specflow.base.errors import UserError
from specflow.data.readers.csv_files import Header, csv_rows, headers
from specflow.data.readers.encoding import (
    HEAD,
    as_text_stream,
    is_binary,
    numbered_lines,
    open_bytes,
    refuse_empty,
)
from specflow.data.readers.json_files import REMARKS, WRAPPERS, json_document, json_lines
from specflow.data.readers.layout import Layout
from specflow.data.readers.paths import kind_by_name
from specflow.data.readers.values import RawRows, RowError, parse_json

_NOT_DATA = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it first",
    b"\xfd7zXZ": "compressed with xz. Unpack it first",
    b"%PDF-": "a PDF file. Save the prompts as text, one per line",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to fetch the data",
    b"<!DOCTYPE html": "a web page. Download the raw file instead",
    b"<!doctype html": "a web page. Download the raw file instead",
}
_JSON_START = re.compile(
    r'\s*(\[\s*)*(\{\s*("[^"\n]*"\s*:|\})|(?<=\[)\s*("[^\n]*"\s*[,\]]|\]\s*$))'
)
_ARRAY_OF_ROWS = re.compile(r'\[\s*(["\[]|\{(?!\s*"(role|from)"))')
_COLUMN_NAME = re.compile(r"([\w.:#()/-]+( [\w.:#()/-]+)?)?")


def file_rows(file: Path, layout: Layout) -> RawRows:
    refuse_empty(file)
    name = str(file).encode("utf-8", "replace").decode()
    kind = kind_by_name(file)
    with open_bytes(file) as stream:
        head = stream.read(HEAD)
        stream.seek(0)
        for start, what in _NOT_DATA.items():
            if head.startswith(start):
                raise UserError(f"{name} is {what}.")
        if head.startswith(b"PAR1") and (kind == "parquet" or b"\0" in head):
            from specflow.data.readers.arrow import parquet_rows

            yield from parquet_rows(stream, name, layout)
        else:
            with as_text_stream(stream, head, name) as text:
                yield from _text_rows(text, name, kind, layout)


def _text_rows(text: TextIO, name: str, kind: str | None, layout: Layout) -> RawRows:
    head = text.read(HEAD).lstrip("\ufeff")
    text.seek(0)
    body = _without_remarks(head)
    is_json = bool(_JSON_START.match(body[:4096]))
    if not is_json and is_binary(head):
        raise UserError(
            f"{name} is a binary file of an unknown kind. Give JSON, JSON Lines, Parquet, CSV, TSV "
            "or text, gzipped or not."
        )
    if layout.format == "text":
        return _prompt_lines(text, name)
    if is_json or (kind in ("json", "jsonl") and body.startswith(("[", "{"))):
        if _has_a_row_per_line(body, kind):
            return json_lines(text, name)
        return json_document(text, name, layout)
    if header := _header(head, kind, layout):
        if layout.missing(header.columns):
            raise layout.unplaced(name, header.columns)
        return csv_rows(text, name, header, layout)
    if kind in ("csv", "tsv"):
        raise layout.unplaced(name, next((header.columns for header in headers(head)), []))
    if kind in ("json", "jsonl") or _has_json_rows(head):
        return json_lines(text, name)
    if kind == "parquet":
        raise UserError(f"{name} is not a Parquet file. Download or write it again.")
    return _prompt_lines(text, name)


def _without_remarks(head: str) -> str:
    lines = (line.strip() for line in head.split("\n", 200)[:200])
    return "\n".join(line for line in lines if line and not line.startswith(REMARKS))


def _has_a_row_per_line(body: str, kind: str | None) -> bool:
    first, *others = body.split("\n")
    if not others:  # a whole document, or a first row that is very long
        wraps = any(f'"{key}":' in first[:1000] for key in WRAPPERS)
        return kind == "jsonl" and not wraps and not _ARRAY_OF_ROWS.match(first)
    if _parses(first):
        return True
    # The first line is either a broken row or the start of a document, whose rows end in commas.
    rows = sum(line.startswith("{") and line.endswith("}") for line in others)
    commas = sum(line.endswith(",") for line in [first, *others[:-1]])
    if first == "[" or _parses(body):
        return False
    return rows > commas or (
        first.startswith("{") and first[-1] not in "[{" and others[0][0] == "{"
    )


def _has_json_rows(head: str) -> bool:
    lines = [line for line in head.split("\n", 20)[:20] if line.strip()]
    return sum(line.startswith("{") and _parses(line) for line in lines) > len(lines) / 2


def _parses(line: str) -> bool:
    try:
        parse_json(line.removesuffix(","))
    except RowError:
        return False
    return True


def _header(head: str, kind: str | None, layout: Layout) -> Header | None:
    candidates = list(headers(head))
    placed = [header for header in candidates if layout.places(header.columns)]
    if kind in ("csv", "tsv"):
        # A title such as "Prompts" may stand above the header.
        titles = [header for header in placed if sum(map(bool, header.columns)) == 1]
        full = [h for h in placed if sum(map(layout.uses, h.columns)) > 1]
        if titles and full and titles[0] is placed[0]:
            return full[0]
        return next(iter(placed), None)
    # Under another extension it takes a first line of nothing but names: "Question, please" in a
    # list of prompts is no header.
    for header in placed:
        names = all(map(_COLUMN_NAME.fullmatch, header.columns))
        prose = header.padded and not all(map(layout.uses, header.columns))
        if header.line == candidates[0].line and names and not prose:
            return header
    return None


def _prompt_lines(text: TextIO, name: str) -> RawRows:
    for number, line in numbered_lines(text):
        if row := (line.strip() if isinstance(line, str) else line):
            yield f"{name}:{number}", row
