"""Let the nodes of a job prove to each other that they can read a token in the shared store.

The proof goes both ways, since a follower runs whatever its leader sends. It is the HMAC challenge
of `multiprocessing`, so the token itself never crosses the network.
"""

import os
import secrets
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path

from specflow.base.files import atomic
from specflow.flow.nodes import Node

_SECONDS_TO_PROVE = 10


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
