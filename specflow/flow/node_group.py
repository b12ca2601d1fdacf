"""Run one job on several machines that share the store.

The first node leads: it plans, locks, publishes and reports. The others follow: they only join in
its distributed stages. A follower runs whatever its leader sends, so each first proves to the other
that it can read the job's token in the store. That is the HMAC challenge of `multiprocessing`, in
which the token never crosses the network. Then they have a channel, with these kinds of message:

    leader -> follower    stage (name, job)    run this stage
                          stop                 kill it, because it has failed elsewhere
                          end (succeeded)      the job is over
    follower -> leader    done, or failed (reason): one answer to each `stage`
"""

import os
import secrets
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path
from typing import Any

from specflow.base.errors import Interrupted, StageCrash, UserError, describe
from specflow.base.files import atomic
from specflow.base.processes import LOOPBACK, free_port
from specflow.base.standalone.specflow_channel import Channel, ChannelClosed
from specflow.flow.nodes import Node, listening_address
from specflow.flow.stage import Context, Stage
from specflow.flow.stage_process import describe_job, run_child

Message = dict[str, Any]  # has a "kind"
_SECONDS_TO_JOIN = 900
_SECONDS_TO_PROVE = 10
_MAX_MESSAGE_BYTES = 1 << 24


class NodeGroup:
    """Runs stages for the first node: distributed ones on all nodes, and the rest on it alone.

    A job on one machine is a group without followers.
    """

    def __init__(self, node: Node, followers: list[Channel]) -> None:
        self.node = node
        self._followers = followers
        self.succeeded = False  # the caller sets this, and the followers are told at the end

    def run(self, stage: Stage, context: Context, logs: Path) -> Any:
        """Run a stage in a child process, and return its metrics."""
        if not stage.distributed:
            return run_child(describe_job(stage, context), logs, context.emit)
        # This address is where the stage's own ranks meet. Port 0 is any free one.
        node = replace(self.node, address=LOOPBACK, port=0)
        if self._followers:
            node = replace(self.node, port=free_port(listening_address(self.node)))
        job = describe_job(stage, replace(context, node=node))
        answers: dict[Channel, Message] = {}

        def follower_failure() -> str | None:
            for follower in self._followers:
                if follower not in answers and follower.poll():
                    answers[follower] = _receive(follower)
            for answer in answers.values():
                if answer["kind"] == "failed":
                    return f"Another node failed: {answer['reason']}"
            return None

        self.broadcast("stage", name=logs.name, job=job)
        try:
            metrics = run_child(job, logs, context.emit, abort_reason=follower_failure)
        except BaseException:
            self.broadcast("stop")
            raise
        finally:  # no node may still be writing when the folder is published
            for follower in self._followers:
                if follower not in answers:
                    answers[follower] = _receive(follower)
        reason = follower_failure()
        if reason:
            raise StageCrash(reason)
        return metrics

    def broadcast(self, kind: str, **fields: Any) -> None:
        for follower in self._followers:
            _send(follower, kind, **fields)


@contextmanager
def lead(node: Node, store: Path) -> Iterator[NodeGroup]:
    """Wait for the other nodes to join, and tell them at the end how the job went."""
    with ExitStack() as stack:
        followers: list[Channel] = []
        if node.count > 1:
            try:
                with (
                    socket.create_server((listening_address(node), node.port)) as server,
                    new_token(store, node) as token,
                ):
                    admitted = _admit(server, token, node.count - 1)
                followers = [stack.enter_context(channel) for channel in admitted]
            except OSError as error:
                raise _join_error(node, error) from None
        node_group = NodeGroup(node, followers)
        try:
            yield node_group
        finally:
            node_group.broadcast("end", succeeded=node_group.succeeded)


def _admit(server: socket.socket, token: bytes, count: int) -> list[Channel]:
    """Accept connections until `count` have shown the token. Any other is closed."""
    admitted: list[Channel] = []

    def check(connected: socket.socket) -> None:
        with connected:
            if shares_token(connected, token, is_leader=True):
                admitted.append(_open_channel(connected))

    deadline = time.monotonic() + _SECONDS_TO_JOIN
    server.settimeout(0.1)
    while len(admitted) < count:
        if time.monotonic() > deadline:
            raise TimeoutError(f"only {len(admitted) + 1} came with the token")
        with suppress(TimeoutError, ConnectionError):
            connected, _ = server.accept()
            # In a thread, so that a connection that stays silent holds up no node.
            threading.Thread(target=check, args=[connected], daemon=True).start()
    return admitted[:count]


def follow(node: Node, store: Path, logs: Path) -> None:
    """Run the stages that the first node asks for, until its job ends."""
    with _connect_to_leader(node, store) as leader:

        def stopped_by_leader() -> str | None:
            # During a stage, the leader sends nothing but `stop`.
            return "The first node stopped this stage." if leader.poll() else None

        while (message := _receive(leader))["kind"] in ("stage", "stop"):
            if message["kind"] == "stop":
                continue  # that stage has already ended
            job = message["job"]
            job["node"]["rank"] = node.rank
            try:
                run_child(job, logs / message["name"], lambda event: None, stopped_by_leader)
            except Interrupted:
                _send(leader, "failed", reason="it was interrupted")
                # Slurm may end a job when one node exits, and the leader has yet to requeue it.
                while _receive(leader)["kind"] == "stop":
                    pass
                raise
            except Exception as error:
                _send(leader, "failed", reason=f"node {node.rank}: {describe(error)}")
            else:
                _send(leader, "done")
    if not (message["kind"] == "end" and message["succeeded"]):
        raise UserError(f"The job failed. The first node ({node.address}) says why.")


def _send(channel: Channel, kind: str, **fields: Any) -> None:
    with suppress(ChannelClosed):  # the next `_receive` reports it
        channel.send({"kind": kind, **fields})


def _receive(channel: Channel) -> Message:
    """Wait for a message. A lost connection reads as a failure of the other node."""
    try:
        return dict(channel.receive())
    except ChannelClosed:
        return {"kind": "failed", "reason": "its connection was lost"}


def _open_channel(connected: socket.socket) -> Channel:
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # notices a loss of power
    return Channel(connected, max_message_bytes=_MAX_MESSAGE_BYTES)


def _connect_to_leader(node: Node, store: Path) -> Channel:
    """Keep trying, since the first node may start later than this one."""
    deadline = time.monotonic() + _SECONDS_TO_JOIN
    while True:
        try:
            token = read_token(store, node)
            with socket.create_connection((node.address, node.port), timeout=10) as connected:
                if not shares_token(connected, token, is_leader=False):
                    raise PermissionError("what listens there does not have the token")
                return _open_channel(connected)
        except OSError as error:
            if time.monotonic() > deadline:
                raise _join_error(node, error) from None
            time.sleep(0.5)


def _join_error(node: Node, error: OSError) -> UserError:
    return UserError(
        f"The {node.count} nodes did not meet at {node.address}:{node.port} ({error}). Start the "
        "same command on each, as one user and with one shared store. Set SPECFLOW_PORT if that "
        "port is taken or closed."
    )


def _token_file(store: Path, node: Node) -> Path:
    return store / f".token-{node.address}-{node.port}"


@contextmanager
def new_token(store: Path, node: Node) -> Iterator[bytes]:
    """Make the job's token, and keep it in the store until the block ends."""
    file = _token_file(store, node)
    with atomic(file) as temporary:
        temporary.touch(mode=0o600, exist_ok=False)
        temporary.write_bytes(secrets.token_bytes(32))
    try:
        yield read_token(store, node)
    finally:
        file.unlink(missing_ok=True)


def read_token(store: Path, node: Node) -> bytes:
    """Return the job's token. Raise `OSError` if there is none that only this user can know."""
    # A new file shows which owner the file system gives this user. On NFS, root is often `nobody`.
    with _token_file(store, node).open("rb") as file, tempfile.TemporaryFile(dir=store) as ours:
        status = os.fstat(file.fileno())
        if status.st_uid != os.fstat(ours.fileno()).st_uid or status.st_mode & 0o077:
            raise PermissionError(f"other users can read or write {file.name}")
        return file.read()


def shares_token(connected: socket.socket, token: bytes, is_leader: bool) -> bool:
    """Return whether the other end proves in time that it has the token, as this end does."""

    def hang_up() -> None:
        with suppress(OSError):
            connected.shutdown(socket.SHUT_RDWR)

    steps = [deliver_challenge, answer_challenge]
    connected.setblocking(True)
    timer = threading.Timer(_SECONDS_TO_PROVE, hang_up)
    timer.daemon = True
    timer.start()
    try:
        with Connection(os.dup(connected.fileno())) as connection:
            for step in steps if is_leader else reversed(steps):
                step(connection, token)
    except (AuthenticationError, AssertionError, EOFError, OSError):  # Python 3.11 asserts
        return False
    finally:
        timer.cancel()
    return True
