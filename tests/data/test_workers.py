"""Screening on several cores gives what one gives, and leaves no process behind."""

import multiprocessing
import os
import signal
import subprocess
import sys

import psutil
import pytest

from specflow.chat.messages import BadRow, Chat
from specflow.chat.template import ChatTemplate
from specflow.data import workers
from specflow.data.screening import RowFilter
from tests.support import chat

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has workers")

KILLED = """
import os
from specflow.data import workers
workers._SECONDS_ALONE = 0
pids = workers.map_in_workers(lambda row: os.getpid(), iter(range(200)), lambda row: 1, count=2)
print(next(pid for _, pid in pids if pid != os.getpid()), flush=True)
input()
"""


def rows(count):
    for number in range(count):
        text = f"Question {number}?" * (99 if number % 17 == 3 else 1)
        origin = f"log:{number}"
        yield Chat(**chat(text, "So."), origin=origin) if number % 13 else BadRow(origin, "broken")


@pytest.mark.parametrize("limit", [None, 300])
def test_workers_give_the_same_rows_and_read_no_more(tiny, tmp_path, monkeypatch, limit):
    monkeypatch.setattr(workers, "_SECONDS_ALONE", 0)

    def screen(count):
        row_filter = RowFilter(template, 200, 1, tmp_path / "skipped.jsonl", workers=count)
        source, usable, children = rows(500), [], 0
        for row in row_filter.usable(source, limit):
            usable.append(row.origin)
            children = max(children, len(multiprocessing.active_children()))
        counts = vars(row_filter) | {"workers": None}
        return children, (usable, counts, row_filter.report.read_text(), len(list(source)))

    template = ChatTemplate(tiny)
    (none, alone), (two, together) = screen(1), screen(2)
    assert (none, two) == (0, 2) and not multiprocessing.active_children()
    assert together == alone and len(alone[0]) == (limit or 433)


def test_little_work_starts_no_worker():
    pids = workers.map_in_workers(lambda row: os.getpid(), iter(range(5000)), lambda row: 1, 2)
    assert {pid for _, pid in pids} == {os.getpid()}


def test_workers_end_when_their_parent_is_killed():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", KILLED], **pipes) as parent:
        worker = int(parent.stdout.readline())
        assert worker in [child.pid for child in psutil.Process(parent.pid).children()]
        parent.send_signal(signal.SIGKILL)
        parent.communicate(timeout=10)  # the pipe closes once the last worker has ended
