"""Start child processes, read their output, and handle the signals that stop a run.

A child never outlives its parent, and listens only where no other machine reaches it.
"""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from specflow.base.errors import Interrupted
from specflow.base.standalone.specflow_parent import PARENT_VARIABLE

STAGE_ENV = {
    # By default glibc gives a large tensor's pages back to the system, and the next tensor has to
    # fault them in again.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=0x2000000"
    ":glibc.malloc.trim_threshold=0x10000000",
    # By default torch's threads spin while they wait for each other. If another process has taken
    # the core of one, the others then keep it from theirs, in every operator. A short spin still
    # bridges the gap to the next operator, where waking a thread would cost a tenth of decoding.
    "GOMP_SPINCOUNT": "1000",
    # Only ACTIVE keeps that short spin in GNU's OpenMP once a second Python thread calls torch, as
    # the readers of hidden states do. GOMP_SPINCOUNT still limits how long it lasts.
    "OMP_WAIT_POLICY": "ACTIVE",
    "KMP_BLOCKTIME": "1",  # the spin's limit in LLVM's and Intel's OpenMP, in milliseconds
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
# torchrun tells a process its rank by these. A child that inherited them would take it for its own.
_TORCHRUN_VARIABLES = re.compile(
    r"(GROUP_|LOCAL_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|TORCHELASTIC_.*"
)
LOOPBACK = "127.0.0.1"
_MAX_FOLDER_BYTES = 60  # a Unix socket's path has about 100, and its name may be a UUID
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


def on_stop_signal(handler: Callable[[], None]) -> AbstractContextManager[object]:
    """Call `handler` on SIGTERM and Ctrl-C, and on Slurm's warnings unless submitit takes those."""
    signals = [signal.SIGTERM, signal.SIGINT, *filter(_is_free_to_handle, SLURM_WARNINGS)]
    return _handling(signals, handler)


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
    inherited = STAGE_ENV | _NO_TELEMETRY_ENV | dict(os.environ)
    if "TORCHELASTIC_RUN_ID" in inherited:
        for name in filter(_TORCHRUN_VARIABLES.fullmatch, os.environ):
            del inherited[name]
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


class OutputReader:
    """Copies a child's output to the file descriptor `log`, and keeps the end of it for errors.

    `to_log` is called with each line, and returns what is to be logged of it.
    """

    def __init__(self, log: int, to_log: Callable[[str], str] = str) -> None:
        self.last_lines: deque[str] = deque(maxlen=12)
        self._log = log
        self._to_log = to_log

    def read_to_end(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout
        with process.stdout as output:
            for line in output:
                text = self._to_log(line.decode(errors="replace"))
                if text.strip():
                    self.last_lines.append(text.rstrip()[-300:])
                    with suppress(OSError):  # on a full disk, the child's own error says more
                        os.write(self._log, text.encode())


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


def loopback_env() -> dict[str, str]:
    """Return the variables that keep Gloo, NCCL and vLLM on loopback, unless the user has set them.

    Left to themselves, all three listen on the address that other machines reach.
    """
    interface = "lo0" if sys.platform == "darwin" else "lo"
    defaults = {
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": interface,
        "VLLM_HOST_IP": LOOPBACK,
    }
    return {name: os.environ.get(name) or value for name, value in defaults.items()}


def socket_folder() -> str:
    """Return the temporary folder, or /tmp if `TMPDIR` is too long to have a socket in it."""
    return tempfile.gettempdir() if len(tempfile.gettempdirb()) <= _MAX_FOLDER_BYTES else "/tmp"


def free_port(address: str = LOOPBACK) -> int:
    with socket.create_server((address, 0)) as probe:
        return int(probe.getsockname()[1])
