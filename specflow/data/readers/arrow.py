"""Rows of Parquet files and of Arrow tables. Media columns are never decoded."""

import gzip
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from specflow.base.errors import UserError, first_line
from specflow.data.readers.layout import Layout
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
            columns = _used(file.schema_arrow.names, name, layout)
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
        for row in _rows(table.select(_used(table.schema.names, name, layout))):
            number += 1
            yield f"{name}:row {number}", row


def _used(columns: list[str], name: str, layout: Layout) -> list[str]:
    if not layout.places(columns) or layout.missing(columns):
        raise layout.unplaced(name, columns)
    return [column for column in columns if layout.uses(column)]


def _rows(table: pa.Table | pa.RecordBatch) -> Iterator[dict[str, Any] | RowError]:
    kinds = {field.name: field.type for field in table.schema}
    try:
        rows = [
            {column: _restore(cell, kinds[column]) for column, cell in row.items()}
            for row in table.to_pylist()
        ]
    except (ValueError, OverflowError, RowError) as error:
        if len(table) == 1:
            yield RowError(f"a cell cannot be read: {first_line(error)}")
        else:
            for index in range(len(table)):
                yield from _rows(table.slice(index, 1))
    else:
        yield from rows


def _restore(value: Any, kind: pa.DataType) -> Any:
    """The value as it was before it was fitted to a schema."""
    if isinstance(value, str):
        return parse_json(value) if isinstance(kind, pa.JsonType) else value
    if isinstance(value, dict) and pa.types.is_struct(kind):
        # A struct has the keys of every row, and nulls for those that this row lacks.
        filled = ((key, part) for key, part in value.items() if part is not None)
        return {key: _restore(part, kind.field(key).type) for key, part in filled}
    if isinstance(value, list) and pa.types.is_map(kind):
        return {key: _restore(part, kind.item_type) for key, part in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_restore(part, kind.value_type) for part in value]
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    return value
