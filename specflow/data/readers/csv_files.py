"""Reads CSV and TSV files: a header, then rows in any usual delimiter. Every cell stays text.

The delimiter is the one that splits the header into known column names. `csv.Sniffer` cannot
stand in for that: it fails on a single column, and on rows of uneven length.
"""

import csv
from dataclasses import dataclass
from itertools import islice
from typing import TextIO

from specflow.base.errors import UserError
from specflow.data.columns import column_key
from specflow.data.readers.layout import Layout
from specflow.data.values import MAX_CHARACTERS, RawRows, RowError, numbered_lines

_DELIMITERS = ",\t;|"
_MAX_HEADER_LINE = 20  # titles may stand above the header


@dataclass
class _Header:
    line_number: int
    delimiter: str
    columns: list[str]
    has_spaces: bool  # after each delimiter

    @property
    def width(self) -> int:
        return sum(map(bool, self.columns))


def csv_rows(text: TextIO, name: str, layout: Layout) -> RawRows:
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
    lines = map(next_line, islice(numbered_lines(text), header.line_number, None))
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
    """Return the line that names the most known columns, or the first if none names a prompt."""
    lines = [
        header
        for number, line in islice(numbered_lines(text), _MAX_HEADER_LINE)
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
