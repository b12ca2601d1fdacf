"""Tables with a header, in any usual delimiter. Every cell stays text."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import TextIO

from specflow.base.errors import UserError
from specflow.data.readers.encoding import numbered_lines
from specflow.data.readers.layout import Layout, column_key
from specflow.data.readers.values import MAX_CHARACTERS, TOO_LONG, RawRows, RowError

_DELIMITERS = ",\t;|"
_TITLE_LINES = 20  # how far down a header is looked for


@dataclass
class Header:
    line: int
    delimiter: str
    columns: list[str]
    padded: bool  # whether a space follows each delimiter


def headers(head: str) -> Iterator[Header]:
    """Each way to read one of the first lines as a header, the likeliest first."""
    for number, line in enumerate(head.split("\n", _TITLE_LINES)[:_TITLE_LINES], 1):
        if line.strip(_DELIMITERS + ' "') and not line.lower().startswith("sep="):
            line = line[:100_000]
            for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                padded = 0 < line.count(delimiter) == line.count(delimiter + " ")
                yield Header(number, delimiter, [cell.strip() for cell in cells], padded)


def csv_rows(text: TextIO, name: str, header: Header, layout: Layout) -> RawRows:
    columns = header.columns
    used = [column_key(column) for column in columns if layout.uses(column)]
    if twice := [column for column in used if used.count(column) > 1]:
        raise UserError(f"{name} has two columns named '{twice[0]}'. Rename or remove one.")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    for number, cells in _records(islice(numbered_lines(text), header.line, None), header):
        origin = f"{name}:{number}"
        if isinstance(cells, RowError):
            yield origin, cells
        elif "".join(cells).strip() in ("", "```") or (len(columns) > 1 and cells == columns):
            continue  # an empty row, the end of a pasted block, or an appended file's header
        elif len(columns) == 1:
            yield origin, {columns[0]: header.delimiter.join(cells)}
        elif "".join(cells[len(columns) :]).strip():
            reason = f"{len(cells)} cells under {len(columns)} columns"
            yield origin, RowError(f"{reason}; quote cells that hold {header.delimiter!r}")
        else:
            yield origin, dict(zip(columns, cells, strict=False))


def _records(
    lines: Iterator[tuple[int, str | RowError]], header: Header
) -> Iterator[tuple[int, list[str] | RowError]]:
    """Each record and its first line. A stray quote costs one row, and not those after it."""
    held: list[tuple[int, str]] = []  # the lines of the record being read

    def feed(again: list[tuple[int, str]]) -> Iterator[str]:
        size = 0
        for number, line in chain(again, lines):
            size = size if held else 0
            held.append((number, line if isinstance(line, str) else ""))
            if isinstance(line, RowError) or (size := size + len(line)) > MAX_CHARACTERS:
                raise RowError(TOO_LONG)
            yield line

    again: list[tuple[int, str]] = []
    while True:
        try:
            for cells in _reader(feed(again), header):
                yield held[0][0], cells
                held.clear()
            return
        except RowError as error:
            yield held[0][0], error
            again = []
        except csv.Error:
            # The last line may start a good record; any before it are read one by one.
            again = [held.pop()] if len(held) > 1 else []
            for number, line in held:
                yield number, _lone_line(line, header)
        held.clear()


def _reader(lines: Iterator[str], header: Header) -> Iterator[list[str]]:
    return csv.reader(
        lines, delimiter=header.delimiter, skipinitialspace=header.padded, strict=True
    )


def _lone_line(line: str, header: Header) -> list[str] | RowError:
    problem = RowError("a quote is not closed, or not doubled inside a quoted cell")
    try:
        cells = next(_reader(iter([line]), header), [])
    except csv.Error:
        # Tab-separated files and single columns are often written with no quoting at all.
        if header.delimiter != "\t" and len(header.columns) > 1:
            return problem
        cells = line.rstrip("\n").split(header.delimiter)
    fits = len(header.columns) in (1, len(cells))
    return cells if fits or not cells else problem
