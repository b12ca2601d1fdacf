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
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any, TypeVar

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


def map_in_workers(
    function: Callable[[Row], Output], rows: Iterator[Row], size: Callable[[Row], int], count: int
) -> Iterator[tuple[Row, Output]]:
    """Yield each row with its output. Once this process has worked a while, workers take over.

    `size` gives a row's rough number of characters. The workers read ahead of what is yielded.
    """
    seconds = 0.0
    for row in rows:
        started = time.perf_counter()
        output = function(row)
        seconds += time.perf_counter() - started
        yield row, output
        if count > 1 and seconds > _SECONDS_ALONE:
            break
    else:
        return

    with ExitStack() as stack:
        # The tokenizer's own threads do not survive a fork.
        stack.enter_context(environment({"TOKENIZERS_PARALLELISM": "false"}))
        # A worker's garbage collector would write to every shared object, and so copy its page.
        gc.freeze()
        stack.callback(gc.unfreeze)
        fork = multiprocessing.get_context("fork")
        pool = ProcessPoolExecutor(count, fork, _start_worker, (function, os.getpid()))
        stack.callback(pool.shutdown, cancel_futures=True)

        pending: deque[tuple[list[Row], Future[list[Output]]]] = deque()
        for batch in _batches(rows, size):
            pending.append((batch, pool.submit(_run_batch, batch)))
            if len(pending) == _BATCHES_PER_WORKER * count:
                oldest, outputs = pending.popleft()
                yield from zip(oldest, outputs.result(), strict=True)
        for batch, outputs in pending:
            yield from zip(batch, outputs.result(), strict=True)


def _batches(rows: Iterator[Row], size: Callable[[Row], int]) -> Iterator[list[Row]]:
    batch, batch_size = [], 0
    for row in rows:
        batch.append(row)
        batch_size += size(row)
        if len(batch) == _BATCH_ROWS or batch_size >= _BATCH_SIZE:
            yield batch
            batch, batch_size = [], 0
    if batch:
        yield batch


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
