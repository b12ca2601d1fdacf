"""Turns one source, or a weighted mix of sources, into one stream of chats."""

import random
from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.chat.messages import BadRow, Chat
from specflow.data.readers.batches import Batches, holds_only_results
from specflow.data.readers.columns import column_paths
from specflow.data.readers.hub import hub_rows
from specflow.data.readers.id_columns import IdCheck
from specflow.data.readers.layout import Layout
from specflow.data.readers.local import file_rows
from specflow.data.readers.message_tables import grouped
from specflow.data.readers.paths import data_files
from specflow.data.readers.rows import RowReader
from specflow.data.readers.source import Source
from specflow.data.readers.values import Assembled, KnownFormError, RawRows, RowError

_MAX_UNRECOGNISED_ROWS = 1000  # a file that shows no known column in so many rows is refused


def read_chats(sources: list[Source], seed: int) -> Iterator[Chat | BadRow]:
    """Yield every row once. Each next row comes from a source drawn by weight, in its order."""

    def local_files() -> list[Path]:
        return [file for source in sources if not source.is_hub for file in data_files(source.path)]

    rng = random.Random(seed)
    with closing(Batches(local_files)) as batches:
        streams = [_source_chats(source, batches) for source in sources]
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


def is_batch_output(source: Source) -> bool:
    """Tell whether a source has only a batch's results, and so no rows without another source."""
    return not source.is_hub and holds_only_results(data_files(source.path))


def _source_chats(source: Source, batches: Batches) -> Iterator[Chat | BadRow]:
    layout = Layout(source.format, source.columns)
    if source.is_hub:
        named_rows = [(source.path, hub_rows(source, layout))]
    else:
        named_rows = [
            (str(file), batches.joined(file_rows(file, layout), file))
            for file in data_files(source.path)
        ]
    is_empty = True
    with closing(RowReader(layout)) as reader:
        for name, raw_rows in named_rows:
            reader.start_file()
            for row in _file_chats(_whole_conversations(raw_rows, name, layout), name, reader):
                is_empty = False
                yield row
    if is_empty and not batches.has_joined_results:
        raise UserError(f"{source.path} has no rows. Give data with at least one.")


def _whole_conversations(raw_rows: RawRows, name: str, layout: Layout) -> RawRows:
    """Group the rows, if the first one that can be read is a single message."""
    for origin, row in raw_rows:
        if isinstance(row, dict) and (columns := layout.table_columns(row)):
            if layout.missing_fields(row):
                raise layout.columns_error(name, column_paths(row))
            yield from grouped(chain([(origin, row)], raw_rows), name, columns)
            return
        yield origin, row
        if not isinstance(row, RowError):
            break
    yield from raw_rows


def _file_chats(raw_rows: RawRows, name: str, reader: RowReader) -> Iterator[Chat | BadRow]:
    """Convert the rows of one file or hub data set.

    The first rows are held back until their columns fit the layout. A file of an unknown form
    thus gives one error that lists its columns, instead of a bad row for each of its rows.
    """
    layout = reader.layout
    held_back: list[Chat | BadRow] = []
    seen_columns: dict[str, None] = {}  # an ordered set
    missing_fields = set(layout.mapped_columns)
    has_prompt = False
    id_check = IdCheck(name)
    for origin, raw_row in raw_rows:
        held_back.append(reader.read(raw_row, origin))
        if isinstance(raw_row, Assembled | KnownFormError):
            has_prompt, id_check.is_settled = True, True
            missing_fields.clear()
        elif cells := _cells(raw_row, layout):
            seen_columns |= dict.fromkeys(column_paths(cells))
            missing_fields.intersection_update(layout.missing_fields(cells))
            if layout.finds_prompt(cells):
                has_prompt = True
                if not id_check.is_settled:
                    id_check.add(reader.guess(cells))
        is_recognised = has_prompt and not missing_fields
        if (is_recognised and id_check.is_settled) or len(held_back) >= _MAX_UNRECOGNISED_ROWS:
            break
    if held_back and (missing_fields or not has_prompt):
        raise _unrecognised_error(name, list(seen_columns), held_back[0], layout)
    id_check.finish()

    yield from held_back
    for origin, raw_row in raw_rows:
        yield reader.read(raw_row, origin)


def _cells(raw_row: Any, layout: Layout) -> dict[str, Any]:
    try:
        return layout.as_columns(raw_row)
    except RowError:
        return {}


def _unrecognised_error(
    name: str, columns: list[str], first_row: Chat | BadRow, layout: Layout
) -> UserError:
    if columns or isinstance(first_row, Chat):
        return layout.columns_error(name, columns)
    return UserError(
        f"No row of {name} can be read. {first_row}.\n"
        "Write one JSON object per line, or use data.format=text for a prompt per line."
    )
