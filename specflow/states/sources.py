"""Give training its hidden states: from disk, from the target on its own device, or from servers.

`open_sources` chooses among them by `generate.mode`.
"""

import os
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from queue import Empty, SimpleQueue

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from specflow.base.errors import StageCrash, UserError, is_full_disk
from specflow.base.files import read_json
from specflow.base.transfers import to_device
from specflow.flow.stage import Context
from specflow.flow.store import shared_folder
from specflow.runtime import checks
from specflow.runtime.runner import TargetRunner
from specflow.states.config import StateSettings
from specflow.states.corpus import Corpus
from specflow.states.files import (
    StoredTensors,
    decode_states,
    encode_states,
    join_states,
    load_stored,
    save_tensors,
)
from specflow.states.packing import Pack, balance_by_tokens
from specflow.states.servers import Connection
from specflow.target.config import Target

_HEADER_BYTES = 256  # of a file in the hybrid cache, at most
_FILES_PER_FOLDER = 1000


class States(ABC):
    """A source of hidden states for training: files on disk, or a running copy of the target.

    Getting a pack's states has two phases. `read` runs in a background thread, ahead of the step
    that needs them. `on_device` runs in the training loop, just before that step.
    """

    @abstractmethod
    def read(self, indices: Sequence[int]) -> StoredTensors:
        """Fetch the samples' states into host memory. Several threads call this at once.

        Returns the states end to end, with a row of zeros for each sample's last token, so that
        they line up with the pack's tokens.
        """

    def on_device(self, pack: Pack, stored: StoredTensors) -> Tensor:
        """Turn what `read` returned into states [T, layers + 1, H] on the pack's device."""
        device = pack.tokens.device
        return decode_states({name: to_device(tensor, device) for name, tensor in stored.items()})


class StoredStates(States):
    """Reads the hidden states that the `generate` stage wrote to disk."""

    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus
        self._files: list[str] = []
        self._first_samples: list[int] = []  # the index of each file's first sample
        for shard_name, shard_start in zip(corpus.shards, corpus.shard_starts, strict=False):
            record = read_json(corpus.folder / "shards" / f"{shard_name}.json")
            for file, first_in_shard in record["states"]:
                self._files.append(file)
                self._first_samples.append(shard_start + first_in_shard)

    def read(self, indices: Sequence[int]) -> StoredTensors:
        return join_states([self.sample(index) for index in indices], gap=1)

    def sample(self, index: int) -> StoredTensors:
        """Return one sample's states in their stored form, for all its tokens but the last."""
        corpus = self._corpus
        file_number = bisect_right(self._first_samples, index) - 1
        first_sample = self._first_samples[file_number]
        # Each earlier sample in the file has one state fewer than it has tokens.
        earlier_tokens = corpus.starts[index] - corpus.starts[first_sample]
        start = int(earlier_tokens - (index - first_sample))
        stop = start + int(corpus.lengths[index]) - 1
        return load_stored(corpus.folder / self._files[file_number], start, stop)


@dataclass
class ColocatedStates(States):
    """Runs the target on each pack just before its pass. The states never leave the device."""

    runner: TargetRunner
    storage: str

    def read(self, indices: Sequence[int]) -> StoredTensors:
        return {}  # there is nothing to fetch ahead

    def on_device(self, pack: Pack, stored: StoredTensors) -> Tensor:
        states = self.runner.packed_states(pack.tokens, pack.lengths, pack.images)
        # They pass through their stored form, so that every mode trains on the same numbers.
        return decode_states(encode_states(states, self.storage))


@dataclass
class OnlineStates(States):
    """Asks the state servers. Every pack is shared out among all those of the node.

    In hybrid mode, the first `cached_samples` are kept in the folder `cache`, in a file each, which
    may be deleted at any time. Several threads may read at once, each with connections of its own.
    """

    corpus: Corpus
    addresses: Sequence[str]
    timeout: float
    cache: Path | None = None
    cached_samples: int = 0

    def __post_init__(self) -> None:
        self._idle_connections = [SimpleQueue[Connection]() for _ in self.addresses]
        # Servers take turns at getting the longest sample, or the only one.
        self._turns = count(int(os.environ.get("LOCAL_RANK", 0)))

    def read(self, indices: Sequence[int]) -> StoredTensors:
        states = self._load_cached(indices)
        shares = self._share_out([index for index in indices if index not in states])
        fetched = {}  # views of shared memory, which last until the connection's next request
        try:
            connections = {server: self._take_connection(server) for server in shares}
            # All servers are asked before any is waited for, so that they work side by side.
            for server, share in shares.items():
                # A sample's last token is left out, since its state predicts nothing.
                sequences = [
                    (self.corpus.sample(index)[0][:-1].tolist(), self.corpus.images(index))
                    for index in share
                ]
                connections[server].channel.send(sequences)
            for server, share in shares.items():
                connection = connections[server]
                if not connection.channel.poll(self.timeout):
                    raise TimeoutError
                answer = connection.channel.receive()
                if "error" in answer:
                    error_class = UserError if answer["is_user_error"] else StageCrash
                    raise error_class(answer["error"])
                for index, layout in zip(share, answer["layouts"], strict=True):
                    fetched[index] = connection.view(layout)
        except TimeoutError:
            raise StageCrash(
                f"The process that runs the target for training gave no answer in "
                f"{self.timeout:g} s. If it is only slow, raise generate.timeout."
            ) from None
        except OSError:
            raise StageCrash("The process that runs the target for training has ended.") from None
        self._save_to_cache(fetched)
        states |= fetched
        # A row of zeros stands for each sample's last token, which has no states.
        joined = join_states([states[index] for index in indices], gap=1)
        # After an error the connections are dropped instead, as an answer may still be on its way.
        for server, connection in connections.items():
            self._idle_connections[server].put(connection)
        return joined

    def _share_out(self, indices: Sequence[int]) -> dict[int, Sequence[int]]:
        """Return the samples to ask of each server, for the servers that get any."""
        server_count = len(self.addresses)
        shares = balance_by_tokens(indices, self.corpus.lengths, server_count)
        numbered = enumerate(shares, start=next(self._turns))
        return {number % server_count: share for number, share in numbered if share}

    def _take_connection(self, server: int) -> Connection:
        with suppress(Empty):
            return self._idle_connections[server].get_nowait()
        return Connection.connect(self.addresses[server], self.timeout)

    def _path(self, index: int) -> Path:
        assert self.cache
        return self.cache / str(index // _FILES_PER_FOLDER) / f"{index}.safetensors"

    def _load_cached(self, indices: Sequence[int]) -> dict[int, StoredTensors]:
        states = {}
        for index in indices if self.cache else []:
            with suppress(FileNotFoundError, SafetensorError):
                states[index] = load(self._path(index).read_bytes())
        return states

    def _save_to_cache(self, states: dict[int, StoredTensors]) -> None:
        try:
            for index, stored in states.items():
                if index < self.cached_samples:
                    # safetensors refuses tensors that are views of one buffer.
                    copies = {name: tensor.clone() for name, tensor in stored.items()}
                    save_tensors(self._path(index), copies, {})
        except (OSError, SafetensorError) as error:
            if not is_full_disk(error):
                raise
            self.cached_samples = 0  # training goes on, and caches nothing more


@contextmanager
def open_sources(
    corpora: dict[str, Corpus],
    settings: StateSettings,
    target: Target,
    layers: Sequence[int],
    device: torch.device,
    compiles: bool,
    addresses: Sequence[str],
    context: Context,
) -> Iterator[dict[str, States]]:
    """Yield one rank's source for each split. `addresses` are those of the state servers, if any.

    The splits take their share of the hybrid cache in the order given.
    """
    timeout = settings.timeout
    if settings.mode == "stored":
        yield {split: StoredStates(corpus) for split, corpus in corpora.items()}
    elif not addresses:
        with closing(TargetRunner(target, layers, device)) as runner:
            checks.check_teacher(runner)
            if compiles and device.type == "cuda":
                runner.compile_parts()
            yield dict.fromkeys(corpora, ColocatedStates(runner, settings.storage))
    elif settings.mode == "online":
        yield {split: OnlineStates(corpus, addresses, timeout) for split, corpus in corpora.items()}
    else:
        # The cache is keyed by the tokens too, as an artifact that was pruned and made again may
        # have other replies.
        digests = [corpus.digest() for corpus in corpora.values()]
        cache_key = [context.inputs["generate"].name, *digests]
        bytes_per_token = settings.bytes_per_token(target, len(layers))
        budget = settings.cache_gb * 1e9
        with shared_folder(context.store, "cache", cache_key) as folder:
            sources: dict[str, States] = {}
            for split, corpus in corpora.items():
                # A split's first samples are cached, as far as the budget goes. Every rank, node
                # and job works this out alike, so none has to count what the others wrote.
                cumulative_bytes = np.cumsum((corpus.lengths - 1) * bytes_per_token + _HEADER_BYTES)
                cached = int(np.searchsorted(cumulative_bytes, budget, side="right"))
                if cached:
                    budget -= cumulative_bytes[cached - 1]
                sources[split] = OnlineStates(corpus, addresses, timeout, folder / split, cached)
            yield sources
