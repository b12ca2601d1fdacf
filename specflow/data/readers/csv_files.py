"""Reads CSV and TSV files: a header, then rows in any usual delimiter. Every cell stays text.

The delimiter is the one that splits the header into known column names. `csv.Sniffer` cannot
stand in for that: it fails on a single column, and on rows of uneven length.
"""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import TextIO

from specflow.base.errors import UserError
from specflow.data.readers.columns import column_key
from specflow.data.readers.layout import Layout
from specflow.data.readers.lines import NumberedLines, numbered_lines
from specflow.data.readers.values import MAX_CHARACTERS, TOO_LONG, RawRows, RowError

_DELIMITERS = ",\t;|"
_MAX_HEADER_LINE = 20  # titles may stand above the header
_MAX_HEADER_CHARACTERS = 100_000  # within the csv module's default limit on a cell


@dataclass
class Header:
    """A table's line of column names, and how its cells are separated."""

    line_number: int
    delimiter: str
    columns: list[str]
    space_after_delimiter: bool


def possible_headers(head: str) -> Iterator[Header]:
    """Yield each of a file's first lines, split by each delimiter, the likeliest first."""
    lines = head.split("\n", _MAX_HEADER_LINE)[:_MAX_HEADER_LINE]
    for number, line in enumerate(lines, 1):
        is_empty_row = not line.strip(_DELIMITERS + ' "')
        is_excel_hint = line.lower().startswith("sep=")
        if is_empty_row or is_excel_hint:
            continue
        line = line[:_MAX_HEADER_CHARACTERS]
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            yield Header(
                line_number=number,
                delimiter=delimiter,
                columns=[cell.strip() for cell in cells],
                space_after_delimiter=0 < line.count(delimiter) == line.count(delimiter + " "),
            )


def csv_rows(text: TextIO, name: str, header: Header, layout: Layout) -> RawRows:
    columns = header.columns
    used_keys = [column_key(column) for column in columns if layout.uses(column)]
    if duplicates := [key for key in used_keys if used_keys.count(key) > 1]:
        raise UserError(f"{name} has two columns named '{duplicates[0]}'. Rename or remove one.")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))

    lines_below_header = islice(numbered_lines(text), header.line_number, None)
    for number, cells in _records(lines_below_header, header):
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


def _records(lines: NumberedLines, header: Header) -> Iterator[tuple[int, list[str] | RowError]]:
    """Yield each record's first line number and its cells.

    A quoted cell may span lines, so a stray quote swallows the rows after it. The lines of the
    current record are therefore kept, and read again one by one if the record does not parse.
    """
    record_lines: list[tuple[int, str]] = []

    def remember_lines(retried_lines: list[tuple[int, str]]) -> Iterator[str]:
        record_size = 0
        for number, line in chain(retried_lines, lines):
            if not record_lines:
                record_size = 0
            if isinstance(line, RowError):
                record_lines.append((number, ""))
                raise line
            record_lines.append((number, line))
            record_size += len(line)
            if record_size > MAX_CHARACTERS:
                raise RowError(TOO_LONG)
            yield line

    retried_lines: list[tuple[int, str]] = []
    while True:  # a new csv.reader after each error
        try:
            for cells in _strict_reader(remember_lines(retried_lines), header):
                first_number, _ = record_lines[0]
                yield first_number, cells
                record_lines.clear()
            return
        except RowError as error:
            first_number, _ = record_lines[0]
            yield first_number, error
            retried_lines = []
        except csv.Error:
            # The line that the parser failed on may be the start of a good record.
            retried_lines = [record_lines.pop()] if len(record_lines) > 1 else []
            for number, line in record_lines:
                yield number, _parse_single_line(line, header)
        record_lines.clear()


def _strict_reader(lines: Iterator[str], header: Header) -> Iterator[list[str]]:
    return csv.reader(
        lines,
        delimiter=header.delimiter,
        skipinitialspace=header.space_after_delimiter,
        strict=True,
    )


def _parse_single_line(line: str, header: Header) -> list[str] | RowError:
    quote_error = RowError("a quote is not closed, or not doubled inside a quoted cell")
    try:
        cells = next(_strict_reader(iter([line]), header), [])
    except csv.Error:
        # Tab-separated files and single columns are often written with no quoting at all.
        if header.delimiter != "\t" and len(header.columns) > 1:
            return quote_error
        cells = line.rstrip("\n").split(header.delimiter)
    fits_header = len(header.columns) in (1, len(cells))
    return cells if fits_header or not cells else quote_error
