"""Run a stage in a child process, and follow its events and its log."""

import json
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from specflow.base.errors import Interrupted, StageCrash, UserError
from specflow.base.files import write_json
from specflow.base.processes import on_stop_signal, spawn
from specflow.base.secrets import blank, known_secrets
from specflow.base.settings import unparse
from specflow.flow.stage import Context, Event, Stage

# Events share the output pipe with whatever libraries print: unlike a file, it works on a full
# disk, and unlike a further descriptor, ranks that torchrun starts inherit it.
EVENT_MARK = "\x1especflow "
CHILD_MODULE = "specflow.flow.child"
_KILLED = "Its process was killed, most likely for lack of memory. Lower the batch size."


def worker_command(context: Context, method: str = "work") -> list[str]:
    """For a further process of the running stage, which calls one of its methods."""
    return [sys.executable, "-m", CHILD_MODULE, str(context.job_file), method]


def run_workers(context: Context, environments: list[dict[str, str]]) -> None:
    """Call the stage's `work` in a process for each environment. One failure ends them all."""
    with ExitStack() as stack:
        workers = [stack.enter_context(spawn(worker_command(context), e)) for e in environments]
        while (codes := {worker.poll() for worker in workers}) != {0}:
            if -signal.SIGKILL in codes:
                raise StageCrash(_KILLED)
            if codes - {0, None}:
                raise StageCrash
            time.sleep(0.1)


def job_of(stage: Stage, context: Context) -> dict[str, Any]:
    """All that a child process needs, as plain data."""
    return {
        "stage": unparse(stage),
        "folder": context.folder,
        "inputs": context.inputs,
        "store": context.store,
        "stamp": context.stamp,
        "node": vars(context.node),
        "sys_path": sys.path,
    }


def run_child(
    job: dict[str, Any],
    logs: Path,
    emit: Callable[[Event], None],
    called_off: Callable[[], str | None] = lambda: None,
) -> Any:
    """Run a stage in a child process. It is killed if `called_off` gives a reason."""
    job_file, log_file = logs / "job.json", logs / "output.log"
    write_json(job_file, job)
    command = [sys.executable, "-u", "-m", CHILD_MODULE, str(job_file), "run"]
    outcomes: dict[str, Event] = {}
    tail: deque[str] = deque(maxlen=12)
    stops, secrets = 0, known_secrets()

    def stop() -> None:
        nonlocal stops
        stops += 1
        process.send_signal(signal.SIGTERM if stops == 1 else signal.SIGKILL)

    def watch() -> None:
        while process.poll() is None:
            if reason := called_off():
                outcomes.setdefault("called off", {"text": reason})
                process.kill()
            time.sleep(0.1)

    def read(output: Iterable[bytes]) -> None:
        for raw in output:
            text, event = _split(blank(raw.decode(errors="replace"), secrets))
            if text.strip():
                tail.append(text.rstrip()[-300:])
                with suppress(OSError):  # on a full disk, the child's own error says more
                    log.write(text.encode())
            if event and event["kind"] in ("result", "error", "crash", "interrupted"):
                outcomes.setdefault(event["kind"], event)
            elif event:
                emit(event)

    with (
        log_file.open("ab", buffering=0) as log,
        spawn(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process,
        on_stop_signal(stop),
    ):
        assert process.stdout
        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            read(process.stdout)
        except SystemExit:  # how submitit ends a job that it has requeued
            stop()
            read(process.stdout)
            raise
        code = process.wait()
        process.stdout.close()
        watcher.join()

    if stops or ("interrupted" in outcomes and not outcomes.keys() & {"error", "crash"}):
        raise Interrupted
    if "error" in outcomes:
        raise UserError(outcomes["error"]["text"])
    if code == 0 and "result" in outcomes:
        return outcomes["result"]["metrics"]
    if known := outcomes.get("called off") or outcomes.get("crash"):
        cause = known["text"]
    elif code == -signal.SIGKILL:
        cause = _KILLED
    else:
        cause = "\n".join([f"Its process ended with status {code}:", *tail])
    raise StageCrash(f"{cause}\nThe full log is {log_file}")


def _split(line: str) -> tuple[str, Event | None]:
    text, mark, payload = line.partition(EVENT_MARK)
    with suppress(ValueError):
        if mark:
            return text, json.loads(payload)
    return line, None
