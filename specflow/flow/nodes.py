"""Find out which of a job's machines this is, from what torchrun or Slurm has set."""

import json
import os
import socket
import subprocess
from dataclasses import dataclass
from ipaddress import ip_address

from specflow.base.sockets import LOOPBACK

_NODE_VARIABLE = "SPECFLOW_NODE"
_TORCHRUN_VARIABLES = {
    "GROUP_RANK",
    "GROUP_WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "RANK",
    "ROLE_NAME",
    "ROLE_RANK",
    "ROLE_WORLD_SIZE",
    "WORLD_SIZE",
}


@dataclass(frozen=True)
class Node:
    """This process's place in a job. The defaults describe a job on one machine."""

    rank: int = 0  # of this machine
    count: int = 1  # of machines
    address: str = LOOPBACK  # of the first node
    port: int = 0  # where the first node listens
    process: int = 0  # the launcher may start several on a node; only process 0 acts
    processes: int = 1  # how many it started here

    @property
    def is_leader(self) -> bool:
        """Whether this is the one process that plans, publishes and reports."""
        return self.rank == 0 and self.process == 0


def this_node() -> Node:
    """Return this process's place in the job.

    This also takes torchrun's variables out of the environment, where they would mislead child
    processes. The answer is kept there instead, for later calls and the next job of a sweep.
    """
    if "TORCHELASTIC_RUN_ID" in os.environ:
        os.environ[_NODE_VARIABLE] = json.dumps(vars(_torchrun_node()))
        for name in list(os.environ):
            if name in _TORCHRUN_VARIABLES or name.startswith("TORCHELASTIC_"):
                del os.environ[name]
    if _NODE_VARIABLE in os.environ:
        return Node(**json.loads(os.environ[_NODE_VARIABLE]))
    return _slurm_node() or Node()


def _torchrun_node() -> Node:
    env = os.environ
    return Node(
        rank=int(env["GROUP_RANK"]),
        count=int(env["GROUP_WORLD_SIZE"]),
        address=env["MASTER_ADDR"],
        port=int(env.get("SPECFLOW_PORT") or int(env["MASTER_PORT"]) + 1),
        process=int(env["LOCAL_RANK"]),
        processes=int(env["LOCAL_WORLD_SIZE"]),
    )


def _slurm_node() -> Node | None:
    """Return None unless this is a Slurm step with a task on each of several nodes."""
    env = os.environ
    node_count = int(env.get("SLURM_STEP_NUM_NODES", 1))
    # An interactive step sees the whole allocation, though its one task runs on one node.
    if node_count <= 1 or int(env.get("SLURM_STEP_NUM_TASKS", 1)) < node_count:
        return None
    command = ["scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]]
    hostnames = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    return Node(
        rank=int(env["SLURM_NODEID"]),
        count=node_count,
        address=hostnames[0],
        port=int(env.get("SPECFLOW_PORT") or 20000 + int(env["SLURM_JOB_ID"]) % 10000),
        process=int(env["SLURM_LOCALID"]),
    )


def listening_address(node: Node) -> str:
    """Return the address on which the first node listens for the others.

    Debian and Ubuntu resolve a machine's own name to 127.0.1.1, which no other machine reaches. In
    that case it listens on every interface, as torchrun does.
    """
    resolved = socket.gethostbyname(node.address)
    asked_for_loopback = node.address in ("localhost", resolved)
    return "0.0.0.0" if ip_address(resolved).is_loopback and not asked_for_loopback else resolved
