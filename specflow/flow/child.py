"""This is the program that a stage's process runs: `python -m specflow.flow.child JOB_FILE METHOD`.

It rebuilds the stage from the job file and calls one of its methods, with any further arguments,
which are JSON. `stage_process.py` is the parent's side.
"""

import json
import os
import sys
import traceback
from functools import partial
from pathlib import Path

from specflow.base.errors import Interrupted, StageCrash, describe, is_user_error
from specflow.base.files import read_json
from specflow.base.processes import interrupt, on_stop_signal
from specflow.base.settings import parse
from specflow.base.standalone.specflow_parent import die_with_parent
from specflow.flow.metrics import Result
from specflow.flow.nodes import Node
from specflow.flow.stage import Context, Event, Stage, check_identity
from specflow.flow.stage_process import EVENT_MARK


def emit(event: Event) -> None:
    """Send an event to the parent, as a marked line of standard output."""
    unwritten = f"{EVENT_MARK}{json.dumps(event, default=_to_plain_data)}\n".encode()
    while unwritten:
        written = os.write(1, unwritten)
        unwritten = unwritten[written:]


def _to_plain_data(value: object) -> object:
    """Convert what JSON cannot hold, such as tensors and NumPy values among a stage's metrics."""
    if isinstance(value, Result):
        return value.metrics()
    return value.tolist() if hasattr(value, "tolist") else str(value)


def main(job_file: Path, method: str, *arguments: str) -> int:
    """Call the stage's `method`, tell the parent how it went, and return the exit status."""
    die_with_parent()
    job = read_json(job_file)
    sys.path[:] = job["sys_path"]  # so that the user's plug-ins are found here too
    context = Context(
        folder=Path(job["folder"]),
        inputs={role: Path(path) for role, path in job["inputs"].items()},
        store=Path(job["store"]),
        stamp=job["stamp"],
        emit=emit,
        job_file=job_file,
        is_worker=method != "run",
        node=Node(**job["node"]),
    )
    try:
        with on_stop_signal(interrupt):
            stage = parse(Stage, job["stage"])  # type: ignore[type-abstract]
            context.check_inputs = partial(check_identity, stage, job["identity"])
            metrics = getattr(stage, method)(context, *map(json.loads, arguments))
            if method == "run":
                emit({"kind": "result", "metrics": metrics})
    except Interrupted:
        emit({"kind": "interrupted"})
        return 1
    except Exception as error:
        traceback.print_exc()
        already_reported = isinstance(error, StageCrash) and not error.args  # by a worker
        if not already_reported:
            emit({"kind": "error" if is_user_error(error) else "crash", "text": describe(error)})
        return 1
    return 0


if __name__ == "__main__":
    status = main(Path(sys.argv[1]), *sys.argv[2:])
    sys.stdout.flush()
    # Libraries' threads and destructors can hang or abort a normal exit, after the work is done.
    os._exit(status)
