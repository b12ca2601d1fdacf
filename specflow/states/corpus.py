"""Read the samples of a `generate` artifact, and their hidden states, in any order.

Only a few numbers per sample stay in memory. Everything else is read from disk when it is needed.
"""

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
    """The tokens and loss masks of one split. Samples are numbered from 0 across all its shards."""

    def __init__(self, folder: Path, split: str) -> None:
        self.folder = folder
        self.split = split
        self.shards = [path.stem for path in sorted(folder.glob(f"shards/{split}-*.json"))]
        lengths_by_shard = []
        for shard in range(len(self.shards)):
            with open_shard(self._tokens_file(shard)) as file:
                lengths_by_shard.append(file.get_tensor("lengths").numpy().astype(np.int64))
        # The empty array is for a split without shards.
        self.lengths = np.concatenate([np.zeros(0, np.int64), *lengths_by_shard])
        # [samples + 1], where each sample's tokens would start if all shards were one file.
        self.starts = np.concatenate([[0], np.cumsum(self.lengths)])
        # [shards + 1], the index of each shard's first sample.
        self.shard_starts = np.cumsum([0, *map(len, lengths_by_shard)])

    def __len__(self) -> int:
        return len(self.lengths)

    def _tokens_file(self, shard: int) -> Path:
        return self.folder / "tokens" / f"{self.shards[shard]}.safetensors"

    def _shard_of(self, index: int) -> int:
        return int(np.searchsorted(self.shard_starts, index, side="right")) - 1

    def grammar(self, index: int) -> str | None:
        """Return the grammar that a sample's replies were written under, if they had one."""
        shard = self._shard_of(index)
        return load_grammar(self._tokens_file(shard), index - int(self.shard_starts[shard]))

    def sample(self, index: int) -> tuple[Tensor, Tensor]:
        """Return a sample's tokens [T] and its loss mask [T]."""
        shard = self._shard_of(index)
        start = int(self.starts[index] - self.starts[self.shard_starts[shard]])
        span = slice(start, start + int(self.lengths[index]))
        with open_shard(self._tokens_file(shard)) as file:
            return file.get_slice("tokens")[span].long(), file.get_slice("mask")[span].clone()

    def digest(self) -> str:
        """Hash the content of the split's token files."""
        return digest([file_digest(self._tokens_file(shard)) for shard in range(len(self.shards))])

    def token_counts(self, vocab_size: int) -> Tensor:
        """Count how often each token of the vocabulary is supervised. Returns [vocab_size]."""
        counts = torch.zeros(vocab_size, dtype=torch.long)
        for shard in range(len(self.shards)):
            with open_shard(self._tokens_file(shard)) as file:
                supervised = file.get_tensor("tokens")[file.get_tensor("mask")]
                counts += torch.bincount(supervised, minlength=vocab_size)
        return counts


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
        first_samples = []
        for shard_name, shard_start in zip(corpus.shards, corpus.shard_starts, strict=False):
            record = read_json(corpus.folder / "shards" / f"{shard_name}.json")
            for file, first_in_shard in record["states"]:
                self._files.append(file)
                first_samples.append(shard_start + first_in_shard)
        self._first_samples = np.array(first_samples)  # the index of each file's first sample

    def read(self, indices: Sequence[int]) -> StoredTensors:
        return join_states([self.sample(index) for index in indices], gap=1)

    def sample(self, index: int) -> StoredTensors:
        """Return one sample's states in their stored form, for all its tokens but the last."""
        corpus = self._corpus
        file_number = int(np.searchsorted(self._first_samples, index, side="right")) - 1
        first_sample = self._first_samples[file_number]
        # Each earlier sample in the file has one state fewer than it has tokens.
        earlier_tokens = corpus.starts[index] - corpus.starts[first_sample]
        start = int(earlier_tokens - (index - first_sample))
        stop = start + int(corpus.lengths[index]) - 1
        return load_stored(corpus.folder / self._files[file_number], start, stop)
