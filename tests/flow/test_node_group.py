"""A leader and a follower in one process, with their stages in real child processes."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from specflow import Context, UserError
from specflow.base.errors import StageCrash
from specflow.flow.node_group import follow, lead
from specflow.flow.nodes import Node
from tests.flow.toy_stages import OnEveryNode
from tests.support import free_port


def run_on_two_nodes(stage, folder, pool):
    """Yield the follower's future, and then the leader's metrics."""
    leader = Node(count=2, port=free_port())
    yield pool.submit(follow, replace(leader, rank=1), folder / "logs-1", lambda event: None)
    context = Context(folder=folder, inputs={}, store=folder, stamp="", emit=lambda event: None)
    with lead(leader) as node_group:
        metrics = node_group.run(stage, context, folder / "logs-0" / "stage")
        node_group.succeeded = True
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
