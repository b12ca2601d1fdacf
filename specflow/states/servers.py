"""Compute hidden states during training, in state servers that the ranks ask.

A state server is a process that holds a copy of the target. Requests and answers are small messages
on a Unix socket. The hidden states themselves go through memory that both ends share:

    rank                                            server
      | -- [each sample's token ids and images] ------> |  runs the target, and copies the states
      | <- {"layouts": [each sample's offsets]} ------- |  into this connection's shared buffer
"""

import math
import mmap
import os
import signal
import socket
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from multiprocessing.connection import wait
from typing import Any, Self

import torch

from specflow.base.decode_requests import PromptImage, TargetInput
from specflow.base.errors import describe, is_user_error
from specflow.base.processes import socket_folder, spawn
from specflow.base.standalone.specflow_channel import Channel, ChannelClosed
from specflow.flow.stage import Context
from specflow.flow.stage_process import worker_command
from specflow.states.files import StoredTensors, check_length

_ALIGNMENT = 64
Layout = dict[str, tuple[int, str, list[int]]]  # each tensor's offset, dtype and shape
Extract = Callable[[Sequence[TargetInput]], Iterator[StoredTensors]]


@contextmanager
def state_servers(context: Context, environments: list[dict[str, str]]) -> Iterator[list[str]]:
    """Start a state server in each environment, and yield the addresses of their sockets.

    Each server calls the stage's `serve_states` with the descriptor of its listening socket.
    """
    with (
        tempfile.TemporaryDirectory(prefix="specflow-", dir=socket_folder()) as folder,
        ExitStack() as servers,
    ):
        addresses = [f"{folder}/{number}" for number in range(len(environments))]
        for address, env in zip(addresses, environments, strict=True):
            # The socket is opened here, so that ranks can connect while the server is loading.
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(address)
                listener.listen(128)
                command = worker_command(context, "serve_states", listener.fileno())
                servers.enter_context(spawn(command, env, pass_fds=[listener.fileno()]))
        yield addresses


class Connection:
    """One end of a connection between a rank and a server. It carries one request at a time.

    Both ends map one file, in which the server appends tensors and the rank views them. Every
    request uses the same memory, because touching a fresh page costs several times as much as
    copying into one.
    """

    def __init__(self, connected: socket.socket, shared_file: int) -> None:
        self.channel = Channel(connected)
        self.used_bytes = 0  # of the file, by the answer that is being written
        self._shared_file = shared_file
        self._mapped = torch.empty(0, dtype=torch.uint8)

    @classmethod
    def accept(cls, listener: socket.socket) -> Self:
        """Make the server's end, and hand the rank a new shared file."""
        connected, _ = listener.accept()
        shared_file = _anonymous_file()
        with suppress(OSError):  # a rank that is gone already is noticed at the next read
            socket.send_fds(connected, [b"."], [shared_file])
        return cls(connected, shared_file)

    @classmethod
    def connect(cls, address: str, timeout: float) -> Self:
        """Make a rank's end."""
        connected = socket.socket(socket.AF_UNIX)
        connected.settimeout(timeout)
        connected.connect(address)
        _, descriptors, *_ = socket.recv_fds(connected, bufsize=1, maxfds=1)
        if not descriptors:
            raise ChannelClosed
        return cls(connected, descriptors[0])

    def append(self, stored: StoredTensors) -> Layout:
        """Copy tensors in from any device, growing the file as needed. Return where they lie."""
        layout = {}
        for name, tensor in stored.items():
            dtype_name = str(tensor.dtype).removeprefix("torch.")
            layout[name] = (self.used_bytes, dtype_name, list(tensor.shape))
            self.used_bytes += math.ceil(tensor.nbytes / _ALIGNMENT) * _ALIGNMENT
        if self.used_bytes > len(self._mapped):
            os.ftruncate(self._shared_file, 2 * self.used_bytes)  # unwritten pages cost nothing
        for name, destination in self.view(layout).items():
            destination.copy_(stored[name])
        return layout

    def view(self, layout: Layout) -> StoredTensors:
        """Return tensors without copying them, so the next request overwrites them."""
        if os.fstat(self._shared_file).st_size > len(self._mapped):  # the file has grown
            self._mapped = torch.frombuffer(mmap.mmap(self._shared_file, 0), dtype=torch.uint8)
        tensors = {}
        for name, (offset, dtype_name, shape) in layout.items():
            dtype = getattr(torch, dtype_name)
            end = offset + math.prod(shape) * dtype.itemsize
            tensors[name] = self._mapped[offset:end].view(dtype).view(shape)
        return tensors

    def close(self) -> None:
        self.channel.close()
        os.close(self._shared_file)


def _anonymous_file() -> int:
    """Return the descriptor of a nameless file in memory, which another process can be handed.

    Unlike /dev/shm, which containers keep small, it has no quota.
    """
    if hasattr(os, "memfd_create"):
        return os.memfd_create("specflow-states")
    with tempfile.TemporaryFile() as file:  # macOS
        return os.dup(file.fileno())


def serve(extract: Extract, listener_descriptor: int) -> None:
    """Answer the ranks until this process is killed. All waiting requests make one batch."""
    # Slurm signals every process of a job, and the ranks need this one until they have saved.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    connections: dict[Any, Connection] = {}  # by their channels
    with socket.socket(fileno=listener_descriptor) as listener:
        while True:
            requests = []
            for readable in wait([listener, *connections]):
                if readable is listener:
                    connection = Connection.accept(listener)
                    connections[connection.channel] = connection
                    continue
                connection = connections[readable]
                try:
                    requests.append((connection, connection.channel.receive()))
                except ChannelClosed:
                    connections.pop(readable).close()
            if requests:
                _answer(requests, extract)


def _answer(requests: list[tuple[Connection, list[Any]]], extract: Extract) -> None:
    """Run the requests as one batch, and answer each as soon as its own sequences are done."""
    answered = 0
    try:
        batch = [
            TargetInput(tokens, [PromptImage(*image) for image in images])
            for _, sequences in requests
            for tokens, images in sequences
        ]
        batch_states = extract(batch)
        for connection, sequences in requests:
            connection.used_bytes = 0
            layouts = []
            own_states = islice(batch_states, len(sequences))
            for (tokens, _), states in zip(sequences, own_states, strict=True):
                check_length(tokens, states)
                layouts.append(connection.append(states))
            with suppress(ChannelClosed):
                connection.channel.send({"layouts": layouts})
            answered += 1
        next(batch_states, None)  # so that the backend finishes its call
    except Exception as error:
        traceback.print_exc()
        failure = {"error": describe(error), "is_user_error": is_user_error(error)}
        for connection, _ in requests[answered:]:
            with suppress(ChannelClosed):
                connection.channel.send(failure)
