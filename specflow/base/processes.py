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
from specflow.base.standalone.specflow_parent import PARENT_VARIABLE

# Environment variables that make glibc keep freed memory. By default it gives a large tensor's
# pages back to the system, and the next tensor has to fault them in again.
ALLOCATOR_ENV = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=0x2000000"
    ":glibc.malloc.trim_threshold=0x10000000"
}
# The signals by which Slurm warns a job that its time limit is near.
SLURM_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)


@dataclass
class _StopHandler:
    """A signal handler whose type shows that specflow installed it."""

    action: Callable[[], None]

    def __call__(self, *_: object) -> None:
        self.action()


def _is_free_to_handle(signal_number: int) -> bool:
    """Return whether no other library has a handler for this signal."""
    handler = signal.getsignal(signal_number)
    return handler == signal.SIG_DFL or isinstance(handler, _StopHandler)


@contextmanager
def on_stop_signal(handler: Callable[[], None]) -> Iterator[None]:
    """Call `handler` on SIGTERM and Ctrl-C, and on Slurm's warnings unless submitit takes those."""
    if threading.current_thread() is not threading.main_thread():
        yield  # Python lets only the main thread set handlers
        return
    signals = [signal.SIGTERM, signal.SIGINT, *filter(_is_free_to_handle, SLURM_WARNINGS)]
    previous_handlers = {number: signal.signal(number, _StopHandler(handler)) for number in signals}
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)


def interrupt() -> None:
    """Raise `Interrupted`. This is the usual handler for `on_stop_signal`."""
    raise Interrupted


@contextmanager
def spawn(
    command: list[str], env: dict[str, str] | None = None, **options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """Start a process in a group of its own, which is killed when the process or the block ends.

    `env` is added to this process's environment, and `options` go to `subprocess.Popen`. To end
    even if this process is killed, the child must call `die_with_parent`.
    """
    # Slurm sends its warning of the time limit to every process of a step. Only the top process is
    # to act on it, by stopping the others in order. A child inherits the blocked signals.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, SLURM_WARNINGS)
    try:
        process = subprocess.Popen(
            command,
            env={**ALLOCATOR_ENV, **os.environ, **(env or {}), PARENT_VARIABLE: str(os.getpid())},
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            **options,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)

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
    """Set environment variables until the block ends."""
    previous_values = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
