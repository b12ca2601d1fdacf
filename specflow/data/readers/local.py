"""Picks the reader for a local file by its content. The extension only settles doubts."""

import re
from pathlib import Path
from typing import TextIO

from specflow.base.errors import UserError
from specflow.base.text import open_bytes, open_text, printable_name
from specflow.data.readers.csv_files import Header, csv_rows, possible_headers
from specflow.data.readers.json_files import WRAPPER_KEYS, json_document, json_lines
from specflow.data.readers.json_scanner import COMMENT_PREFIXES
from specflow.data.readers.layout import Layout
from specflow.data.readers.lines import numbered_lines
from specflow.data.readers.messages import is_role
from specflow.data.readers.paths import kind_by_name
from specflow.data.readers.server_logs import is_server_log, server_log_rows, without_colours
from specflow.data.readers.values import RawRows, RowError, parse_json

_HEAD_SIZE = 1 << 20  # a file's kind is judged by so many bytes or characters
_PARQUET_SIGNATURE = b"PAR1"
# How files start that are often given by mistake, and what to tell the user.
_UNREADABLE_SIGNATURES = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it first",
    b"\xfd7zXZ": "compressed with xz. Unpack it first",
    b"%PDF-": "a PDF file. Save the prompts as text, one per line",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to fetch the data",
    b"<!DOCTYPE html": "a web page. Download the raw file instead",
    b"<!doctype html": "a web page. Download the raw file instead",
}
_CONTROL_CHARACTER = re.compile("[\0-\x08\x0e-\x19]")
# Stricter than a first bracket, since prompts such as "[INST] Hi" and "{name} is?" have one too.
_JSON_START = re.compile(
    r"""
    \s* (\[\s*)*                                      # any number of arrays, and in them
    (   \{ \s* ( "[^"\n]*" \s* : | \} )               # an object's first key, or its end,
    |   (?<=\[) \s* ( "[^\n]*" \s* [,\]] | \] \s* $ ) # or an array's first string, or its end
    )
    """,
    re.VERBOSE,
)
# An array of strings, arrays or objects, unless those are the messages of one conversation.
_ARRAY_OF_ROWS = re.compile(r'\[\s*(["\[]|\{(?!\s*"(role|from)"))')
_COLUMN_NAME = re.compile(r"([\w.:#()/-]+( [\w.:#()/-]+)?)?")  # at most two words


def refuse_empty(file: Path) -> None:
    """Raise a `UserError` if a file has nothing but whitespace and a byte-order mark."""
    with open_bytes(file) as stream:
        head = stream.read(4096)
    if len(head) < 4096 and not head.strip(b" \t\r\n\0\xef\xbb\xbf\xff\xfe"):
        raise UserError(f"{file} is empty. Give a file with at least one row.")


def file_rows(file: Path, layout: Layout) -> RawRows:
    refuse_empty(file)
    name = printable_name(file)
    kind = kind_by_name(file)
    with open_bytes(file) as stream:
        head_bytes = stream.read(_HEAD_SIZE)
        for signature, description in _UNREADABLE_SIGNATURES.items():
            if head_bytes.startswith(signature):
                raise UserError(f"{name} is {description}.")
        # A text file may start with these letters as well.
        if head_bytes.startswith(_PARQUET_SIGNATURE) and (kind == "parquet" or b"\0" in head_bytes):
            from specflow.data.readers.arrow import parquet_rows

            stream.seek(0)
            yield from parquet_rows(stream, name, layout)
            return
    with open_text(file) as text:
        head = text.read(_HEAD_SIZE).lstrip("\ufeff")
    with open_text(file) as text:
        yield from _text_rows(text, head, name, kind, layout)


def _text_rows(text: TextIO, head: str, name: str, kind: str | None, layout: Layout) -> RawRows:
    """Read text as JSON, as a table or as a prompt per line. `kind` is what its name announces."""
    first_lines = _first_lines_without_comments(head)
    starts_like_json = bool(_JSON_START.match(first_lines[:4096]))
    is_named_json = kind in ("json", "jsonl")
    if not starts_like_json and _is_binary(without_colours(head)):
        raise UserError(
            f"{name} is a binary file of an unknown kind. Give JSON, JSON Lines, Parquet, CSV, TSV "
            "or text, gzipped or not."
        )
    if layout.format == "text":
        return _prompt_lines(text, name)

    if starts_like_json or (is_named_json and first_lines.startswith(("[", "{"))):
        if _has_a_row_per_line(first_lines, kind):
            return json_lines(text, name)
        return json_document(text, name, layout)

    header = _find_header(head, kind, layout)
    if not header and kind not in ("csv", "tsv") and is_server_log(head):
        return server_log_rows(text, name)
    if header:
        if layout.missing_fields(header.columns):
            raise layout.columns_error(name, header.columns)
        return csv_rows(text, name, header, layout)
    if kind in ("csv", "tsv"):
        likeliest_header = next(possible_headers(head), None)
        raise layout.columns_error(name, likeliest_header.columns if likeliest_header else [])

    if is_named_json or _is_mostly_json_lines(head):  # whose first line is broken
        return json_lines(text, name)
    if kind == "parquet":
        raise UserError(f"{name} is not a Parquet file. Download or write it again.")
    return _prompt_lines(text, name)


def _is_binary(head: str) -> bool:
    sample = head[:8192]
    return len(_CONTROL_CHARACTER.findall(sample)) > max(1, len(sample) / 100)


def _first_lines_without_comments(head: str) -> str:
    lines = (line.strip() for line in head.split("\n", 200)[:200])
    return "\n".join(line for line in lines if line and not line.startswith(COMMENT_PREFIXES))


def _has_a_row_per_line(first_lines: str, kind: str | None) -> bool:
    """Tell JSON Lines from a JSON document, by their first lines."""
    first, *others = first_lines.split("\n")
    if not others:  # a whole document, or a first row that is very long
        may_wrap_rows = any(f'"{key}":' in first[:1000] for key in WRAPPER_KEYS)
        return kind == "jsonl" and not may_wrap_rows and not _ARRAY_OF_ROWS.match(first)
    if _is_json(first):
        return True
    if first == "[" or _is_json(first_lines):
        return False

    # The first line is either a broken row or the start of a document, whose rows end in commas.
    object_lines = sum(line.startswith("{") and line.endswith("}") for line in others)
    comma_lines = sum(line.endswith(",") for line in [first, *others[:-1]])
    is_cut_off_row = first.startswith("{") and not first.endswith(("[", "{"))
    return object_lines > comma_lines or (is_cut_off_row and others[0].startswith("{"))


def _is_mostly_json_lines(head: str) -> bool:
    lines = [line for line in head.split("\n", 20)[:20] if line.strip()]
    return sum(line.startswith("{") and _is_json(line) for line in lines) > len(lines) / 2


def _is_json(line: str) -> bool:
    try:
        parse_json(line.removesuffix(","))
    except RowError:
        return False
    return True


def _find_header(head: str, kind: str | None, layout: Layout) -> Header | None:
    """Find the line that names a column with the prompt, if the file is a table."""
    candidates = list(possible_headers(head))
    with_prompt = [
        header
        for header in candidates
        if layout.finds_prompt(header.columns)
        and not _is_row_of_a_message(header, candidates)
        # A lone word such as "Request" is a title or a prompt, unless JSON stands below it.
        and (_has_several_names(header) or layout.uses(header.columns[0]) or '"{' in head)
    ]
    if not with_prompt:
        return None

    if kind in ("csv", "tsv"):
        # A single name, such as "Prompts", may be a title above the real header.
        may_be_title = not _has_several_names(with_prompt[0])
        if may_be_title:
            for header in with_prompt:
                if sum(map(layout.may_use, header.columns)) > 1:
                    return header
        return with_prompt[0]

    # Under another extension it takes a first line of nothing but names: "Question, please" in a
    # list of prompts is no header.
    for header in with_prompt:
        is_first_line = header.line_number == candidates[0].line_number
        has_only_names = all(map(_COLUMN_NAME.fullmatch, header.columns))
        is_prose = header.space_after_delimiter and not all(map(layout.uses, header.columns))
        if is_first_line and has_only_names and not is_prose:
            return header
    return None


def _has_several_names(header: Header) -> bool:
    return sum(map(bool, header.columns)) > 1


def _is_row_of_a_message(header: Header, candidates: list[Header]) -> bool:
    """Tell whether the line's "user" is a role, as other roles in the same column show."""
    lines = [other.columns for other in candidates if other.delimiter == header.delimiter]
    for index, cell in enumerate(header.columns):
        column = {cells[index].lower() for cells in lines if index < len(cells)}
        if is_role(cell) and _has_several_names(header) and sum(map(is_role, column)) > 1:
            return True
    return False


def _prompt_lines(text: TextIO, name: str) -> RawRows:
    for number, line in numbered_lines(text):
        if isinstance(line, RowError):
            yield f"{name}:{number}", line
        elif prompt := line.strip():
            yield f"{name}:{number}", prompt
