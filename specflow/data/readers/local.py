"""Reads the rows of a local file, one at a time, as the kind that its suffix names."""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, TextIO

from specflow.base.errors import UserError, first_line
from specflow.base.quotes import quote, quote_key
from specflow.base.text import open_text, printable_name
from specflow.data.columns import column_key, starts_like_object
from specflow.data.readers.layout import Layout
from specflow.data.readers.paths import file_kind
from specflow.data.values import (
    JSON_DECODER,
    MAX_CHARACTERS,
    MAX_DEPTH,
    TOO_DEEP,
    TOO_LONG,
    RawRows,
    RowError,
    parse_json,
)

# Tables, JSON and logs are often saved as .txt too, and their lines must not become prompts.
_JSON_START = re.compile(r'[\[{]$|\[?\s*\{\s*"[^"]*"\s*:|\[\s*".*"\s*[,\]]')
_LOG_LINE = re.compile(
    r"[^'\"]{0,80}(DEBUG|INFO|WARNING|ERROR) \d\d-\d\d \d\d:\d\d:\d\d"  # vLLM's
    r"|\[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d\S* .{0,60}\b(DEBUG|INFO|WARN|WARNING|ERROR)\b"
)

_DELIMITERS = ",\t;|"
_MAX_HEADER_LINE = 20  # titles may stand above the header
# The usual keys under which an object holds the rows, as in {"version": 1, "data": [...]}.
_WRAPPER_KEYS = ("data", "rows", "records", "items", "examples", "samples", "instances", "prompts")
_COMMENT_LINE = re.compile(r"^[ \t]*(//|#|```).*", re.MULTILINE)  # or a pasted block's fence
_DOCUMENT_START = re.compile(r"[^\s\ufeff]")
_CHUNK_CHARACTERS = 1 << 16
_AFTER_QUOTE = re.compile(r'(?<=[^\\]")')  # one that starts or ends a string


class LogLine(str):
    """A line of a server's log, which may hold a request and is no prompt itself."""


def file_rows(file: Path, layout: Layout, encoding: str | None = None) -> RawRows:
    name, kind = printable_name(file), file_kind(file, layout.format)
    if kind == "parquet":
        from specflow.data.readers.arrow import parquet_rows

        yield from parquet_rows(file, layout)
        return
    with open_text(file, encoding) as text:
        if kind in ("json", "jsonl"):
            yield from _json_rows(text, name, kind, layout)
        elif kind in ("csv", "tsv"):
            yield from _csv_rows(text, name, layout)
        else:
            yield from _line_rows(text, name, kind, layout)


def _numbered_lines(text: TextIO) -> Iterator[tuple[int, str | RowError]]:
    """Yield each line with its number from 1, without holding an overlong one in memory."""
    number = 0
    while line := text.readline(MAX_CHARACTERS + 1):
        number += 1
        if len(line) <= MAX_CHARACTERS or line.endswith("\n"):
            # Joined files have byte-order marks in the middle, and DOS ends a file with Ctrl-Z.
            yield number, line.lstrip("\ufeff\x1a")
            continue
        yield number, RowError(TOO_LONG)
        while line and not line.endswith("\n"):
            line = text.readline(1 << 20)


def _line_rows(text: TextIO, name: str, kind: str, layout: Layout) -> RawRows:
    """Yield the lines of a log, or of a file with a prompt per line."""
    is_first = True
    for number, line in _numbered_lines(text):
        origin = f"{name}:{number}"
        if isinstance(line, RowError):
            yield origin, line
        elif line := line.strip():
            if kind == "text" and layout.format != "text":
                _check_is_prompt(line, origin, is_first, layout)
            is_first = False
            if kind != "log" or layout.function:
                yield origin, line
            else:
                yield origin, _parsed(line) if starts_like_object(line) else LogLine(line)


def _check_is_prompt(line: str, origin: str, is_first: bool, layout: Layout) -> None:
    if _LOG_LINE.match(line):
        problem = "a line of a log. For vLLM's log, set data.format=vllm"
    elif is_first and _JSON_START.match(line):
        problem = "JSON. Name the file .jsonl or .json"
    elif is_first and layout.finds_prompt(re.split(r"[,;|](?! )|\t", line.replace('"', ""))):
        problem = "a table's header. Name the file .csv"
    else:
        return
    raise UserError(f"{origin} is {problem}. If each line is a prompt, set data.format=text.")


@dataclass
class _Header:
    line_number: int
    delimiter: str
    columns: list[str]
    has_spaces: bool  # after each delimiter

    @property
    def width(self) -> int:
        return sum(map(bool, self.columns))


def _csv_rows(text: TextIO, name: str, layout: Layout) -> RawRows:
    """Read a header, then rows in any usual delimiter. Every cell stays text."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    header = _find_header(text, name, layout)
    columns = header.columns
    used_keys = [column_key(column) for column in columns if layout.uses(column)]
    for key in used_keys:
        if used_keys.count(key) > 1:
            raise UserError(f"{name} has two columns named '{key}'. Rename or remove one.")

    last_line_number = header.line_number

    def next_line(numbered_line: tuple[int, str | RowError]) -> str:
        nonlocal last_line_number
        last_line_number, line = numbered_line
        if isinstance(line, RowError):
            raise line
        return line

    text.seek(0)
    lines = map(next_line, islice(_numbered_lines(text), header.line_number, None))
    reader = csv.reader(
        lines, delimiter=header.delimiter, skipinitialspace=header.has_spaces, strict=True
    )
    while True:
        origin = f"{name}:{last_line_number + 1}"
        try:
            cells = next(reader, None)
        except RowError as error:
            yield origin, error
            continue
        except csv.Error:
            # A quoted cell may span lines, so there is no telling where the next row starts.
            raise UserError(
                f"{origin} has a quote that is not closed, or not doubled inside a quoted cell. "
                'Write "Hi" in French as """Hi"" in French".'
            ) from None
        if cells is None:
            return
        if "".join(cells).strip() in ("", "```") or (header.width > 1 and cells == columns):
            continue  # an empty row, the end of a pasted block, or an appended file's header
        if len(columns) == 1:
            yield origin, {columns[0]: header.delimiter.join(cells)}
        elif "".join(cells[len(columns) :]).strip():
            reason = f"{len(cells)} cells under {len(columns)} columns"
            yield origin, RowError(f"{reason}; quote cells that hold {header.delimiter!r}")
        else:
            yield origin, dict(zip(columns, cells, strict=False))


def _find_header(text: TextIO, name: str, layout: Layout) -> _Header:
    """Return the line that names the most known columns, or the first if none names a prompt.

    That also gives the delimiter. `csv.Sniffer` fails on a single column, and on uneven rows.
    """
    lines = [
        header
        for number, line in islice(_numbered_lines(text), _MAX_HEADER_LINE)
        if isinstance(line, str) and line.strip(_DELIMITERS + ' "\n')
        if not line.lower().startswith("sep=")  # a hint for Excel
        for header in _split_line(number, line)
    ]
    if not lines:
        raise UserError(f"{name} has no header in its first {_MAX_HEADER_LINE} lines. Add one.")

    def known_columns(header: _Header) -> int:
        return sum(map(layout.uses, header.columns))

    def has_only_titles_above(header: _Header) -> bool:
        """Tell a header from a row such as "user,Hello", which is as wide as the lines above."""
        return known_columns(header) == header.width or all(
            line.width < header.width
            for line in lines
            if line.line_number < header.line_number and line.delimiter == header.delimiter
        )

    headers = [
        line for line in lines if layout.finds_prompt(line.columns) and has_only_titles_above(line)
    ]
    # "id,prompt" wins over the title "Prompts", but the row "Question, please" does not.
    return max(
        headers,
        key=lambda line: (known_columns(line), line.width > 1 and not line.has_spaces),
        default=lines[0],
    )


def _split_line(number: int, line: str) -> list[_Header]:
    """Split a line by each delimiter, the most frequent first."""
    headers = []
    for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
        cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))
        has_spaces = 0 < line.count(delimiter) == line.count(delimiter + " ")
        headers.append(_Header(number, delimiter, [cell.strip() for cell in cells], has_spaces))
    return headers


def _json_rows(text: TextIO, name: str, kind: str, layout: Layout) -> RawRows:
    """Read JSON Lines or a JSON document. Many a file of one kind is named like the other."""
    first_lines = [line for _, line in islice(_filled_lines(text), 2)]
    text.seek(0)
    if kind == "jsonl":
        is_document = first_lines[:1] in (["["], ["{"])
    else:
        is_document = len(first_lines) < 2 or isinstance(_parsed(first_lines[0]), RowError)
    if not is_document:
        for number, line in _filled_lines(text):
            yield f"{name}:{number}", _parsed(line)
        return

    is_small = len(text.read(MAX_CHARACTERS + 1)) <= MAX_CHARACTERS
    text.seek(0)
    try:
        rows = _document_rows(text, layout) if is_small else _streamed_rows(text, layout)
        for number, row in enumerate(rows, 1):
            yield f"{name}:row {number}", row
    except RowError as error:
        raise UserError(
            f"{name} cannot be read as JSON: {error}. Mend it, or write a row per line in a .jsonl "
            "file, where a broken row is only skipped."
        ) from None


def _filled_lines(text: TextIO) -> Iterator[tuple[int, str | RowError]]:
    for number, line in _numbered_lines(text):
        if isinstance(line, RowError):
            yield number, line
        elif line.strip() and not _COMMENT_LINE.match(line):
            yield number, line.strip()


def _parsed(line: str | RowError) -> Any:
    try:
        return line if isinstance(line, RowError) else parse_json(line.removesuffix(","))
    except RowError as error:
        return error


def _document_rows(text: TextIO, layout: Layout) -> Iterator[Any]:
    """Yield the rows of a document, or of several in a row, as `jq` writes them."""
    content = _COMMENT_LINE.sub("", text.read()).rstrip()
    position = 0
    while start := _DOCUMENT_START.search(content, position):
        try:
            document, position = JSON_DECODER.raw_decode(content, start.start())
        except json.JSONDecodeError as error:
            raise RowError(f"line {error.lineno}, column {error.colno}: {error.msg}") from None
        except RecursionError:
            raise RowError(TOO_DEEP) from None
        except ValueError:
            raise RowError("a number has too many digits") from None
        if isinstance(document, dict):
            yield from _unwrapped(document, layout)
        else:
            yield from document if isinstance(document, list) else [document]


def _unwrapped(document: dict[str, Any], layout: Layout) -> list[Any]:
    """Return the rows that an object holds under one of its keys, or else the object itself."""
    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    keys = [key for key in lists if _holds_rows(key, lists[key][:1], layout)]
    own_cells = {key: value for key, value in document.items() if key not in keys}
    if layout.finds_prompt(own_cells):
        for key in keys:  # a row's few-shot examples look like rows themselves
            if key.lower() != "examples" and _starts_with_row(lists[key], layout):
                raise RowError(f"it has both a prompt of its own and rows under {quote_key(key)}")
        return [document]
    if len(keys) > 1:
        raise _two_lists_error(*keys[:2])
    if not keys and len(document) == 1:
        keys = list(lists)
    return lists[keys[0]] if keys else [document]


def _holds_rows(key: str, first_items: list[Any], layout: Layout) -> bool:
    if key in layout.mapped_columns.values() or not first_items:
        return False
    return key.lower() in _WRAPPER_KEYS or _starts_with_row(first_items, layout)


def _starts_with_row(items: list[Any], layout: Layout) -> bool:
    # A row's own messages are no rows, even those that have a "text".
    return isinstance(items[0], dict) and "role" not in items[0] and layout.finds_prompt(items[0])


def _two_lists_error(first: str, second: str) -> RowError:
    return RowError(f"it has rows under both {quote_key(first)} and {quote_key(second)}")


def _streamed_rows(text: TextIO, layout: Layout) -> Iterator[Any]:
    """Yield the rows of a document that is too large to be one row, or to be held in memory."""
    rows_key = None
    for key, key_items in groupby(_array_items(text), key=lambda item: item[0]):
        values = (value for _, value in key_items)
        first = next(values)
        if key == "" or _holds_rows(key, [first], layout):
            if rows_key is not None:
                raise _two_lists_error(rows_key, key)
            rows_key = key
            yield from chain([first], values)
    if rows_key is None:
        raise RowError("it has no array of rows")


def _array_items(text: TextIO) -> Iterator[tuple[str, Any]]:
    """Yield each item of the arrays under a document's keys, with its key, or of a bare array."""
    from ijson import ObjectBuilder

    key, open_brackets, builder = "", "", ObjectBuilder()
    characters_in_row = 0
    for events in _events_by_chunk(text):
        for event, value in events:
            if event in ("end_array", "end_map"):
                open_brackets = open_brackets[:-1]
            if open_brackets.startswith(("[", "{[")):  # inside an item
                builder.event(event, value)
            elif event == "map_key" and open_brackets == "{":
                key = value
            if event in ("start_array", "start_map"):
                open_brackets += "[" if event == "start_array" else "{"
                if len(open_brackets) > 2 * MAX_DEPTH:  # a row's own limit applies later
                    raise RowError(TOO_DEEP)
            elif open_brackets in ("[", "{["):
                yield key, builder.value
                characters_in_row, builder = 0, ObjectBuilder()
        characters_in_row += _CHUNK_CHARACTERS
        if characters_in_row > MAX_CHARACTERS + 2 * _CHUNK_CHARACTERS:
            raise RowError(TOO_LONG)


def _events_by_chunk(text: TextIO) -> Iterator[list[tuple[str, Any]]]:
    import ijson

    events = ijson.sendable_list()
    # The C backend turns half a surrogate pair and the character after it into another character.
    parser = ijson.get_backend("python").basic_parse_coro(events, use_float=True)
    if text.read(1) != "\ufeff":
        text.seek(0)
    try:
        while chunk := text.read(_CHUNK_CHARACTERS):
            # This backend frees what it has read only when a piece ends outside a string.
            for piece in filter(None, _AFTER_QUOTE.split(chunk, maxsplit=4)):
                parser.send(piece.encode("utf-8", "backslashreplace"))
            yield events
            events.clear()
        parser.close()
        yield events
    except (ijson.JSONError, ValueError) as error:
        raise RowError(quote(first_line(error), 80)) from None
    finally:
        with suppress(ijson.JSONError):  # it complains if the reader stops before the end
            parser.close()
