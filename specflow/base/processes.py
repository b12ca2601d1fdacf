"""Start child processes that never outlive their parent, and handle the signals that stop a run."""

import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterable, Iterator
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
# Libraries would otherwise send their makers usage statistics or error reports.
_NO_TELEMETRY_ENV = {
    "DISABLE_SAFETENSORS_CONVERSION": "1",  # Transformers would ask the hub for a pull request
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "WANDB_ERROR_REPORTING": "false",
}
# The signals by which Slurm warns a job that its time limit is near.
SLURM_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)
received_warnings: set[int] = set()  # those of them that have come


def switch_off_telemetry() -> None:
    """Do so for this process and its children. Libraries read these variables on import."""
    for name, value in _NO_TELEMETRY_ENV.items():
        os.environ.setdefault(name, value)


@dataclass
class _StopHandler:
    """A signal handler whose type shows that specflow installed it."""

    action: Callable[[], None]

    def __call__(self, signal_number: int, _frame: object) -> None:
        if signal_number in SLURM_WARNINGS:
            received_warnings.add(signal_number)
        self.action()


def _is_free_to_handle(signal_number: int) -> bool:
    """Return whether no other library has a handler for this signal."""
    handler = signal.getsignal(signal_number)
    return handler == signal.SIG_DFL or isinstance(handler, _StopHandler)


@contextmanager
def _handling(signals: Iterable[int], handler: Callable[[], None]) -> Iterator[dict[int, Any]]:
    """Call `handler` on these signals until the block ends, and yield their previous handlers."""
    if threading.current_thread() is not threading.main_thread():
        signals = []  # Python lets only the main thread set handlers
    previous_handlers = {number: signal.signal(number, _StopHandler(handler)) for number in signals}
    try:
        yield previous_handlers
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)


@contextmanager
def on_stop_signal(handler: Callable[[], None]) -> Iterator[None]:
    """Call `handler` on SIGTERM and Ctrl-C, and on Slurm's warnings unless submitit takes those."""
    signals = [signal.SIGTERM, signal.SIGINT, *filter(_is_free_to_handle, SLURM_WARNINGS)]
    with _handling(signals, handler):
        yield


@contextmanager
def requeue_once_stopped() -> Iterator[None]:
    """Let Slurm's warning interrupt the block, and only then pass it on to submitit.

    submitit's handler requeues the job at once. Slurm then sends SIGTERM to all of its processes,
    and SIGKILL soon after, so the checkpoint has to be on disk by then.
    """
    taken = [
        number
        for number in SLURM_WARNINGS
        if callable(signal.getsignal(number)) and not _is_free_to_handle(number)
    ]
    received_warnings.clear()
    with _handling(taken, interrupt) as their_handlers:
        try:
            yield
        except Interrupted:
            with on_stop_signal(lambda: None):  # the SIGTERM may come before `scontrol` returns
                for number in received_warnings & their_handlers.keys():
                    their_handlers[number](number, None)
            raise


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
    inherited = ALLOCATOR_ENV | _NO_TELEMETRY_ENV | dict(os.environ)
    # Slurm sends its warning of the time limit to every process of a step. Only the top process is
    # to act on it, by stopping the others in order. A child inherits the blocked signals.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, SLURM_WARNINGS)
    try:
        process = subprocess.Popen(
            command,
            env={**inherited, **(env or {}), PARENT_VARIABLE: str(os.getpid())},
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
