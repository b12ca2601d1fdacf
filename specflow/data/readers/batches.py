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
from specflow.base.quotes import quote_values
from specflow.data.columns import bare_cells, column_key
from specflow.data.logs.gateway import failure
from specflow.data.readers.layout import Layout
from specflow.data.readers.local import file_rows
from specflow.data.readers.scratch import ScratchTable
from specflow.data.readers.source import Source
from specflow.data.values import KnownFormError, RawRows, RowError

_REQUEST_KEYS = {"body", "params"}
_RESULT_KEYS = {"response", "result", "error"}
_ROWS_TO_JUDGE_BY = 20  # a batch file shows a batch's row among its first ones
_MAX_ATTEMPTS = 8  # how many results of one request are looked at
_MAX_BATCHES = 1000  # that may use the same id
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


def is_batch_output(source: Source) -> bool:
    """Tell whether a source has only a batch's results, and so no rows without another source."""
    first_rows = (next(_batch_rows(file, source.encoding), {}) for file in source.files())
    return not source.is_hub and all(cells.keys() & _RESULT_KEYS for cells in first_rows)


def _batch_name(file: Path) -> str:
    """Return what a batch's files have in common, as `a_input.jsonl` and `a_output.jsonl` do."""
    words = " ".join(re.split(r"[\W_]+", str(file.parent / file.name.partition(".")[0]).lower()))
    return " ".join(word for word in _SIDE_IN_NAME.sub("", words).split() if word != "s")


class Batches:
    """The batch requests and results in all local files, indexed when the first one is met."""

    def __init__(self, sources: list[Source]) -> None:
        self._sources = sources
        self._has_requests = False
        self._batch_names: list[str] = []  # of each file
        # "requests/ID" has each request's digest and file number, and "answers/ID" each result's
        # file number. The results themselves are under "results/ID" and "results of BATCH/ID".
        self._table = ScratchTable()
        self.has_joined_results = False

    def close(self) -> None:
        self._table.close()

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
            if not self._batch_names:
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
            elif self._table.get(f"requests/{custom_id}", 1):
                self.has_joined_results = True
            else:
                yield origin, KnownFormError(f"no request has the custom_id {custom_id!r:.60}")

    def _index(self) -> None:
        files = [(file, source.encoding) for source in self._sources for file in source.files()]
        self._batch_names = [_batch_name(file) for file, _ in files]
        for number, (file, encoding) in enumerate(files):
            for cells in _batch_rows(file, encoding):
                custom_id = str(cells["customid"]).strip()
                if cells.keys() & _REQUEST_KEYS:
                    self._has_requests = True
                    self._table.add(f"requests/{custom_id}", (digest(ascii(cells)), number))
                else:
                    result = {key: cells[key] for key in cells.keys() & _RESULT_KEYS}
                    self._table.add(f"answers/{custom_id}", number)
                    self._table.add(f"results/{custom_id}", result)
                    self._table.add(f"results of {self._batch_names[number]}/{custom_id}", result)

    def _result(self, custom_id: str, batch_name: str) -> dict[str, Any]:
        """Return a request's result, or none. Of several attempts, one that succeeded wins."""
        results = self._table.get(f"results/{custom_id}", _MAX_ATTEMPTS)
        requests = self._table.get(f"requests/{custom_id}", _MAX_BATCHES)
        if results and (len(dict(requests)) > 1 or len(requests) == _MAX_BATCHES):
            self._check_order(custom_id, [number for _, number in requests])
            results = self._table.get(f"results of {batch_name}/{custom_id}", 1)
        return min(results, key=lambda result: bool(failure(result)), default={})

    def _check_order(self, custom_id: str, request_files: list[int]) -> None:
        """Check that the nth request with a reused id has the nth result with it.

        A cache key has the files' order and not their names. So names may stop the run, and must
        never decide which rows it gets.
        """
        result_files = self._table.get(f"answers/{custom_id}", _MAX_BATCHES)
        problem = f"several requests have the custom_id {custom_id!r:.60}"
        if not len(set(request_files)) == len(request_files) == len(result_files) < _MAX_BATCHES:
            raise KnownFormError(f"{problem}, and not each has a file and a result of its own")
        names = [self._batch_names[number] for number in request_files]
        if names != [self._batch_names[n] for n in result_files] or len(set(names)) < len(names):
            raise UserError(
                f"The batches cannot be told apart: {quote_values(problem)}. Start the names of "
                "each batch's files alike, as in a_input.jsonl and a_output.jsonl, or give each "
                "batch a folder."
            )
