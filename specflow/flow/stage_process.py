"""Run a stage in a child process, and follow its events and its log.

`child.py` is the program that the child runs.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from specflow.base.errors import Interrupted, StageCrash, UserError
from specflow.base.files import digest, write_json
from specflow.base.hardware import cores, threads_each
from specflow.base.processes import OutputReader, on_stop_signal, received_warnings, spawn
from specflow.base.quotes import shown
from specflow.base.secrets import known_secrets, redact
from specflow.base.settings import unparse
from specflow.flow.stage import Context, Event, Stage

# Events share the output pipe with whatever libraries print, and this mark tells them apart. Unlike
# a file, the pipe works on a full disk, and unlike a socket, the ranks of torchrun inherit it.
EVENT_MARK = "\x1especflow "
CHILD_MODULE = "specflow.flow.child"
# The kinds of event that say how a process ended. An error is the user's; a crash is any other.
_OUTCOMES = ("result", "error", "crash", "interrupted")
# How long a stage may take to stop after Slurm's warning. `signal_delay_s` in
# conf/hydra/launcher/slurm.yaml is longer, so that the job is requeued before its time limit.
_SECONDS_AFTER_WARNING = 150
_NO_PROGRESS_BARS = ("HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS")
_KILLED = "Its process was killed, most likely for lack of memory. Lower the batch size."


def worker_command(context: Context, method: str, argument: Any) -> list[str]:
    """Return the command for a process that calls the stage's `method(context, argument)`."""
    return [sys.executable, "-m", CHILD_MODULE, str(context.job_file), method, json.dumps(argument)]


def run_workers(context: Context, environments: list[dict[str, str]]) -> None:
    """Call the stage's `work(context, number)` in each environment. One failure ends them all."""
    with ExitStack() as stack:
        workers = [
            stack.enter_context(spawn(worker_command(context, "work", number), env))
            for number, env in enumerate(environments)
        ]
        while True:
            statuses = {worker.poll() for worker in workers}  # None for one that is running
            if statuses == {0}:
                return
            if -signal.SIGKILL in statuses:
                raise StageCrash(_KILLED)
            if statuses - {0, None}:
                raise StageCrash  # without a message: the worker has sent its own
            time.sleep(0.1)


def describe_job(stage: Stage, context: Context) -> dict[str, Any]:
    """Return all that a child process needs to run the stage, in a form that JSON can hold."""
    identity = digest(stage.identity())
    context.check_inputs()  # so that the child starts from the files that were planned with
    return {
        "stage": unparse(stage),
        "identity": identity,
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
    abort_reason: Callable[[], str | None] = lambda: None,
) -> Any:
    """Run a stage in a child process, and return its metrics or raise its error.

    `abort_reason` is polled meanwhile, and the child is killed as soon as it returns a reason.
    """
    job_file, log_file = logs / "job.json", logs / "output.log"
    write_json(job_file, job)
    command = [sys.executable, "-u", "-m", CHILD_MODULE, str(job_file), "run"]
    env = {name: os.environ.get(name, "1") for name in _NO_PROGRESS_BARS}
    if cores() != os.cpu_count():  # torch would not notice a container's quota
        env["OMP_NUM_THREADS"] = threads_each()
    stopped_at: float | None = None
    aborted_because: str | None = None
    outcomes: dict[str, Event] = {}  # the first of each kind, since every rank may report
    secrets = known_secrets()

    def take_event(line: str) -> str:
        """Pass on the line's event, if it has one. A progress bar may have left text before it."""
        line = redact(line, secrets)
        text, _, payload = line.partition(EVENT_MARK)
        try:
            event = json.loads(payload)
        except ValueError:
            return shown(line)
        if event["kind"] in _OUTCOMES:
            outcomes.setdefault(event["kind"], event)
        else:
            emit(event)
        return shown(text)

    def stop() -> None:
        """The first Ctrl-C lets the stage save a checkpoint, and the second kills it.

        Slurm may send SIGTERM along with its warning, so there only the clock kills the stage.
        """
        nonlocal stopped_at
        if stopped_at is None:
            stopped_at = time.monotonic()
            process.terminate()
        elif not received_warnings:
            process.kill()

    def kill_if_aborted() -> None:
        nonlocal aborted_because
        while process.poll() is None:
            aborted_because = aborted_because or abort_reason()
            is_overdue = stopped_at and time.monotonic() - stopped_at > _SECONDS_AFTER_WARNING
            if aborted_because or (is_overdue and received_warnings):
                process.kill()
            time.sleep(0.1)

    with (
        log_file.open("ab", buffering=0) as log,
        spawn(command, env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process,
        on_stop_signal(stop),
    ):
        reader = OutputReader(log.fileno(), take_event)
        aborter = threading.Thread(target=kill_if_aborted, daemon=True)
        aborter.start()
        reader.read_to_end(process)
        status = process.wait()
        aborter.join()

    has_failed = "error" in outcomes or "crash" in outcomes
    if stopped_at or ("interrupted" in outcomes and not has_failed):
        raise Interrupted
    if "error" in outcomes:
        raise UserError(outcomes["error"]["text"])
    if status == 0 and "result" in outcomes:
        return outcomes["result"]["metrics"]
    if aborted_because:
        cause = aborted_because
    elif "crash" in outcomes:
        cause = outcomes["crash"]["text"]
    elif status == -signal.SIGKILL:
        cause = _KILLED
    else:
        cause = "\n".join([f"Its process ended with status {status}:", *reader.last_lines])
    raise StageCrash(f"{cause}\nThe full log is {log_file}")
