"""Reads the rows of Parquet files and of Arrow tables. Media columns are never decoded."""

import gzip
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from specflow.base.errors import UserError, first_line
from specflow.data.readers.layout import Layout
from specflow.data.readers.media import is_media_key
from specflow.data.readers.values import RawRows, RowError, parse_json

BATCH_ROWS = 256


def parquet_rows(stream: IO[bytes], name: str, layout: Layout) -> RawRows:
    with ExitStack() as stack:
        if isinstance(stream, gzip.GzipFile):  # Parquet is read from its end; gzip cannot seek
            unpacked = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, unpacked)
            stream = unpacked
        try:
            file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            columns = _columns_to_read(file.schema_arrow, name, layout, with_text=True)
            batches = file.iter_batches(BATCH_ROWS, columns=columns, use_threads=False)
            yield from table_rows(batches, name, layout)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise UserError(
                f"{name} is a damaged or cut-off Parquet file ({first_line(error)}). "
                "Download or write it again."
            ) from error


def table_rows(tables: Iterable[pa.Table | pa.RecordBatch], name: str, layout: Layout) -> RawRows:
    number = 0
    for table in tables:
        columns = _columns_to_read(table.schema, name, layout, with_text=number == 0)
        selected = table.select(columns)
        for index, column in enumerate(columns):
            if not layout.uses(column) and is_media_key(
                column
            ):  # of media, only the presence is kept
                selected = selected.set_column(index, column, _true_if_filled(table[column]))
        for row in _python_rows(selected):
            number += 1
            yield f"{name}:row {number}", row


def _columns_to_read(schema: pa.Schema, name: str, layout: Layout, with_text: bool) -> list[str]:
    """Pick the columns. `with_text` adds those to suggest, should the prompts prove to be ids."""
    if not layout.finds_prompt(schema.names) or layout.missing_fields(schema.names):
        raise layout.columns_error(name, schema.names)
    return [
        field.name
        for field in schema
        if layout.may_use(field.name)
        or is_media_key(field.name)
        or (with_text and field.type in (pa.string(), pa.large_string()))
    ]


def _true_if_filled(cells: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Replace each cell with true, or with null if it is missing or empty."""
    is_filled = cells.is_valid()
    if pa.types.is_list(cells.type) or pa.types.is_large_list(cells.type):
        is_filled = pc.greater(pc.list_value_length(cells), 0)
    elif pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type):
        is_filled = pc.greater(pc.binary_length(cells), 0)
    return pc.if_else(is_filled, True, None)


def _python_rows(table: pa.Table | pa.RecordBatch) -> Iterator[dict[str, Any] | RowError]:
    """Convert a table at once or, if a cell is broken, row by row, to lose only that row."""
    types = {field.name: field.type for field in table.schema}
    try:
        rows = [
            {column: _original_value(cell, types[column]) for column, cell in row.items()}
            for row in table.to_pylist()
        ]
    except (ValueError, OverflowError, RowError) as error:
        if len(table) == 1:
            yield RowError(f"a cell cannot be read: {first_line(error)!r}")
        else:
            for index in range(len(table)):
                yield from _python_rows(table.slice(index, 1))
    else:
        yield from rows


def _original_value(value: Any, arrow_type: pa.DataType) -> Any:
    """Return a value as it was before it was fitted to the table's schema."""
    if isinstance(value, str):
        return parse_json(value) if isinstance(arrow_type, pa.JsonType) else value
    if isinstance(value, dict) and pa.types.is_struct(arrow_type):
        # A struct has the keys of every row, and nulls for those that this row lacks.
        return {
            key: _original_value(child, arrow_type.field(key).type)
            for key, child in value.items()
            if child is not None
        }
    if isinstance(value, list) and pa.types.is_map(arrow_type):
        return {key: _original_value(child, arrow_type.item_type) for key, child in value}
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_original_value(child, arrow_type.value_type) for child in value]
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    return value
