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


class Channel(Connection):
    """One end of a connection that delivers whole messages, in order."""

    def __init__(self, connected: socket.socket, max_message_bytes: int | None = None) -> None:
        """Take over a connected socket, which the caller must not use afterwards."""
        connected.setblocking(True)
        super().__init__(connected.detach())
        self._max_message_bytes = max_message_bytes

    def send(self, message: Any) -> None:
        """Send plain data. Paths arrive as strings, and tuples as lists."""
        encoded = json.dumps(message, default=os.fspath).encode()
        try:
            self.send_bytes(encoded)
        except OSError as error:
            raise ChannelClosed(str(error)) from error

    def receive(self) -> Any:
        """Wait for the next message."""
        try:
            return json.loads(self.recv_bytes(self._max_message_bytes))
        except (EOFError, OSError, ValueError) as error:
            raise ChannelClosed(str(error)) from error

    recv = receive  # the inherited one would unpickle
