"""Compute hidden states during training, in state servers that the ranks ask.

A state server is a process that holds a copy of the target. Requests and answers are small messages
on a Unix socket. The hidden states themselves go through memory that both ends share:

    rank                                            server
      | -- [token ids of each sample] ----------------> |  runs the target, and copies the states
      | <- {"layouts": [each sample's offsets]} ------- |  into this connection's shared buffer
"""

import json
import os
import signal
import socket
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count, islice
from multiprocessing.connection import wait
from pathlib import Path
from queue import Empty, SimpleQueue
from tempfile import TemporaryDirectory
from typing import Any

from specflow.base.errors import StageCrash, UserError, describe, is_user_error
from specflow.base.processes import environment, socket_folder, spawn
from specflow.base.standalone.specflow_channel import Channel, ChannelClosed
from specflow.flow.stage import Context
from specflow.flow.stage_process import worker_command
from specflow.generation.backends import HiddenStateExtractor
from specflow.generation.shared_memory import Layout, SharedBuffer, anonymous_file
from specflow.states.corpus import Corpus, States
from specflow.states.files import StoredTensors, check_length, join_states
from specflow.states.packing import balance_by_tokens

_LISTENER_VARIABLE = "SPECFLOW_STATES_LISTENER"  # for a server: its listening socket's descriptor
_ADDRESSES_VARIABLE = "SPECFLOW_STATES_ADDRESSES"  # for a rank: the servers' socket files


@contextmanager
def state_servers(context: Context, environments: list[dict[str, str]]) -> Iterator[None]:
    """Start a state server in each environment, for this process and its children to ask.

    Each server calls the stage's `serve_states`.
    """
    with ExitStack() as stack:
        temporary = TemporaryDirectory(prefix="specflow-", dir=socket_folder())
        folder = Path(stack.enter_context(temporary))
        addresses = [str(folder / str(number)) for number in range(len(environments))]
        for address, variables in zip(addresses, environments, strict=True):
            # The socket is opened here, so that ranks can connect while the server is loading.
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(address)
                listener.listen(128)
                env = variables | {_LISTENER_VARIABLE: str(listener.fileno())}
                command = worker_command(context, "serve_states")
                stack.enter_context(spawn(command, env, pass_fds=[listener.fileno()]))
        with environment({_ADDRESSES_VARIABLE: json.dumps(addresses)}):
            yield


def has_servers() -> bool:
    """Return whether state servers were started for this process.

    A rank sees only the trainer's GPUs, so it cannot work that out from the settings.
    """
    return _ADDRESSES_VARIABLE in os.environ


@dataclass
class _Connection:
    """One end of a connection between a rank and a server. It carries one request at a time."""

    channel: Channel
    buffer: SharedBuffer

    @classmethod
    def accept(cls, listener: socket.socket) -> "_Connection":
        """Make the server's end, and hand the rank a new shared buffer."""
        connected, _ = listener.accept()
        buffer = SharedBuffer(anonymous_file())
        with suppress(OSError):  # a rank that is gone already is noticed at the next read
            socket.send_fds(connected, [b"."], [buffer.descriptor])
        return cls(Channel(connected), buffer)

    @classmethod
    def connect(cls, address: str, timeout: float) -> "_Connection":
        """Make a rank's end."""
        connected = socket.socket(socket.AF_UNIX)
        connected.settimeout(timeout)
        connected.connect(address)
        _, descriptors, *_ = socket.recv_fds(connected, bufsize=1, maxfds=1)
        if not descriptors:
            raise ChannelClosed
        return cls(Channel(connected), SharedBuffer(descriptors[0]))

    def close(self) -> None:
        self.channel.close()
        self.buffer.close()


def serve(extractor: HiddenStateExtractor) -> None:
    """Answer the ranks until this process is killed. All waiting requests make one batch."""
    # Slurm signals every process of a job, and the ranks need this one until they have saved.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    connections: dict[Any, _Connection] = {}  # by their channels
    with socket.socket(fileno=int(os.environ[_LISTENER_VARIABLE])) as listener:
        while True:
            requests = []
            for readable in wait([listener, *connections]):
                if readable is listener:
                    connection = _Connection.accept(listener)
                    connections[connection.channel] = connection
                    continue
                connection = connections[readable]
                try:
                    requests.append((connection, connection.channel.receive()))
                except ChannelClosed:
                    connections.pop(readable).close()
            if requests:
                _answer(requests, extractor)


def _answer(
    requests: list[tuple[_Connection, list[list[int]]]], extractor: HiddenStateExtractor
) -> None:
    """Run the requests as one batch, and answer each as soon as its own sequences are done."""
    answered = 0
    try:
        batch = [tokens for _, sequences in requests for tokens in sequences]
        batch_states = extractor.states(batch)
        for connection, sequences in requests:
            connection.buffer.clear()
            layouts = []
            for tokens, states in zip(sequences, islice(batch_states, len(sequences)), strict=True):
                check_length(tokens, states)
                layouts.append(connection.buffer.append(states))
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


class OnlineStates(States):
    """Reads hidden states for a rank. Every pack is shared out among all the node's servers.

    Several threads may read at once, since each takes connections of its own.
    """

    def __init__(self, corpus: Corpus, timeout: float) -> None:
        self.corpus = corpus
        self._timeout = timeout
        self._addresses: list[str] = json.loads(os.environ[_ADDRESSES_VARIABLE])
        self._idle_connections: list[SimpleQueue[_Connection]] = [
            SimpleQueue() for _ in self._addresses
        ]
        # Servers take turns at getting the longest sample, or the only one.
        self._turns = count(int(os.environ.get("LOCAL_RANK", 0)))

    def read(self, indices: Sequence[int]) -> StoredTensors:
        with self.fetch(indices) as states:
            # A row of zeros stands for each sample's last token, which has no states.
            return join_states([states[index] for index in indices], gap=1)

    @contextmanager
    def fetch(self, indices: Sequence[int]) -> Iterator[dict[int, StoredTensors]]:
        """Yield each sample's states, as views of shared memory that last until the block ends."""
        shares = self._share_out(indices)
        states: dict[int, StoredTensors] = {}
        try:
            connections = {server: self._take_connection(server) for server in shares}
            # All servers are asked before any is waited for, so that they work side by side.
            for server, share in shares.items():
                sequences = [self._input_tokens(index) for index in share]
                connections[server].channel.send(sequences)
            for server, share in shares.items():
                connection = connections[server]
                if not connection.channel.poll(self._timeout):
                    raise TimeoutError
                layouts = _layouts_or_raise(connection.channel.receive())
                for index, layout in zip(share, layouts, strict=True):
                    states[index] = connection.buffer.view(layout)
        except TimeoutError:
            raise StageCrash(
                f"The process that runs the target for training gave no answer in "
                f"{self._timeout:g} s. If it is only slow, raise generate.timeout."
            ) from None
        except OSError:
            raise StageCrash("The process that runs the target for training has ended.") from None
        yield states
        # After an error the connections are dropped instead, as an answer may still be on its way.
        for server, connection in connections.items():
            self._idle_connections[server].put(connection)

    def _share_out(self, indices: Sequence[int]) -> dict[int, Sequence[int]]:
        """Return the samples to ask of each server, for the servers that get any."""
        server_count = len(self._addresses)
        shares = balance_by_tokens(indices, self.corpus.lengths, server_count)
        numbered = enumerate(shares, start=next(self._turns))
        return {number % server_count: share for number, share in numbered if share}

    def _input_tokens(self, index: int) -> list[int]:
        """Return a sample's tokens but the last, whose state predicts nothing in the sample."""
        return self.corpus.sample(index)[0][:-1].tolist()

    def _take_connection(self, server: int) -> _Connection:
        with suppress(Empty):
            return self._idle_connections[server].get_nowait()
        return _Connection.connect(self._addresses[server], self._timeout)


def _layouts_or_raise(answer: dict[str, Any]) -> list[Layout]:
    if "error" in answer:
        error_class = UserError if answer["is_user_error"] else StageCrash
        raise error_class(answer["error"])
    return list(answer["layouts"])
