"""Joins the requests of OpenAI's and Anthropic's batch files with their results, by `custom_id`."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.base.files import digest
from specflow.data.logs.gateway import failure
from specflow.data.readers.columns import bare_cells, column_key
from specflow.data.readers.layout import Layout
from specflow.data.readers.local import file_rows
from specflow.data.readers.scratch import ScratchTable
from specflow.data.readers.source import Source
from specflow.data.readers.values import KnownFormError, RawRows, RowError

_REQUEST_KEYS = {"body", "params"}
_RESULT_KEYS = {"response", "result", "error"}
_ROWS_TO_JUDGE_BY = 20  # a batch file shows a batch's row among its first ones
_MAX_ATTEMPTS = 8  # how many rows with one id are looked at
_SIDE_IN_NAME = re.compile(r"input|output|request|result|response|error|\bin\b|\bout\b")
_LAYOUT = Layout("auto", {})


def _batch_cells(row: Any) -> dict[str, Any]:
    """Return the cells of a batch's request or result, and none for any other row."""
    if not isinstance(row, dict) or "custom_id" not in map(column_key, row):
        return {}
    cells = bare_cells(row)
    is_request = bool(cells.keys() & _REQUEST_KEYS)
    is_result = bool(cells.keys() & _RESULT_KEYS)
    if "customid" not in cells or is_request == is_result:
        return {}
    return cells if is_request or not _LAYOUT.has_prompt_column(cells) else {}


def _batch_rows(file: Path, encoding: str | None) -> Iterator[dict[str, Any]]:
    """Yield a file's requests and results. Another kind of file is left after a few rows."""
    rows = (_batch_cells(row) for _, row in file_rows(file, _LAYOUT, encoding))
    first_rows = []
    with suppress(UserError):  # it is raised again when the file's turn comes
        first_rows = list(islice(rows, _ROWS_TO_JUDGE_BY))
    if any(first_rows):
        yield from filter(None, chain(first_rows, rows))


def holds_only_results(source: Source) -> bool:
    """Tell whether a source's files start with a batch's results, which have no prompts."""
    first_rows = (next(_batch_rows(file, source.encoding), {}) for file in source.files())
    return all(cells.keys() & _RESULT_KEYS for cells in first_rows)


def _batch_name(file: Path) -> str:
    """Return what a batch's files have in common, as `a_input.jsonl` and `a_output.jsonl` do."""
    words = " ".join(re.split(r"[\W_]+", str(file.parent / file.name.partition(".")[0]).lower()))
    return " ".join(word for word in _SIDE_IN_NAME.sub("", words).split() if word != "s")


class Batches:
    """The batch requests and results in all local files, indexed when the first one is met."""

    def __init__(self, sources: list[Source]) -> None:
        self._sources = sources
        self._is_indexed = self._has_requests = False
        # Each row is entered under its id, and under its batch's name with the id.
        self._requests = ScratchTable()  # only their digests
        self._results = ScratchTable()
        self.has_joined_results = False

    def close(self) -> None:
        self._requests.close()
        self._results.close()

    def joined(self, raw_rows: RawRows, file: Path, encoding: str | None) -> RawRows:
        """Add to each request its result, and leave out the results that have a request."""
        batch_name = _batch_name(file)
        is_batch_file = cache(lambda: any(_batch_rows(file, encoding)))
        for origin, row in raw_rows:
            if isinstance(row, RowError) and is_batch_file():
                row = KnownFormError(str(row))
            if not (cells := _batch_cells(row)):
                yield origin, row
                continue
            self._index()
            custom_id = str(cells["customid"]).strip()
            if cells.keys() & _REQUEST_KEYS:
                try:
                    yield origin, row | self._result(custom_id, batch_name)
                except KnownFormError as error:
                    yield origin, error
            elif not self._has_requests:
                raise UserError(
                    f"{file} holds a batch's results, which have no prompts. Give a folder or a "
                    "glob that has the batch's input file too: they are joined by custom_id."
                )
            elif self._requests.get(custom_id, 1):
                self.has_joined_results = True
            else:
                yield origin, KnownFormError(f"no request has the custom_id {custom_id!r:.60}")

    def _index(self) -> None:
        if self._is_indexed:
            return
        self._is_indexed = True
        files = [(file, source.encoding) for source in self._sources for file in source.files()]
        for file, encoding in files:
            batch_name = _batch_name(file)
            for cells in _batch_rows(file, encoding):
                custom_id = str(cells["customid"]).strip()
                value: Any
                if cells.keys() & _REQUEST_KEYS:
                    self._has_requests = True
                    table, value = self._requests, digest(ascii(cells))
                else:
                    table, value = self._results, {k: cells[k] for k in cells.keys() & _RESULT_KEYS}
                table.add(custom_id, value)
                table.add(f"{batch_name}/{custom_id}", value)

    def _result(self, custom_id: str, batch_name: str) -> dict[str, Any]:
        """Return a request's result, or none. Of several attempts, one that succeeded wins."""
        results = self._results.get(custom_id, _MAX_ATTEMPTS)
        if results and self._is_reused(custom_id):
            # An id is unique only within its batch, so the files' names have to tell.
            id_in_batch = f"{batch_name}/{custom_id}"
            results = self._results.get(id_in_batch, _MAX_ATTEMPTS)
            if not results or self._is_reused(id_in_batch):
                raise KnownFormError(
                    f"several requests have the custom_id {custom_id!r:.60}. Name each batch's "
                    "files alike, such as a_input.jsonl and a_output.jsonl"
                )
        return min(results, key=lambda result: bool(failure(result)), default={})

    def _is_reused(self, key: str) -> bool:
        digests = self._requests.get(key, _MAX_ATTEMPTS)
        return len(set(digests)) > 1 or len(digests) == _MAX_ATTEMPTS
