"""Group samples into batches, share a batch among ranks, and pack each share end to end.

A batch is the samples of one optimizer step, over all ranks. A pack is the part of a batch that
goes through one forward pass on one rank. A sample that lies in a pack is called a document.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from specflow.base.decode_requests import Images
from specflow.base.files import digest
from specflow.base.transfers import to_device


@dataclass
class Pack:
    """The input of one forward pass: documents laid end to end, T tokens in all, with no padding.

    A filler is a pack with one dummy document, whose loss does not count. See `pack_tokens`.
    """

    tokens: Tensor  # [T]
    # [T, layers * H], the target's states at the layers that the draft reads, side by side.
    # Both these and `last` are zero at a document's last token.
    aux: Tensor
    last: Tensor  # [T, H], the target's last hidden state, before its final norm
    mask: Tensor  # [T], true on supervised tokens; stays on the CPU, where rows are picked
    lengths: list[int]  # of the documents
    indices: list[int]  # of the documents in their corpus; empty in a filler
    # [T], on the device. False in a filler, and in documents whose states are not finite.
    usable: Tensor = field(default_factory=lambda: torch.empty(0))
    # The next three are set only if some reply in the pack was written under a grammar.
    allowed: Tensor | None = None  # [masks, draft vocabulary], each distinct set of allowed tokens
    rule: Tensor | None = None  # [T], the row of `allowed` that each token was chosen under
    grammars: Sequence[str | None] = ()  # one for each document
    images: Sequence[Images] = ()  # those of each document
    seed: object = None  # differs from epoch to epoch; `chance` draws from it
    # By corpus index, a label that the documents of one context share. See `context_lengths`.
    contexts: Mapping[int, int] = field(default_factory=dict)

    @property
    def positions(self) -> Tensor:
        """Each token's position in its document: [T], on the CPU."""
        return torch.cat([torch.arange(length) for length in self.lengths])

    @property
    def is_image(self) -> Tensor:
        """Whether each token is part of an image: [T], on the CPU."""
        is_image = torch.zeros_like(self.mask)
        for document, images in zip(is_image.split(self.lengths), self.images, strict=False):
            for image in images:
                document[image.start : image.stop] = True
        return is_image

    @property
    def context_lengths(self) -> list[int]:
        """The lengths of the stretches that a draft attends within: each is a document, or several.

        With `train.join_tokens`, a document also attends to those before it in its context. They
        stand for unrelated text before its prompt.
        """
        if not (self.contexts and self.indices):
            return self.lengths
        documents = zip(self.indices, self.lengths, strict=True)
        contexts = groupby(documents, key=lambda document: self.contexts[document[0]])
        return [sum(length for _, length in members) for _, members in contexts]

    @property
    def context_positions(self) -> Tensor:
        """Each token's position in its context, for RoPE: [T], on the CPU."""
        return torch.cat([torch.arange(length) for length in self.context_lengths])

    def chance(self) -> Tensor:
        """Draw a uniform random number for each token: [T], on the CPU.

        Within an epoch, a sample gets the same numbers in any pack and on any rank.
        """
        draws = [
            torch.rand(length, generator=seeded_generator(["chance", self.seed, index]))
            for index, length in zip(self.indices or [-1], self.lengths, strict=True)
        ]
        return torch.cat(draws)

    def to(self, device: torch.device) -> Self:
        """Return a copy with every tensor but `mask` on `device`, without waiting for a GPU."""
        moved: Any = {
            name: to_device(value, device)
            for name, value in vars(self).items()
            if isinstance(value, Tensor) and name != "mask"
        }
        return replace(self, **moved)

    def with_states(self, states: Tensor) -> Self:
        """Add hidden states [T, layers + 1, H]. Those of a document's last token are ignored.

        A document with a NaN or infinite state is marked as not usable. Its states and its tokens,
        which could overflow the draft too, become zeros. Taking it out would mean waiting for the
        device.
        """
        device, lengths = states.device, torch.tensor(self.lengths)
        document_ids = to_device(torch.arange(len(lengths)).repeat_interleave(lengths), device)
        is_last = to_device(self.positions.roll(-1) == 0, device)  # [T]
        is_broken = ~(states.sum((1, 2), dtype=torch.float32).isfinite() | is_last)  # [T]

        broken_counts = torch.zeros(len(lengths), device=device)  # [documents]
        broken_counts.index_add_(0, document_ids, is_broken.float())
        usable = (broken_counts == 0)[document_ids] & bool(self.indices)

        keep = (usable & ~is_last)[:, None]  # [T, 1]
        aux = torch.where(keep[..., None], states[:, :-1], 0).flatten(1)
        last = torch.where(keep, states[:, -1], 0)
        return replace(self, tokens=self.tokens * usable, aux=aux, last=last, usable=usable)

    def usable_documents(self) -> Tensor:
        """Return whether each document is usable: [documents], on the device."""
        last_tokens = torch.tensor(self.lengths).cumsum(0) - 1
        return self.usable[to_device(last_tokens, self.usable.device)]


def seeded_generator(seed: object, device: torch.device | str = "cpu") -> torch.Generator:
    """Make a random generator from any value that JSON can hold."""
    return torch.Generator(device).manual_seed(int(digest(seed)[:15], 16))


def pack_tokens(documents: Sequence[tuple[int, Tensor, Tensor]]) -> Pack:
    """Pack documents, each given as (index, tokens, mask). `Pack.with_states` adds their states.

    With nothing to learn from, the pack is a filler: every rank must still run a step, or the
    others would wait for it forever. A filler's loss does not count.
    """
    # A guess needs a hidden state and the token after it, so token 2 is the first to be guessed.
    trainable = [(index, tokens, mask) for index, tokens, mask in documents if mask[2:].any()]
    filler = (-1, torch.zeros(3, dtype=torch.long), torch.arange(3) == 2)
    indices, all_tokens, masks = zip(*trainable or [filler], strict=True)
    return Pack(
        tokens=torch.cat(all_tokens),
        aux=torch.empty(0),
        last=torch.empty(0),
        mask=torch.cat(masks),
        lengths=[len(tokens) for tokens in all_tokens],
        indices=list(indices) if trainable else [],
    )


def batch_by_tokens(order: np.ndarray, lengths: np.ndarray, budget: int) -> list[np.ndarray]:
    """Cut the sample indices in `order` into batches of at most `budget` tokens.

    A sample that is longer than that makes a batch of its own.
    """
    ends = np.cumsum(lengths[order])
    # For each sample, where the batch would stop that starts with it.
    stops = np.searchsorted(ends, ends - lengths[order] + budget, side="right")
    batches, start = [], 0
    while start < len(order):
        stop = max(stops.item(start), start + 1)
        batches.append(order[start:stop])
        start = stop
    return batches


def balance_by_tokens(batch: Iterable[int], lengths: np.ndarray, count: int) -> list[list[int]]:
    """Split a batch into `count` shares with about equal numbers of tokens. Some may be empty.

    The longest sample is placed first, and each goes to the share with the fewest tokens so far.
    """
    shares: list[list[int]] = [[] for _ in range(count)]
    token_counts = np.zeros(count)
    for index in sorted(batch, key=lambda index: -lengths[index]):
        lightest = int(token_counts.argmin())
        shares[lightest].append(int(index))
        token_counts[lightest] += lengths[index]
    return shares
