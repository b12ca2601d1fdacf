"""Send JSON messages between two processes over a socket.

Engine workers, state servers and the nodes of a job all talk through `Channel`. Messages are JSON,
and never pickles, so that the two ends may run different Pythons and neither can run the other's
code.
"""

import json
import os
import socket
from multiprocessing.connection import Connection
from typing import Any


class ChannelClosed(ConnectionError):
    """The other end has gone, or has sent something that is not a message."""


class Channel:
    """One end of a connection that delivers whole messages, in order."""

    def __init__(self, connected: socket.socket, max_message_bytes: int | None = None) -> None:
        """Take over a connected socket, which the caller must not use afterwards."""
        connected.setblocking(True)
        self._connection = Connection(connected.detach())
        self._max_message_bytes = max_message_bytes

    def send(self, message: Any) -> None:
        """Send plain data. Paths arrive as strings, and tuples as lists."""
        encoded = json.dumps(message, default=os.fspath).encode()
        try:
            self._connection.send_bytes(encoded)
        except OSError as error:
            raise ChannelClosed(str(error)) from error

    def receive(self) -> Any:
        """Wait for the next message."""
        try:
            return json.loads(self._connection.recv_bytes(self._max_message_bytes))
        except (EOFError, OSError, ValueError) as error:
            raise ChannelClosed(str(error)) from error

    def poll(self, timeout: float = 0.0) -> bool:
        """Return whether a message has begun to arrive, or the other end has closed."""
        return self._connection.poll(timeout)

    def fileno(self) -> int:
        """Return the socket's descriptor, which lets `select` wait on several channels."""
        return self._connection.fileno()

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> "Channel":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
