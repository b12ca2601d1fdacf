"""A stage's process: `python -m specflow.flow.child JOB_FILE METHOD`."""

import json
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

from specflow.base.errors import Interrupted, StageCrash, describe, is_user_error
from specflow.base.files import read_json
from specflow.base.processes import PARENT_VARIABLE, interrupt, on_stop_signal
from specflow.base.settings import parse
from specflow.flow.nodes import Node
from specflow.flow.stage import Context, Event, Stage
from specflow.flow.stage_process import EVENT_MARK


def die_with_parent() -> None:
    """Kill this process group when the parent ends, even by SIGKILL."""
    parent = int(os.environ[PARENT_VARIABLE])

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.05)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def emit(event: Event) -> None:
    def plain(value: object) -> object:  # tensors and NumPy values among a stage's metrics
        return value.tolist() if hasattr(value, "tolist") else str(value)

    line = f"{EVENT_MARK}{json.dumps(event, default=plain)}\n".encode()
    while line:
        line = line[os.write(1, line) :]


def main(job_file: Path, method: str) -> int:
    die_with_parent()
    job = read_json(job_file)
    sys.path[:] = job["sys_path"]
    for variable in ("HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS"):
        os.environ.setdefault(variable, "1")
    context = Context(
        folder=Path(job["folder"]),
        inputs={name: Path(path) for name, path in job["inputs"].items()},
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
            result = getattr(stage, method)(context)
            if method == "run":
                emit({"kind": "result", "metrics": result})
    except Interrupted:
        emit({"kind": "interrupted"})
        return 1
    except Exception as error:
        traceback.print_exc()
        if not (isinstance(error, StageCrash) and not error.args):  # else a worker has said why
            emit({"kind": "error" if is_user_error(error) else "crash", "text": describe(error)})
        return 1
    return 0


if __name__ == "__main__":
    status = main(Path(sys.argv[1]), sys.argv[2])
    sys.stdout.flush()
    # Libraries' threads and destructors can hang or abort a normal exit, after the work is done.
    os._exit(status)
