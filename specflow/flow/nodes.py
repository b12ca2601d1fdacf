"""Which of a job's machines this is, as torchrun or Slurm has said."""

import json
import os
import socket
import subprocess
from dataclasses import dataclass
from ipaddress import ip_address

_REMEMBERED = "SPECFLOW_NODE"
_TORCHRUN = (
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "ROLE_NAME", "MASTER_ADDR", "MASTER_PORT"),
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"),
)


@dataclass(frozen=True)
class Node:
    rank: int = 0
    count: int = 1
    address: str = "127.0.0.1"  # of the first node
    port: int = 0
    process: int = 0  # the launcher may start several on a node; only the first acts
    processes: int = 1


def this_node() -> Node:
    """Takes torchrun's variables out of the environment, where they would mislead the children."""
    env = os.environ
    if "TORCHELASTIC_RUN_ID" in env:
        node = Node(
            int(env["GROUP_RANK"]),
            int(env["GROUP_WORLD_SIZE"]),
            env["MASTER_ADDR"],
            int(env.get("SPECFLOW_PORT") or int(env["MASTER_PORT"]) + 1),
            int(env["LOCAL_RANK"]),
            int(env["LOCAL_WORLD_SIZE"]),
        )
        for name in [n for n in env if n in _TORCHRUN or n.startswith("TORCHELASTIC_")]:
            del env[name]
        env[_REMEMBERED] = json.dumps(vars(node))  # for the next job of a sweep
    if _REMEMBERED in env:
        return Node(**json.loads(env[_REMEMBERED]))
    # An interactive step sees the whole allocation, though it runs on one node.
    count = int(env.get("SLURM_STEP_NUM_NODES", 1))
    if count > 1 and int(env.get("SLURM_STEP_NUM_TASKS", 1)) >= count:
        listing = ["scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]]
        first = subprocess.run(listing, capture_output=True, text=True, check=True).stdout.split()[
            0
        ]
        port = int(env.get("SPECFLOW_PORT") or 20000 + int(env["SLURM_JOB_ID"]) % 10000)
        return Node(int(env["SLURM_NODEID"]), count, first, port, int(env["SLURM_LOCALID"]))
    return Node()


def listening_address(node: Node) -> str:
    """Where the first node listens for the others.

    Debian and Ubuntu resolve a machine's own name to 127.0.1.1, which no other machine reaches. In
    that case it listens on every interface, as torchrun does.
    """
    resolved = socket.gethostbyname(node.address)
    asked_for_loopback = node.address in ("localhost", resolved)
    return "0.0.0.0" if ip_address(resolved).is_loopback and not asked_for_loopback else resolved
