"""An engine in a process of its own, which frees its GPUs for certain and cannot crash ours."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from specflow.base.errors import StageCrash, UserError, first_line
from specflow.base.processes import spawn
from specflow.base.requests import Reply, Request
from specflow.engines.engine import Session

WORKERS = Path(__file__).with_name("workers")
_VERSIONS = (
    "import importlib.metadata as m, json;"
    "print(json.dumps({str(d.name).replace('_', '-'): d.version for d in m.distributions()}))"
)


def installed(distribution: str, python: str | None = None) -> str | None:
    """A package's version, here or in the environment of another interpreter."""
    if python:
        return _packages(python).get(distribution)
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(distribution)
    return None


def find_program(name: str) -> str | None:
    found = shutil.which(Path(name).expanduser() if "/" in name and name[0] == "~" else name)
    return found and str(Path(found).absolute())  # not resolved: a venv's python is a link


@cache
def _packages(python: str) -> dict[str, str]:
    try:
        command = [find_program(python) or python, "-c", _VERSIONS]
        done = subprocess.run(command, capture_output=True, timeout=120, check=True)
        return dict(json.loads(done.stdout.splitlines()[-1]))
    except (OSError, ValueError, IndexError, subprocess.SubprocessError) as error:
        reason = getattr(error, "strerror", None) or first_line(error)[-60:]
        raise UserError(
            f"engine.python: '{python}' does not run as Python ({reason}). Give the "
            "interpreter of the engine's environment, such as ENV/bin/python."
        ) from None


class EngineProcess:
    """Passes the engine's output on to the stage's log, and keeps its end."""

    def __init__(self, name: str, process: subprocess.Popen[bytes], timeout: float | None) -> None:
        self.name, self.process, self.timeout = name, process, timeout
        self._tail: deque[str] = deque(maxlen=10)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        assert self.process.stdout
        with self.process.stdout as output:
            for line in output:
                self._tail.append(line.decode(errors="replace").rstrip()[-300:])
                with suppress(OSError):
                    os.write(1, line)

    def wait_for(self, ready: Callable[[], bool]) -> None:
        """`ready` should block for a moment when the answer is no."""
        deadline = time.monotonic() + (self.timeout or float("inf"))
        while not ready():
            if self.process.poll() is not None:
                raise self.ended()
            if time.monotonic() > deadline:
                raise self.hung()

    def ended(self) -> StageCrash:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        return self.failure(f"ended abruptly, with status {self.process.returncode}")

    def hung(self) -> StageCrash:
        return self.failure(f"gave no answer in {self.timeout:g} s (engine.timeout)")

    def failure(self, what: str) -> StageCrash:
        self._reader.join(0.5)
        lines = [f"  {line}" for line in list(self._tail) if line]
        return StageCrash("\n".join([f"{self.name} {what}. Its log ends:", *lines]))


@contextmanager
def run_engine(
    name: str, command: list[str], env: dict[str, str], timeout: float | None, **options: Any
) -> Iterator[EngineProcess]:
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with spawn(command, {"PYTHONUNBUFFERED": "1"} | env, **output, **options) as process:
        yield EngineProcess(name, process, timeout)


def tethered(command: list[str]) -> list[str]:
    """A command whose program ends with us, even if we are killed."""
    return [sys.executable, str(WORKERS / "specflow_channel.py"), *command]


class WorkerClient(Session):
    """Our end of the line to a script in `workers`."""

    def __init__(self, engine: EngineProcess, connection: Connection) -> None:
        self._engine, self._connection = engine, connection

    def call(self, method: str, **arguments: Any) -> Iterator[Any]:
        """Yield each answer to one call."""
        try:
            self._connection.send_bytes(json.dumps([method, arguments]).encode())
            while True:
                self._engine.wait_for(lambda: self._connection.poll(0.5))
                kind, value = json.loads(self._connection.recv_bytes())
                if kind == "done":
                    return
                if kind == "error":
                    raise self._engine.failure(f"failed: {value.strip().rstrip('.')}")
                yield value
        except (EOFError, ConnectionError):
            raise self._engine.ended() from None

    def generate(
        self,
        requests: Sequence[Request],
        on_reply: Callable[[], None] = lambda: None,
        concurrency: int | None = None,
    ) -> list[Reply]:
        replies = {}
        arguments = {"requests": list(map(vars, requests)), "at_once": concurrency or len(requests)}
        for index, tokens, accepted in self.call("generate", **arguments):
            replies[index] = Reply(tokens, accepted)
            on_reply()
        return [replies[index] for index in range(len(requests))]

    def margin(self, tokens: list[int]) -> float:
        (margin,) = self.call("margin", tokens=tokens)
        return float(margin)


@contextmanager
def start_worker(
    name: str, script: str, python: str | None, env: dict[str, str], timeout: float | None
) -> Iterator[WorkerClient]:
    near, far = socket.socketpair()
    interpreter = (python and find_program(python)) or sys.executable
    command = [interpreter, str(WORKERS / script), str(far.fileno())]
    with (
        run_engine(name, command, env, timeout, pass_fds=[far.fileno()]) as engine,
        Connection(near.detach()) as connection,
    ):
        far.close()
        yield WorkerClient(engine, connection)
        connection.close()
        with suppress(subprocess.TimeoutExpired):
            engine.process.wait(30)  # for it to give its GPUs back
