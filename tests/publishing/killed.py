"""Publishes in a forked process, which is killed before each of its steps in turn.

It is a program of its own, since the threads of a test's process make forking unsafe.
"""

import os
import shutil
import signal
import sys
from itertools import count
from pathlib import Path

from specflow.base.processes import interrupt
from specflow.publishing import folder as folders
from specflow.publishing.contents import write_file_list

# The audit events that change the disk, besides opening a file to write. The last is an exchange's.
STEPS = ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod", "os.chown", "ctypes.dlsym")


def publish(folder, weights, card="A card."):
    folders.check_destination(folder, Path("/store"))
    with folders.replacing(folder) as staged:
        (staged / "model.safetensors").write_text(weights)
        (staged / "README.md").write_text(card)
        write_file_list(staged)


def draft_in(folder):
    """Its weights, once it is seen to be whole."""
    if not folder.exists():
        return None
    folders.check_unedited(folder)
    return (folder / "model.safetensors").read_text()


def is_killed(work, step, how):
    """Run `work` in a process that gets the signal `how` just before its call number `step`."""
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, 1, -signal.SIGKILL)
        return status != 0
    calls = count(1)

    def hook(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in STEPS) and next(calls) == step:
            os.kill(os.getpid(), how)

    signal.signal(signal.SIGTERM, interrupt)
    sys.addaudithook(hook)
    try:
        work()
    finally:
        os._exit(int(next(calls) > step))


def kill_at_each_step(root, earlier, new, how):
    live, previous = root / "out/live", root / "out/live.previous"
    seen = set()
    for step in count(1):
        shutil.rmtree(live.parent, ignore_errors=True)
        for weights in earlier:
            publish(live, weights)
        before = draft_in(live), draft_in(previous)
        after = before if new == before[0] else (new, before[0])
        if not is_killed(lambda: publish(live, new, "Another card."), step, how):
            break
        state = draft_in(live), draft_in(previous)
        assert state in (before, (new, before[1]), after), (step, state)
        seen.add(state)
        is_killed(lambda: publish(live, new), step, how)  # the recovery is killed too
        assert draft_in(live) in (state[0], new), step
        publish(live, new)
        assert (draft_in(live), draft_in(previous)) == after, step
        assert set(live.parent.iterdir()) <= {live, previous}, step
    assert {before, after} <= seen
    return step - 1


if __name__ == "__main__":
    root, earlier, new, how = sys.argv[1:]
    print(kill_at_each_step(Path(root), earlier.split(), new, getattr(signal, how)))
