"""Applies a function to a stream of rows on several cores, and keeps their order.

The workers are forks. They share the tokenizer and the imported libraries with their parent, where
a fresh process would take seconds and hundreds of megabytes to load its own.
"""

import gc
import multiprocessing
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any, Generic, TypeVar

from specflow.base.hardware import cores
from specflow.base.processes import environment
from specflow.base.standalone.specflow_parent import watch_parent

Row = TypeVar("Row")
Output = TypeVar("Output")

_SECONDS_ALONE = 1.0  # of work, before any worker is started
_MAX_WORKERS = 8  # one process reads the rows, and cannot keep more of them busy
_BATCH_ROWS, _BATCH_SIZE = 64, 500_000  # a batch ends at either limit
_BATCHES_PER_WORKER = 2  # that are under way at a time, which bounds the memory

_function: Callable[[Any], Any]  # of a worker


def worker_count() -> int:
    """Return how many workers to use. Only on Linux is it safe to fork."""
    return min(cores(), _MAX_WORKERS) if sys.platform == "linux" else 1


class Workers(Generic[Row, Output]):
    """Runs `function` in this process at first, and in `count` workers once that takes long.

    `size` gives a row's rough number of characters. Call `close` to end the workers.
    """

    def __init__(
        self, function: Callable[[Row], Output], size: Callable[[Row], int], count: int
    ) -> None:
        self._function = function
        self._size = size
        self._count = count
        self._seconds = 0.0  # that this process has spent in the function
        self._pool: ProcessPoolExecutor | None = None
        self._cleanup = ExitStack()

    def close(self) -> None:
        self._cleanup.close()

    def map(self, rows: Iterable[Row]) -> Iterator[tuple[Row, Output]]:
        """Yield each row with its output. Rows are read ahead of what is yielded."""
        rows = iter(rows)
        if not self._pool:
            for row in rows:
                started = time.perf_counter()
                output = self._function(row)
                self._seconds += time.perf_counter() - started
                yield row, output
                if self._count > 1 and self._seconds > _SECONDS_ALONE:
                    break

        pending: deque[tuple[list[Row], Future[list[Output]]]] = deque()
        for batch in self._batches(rows):
            self._pool = self._pool or self._start_pool()
            pending.append((batch, self._pool.submit(_run_batch, batch)))
            if len(pending) == _BATCHES_PER_WORKER * self._count:
                oldest, outputs = pending.popleft()
                yield from zip(oldest, outputs.result(), strict=True)
        for batch, outputs in pending:
            yield from zip(batch, outputs.result(), strict=True)

    def _batches(self, rows: Iterator[Row]) -> Iterator[list[Row]]:
        batch, size = [], 0
        for row in rows:
            batch.append(row)
            size += self._size(row)
            if len(batch) == _BATCH_ROWS or size >= _BATCH_SIZE:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _start_pool(self) -> ProcessPoolExecutor:
        # The tokenizer's own threads do not survive a fork.
        self._cleanup.enter_context(environment({"TOKENIZERS_PARALLELISM": "false"}))
        # A worker's garbage collector would write to every shared object, and so copy its page.
        gc.freeze()
        self._cleanup.callback(gc.unfreeze)
        pool = ProcessPoolExecutor(
            self._count,
            multiprocessing.get_context("fork"),
            initializer=_start_worker,
            initargs=(self._function, os.getpid()),
        )
        self._cleanup.callback(pool.shutdown, cancel_futures=True)
        return pool


def _start_worker(function: Callable[[Any], Any], parent_pid: int) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the parent ends its workers
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if "torch" in sys.modules:  # an image processor uses it, and its threads do not survive a fork
        sys.modules["torch"].set_num_threads(1)
    watch_parent(parent_pid, lambda: os._exit(1))


def _run_batch(batch: list[Any]) -> list[Any]:
    return [_function(row) for row in batch]
