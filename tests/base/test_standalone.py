"""The channel and the parent watcher, also from an interpreter that cannot import specflow."""

import os
import select
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from specflow.base.errors import StageCrash
from specflow.base.standalone.specflow_channel import Channel, ChannelClosed
from specflow.base.standalone.specflow_parent import PARENT_VARIABLE, watch_parent
from specflow.engines.process import WORKERS, start_worker, tied_to_parent
from tests.support import assert_all_end


@pytest.fixture
def channels():
    left, right = socket.socketpair()
    with Channel(left) as sender, Channel(right) as receiver:
        yield sender, receiver


def test_messages_arrive_whole_and_in_order(channels):
    sender, receiver = channels
    assert not receiver.poll()
    sender.send(("é", {"folder": Path("/a")}))
    sender.send(None)
    assert receiver.poll() and select.select([receiver], [], [], 0)[0] == [receiver]
    assert [receiver.receive(), receiver.receive()] == [["é", {"folder": "/a"}], None]

    larger_than_the_sockets_buffer = list(range(300_000))
    thread = threading.Thread(target=sender.send, args=[larger_than_the_sockets_buffer])
    thread.start()
    assert receiver.receive() == larger_than_the_sockets_buffer
    thread.join()


def test_a_value_that_json_cannot_hold_is_not_sent_as_text(channels):
    with pytest.raises(TypeError):
        channels[0].send({1, 2})


def test_a_closed_end_is_noticed_after_its_last_message(channels):
    sender, receiver = channels
    sender.send("last")
    sender.close()
    assert receiver.receive() == "last"
    with pytest.raises(ChannelClosed):
        receiver.receive()
    with pytest.raises(ChannelClosed):
        receiver.send("anyone?")


@pytest.mark.parametrize(
    "data",
    [b"\0\0\0\4oops", b"\0\0\0\5[1,", b'\0\0\0\x0b"too long!"'],
    ids=["not-json", "cut-off", "too-long"],
)
def test_what_is_not_a_message_counts_as_a_closed_channel(data):
    left, right = socket.socketpair()
    with left:
        left.sendall(data)
    with Channel(right, max_message_bytes=8) as receiver, pytest.raises(ChannelClosed):
        receiver.receive()


def test_the_watcher_fires_for_a_parent_that_is_gone_and_not_for_a_living_one():
    living, gone = threading.Event(), threading.Event()
    watch_parent(os.getppid(), living.set)
    watch_parent(-1, gone.set)
    assert gone.wait(10) and not living.wait(0.2)


PARENT = f"""
import os, subprocess, sys
os.environ["{PARENT_VARIABLE}"] = str(os.getpid())
subprocess.call(sys.argv[1:], start_new_session=True)
"""
PROGRAM = "import time; print('started', flush=True); time.sleep(60)"


def test_a_killed_parent_takes_its_child_and_grandchild_and_their_scratch_folder(tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    command = [sys.executable, "-c", PARENT, *tied_to_parent([sys.executable, "-c", PROGRAM])]
    env = os.environ | {"SPECFLOW_SCRATCH": str(scratch)}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"started\n"
        descendants = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert_all_end(descendants)
    assert len(descendants) == 2 and not scratch.exists()


WORKER = """
import os
from importlib.util import find_spec
from specflow_worker import serve

class Worker:
    def locate(self, modules):
        for name in modules:
            yield getattr(find_spec(name), "origin", None)

    def fail(self):
        yield 1 / 0

    def exit(self):
        os._exit(3)

serve(Worker())
"""


@contextmanager
def bare_worker(folder):
    """A worker whose interpreter has no site-packages, and so no specflow."""
    python, script = folder / "python", folder / "worker.py"
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    python.chmod(0o755)
    script.write_text(WORKER)
    with start_worker("Toy", str(script), str(python), {"PYTHONPATH": str(WORKERS)}, 60) as client:
        yield client


def test_a_worker_runs_without_specflow_and_keeps_the_standard_library(tmp_path):
    with bare_worker(tmp_path) as client:
        package, requests, *standard = client.call(
            "locate", modules=["specflow", "requests", "http", "secrets"]
        )
    assert package is None and requests is None
    assert all(Path(file).is_relative_to(Path(os.__file__).parent) for file in standard)


def test_a_workers_error_and_its_exit_are_reported(tmp_path):
    with bare_worker(tmp_path) as client:
        with pytest.raises(StageCrash, match="Toy failed: ZeroDivisionError"):
            list(client.call("fail"))
        with pytest.raises(StageCrash, match="ended abruptly, with status 3"):
            list(client.call("exit"))
