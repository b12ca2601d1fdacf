"""Let a child process notice that its parent has ended, even by SIGKILL.

A parent that is killed cannot clean up, so each child watches for itself. The system gives an
orphan another parent, and polling for that works on macOS as well as on Linux.
"""

import os
import shutil
import signal
import threading
import time
from collections.abc import Callable

# The parent names itself here, since it may already be dead when the child first looks.
PARENT_VARIABLE = "SPECFLOW_PARENT_PID"
_POLL_SECONDS = 0.05


def watch_parent(parent_pid: int, on_parent_exit: Callable[[], None]) -> None:
    """Call `on_parent_exit` in a background thread once `parent_pid` is not our parent."""

    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_POLL_SECONDS)
        on_parent_exit()

    threading.Thread(target=watch, daemon=True).start()


def die_with_parent(scratch_folder: str | None = None) -> None:
    """When the parent ends, delete `scratch_folder` and kill this whole process group.

    This is for a process that leads a group of its own, as those that `spawn` starts do.
    """

    def kill_group() -> None:
        if scratch_folder:
            shutil.rmtree(scratch_folder, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)

    watch_parent(int(os.environ[PARENT_VARIABLE]), kill_group)
