"""State servers: copies of the target in processes of their own, which ranks ask in training.

A request and its answer are small JSON messages on a Unix socket. The hidden states themselves go
through memory that both ends of the connection share.
"""

import json
import os
import signal
import socket
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count, islice
from multiprocessing.connection import Connection, wait
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from specflow.base.errors import StageCrash, UserError, describe, is_user_error
from specflow.base.processes import environment, spawn
from specflow.flow.stage import Context
from specflow.flow.stage_process import worker_command
from specflow.generation.backends import HiddenStateExtractor
from specflow.generation.shared_memory import Layout, SharedBuffer, anonymous_file
from specflow.states.corpus import Corpus, States
from specflow.states.files import StoredTensors, check_length, join_states
from specflow.states.packing import balance_by_tokens

_LISTENER = "SPECFLOW_STATES_LISTENER"
_ADDRESSES = "SPECFLOW_STATES_ADDRESSES"


@contextmanager
def state_servers(context: Context, environments: list[dict[str, str]]) -> Iterator[None]:
    """Start a copy of the target in each environment, for this process and its children to ask.

    Each calls the stage's `serve_states`.
    """
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="specflow-")))
        addresses = [str(folder / str(number)) for number in range(len(environments))]
        for address, variables in zip(addresses, environments, strict=True):
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(address)
                listener.listen(128)
                env = variables | {_LISTENER: str(listener.fileno())}
                command = worker_command(context, "serve_states")
                stack.enter_context(spawn(command, env, pass_fds=[listener.fileno()]))
        with environment({_ADDRESSES: json.dumps(addresses)}):
            yield


def has_servers() -> bool:
    """For ranks, which see only the trainer's GPUs and so cannot work the placement out."""
    return _ADDRESSES in os.environ


@dataclass
class _Channel:
    """One end of a connection between a rank and a server. It carries one request at a time."""

    connection: Connection
    buffer: SharedBuffer

    def send(self, message: object) -> None:
        self.connection.send_bytes(json.dumps(message).encode())

    def receive(self) -> Any:
        return json.loads(self.connection.recv_bytes())

    def close(self) -> None:
        self.connection.close()
        self.buffer.close()


def serve(extractor: HiddenStateExtractor) -> None:
    """Answer the ranks until this process is killed. All waiting requests make one batch."""
    # Slurm signals every process of a job, and the ranks need this one until they have saved.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    channels: dict[Any, _Channel] = {}  # by connection
    with socket.socket(fileno=int(os.environ[_LISTENER])) as listener:
        while True:
            requests = []
            for ready in wait([listener, *channels]):
                if ready is listener:
                    channel = _accept(listener)
                    channels[channel.connection] = channel
                    continue
                try:
                    requests.append((channels[ready], channels[ready].receive()))
                except (EOFError, OSError):
                    channels.pop(ready).close()
            if requests:
                _answer(requests, extractor)


def _accept(listener: socket.socket) -> _Channel:
    accepted, buffer = listener.accept()[0], SharedBuffer(anonymous_file())
    with suppress(OSError):  # a rank that is gone already is noticed at the next read
        socket.send_fds(accepted, [b"."], [buffer.descriptor])
    return _Channel(Connection(accepted.detach()), buffer)


def _answer(
    requests: list[tuple[_Channel, list[list[int]]]], extractor: HiddenStateExtractor
) -> None:
    """Each rank hears back as soon as its own sequences are done."""
    answered = 0
    try:
        made = extractor.states([tokens for _, sequences in requests for tokens in sequences])
        for channel, sequences in requests:
            channel.buffer.clear()
            layouts = []
            for tokens, stored in zip(sequences, islice(made, len(sequences)), strict=True):
                check_length(tokens, stored)
                layouts.append(channel.buffer.append(stored))
            with suppress(OSError):
                channel.send({"layouts": layouts})
            answered += 1
        next(made, None)  # so that the backend finishes its call
    except Exception as error:
        traceback.print_exc()
        for channel, _ in requests[answered:]:
            with suppress(OSError):
                channel.send({"error": describe(error), "is_user_error": is_user_error(error)})


class OnlineStates(States):
    """A rank's side. Every pack is shared out among all the servers on the node."""

    def __init__(self, corpus: Corpus) -> None:
        self.corpus = corpus
        self._addresses: list[str] = json.loads(os.environ[_ADDRESSES])
        self._idle: list[SimpleQueue[_Channel]] = [SimpleQueue() for _ in self._addresses]
        # Servers take turns at getting the longest sample, or the only one.
        self._turns = count(int(os.environ.get("LOCAL_RANK", 0)))

    def read(self, indices: Sequence[int]) -> StoredTensors:
        with self.fetch(indices) as states:
            return join_states([states[index] for index in indices], gap=1)

    @contextmanager
    def fetch(self, indices: Sequence[int]) -> Iterator[dict[int, StoredTensors]]:
        """Each sample's states, in shared memory that is theirs until the block ends."""
        servers, turn = len(self._addresses), next(self._turns)
        shares = balance_by_tokens(indices, self.corpus.lengths, servers)
        asked = {(turn + place) % servers: share for place, share in enumerate(shares) if share}
        states: dict[int, StoredTensors] = {}
        try:
            channels = {server: self._channel(server) for server in asked}
            for server, share in asked.items():
                channels[server].send([self.corpus.sample(i)[0][:-1].tolist() for i in share])
            for server, share in asked.items():
                layouts = _layouts(channels[server].receive())
                states |= zip(share, map(channels[server].buffer.view, layouts), strict=True)
        except (EOFError, OSError):
            raise StageCrash("The process that runs the target for training has ended.") from None
        yield states
        for server, channel in channels.items():
            self._idle[server].put(channel)

    def _channel(self, server: int) -> _Channel:
        with suppress(Empty):
            return self._idle[server].get_nowait()
        opened = socket.socket(socket.AF_UNIX)
        opened.connect(self._addresses[server])
        _, descriptors, *_ = socket.recv_fds(opened, bufsize=1, maxfds=1)
        if not descriptors:
            raise EOFError
        return _Channel(Connection(opened.detach()), SharedBuffer(descriptors[0]))


def _layouts(answer: dict[str, Any]) -> list[Layout]:
    if "error" in answer:
        raise (UserError if answer["is_user_error"] else StageCrash)(answer["error"])
    return list(answer["layouts"])
