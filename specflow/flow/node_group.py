"""A job on several machines that share the store.

The first node plans, locks, publishes and reports. The others only join in its distributed stages.
"""

import json
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from specflow.base.errors import Interrupted, StageCrash, UserError, describe
from specflow.flow.nodes import Node, listening_address
from specflow.flow.stage import Context, Event, Stage
from specflow.flow.stage_process import job_of, run_child

_SECONDS_TO_JOIN = 900
_LOST = "its connection was lost"


def _send(connection: Connection, *message: Any) -> None:
    with suppress(OSError):  # the next receive finds that it is gone
        connection.send_bytes(json.dumps(message, default=str).encode())


def _receive(connection: Connection) -> list[Any]:
    try:
        return list(json.loads(connection.recv_bytes(1 << 24)))
    except (EOFError, OSError, ValueError):
        return ["failed", _LOST]


def _connection(opened: socket.socket) -> Connection:
    opened.setblocking(True)
    opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # notices a node that lost power
    return Connection(opened.detach())


class NodeGroup:
    """The first node's hold on the others, of which there may be none."""

    def __init__(self, node: Node, others: list[Connection]) -> None:
        self.node, self._others = node, others
        self.succeeded = False

    def run(self, stage: Stage, context: Context, logs: Path) -> Any:
        """Run a stage in a child process, on every node if it is distributed."""
        if not stage.distributed:
            return run_child(job_of(stage, context), logs, context.emit)
        node = replace(self.node, port=_free_port(self.node) if self._others else 0)
        job = job_of(stage, replace(context, node=node))
        answers: dict[Connection, list[Any]] = {}

        def failure() -> str | None:
            for other in self._others:
                if other not in answers and other.poll():
                    answers[other] = _receive(other)
            failed = [answer[1] for answer in answers.values() if answer[0] == "failed"]
            return f"Another node failed: {failed[0]}" if failed else None

        for other in self._others:
            _send(other, "stage", logs.name, job)
        try:
            result = run_child(job, logs, context.emit, failure)
        except BaseException:
            for other in self._others:
                _send(other, "stop")
            raise
        finally:  # no node may still be writing when the folder is published
            answers |= {other: _receive(other) for other in self._others if other not in answers}
        if reason := failure():
            raise StageCrash(reason)
        return result


@contextmanager
def lead(node: Node) -> Iterator[NodeGroup]:
    """Wait for the other nodes, and tell them at the end how the job went."""
    with ExitStack() as stack:
        others: list[Connection] = []
        if node.count > 1:
            try:
                with socket.create_server((listening_address(node), node.port)) as server:
                    server.settimeout(_SECONDS_TO_JOIN)
                    while len(others) < node.count - 1:
                        others.append(stack.enter_context(_connection(server.accept()[0])))
            except OSError as error:
                raise _not_joined(node, error) from None
        node_group = NodeGroup(node, others)
        try:
            yield node_group
        finally:
            for other in others:
                _send(other, "end", node_group.succeeded)


def follow(node: Node, logs: Path, emit: Callable[[Event], None]) -> None:
    """Run what the first node asks for, until its job ends."""
    with _connect(node) as first:

        def called_off() -> str | None:
            return "The first node stopped this stage." if first.poll() else None

        while (message := _receive(first))[0] in ("stage", "stop"):
            if message[0] == "stop":
                continue
            _, name, job = message
            job["node"]["rank"] = node.rank
            try:
                run_child(job, logs / name, emit, called_off)
            except Interrupted:
                _send(first, "failed", "it was interrupted")
                raise
            except Exception as error:
                _send(first, "failed", f"node {node.rank}: {describe(error)}")
            else:
                _send(first, "done")
    if message != ["end", True]:
        raise UserError(f"The job failed. The first node ({node.address}) says why.")


def _connect(node: Node) -> Connection:
    deadline = time.monotonic() + _SECONDS_TO_JOIN
    while True:
        try:
            return _connection(socket.create_connection((node.address, node.port), timeout=10))
        except OSError as error:
            if time.monotonic() > deadline:
                raise _not_joined(node, error) from None
            time.sleep(0.5)


def _not_joined(node: Node, error: OSError) -> UserError:
    return UserError(
        f"The {node.count} nodes did not meet at {node.address}:{node.port} ({error}). Start the "
        "same command on each, and set SPECFLOW_PORT if that port is taken or closed."
    )


def _free_port(node: Node) -> int:
    with socket.create_server((listening_address(node), 0)) as probe:
        return int(probe.getsockname()[1])
