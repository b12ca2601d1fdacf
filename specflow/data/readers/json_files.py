"""Reads JSON Lines, and JSON documents of any size, a row at a time."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, groupby, islice
from typing import Any, TextIO

from specflow.base.errors import UserError, first_line
from specflow.base.quotes import quote, quote_key
from specflow.data.readers.layout import Layout
from specflow.data.values import (
    JSON_DECODER,
    MAX_CHARACTERS,
    MAX_DEPTH,
    TOO_DEEP,
    TOO_LONG,
    RawRows,
    RowError,
    numbered_lines,
    parse_json,
)

# The usual keys under which an object holds the rows, as in {"version": 1, "data": [...]}.
_WRAPPER_KEYS = ("data", "rows", "records", "items", "examples", "samples", "instances", "prompts")
_COMMENT_LINE = re.compile(r"^[ \t]*(//|#|```).*", re.MULTILINE)  # or a pasted block's fence
_WHITESPACE = re.compile(r"[\s\ufeff]*")
_CHUNK_CHARACTERS = 1 << 16
_AFTER_QUOTE = re.compile(r'(?<=[^\\]")')  # one that starts or ends a string


def json_rows(text: TextIO, name: str, kind: str, layout: Layout) -> RawRows:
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
    for number, line in numbered_lines(text):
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
    while position < len(content):
        whitespace = _WHITESPACE.match(content, position)
        assert whitespace
        try:
            document, position = JSON_DECODER.raw_decode(content, whitespace.end())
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
