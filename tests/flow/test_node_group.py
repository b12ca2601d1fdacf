"""A leader and a follower in one process, with their stages in real child processes."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import pytest

from specflow import Context, UserError
from specflow.base.errors import StageCrash
from specflow.base.standalone.specflow_channel import Channel
from specflow.flow import node_group
from specflow.flow.node_group import follow, lead, new_token, read_token
from specflow.flow.nodes import Node
from tests.flow.toy_stages import OnEveryNode
from tests.support import free_port


def run_on_two_nodes(stage, folder, pool):
    """Yield the follower's future, and then the leader's metrics."""
    leader = Node(count=2, port=free_port())
    yield pool.submit(follow, replace(leader, rank=1), folder, folder / "logs-1")
    context = Context(folder=folder, inputs={}, store=folder, stamp="", emit=lambda event: None)
    with lead(leader, folder) as group:
        metrics = group.run(stage, context, folder / "logs-0" / "stage")
        group.succeeded = True
    yield metrics


def test_a_distributed_stage_runs_on_both_nodes(tmp_path):
    with ThreadPoolExecutor() as pool:
        follower, metrics = run_on_two_nodes(OnEveryNode(), tmp_path, pool)
        follower.result(30)
    assert metrics == {"rank": 0}
    assert sorted(file.name for file in tmp_path.glob("node-*")) == ["node-0", "node-1"]


@pytest.mark.parametrize(
    ("failing_rank", "error", "words"),
    [(0, UserError, "^told to fail"), (1, StageCrash, "Another node failed: node 1: told to fail")],
)
def test_a_failure_on_either_node_ends_the_other(tmp_path, failing_rank, error, words):
    with ThreadPoolExecutor() as pool:
        job = run_on_two_nodes(OnEveryNode(failing_rank=failing_rank), tmp_path, pool)
        follower = next(job)
        with pytest.raises(error, match=words):
            next(job)
        with pytest.raises(UserError, match="The job failed"):
            follower.result(30)


def lead_an_empty_job(node, store):
    with lead(node, store) as group:
        group.succeeded = True


def token_file(store):
    while not (files := list(store.glob(".token-*"))):
        time.sleep(0.01)
    return files[0]


def test_a_connection_without_the_token_is_no_node_and_holds_up_none(tmp_path):
    node = Node(count=2, port=free_port())
    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        leader = pool.submit(lead_an_empty_job, node, tmp_path)
        assert token_file(tmp_path).stat().st_mode & 0o777 == 0o600

        def connect():
            return stack.enter_context(socket.create_connection(("127.0.0.1", node.port)))

        connect()  # which stays silent
        connect().close()
        connect().sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert not node_group.shares_token(connect(), b"another job's", is_leader=False)
        assert not leader.done()

        started = time.monotonic()
        follow(replace(node, rank=1), tmp_path, tmp_path / "logs")
        leader.result(30)
        assert time.monotonic() - started < node_group._SECONDS_TO_PROVE
    assert not list(tmp_path.glob(".token-*"))


@pytest.mark.parametrize("behaviour", ["sends a stage", "stays silent", "has another token"])
def test_a_node_follows_no_leader_without_the_token(tmp_path, monkeypatch, behaviour):
    monkeypatch.setattr(node_group, "_SECONDS_TO_JOIN", 0)
    monkeypatch.setattr(node_group, "_SECONDS_TO_PROVE", 0.3)
    node = Node(rank=1, count=2, port=free_port())
    with (
        socket.create_server(("127.0.0.1", node.port)) as server,
        new_token(tmp_path, node),
        ThreadPoolExecutor() as pool,
    ):
        follower = pool.submit(follow, node, tmp_path, tmp_path / "logs")
        with server.accept()[0] as connected:
            if behaviour == "sends a stage":
                with Channel(connected.dup()) as channel:
                    channel.send({"kind": "stage", "name": "stage", "job": {"node": {}}})
            elif behaviour == "has another token":
                node_group.shares_token(connected, b"another job's", is_leader=True)
            with pytest.raises(UserError, match="does not have the token"):
                follower.result(30)
    assert not (tmp_path / "logs").exists()


def test_nodes_with_different_stores_are_told_so(tmp_path, monkeypatch):
    monkeypatch.setattr(node_group, "_SECONDS_TO_JOIN", 0.2)
    node = Node(count=2, port=free_port())
    with pytest.raises(UserError, match=r"only 1 came with the token.*one shared store"):
        lead_an_empty_job(node, tmp_path / "first")
    with pytest.raises(UserError, match="one shared store"):
        follow(replace(node, rank=1), tmp_path / "second", tmp_path / "logs")


def test_a_token_that_others_can_read_is_not_used(tmp_path):
    with new_token(tmp_path, Node()):
        token_file(tmp_path).chmod(0o644)
        with pytest.raises(PermissionError, match="other users"):
            read_token(tmp_path, Node())
