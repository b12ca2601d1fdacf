"""Start child processes that never outlive their parent, and handle the signals that stop a run."""

import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from specflow.base.errors import Interrupted

# By default glibc gives a large tensor's pages back, and the next one has to fault them in.
ALLOCATOR = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=0x2000000"
    ":glibc.malloc.trim_threshold=0x10000000"
}


PARENT_VARIABLE = "SPECFLOW_PARENT_PID"


SLURM_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)


@dataclass
class _Handler:
    action: Callable[[], None]

    def __call__(self, *_: object) -> None:
        self.action()


def _is_ours_to_handle(number: int) -> bool:
    current = signal.getsignal(number)
    return current == signal.SIG_DFL or isinstance(current, _Handler)


@contextmanager
def on_stop_signal(handler: Callable[[], None]) -> Iterator[None]:
    """Call `handler` on SIGTERM and Ctrl-C, and on Slurm's warnings unless submitit takes those."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    numbers = [signal.SIGTERM, signal.SIGINT, *filter(_is_ours_to_handle, SLURM_WARNINGS)]
    previous = {number: signal.signal(number, _Handler(handler)) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


def interrupt() -> None:
    raise Interrupted


@contextmanager
def spawn(
    command: list[str], env: dict[str, str] | None = None, **options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """Start a process in a group of its own, which is killed when the process or the block ends."""
    # Slurm sends its warning of the time limit to every process of a step. Only the first is to
    # act on it, by stopping the others in order. A child inherits the blocked signals.
    unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, SLURM_WARNINGS)
    try:
        process = subprocess.Popen(
            command,
            env={**ALLOCATOR, **os.environ, **(env or {}), PARENT_VARIABLE: str(os.getpid())},
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            **options,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)

    def kill_group() -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)

    def reap() -> None:
        process.wait()
        kill_group()

    reaper = threading.Thread(target=reap, daemon=True)
    reaper.start()
    try:
        yield process
    finally:
        if reaper.is_alive():
            kill_group()
        reaper.join()


@contextmanager
def environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
