"""Reads the rows of Parquet files and of Arrow tables. No image is decoded here."""

import base64
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from specflow.base.errors import UserError, first_line
from specflow.base.text import open_bytes, printable_name
from specflow.data.columns import is_image_key, is_media_key
from specflow.data.readers.layout import Layout
from specflow.data.values import MAX_CHARACTERS, TOO_LONG, RawRows, RowError, parse_json

# A file is refused if its rows take more than both of these.
_MAX_EXPANDED_BYTES = 256 << 20
_MAX_EXPANSION = 1000  # times the file's size
_SMALL_FILE_BYTES = 16 << 20  # up to here, a file's repeated texts are measured before it is read


def parquet_rows(file: Path, layout: Layout) -> RawRows:
    name = printable_name(file)
    with ExitStack() as stack:
        stream: IO[bytes] = stack.enter_context(open_bytes(file))
        if file.suffix.lower() not in (".parquet", ".pq"):  # a compressed file is slow to seek in
            packed, stream = stream, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(packed, stream)
        try:
            yield from table_rows(parquet_batches(stream, name, file.stat().st_size), name, layout)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise UserError(
                f"{name} is not a whole Parquet file ({first_line(error)}). Download or write it "
                "again; in a Git repository, run `git lfs pull`."
            ) from error


def parquet_batches(stream: IO[bytes], name: str, file_bytes: int) -> Iterator[pa.RecordBatch]:
    """Check a file's expansion now, and return its rows, which are read as they are asked for."""
    parquet = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    _check_expansion(stream, parquet, name, file_bytes)
    # One stored value may stand for any number of rows, so a larger batch could have any size.
    return iter(parquet.iter_batches(1, use_threads=False))


def _check_expansion(
    stream: IO[bytes], parquet: pq.ParquetFile, name: str, file_bytes: int
) -> None:
    """Refuse a small file whose rows would take gigabytes, without building any of them."""
    limit = max(_MAX_EXPANDED_BYTES, _MAX_EXPANSION * file_bytes)
    paths = [column.path for column in parquet.schema]
    encoded = pq.ParquetFile(stream, metadata=parquet.metadata, read_dictionary=paths)
    size = 0
    for group, column in product(range(parquet.num_row_groups), range(len(paths))):
        chunk = parquet.metadata.row_group(group).column(column)
        size += chunk.total_uncompressed_size + 8 * chunk.num_values
        # A dictionary holds a text once, however many rows have it.
        repeats_texts = chunk.has_dictionary_page and chunk.physical_type == "BYTE_ARRAY"
        if repeats_texts and size <= limit and file_bytes <= _SMALL_FILE_BYTES:
            table = encoded.reader.read_row_group(group, [column], use_threads=False)
            size += sum(map(_repeated_bytes, table.column(0).chunks))
        if size > limit:
            raise UserError(
                f"{name} has {file_bytes:,} bytes, and expands to over "
                f"{limit >> 20:,} MiB. Check its rows; if they are right, write them as JSON Lines."
            )


def _repeated_bytes(cells: pa.Array) -> int:
    """Return how much a dictionary-encoded column grows when decoded. It may lie inside lists."""
    while cells.type.num_fields:
        cells = cells.field(0) if pa.types.is_struct(cells.type) else cells.values
    if not pa.types.is_dictionary(cells.type):
        return 0
    lengths = pc.binary_length(cells.dictionary)
    return int(pc.sum(lengths.take(cells.indices), min_count=0).as_py()) - cells.dictionary.nbytes


def table_rows(tables: Iterable[pa.Table | pa.RecordBatch], name: str, layout: Layout) -> RawRows:
    number = 0
    for table in tables:
        for index, column in enumerate(table.column_names):
            is_read = layout.uses(column) or (layout.uses_images and is_image_key(column))
            if is_media_key(column) and not is_read:  # only their presence is kept
                table = table.set_column(index, column, _true_if_filled(table[column]))
        for index in range(len(table)):
            number += 1
            yield f"{name}:row {number}", _python_row(table.slice(index, 1))


def _true_if_filled(cells: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Replace each cell with true, or with null if it is missing or empty."""
    is_filled = cells.is_valid()
    if pa.types.is_list(cells.type) or pa.types.is_large_list(cells.type):
        is_filled = pc.greater(pc.list_value_length(cells), 0)
    elif pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type):
        is_filled = pc.greater(pc.binary_length(cells), 0)
    return pc.if_else(is_filled, True, None)


def _python_row(row: pa.Table | pa.RecordBatch) -> dict[str, Any] | RowError:
    if row.nbytes > MAX_CHARACTERS:
        return RowError(TOO_LONG)
    try:
        cells = row.to_pylist()[0]
        return {f.name: _original_value(cells[f.name], f.type, f.name) for f in row.schema}
    except (ValueError, OverflowError, RowError) as error:
        return RowError(f"a cell cannot be read: {first_line(error)!r}")


def _original_value(value: Any, arrow_type: pa.DataType, name: str = "") -> Any:
    """Return a value as it was before it was fitted to the table's schema."""
    if isinstance(value, str):
        return parse_json(value) if isinstance(arrow_type, pa.JsonType) else value
    if isinstance(value, dict) and pa.types.is_struct(arrow_type):
        # A struct has the keys of every row, and nulls for those that this row lacks.
        return {
            key: _original_value(child, arrow_type.field(key).type, key)
            for key, child in value.items()
            if child is not None
        }
    if isinstance(value, list) and pa.types.is_map(arrow_type):
        return {key: _original_value(child, arrow_type.item_type) for key, child in value}
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        if pa.types.is_primitive(arrow_type.value_type):  # such as thousands of token ids
            return value
        return [_original_value(child, arrow_type.value_type, name) for child in value]
    if isinstance(value, bytes) and value and (name == "bytes" or is_image_key(name)):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    return value
