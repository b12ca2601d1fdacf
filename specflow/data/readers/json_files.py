"""Reads JSON Lines, and JSON documents of any size, a row at a time."""

import logging
from itertools import islice
from typing import Any, TextIO

from specflow.data.readers.json_scanner import COMMENT_PREFIXES, JsonScanner
from specflow.data.readers.layout import Layout
from specflow.data.readers.lines import numbered_lines
from specflow.data.readers.values import RawRows, RowError, parse_json

log = logging.getLogger(__name__)

# The keys under which an object may wrap the rows, as in {"version": 1, "data": [...]}.
WRAPPER_KEYS = ("data", "rows", "records", "items", "examples", "samples", "instances", "prompts")
_MAX_ITEMS_IN_A_CELL = 1000  # a longer list under such a key is taken for the rows


def json_lines(text: TextIO, name: str) -> RawRows:
    for number, line in numbered_lines(text):
        origin = f"{name}:{number}"
        if isinstance(line, RowError):
            yield origin, line
            continue
        line = line.strip()
        if not line or line.startswith(COMMENT_PREFIXES):
            continue
        try:
            row = parse_json(line.removesuffix(","))
        except RowError as error:
            row = error
        yield origin, row


def json_document(text: TextIO, name: str, layout: Layout) -> RawRows:
    """Yield the rows of an array, of an array under a key such as "data", or a run of objects."""
    scanner = JsonScanner(text, name)
    while opening := scanner.peek():
        if opening == "[":
            yield from _array_rows(scanner)
        elif opening == "{":
            yield from _object_rows(scanner, layout)
        else:
            raise scanner.error("expected [ or {")
        scanner.skip(",")


def _array_rows(scanner: JsonScanner) -> RawRows:
    for _ in scanner.members("[", "]"):
        yield scanner.start_row(), scanner.read_value()


def _object_rows(scanner: JsonScanner, layout: Layout) -> RawRows:
    """Yield an object as one row or, if it only wraps a list of rows, yield those.

    {"examples": ["x", "y"]} wraps two rows, but {"examples": ["x", "y"], "prompt": "z"} is one.
    So a list that could be either is held back until all of the object's keys are known.
    """
    origin = scanner.start_row()
    cells: dict[str, Any] = {}
    held_back: list[tuple[str, Any]] = []
    has_list = False  # under a wrapper key
    is_wrapper = False  # for certain
    for _ in scanner.members("{", "}"):
        key = scanner.read_value()
        if not (isinstance(key, str) and scanner.skip(":")):
            raise scanner.error("expected a key and a colon")
        is_wrapper_key = key.lower() in WRAPPER_KEYS and key not in layout.mapped_columns.values()
        if not is_wrapper_key or scanner.peek() != "[" or layout.finds_prompt(cells):
            cells[key] = scanner.read_value()
            continue

        has_list = True
        items = _array_rows(scanner)
        first_items = list(islice(items, _MAX_ITEMS_IN_A_CELL + 1))
        held_back += first_items
        is_wrapper = is_wrapper or _is_list_of_rows(key, first_items, layout)
        if is_wrapper:
            yield from held_back
            yield from items
            held_back = []

    if is_wrapper:
        if layout.finds_prompt(cells):
            log.warning(
                "%s has both a list of rows and a prompt of its own. Reading only the list.", origin
            )
    elif has_list and not layout.finds_prompt(cells):
        yield from held_back
    else:
        yield origin, cells


def _is_list_of_rows(key: str, first_items: list[tuple[str, Any]], layout: Layout) -> bool:
    """Tell whether a list holds the file's rows, whichever keys may follow it."""
    if len(first_items) > _MAX_ITEMS_IN_A_CELL or key.lower() == "prompts":
        return True
    if key.lower() == "examples":  # a row's few-shot examples look like rows themselves
        return False
    return any(isinstance(item, dict) and layout.finds_prompt(item) for _, item in first_items)
