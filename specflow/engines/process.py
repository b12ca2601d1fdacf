"""Run an engine in a process of its own, and call it from this one.

Ending that process frees the engine's GPUs for certain, and a crash of the engine cannot take the
stage down with it. The process may belong to another Python environment (`engine.python`).
"""

import json
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from specflow.base.caches import cached_for_run
from specflow.base.decode_requests import Images, Reply, Request
from specflow.base.errors import StageCrash, UserError, first_line
from specflow.base.processes import OutputReader, loopback_env, spawn
from specflow.base.standalone.specflow_channel import Channel, ChannelClosed
from specflow.engines.engine import Session

WORKERS = Path(__file__).with_name("workers")
_PRINT_VERSIONS = (
    "import importlib.metadata as m, json;"
    "print(json.dumps({str(d.name).replace('_', '-'): d.version for d in m.distributions()}))"
)


def installed(distribution: str, python: str | None = None) -> str | None:
    """Return a package's version, here or in the environment of another interpreter."""
    if python:
        return _package_versions(python).get(distribution)
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(distribution)
    return None


def find_program(name: str) -> str | None:
    """Return the absolute path of a program, given as a path or as a name on PATH."""
    is_under_home = name.startswith("~") and "/" in name
    path = shutil.which(Path(name).expanduser() if is_under_home else name)
    # Links are not followed: a virtual environment's python is one, and its folder matters.
    return str(Path(path).absolute()) if path else None


@cached_for_run
def _package_versions(python: str) -> dict[str, str]:
    try:
        command = [find_program(python) or python, "-c", _PRINT_VERSIONS]
        listing = subprocess.run(command, capture_output=True, timeout=120, check=True)
        return dict(json.loads(listing.stdout.splitlines()[-1]))
    except (OSError, ValueError, IndexError, subprocess.SubprocessError) as error:
        reason = getattr(error, "strerror", None) or first_line(error)[-60:]
        raise UserError(
            f"engine.python: '{python}' does not run as Python ({reason}). Give the "
            "interpreter of the engine's environment, such as ENV/bin/python."
        ) from None


class EngineProcess:
    """A running engine. Its output goes to the stage's log, and its last lines into any error."""

    def __init__(self, name: str, process: subprocess.Popen[bytes], timeout: float) -> None:
        self.name = name
        self.process = process
        self.timeout = timeout
        self._reader = OutputReader(log=1)
        self._reading = threading.Thread(
            target=self._reader.read_to_end, args=[process], daemon=True
        )
        self._reading.start()

    def wait_for(self, ready: Callable[[], bool]) -> None:
        """Call `ready` until it is true, and raise if the engine ends or times out first.

        This loop does not sleep, so `ready` should block for a moment before it says no.
        """
        deadline = time.monotonic() + self.timeout
        while not ready():
            if self.process.poll() is not None:
                raise self.ended()
            if time.monotonic() > deadline:
                raise self.hung()

    def ended(self) -> StageCrash:
        """Return the error to raise when the engine has exited unasked."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        return self.failure(f"ended abruptly, with status {self.process.returncode}")

    def hung(self) -> StageCrash:
        """Return the error to raise when the engine has not answered in time."""
        settings = "engine.timeout, or generate.timeout for training data"
        return self.failure(f"gave no answer in {self.timeout:g} s ({settings})")

    def failure(self, what: str) -> StageCrash:
        """Return an error that says `what` the engine did, and quotes the end of its log."""
        self._reading.join(0.5)
        lines = [f"  {line}" for line in list(self._reader.last_lines)]
        return StageCrash("\n".join([f"{self.name} {what}. Its log ends:", *lines]))


@contextmanager
def run_engine(
    name: str, command: list[str], env: dict[str, str], timeout: float, **options: Any
) -> Iterator[EngineProcess]:
    """Run `command` until the block ends. `options` go to `subprocess.Popen`."""
    env = {"PYTHONUNBUFFERED": "1"} | env | loopback_env()
    with spawn(
        command, env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
    ) as process:
        yield EngineProcess(name, process, timeout)


def tied_to_parent(command: list[str]) -> list[str]:
    """Wrap a command so that its program ends with this process, even if this one is killed."""
    return [sys.executable, str(WORKERS / "specflow_worker.py"), *command]


class WorkerClient(Session):
    """Calls the methods of a script in `workers`. `serve` there describes the messages."""

    def __init__(self, engine: EngineProcess, channel: Channel) -> None:
        self._engine = engine
        self._channel = channel

    def call(self, method: str, **arguments: Any) -> Iterator[Any]:
        """Call a method of the worker, and yield what it yields. Read the answers to the end."""
        try:
            self._channel.send([method, arguments])
            while True:
                self._engine.wait_for(lambda: self._channel.poll(0.5))
                kind, value = self._channel.receive()
                if kind == "done":
                    return
                if kind == "error":
                    raise self._engine.failure(f"failed: {value.strip().rstrip('.')}")
                yield value
        except ChannelClosed:
            raise self._engine.ended() from None

    def generate(
        self,
        requests: Sequence[Request],
        on_reply: Callable[[], None] = lambda: None,
        concurrency: int | None = None,
    ) -> list[Reply]:
        answers = self.call(
            "generate",
            requests=[vars(request) for request in requests],
            concurrency=concurrency or len(requests),
        )
        replies = {}
        for index, tokens, accepted in answers:  # in the order in which they finish
            replies[index] = Reply(tokens, accepted)
            on_reply()
        return [replies[index] for index in range(len(requests))]

    def next_logits(
        self, tokens: list[int], candidates: list[int], images: Images = ()
    ) -> dict[int, float]:
        return dict(self.call("next_logits", prompt=(tokens, images), candidates=candidates))


@contextmanager
def start_worker(
    name: str, script: str, python: str | None, env: dict[str, str], timeout: float
) -> Iterator[WorkerClient]:
    """Run a script in `workers` until the block ends, with `python` or else our own interpreter."""
    client_end, worker_end = socket.socketpair()
    interpreter = (python and find_program(python)) or sys.executable
    command = [interpreter, str(WORKERS / script), str(worker_end.fileno())]
    with (
        run_engine(name, command, env, timeout, pass_fds=[worker_end.fileno()]) as engine,
        Channel(client_end) as channel,
    ):
        worker_end.close()
        yield WorkerClient(engine, channel)
        channel.close()  # which tells the worker to exit
        with suppress(subprocess.TimeoutExpired):
            engine.process.wait(30)  # for it to give its GPUs back


def flags(options: dict[str, Any]) -> list[str]:
    """Write options as a command's arguments: `{"top_k": 5, "jinja": True}` is `--top-k 5 --jinja`.

    One that is None, False or an empty list is left out. A mapping is written as JSON.
    """
    words = []
    for name, value in options.items():
        if value is None or value is False or value == []:
            continue
        words.append(f"--{name.replace('_', '-')}")
        if value is not True:
            items = value if isinstance(value, list) else [value]
            words += [item if isinstance(item, str) else json.dumps(item) for item in items]
    return words
