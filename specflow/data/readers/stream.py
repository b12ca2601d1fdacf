"""One stream of conversations from one source or a weighted mix."""

import random
from collections.abc import Iterator

from specflow.base.errors import UserError
from specflow.data.chat import BadRow, Chat
from specflow.data.readers.hub import hub_rows
from specflow.data.readers.layout import Layout
from specflow.data.readers.local import file_rows
from specflow.data.readers.paths import data_files
from specflow.data.readers.source import Source
from specflow.data.readers.values import RawRows, RowError

_PATIENCE = 1000  # rows; a file with nothing recognisable in so many is refused


def read_chats(sources: list[Source], seed: int) -> Iterator[Chat | BadRow]:
    """Every row once. Each source keeps its order, and gives the next row by its weight."""
    generator = random.Random(seed)
    streams = [_source_chats(source) for source in sources]
    weights = [source.weight for source in sources]
    while len(streams) > 1:
        (index,) = generator.choices(range(len(streams)), weights)
        if (row := next(streams[index], None)) is None:
            del streams[index], weights[index]
        else:
            yield row
    for stream in streams:
        yield from stream


def _source_chats(source: Source) -> Iterator[Chat | BadRow]:
    layout = Layout(source.format, source.columns)
    parts = (
        [(source.path, hub_rows(source, layout))]
        if source.is_hub
        else [(str(file), file_rows(file, layout)) for file in data_files(source.path)]
    )
    empty = True
    for name, rows in parts:
        for row in _chats(rows, name, layout):
            empty = False
            yield row
    if empty:
        raise UserError(f"{source.path} has no rows. Give data with at least one.")


def _chats(rows: RawRows, name: str, layout: Layout) -> Iterator[Chat | BadRow]:
    """The first rows are held back until they show that the file is of a known form."""
    held: list[Chat | BadRow] | None = []
    columns: dict[str, None] = {}
    placed = False
    for origin, raw in rows:
        cells = {}
        row: Chat | BadRow
        try:
            if isinstance(raw, RowError):
                raise raw
            cells = layout.as_columns(raw)
            row = layout.chat(cells, origin)
        except RowError as error:
            row = BadRow(origin, str(error))
        if held is None:
            yield row
            continue
        held.append(row)
        columns |= dict.fromkeys(cells)
        placed = placed or layout.places(cells)
        if placed and not layout.missing(columns):
            yield from held
            held = None
        elif len(held) >= _PATIENCE:
            break
    if held and columns:
        raise layout.unplaced(name, columns)
    if held and isinstance(held[0], BadRow):
        raise UserError(
            f"No row of {name} can be read. {held[0].origin}: {held[0].reason}.\n"
            "Write one JSON object per line, or use data.format=text for a prompt per line."
        )
