"""Find out which of a job's machines this is, from what torchrun or Slurm has set."""

import os
import socket
import subprocess
from dataclasses import dataclass
from ipaddress import ip_address

from specflow.base.processes import LOOPBACK


@dataclass(frozen=True)
class Node:
    """Which of a job's processes this is. The defaults describe a job on one machine."""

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
    """Ask the launcher. A stage's process is told by `Context.node` instead."""
    env = os.environ
    if "TORCHELASTIC_RUN_ID" not in env:
        return _slurm_node() or Node()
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
