"""Turns one source, or a weighted mix of sources, into one stream of chats."""

import random
import re
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.chat.messages import BadRow, Chat
from specflow.data.columns import column_paths, starts_like_object
from specflow.data.logs import vllm
from specflow.data.logs.form import Request
from specflow.data.readers.batches import Batches
from specflow.data.readers.hub import hub_rows
from specflow.data.readers.images import locate_images
from specflow.data.readers.layout import Layout
from specflow.data.readers.local import file_rows
from specflow.data.readers.message_tables import grouped
from specflow.data.readers.rows import RowReader
from specflow.data.readers.source import Source
from specflow.data.values import (
    Assembled,
    KnownFormError,
    LogLine,
    RawRows,
    RowError,
    UnknownFormError,
    parse_json,
)

_MAX_UNRECOGNISED_ROWS = 1000  # a file that shows no known form in so many rows is refused
_DATA_URL = re.compile(r"data:[\w/+.-]*;base64,[\w+/=-]*")


def read_chats(
    sources: list[Source],
    seed: int,
    is_wanted: Callable[[Chat], bool] = lambda chat: True,
    uses_images: bool = False,
) -> Iterator[Chat | BadRow]:
    """Yield every row once. Each next row comes from a source drawn by weight, in its order.

    A chat that is not wanted does not use up its source's draw, so the weights hold for the others.
    With `uses_images`, a chat names its images, and `load_images` has still to read them.
    """
    rng = random.Random(seed)
    with closing(Batches(sources)) as batches:
        streams = [_source_chats(source, batches, uses_images) for source in sources]
        weights = [source.weight for source in sources]
        while len(streams) > 1:
            (index,) = rng.choices(range(len(streams)), weights)
            for row in streams[index]:
                yield row
                if isinstance(row, BadRow) or is_wanted(row):
                    break
            else:
                del streams[index], weights[index]
        for stream in streams:
            yield from stream


def _source_chats(source: Source, batches: Batches, uses_images: bool) -> Iterator[Chat | BadRow]:
    layout = Layout(source.format, source.columns, uses_images)
    named_rows = [(source.path, hub_rows(source, layout))] if source.is_hub else []
    for file in source.files():
        raw_rows = file_rows(file, layout, source.encoding)
        if not layout.function:
            raw_rows = batches.joined(raw_rows, file, source.encoding)
        named_rows.append((str(file), raw_rows))
    is_empty, has_logged_requests = True, False
    vllm_logs: list[str] = []
    with closing(RowReader(layout)) as reader:
        for name, raw_rows in named_rows:
            requests = _whole_requests(raw_rows, name, layout, vllm_logs)
            data_file = None if source.is_hub else Path(name)
            folder = source.folder_of_images(data_file) if uses_images else None
            for row in _file_chats(requests, name, reader):
                if uses_images and isinstance(row, Chat):
                    locate_images(row.messages, folder)
                is_empty = False
                has_logged_requests |= vllm_logs[-1:] == [name]
                yield row
    if vllm_logs and not has_logged_requests:
        raise vllm.no_prompts_error(vllm_logs[-1])
    if is_empty and not batches.has_joined_results:
        raise UserError(f"{source.path} has no rows. Give data with at least one.")


def _whole_requests(raw_rows: RawRows, name: str, layout: Layout, vllm_logs: list[str]) -> RawRows:
    """Put requests together, if the first row is a line of vLLM's log or a single message.

    The name of such a log is added to `vllm_logs`.
    """
    if layout.function:
        yield from raw_rows
        return
    raw_rows = ((origin, _parsed_line(row)) for origin, row in raw_rows)
    for origin, row in raw_rows:
        if isinstance(row, RowError):
            yield origin, row
            continue
        all_rows = chain([(origin, row)], raw_rows)
        if layout.format == "vllm" or isinstance(row, LogLine) or vllm.is_json_record(row):
            vllm_logs.append(name)
            yield from vllm.logged_requests(all_rows, name)
        elif isinstance(row, dict) and (columns := layout.table_columns(row)):
            if layout.missing_fields(row):
                raise layout.columns_error(name, column_paths(row))
            yield from grouped(all_rows, name, columns)
        else:
            yield from ((origin, _unless_log_line(row)) for origin, row in all_rows)
        return


def _parsed_line(row: Any) -> Any:
    """Parse a line of a log that is written as JSON Lines."""
    if isinstance(row, LogLine) and starts_like_object(row):
        try:
            return parse_json(row)
        except RowError as error:
            return error
    return row


def _unless_log_line(row: Any) -> Any:
    return RowError("this line of the log is not JSON") if isinstance(row, LogLine) else row


def _file_chats(raw_rows: RawRows, name: str, reader: RowReader) -> Iterator[Chat | BadRow]:
    """Convert the rows of one file or hub data set.

    The first rows are held back until one has a known form. A file of an unknown form thus gives
    one error that lists its columns, instead of a bad row for each of its rows.
    """
    layout = reader.layout
    held_back: list[Chat | BadRow] = []
    seen_columns: dict[str, None] = {}  # an ordered set
    missing_fields = set(layout.mapped_columns)
    has_form = False
    for origin, raw_row in raw_rows:
        try:
            held_back.append(reader.read(raw_row, origin))
            has_form = True
        except RowError as error:
            held_back.append(_bad_row(origin, error))
            has_form |= error is not raw_row and not isinstance(error, UnknownFormError)
        if isinstance(raw_row, Assembled | Request | KnownFormError):
            has_form = True
            missing_fields.clear()
        elif missing_fields or not has_form:
            with suppress(RowError):
                cells = layout.as_columns(raw_row)
                seen_columns |= dict.fromkeys(column_paths(cells))
                missing_fields.intersection_update(layout.missing_fields(cells))
        if (has_form and not missing_fields) or len(held_back) >= _MAX_UNRECOGNISED_ROWS:
            break
    if seen_columns and (missing_fields or not has_form):
        raise layout.columns_error(name, seen_columns)
    if held_back and not has_form:
        raise UserError(
            f"No row of {name} can be read. {held_back[0]}.\n"
            "Write one JSON object per line, or use data.format=text for a prompt per line."
        )

    yield from held_back
    for origin, raw_row in raw_rows:
        try:
            yield reader.read(raw_row, origin)
        except RowError as error:
            yield _bad_row(origin, error)


def _bad_row(origin: str, error: RowError) -> BadRow:
    return BadRow(origin, _DATA_URL.sub("[image]", str(error)))
