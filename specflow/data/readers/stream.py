"""Turns one source, or a weighted mix of sources, into one stream of chats."""

import random
from collections.abc import Iterator
from typing import Any

from specflow.base.errors import UserError
from specflow.data.chat import BadRow, Chat
from specflow.data.readers.hub import hub_rows
from specflow.data.readers.layout import Layout
from specflow.data.readers.local import file_rows
from specflow.data.readers.media import has_media_field
from specflow.data.readers.paths import data_files
from specflow.data.readers.source import Source
from specflow.data.readers.values import RawRows, RowError

_MAX_UNRECOGNISED_ROWS = 1000  # a file that shows no known column in so many rows is refused


def read_chats(sources: list[Source], seed: int) -> Iterator[Chat | BadRow]:
    """Yield every row once. Each next row comes from a source drawn by weight, in its order."""
    rng = random.Random(seed)
    streams = [_source_chats(source) for source in sources]
    weights = [source.weight for source in sources]
    while len(streams) > 1:
        (index,) = rng.choices(range(len(streams)), weights)
        row = next(streams[index], None)
        if row is None:
            del streams[index], weights[index]
        else:
            yield row
    for stream in streams:
        yield from stream


def _source_chats(source: Source) -> Iterator[Chat | BadRow]:
    layout = Layout(source.format, source.columns)
    if source.is_hub:
        named_rows = [(source.path, hub_rows(source, layout))]
    else:
        named_rows = [(str(file), file_rows(file, layout)) for file in data_files(source.path)]
    is_empty = True
    for name, raw_rows in named_rows:
        for row in _file_chats(raw_rows, name, layout):
            is_empty = False
            yield row
    if is_empty:
        raise UserError(f"{source.path} has no rows. Give data with at least one.")


def _file_chats(raw_rows: RawRows, name: str, layout: Layout) -> Iterator[Chat | BadRow]:
    """Convert the rows of one file or hub data set.

    The first rows are held back until their columns fit the layout. A file of an unknown form
    thus gives one error that lists its columns, instead of a bad row for each of its rows.
    """
    held_back: list[Chat | BadRow] = []
    seen_columns: dict[str, None] = {}  # an ordered set
    has_prompt = False
    for origin, raw_row in raw_rows:
        row, cells = _convert_row(raw_row, origin, layout)
        held_back.append(row)
        seen_columns |= dict.fromkeys(cells)
        has_prompt = has_prompt or layout.finds_prompt(cells)
        if has_prompt and not layout.missing_fields(seen_columns):
            break
        if len(held_back) >= _MAX_UNRECOGNISED_ROWS:
            raise _unrecognised_error(name, seen_columns, held_back[0], layout)
    else:
        if held_back:
            raise _unrecognised_error(name, seen_columns, held_back[0], layout)

    yield from held_back
    for origin, raw_row in raw_rows:
        row, _ = _convert_row(raw_row, origin, layout)
        yield row


def _convert_row(raw_row: Any, origin: str, layout: Layout) -> tuple[Chat | BadRow, dict[str, Any]]:
    """Return the chat or the reason why there is none, and the row's cells by column."""
    if isinstance(raw_row, RowError):
        return BadRow(origin, str(raw_row)), {}
    cells = {}
    try:
        cells = layout.as_columns(raw_row)
        chat = layout.chat(cells, origin)
        unused_cells = {name: cell for name, cell in cells.items() if not layout.uses(name)}
        chat.had_media |= has_media_field(unused_cells)
        return chat, cells
    except RowError as error:
        return BadRow(origin, str(error)), cells


def _unrecognised_error(
    name: str, columns: dict[str, None], first_row: Chat | BadRow, layout: Layout
) -> UserError:
    if columns or isinstance(first_row, Chat):
        return layout.columns_error(name, columns)
    return UserError(
        f"No row of {name} can be read. {first_row.origin}: {first_row.reason}.\n"
        "Write one JSON object per line, or use data.format=text for a prompt per line."
    )
