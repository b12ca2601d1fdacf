"""Read the samples of a `generate` artifact in any order.

Only a few numbers per sample stay in memory. Everything else is read from disk when it is needed.
"""

from os.path import commonprefix
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from specflow.base.decode_requests import Images
from specflow.base.files import digest, file_digest
from specflow.states.files import open_shard, parse_images, read_text


class Corpus:
    """The tokens and loss masks of one split. Samples are numbered from 0 across all its shards."""

    def __init__(self, folder: Path, split: str) -> None:
        self.folder = folder
        self.shards = [path.stem for path in sorted(folder.glob(f"shards/{split}-*.json"))]
        self._files = [folder / "tokens" / f"{name}.safetensors" for name in self.shards]
        lengths_by_shard = []
        self.has_images = False
        for path in self._files:
            with open_shard(path) as file:
                lengths_by_shard.append(file.get_tensor("lengths").numpy().astype(np.int64))
                self.has_images |= "images" in file.keys()  # noqa: SIM118 - it is not a mapping
        # The empty array is for a split without shards.
        self.lengths = np.concatenate([np.zeros(0, np.int64), *lengths_by_shard])
        # [samples + 1], where each sample's tokens would start if all shards were one file.
        self.starts = np.concatenate([[0], np.cumsum(self.lengths)])
        # [shards + 1], the index of each shard's first sample.
        self.shard_starts = np.cumsum([0, *map(len, lengths_by_shard)])

    def __len__(self) -> int:
        return len(self.lengths)

    def _locate(self, index: int) -> tuple[Path, int]:
        """Return a sample's tokens file, and the index of the first sample in that file."""
        shard = int(np.searchsorted(self.shard_starts, index, side="right")) - 1
        return self._files[shard], int(self.shard_starts[shard])

    def _text(self, kind: str, index: int) -> str | None:
        path, first = self._locate(index)
        with open_shard(path) as file:
            return read_text(file, kind, index - first)

    def grammar(self, index: int) -> str | None:
        """Return the grammar that a sample's replies were written under, if they had one."""
        return self._text("grammar", index)

    def images(self, index: int) -> Images:
        return parse_images(self._text("image", index)) if self.has_images else ()

    def sample(self, index: int) -> tuple[Tensor, Tensor]:
        """Return a sample's tokens [T] and its loss mask [T]."""
        path, first = self._locate(index)
        start = int(self.starts[index] - self.starts[first])
        span = slice(start, start + int(self.lengths[index]))
        with open_shard(path) as file:
            return file.get_slice("tokens")[span].long(), file.get_slice("mask")[span].clone()

    def sample_as_text(self, index: int) -> tuple[Tensor, Tensor]:
        """Like `sample`, with its prompts supervised too: the teacher is right on any text.

        That leaves out images, and what the sample before it also starts with, such as a system
        prompt. A sample with a grammar stays as it is, since its mask says where that applies.
        """
        tokens, mask = self.sample(index)
        if self.grammar(index):
            return tokens, mask
        previous_tokens, _ = self.sample((index - 1) % len(self))
        shared = len(commonprefix([tokens.tolist(), previous_tokens.tolist()]))
        mask[max(shared, 2) :] = True  # a guess needs a hidden state and the token after it
        for image in self.images(index):
            mask[image.start : image.stop] = False
        return tokens, mask

    def digest(self) -> str:
        """Hash the content of the split's token files."""
        return digest([file_digest(path) for path in self._files])

    def token_counts(self, vocab_size: int) -> Tensor:
        """Count how often each token of the vocabulary is supervised. Returns [vocab_size]."""
        counts = torch.zeros(vocab_size, dtype=torch.long)
        for path in self._files:
            with open_shard(path) as file:
                supervised = file.get_tensor("tokens")[file.get_tensor("mask")]
                counts += torch.bincount(supervised, minlength=vocab_size)
        return counts
