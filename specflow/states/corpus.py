"""Random access to the samples of a `generate` artifact, with a few numbers in memory for each."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from specflow.base.files import digest, file_digest, read_json
from specflow.base.transfers import to_device
from specflow.states.files import (
    StoredTensors,
    decode_states,
    join_states,
    load_grammar,
    load_stored,
    open_shard,
)
from specflow.states.packing import Pack


class Corpus:
    """The tokens and masks of one split."""

    def __init__(self, folder: Path, split: str) -> None:
        self.folder, self.split = folder, split
        self.shards = [path.stem for path in sorted(folder.glob(f"shards/{split}-*.json"))]
        lengths = []
        for shard in range(len(self.shards)):
            with open_shard(self._tokens_file(shard)) as file:
                lengths.append(file.get_tensor("lengths").numpy().astype(np.int64))
        self.lengths = np.concatenate([np.zeros(0, np.int64), *lengths])
        self.starts = np.concatenate([[0], np.cumsum(self.lengths)])  # as if in one file
        self.shard_starts = np.cumsum([0, *map(len, lengths)])  # each shard's first sample

    def __len__(self) -> int:
        return len(self.lengths)

    def _tokens_file(self, shard: int) -> Path:
        return self.folder / "tokens" / f"{self.shards[shard]}.safetensors"

    def _shard_of(self, index: int) -> int:
        return int(np.searchsorted(self.shard_starts, index, side="right")) - 1

    def grammar(self, index: int) -> str | None:
        shard = self._shard_of(index)
        return load_grammar(self._tokens_file(shard), index - int(self.shard_starts[shard]))

    def sample(self, index: int) -> tuple[Tensor, Tensor]:
        """Tokens and loss mask."""
        shard = self._shard_of(index)
        start = int(self.starts[index] - self.starts[self.shard_starts[shard]])
        span = slice(start, start + int(self.lengths[index]))
        with open_shard(self._tokens_file(shard)) as file:
            return file.get_slice("tokens")[span].long(), file.get_slice("mask")[span].clone()

    def digest(self) -> str:
        return digest([file_digest(self._tokens_file(shard)) for shard in range(len(self.shards))])

    def token_counts(self, vocab_size: int) -> Tensor:
        """How often each token is supervised."""
        counts = torch.zeros(vocab_size, dtype=torch.long)
        for shard in range(len(self.shards)):
            with open_shard(self._tokens_file(shard)) as file:
                supervised = file.get_tensor("tokens")[file.get_tensor("mask")]
                counts += torch.bincount(supervised, minlength=vocab_size)
        return counts


class States(ABC):
    """Where training gets hidden states, wherever they come from."""

    @abstractmethod
    def read(self, indices: Sequence[int]) -> StoredTensors:
        """The part that runs ahead of the step, in any of several threads.

        Returns the samples' states end to end, with a row of zeros for each one's last token.
        """

    def on_device(self, pack: Pack, stored: StoredTensors) -> Tensor:
        """[T, layers + 1, H], from what `read` gave for a pack that is now on its device."""
        device = pack.tokens.device
        return decode_states({name: to_device(tensor, device) for name, tensor in stored.items()})


class StoredStates(States):
    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus
        self._files: list[str] = []
        firsts = []
        for name, start in zip(corpus.shards, corpus.shard_starts, strict=False):
            for file, first in read_json(corpus.folder / "shards" / f"{name}.json")["states"]:
                self._files.append(file)
                firsts.append(start + first)
        self._firsts = np.array(firsts)

    def read(self, indices: Sequence[int]) -> StoredTensors:
        return join_states([self.sample(index) for index in indices], gap=1)

    def sample(self, index: int) -> StoredTensors:
        corpus = self._corpus
        file = int(np.searchsorted(self._firsts, index, side="right")) - 1
        first = self._firsts[file]
        start = int(corpus.starts[index] - corpus.starts[first] - (index - first))
        stop = start + int(corpus.lengths[index]) - 1
        return load_stored(corpus.folder / self._files[file], start, stop)
