"""Reads the rows of Parquet files and of Arrow tables. Media columns are never decoded."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from specflow.base.errors import UserError, first_line
from specflow.base.text import open_bytes, printable_name
from specflow.data.readers.layout import Layout
from specflow.data.readers.media import is_media_key
from specflow.data.readers.values import MAX_CHARACTERS, TOO_LONG, RawRows, RowError, parse_json

BATCH_ROWS = 256
# What cannot be read a row at a time is refused above this size: a page, or a single row.
_MAX_UNPACKED_BYTES = 256 << 20
_MAX_COMPRESSION_RATIO = 500
_MAX_SCANNED_BYTES = 1 << 20  # on disk, of a column whose rows are measured before it is read


def parquet_rows(file: Path, layout: Layout) -> RawRows:
    name = printable_name(file)
    with ExitStack() as stack:
        stream: IO[bytes] = stack.enter_context(open_bytes(file))
        if file.suffix.lower() not in (".parquet", ".pq"):  # a compressed file is slow to seek in
            packed, stream = stream, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(packed, stream)
        try:
            parquet = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            for group in range(parquet.num_row_groups):
                _check_expansion(stream, parquet, group, name)
            # One stored value may stand for any number of rows, so a batch could have any size.
            yield from table_rows(parquet.iter_batches(1, use_threads=False), name, layout)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise UserError(
                f"{name} is not a whole Parquet file ({first_line(error)}). Download or write it "
                "again; in a Git repository, run `git lfs pull`."
            ) from error


def _check_expansion(stream: IO[bytes], parquet: pq.ParquetFile, group: int, name: str) -> None:
    """Refuse a row group in which a small column would take gigabytes to read even one row."""
    metadata = parquet.metadata.row_group(group)
    for index in range(metadata.num_columns):
        chunk, column = metadata.column(index), parquet.schema.column(index)
        size = 8 * chunk.num_values // max(metadata.num_rows, 1)
        if chunk.total_uncompressed_size > _MAX_COMPRESSION_RATIO * chunk.total_compressed_size:
            size = max(size, chunk.total_uncompressed_size)
        # A list of texts may name one long entry of the column's dictionary many times.
        is_text_list = column.max_repetition_level and column.physical_type == "BYTE_ARRAY"
        is_small = chunk.total_compressed_size <= _MAX_SCANNED_BYTES and size <= _MAX_UNPACKED_BYTES
        if is_text_list and chunk.has_dictionary_page and is_small:
            encoded = pq.ParquetFile(
                stream, metadata=parquet.metadata, read_dictionary=[column.path]
            )
            table = encoded.reader.read_row_group(group, [index], use_threads=False)
            size = max([size, *map(_longest_row, table.column(0).chunks)])
        if size > _MAX_UNPACKED_BYTES:
            raise UserError(
                f"{name} expands to {size >> 20:,} MiB at once, and the limit is "
                f"{_MAX_UNPACKED_BYTES >> 20}. Write it with shorter rows, or smaller row groups."
            )


def _longest_row(cells: pa.Array) -> int:
    """Return the most bytes that a row takes, in nested lists with one dictionary-encoded leaf."""
    row_of_value = np.arange(len(cells))
    while cells.type.num_fields:
        if pa.types.is_struct(cells.type):
            cells = cells.field(0)
        else:
            row_of_value = row_of_value[pc.list_parent_indices(cells).to_numpy()]
            cells = pc.list_flatten(cells)
    if not pa.types.is_dictionary(cells.type):
        return 0
    lengths = pc.binary_length(cells.dictionary).take(cells.indices).fill_null(0)
    return int(np.bincount(row_of_value, lengths.to_numpy()).max(initial=0))


def table_rows(tables: Iterable[pa.Table | pa.RecordBatch], name: str, layout: Layout) -> RawRows:
    number = 0
    for table in tables:
        for index, column in enumerate(table.column_names):
            if is_media_key(column) and not layout.uses(column):  # only their presence is kept
                table = table.set_column(index, column, _true_if_filled(table[column]))
        is_too_long = len(table) == 1 and table.nbytes > MAX_CHARACTERS
        for row in [RowError(TOO_LONG)] if is_too_long else _python_rows(table):
            number += 1
            yield f"{name}:row {number}", row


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
        if pa.types.is_primitive(arrow_type.value_type):  # such as thousands of token ids
            return value
        return [_original_value(child, arrow_type.value_type) for child in value]
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    return value
