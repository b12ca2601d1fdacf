"""What the worker scripts share: they answer specflow's calls, and end when specflow does.

`python specflow_worker.py PROGRAM ARGUMENTS...` runs any other program so that it ends with
specflow too. The calling side is `engines/process.py`.
"""

import os
import signal
import socket
import subprocess
import sys
import traceback
from pathlib import Path

# This environment may have no specflow, so its two standalone modules are imported by their folder.
sys.path.append(str(Path(__file__).resolve().parents[2] / "base" / "standalone"))

from specflow_channel import Channel, ChannelClosed
from specflow_parent import die_with_parent


def tie_to_parent() -> None:
    """Leave it to the parent when this process ends, and do not outlive the parent."""
    # Slurm signals every process of a job, and the stage may need its engine until it has saved.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    die_with_parent(scratch_folder=os.environ.get("SPECFLOW_SCRATCH"))


def serve(worker: object) -> None:
    """Answer calls to the worker's methods, on the socket whose descriptor is in `sys.argv[1]`.

    A call is `[method, arguments]`, and every method is a generator. Each item that it yields is
    sent as `["value", item]`, and then comes `["done", ""]` or `["error", text]`.
    """
    tie_to_parent()
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    while True:
        try:
            method, arguments = channel.receive()
        except ChannelClosed:
            return
        try:
            for value in getattr(worker, method)(**arguments):
                channel.send(["value", value])
            ending = ["done", ""]
        except Exception as error:
            traceback.print_exc()
            ending = ["error", f"{type(error).__name__}: {str(error)[:800]}"]
        channel.send(ending)


if __name__ == "__main__":
    tie_to_parent()
    status = subprocess.call(sys.argv[1:])
    sys.exit(status if status >= 0 else 128 - status)  # as a shell reports a signal
