"""Group samples into batches, share a batch among ranks, and pack each share end to end."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from specflow.devices import send
from specflow.files import digest


@dataclass
class Pack:
    """Documents end to end, with no padding."""

    tokens: Tensor  # [T]
    aux: Tensor  # [T, layers * H]; zero at a document's last token
    last: Tensor  # [T, H], before the final norm
    mask: Tensor  # [T], true on supervised tokens; stays on the CPU, where rows are picked
    lengths: list[int]
    indices: list[int]  # of the samples; empty in a filler
    skipped: int = 0  # samples left out for states that are not finite
    allowed: Tensor | None = None  # [masks, draft vocabulary], if any reply had a grammar
    rule: Tensor | None = None  # [T], the mask that each token was chosen under
    grammars: Sequence[str | None] = ()  # by document, with `allowed`
    seed: object = None  # of the epoch

    @property
    def positions(self) -> Tensor:
        """[T], each token's place in its document, on the CPU."""
        return torch.cat([torch.arange(length) for length in self.lengths])

    def chance(self) -> Tensor:
        """[T], uniform draws on the CPU. A sample has the same in any pack, and on any rank."""
        documents = zip(self.indices or [-1], self.lengths, strict=True)
        return torch.cat(
            [
                torch.rand(n, generator=seeded(["chance", self.seed, index]))
                for index, n in documents
            ]
        )

    def to(self, device: torch.device) -> Self:
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        moved: Any = {
            name: send(value, device) for name, value in tensors.items() if name != "mask"
        }
        return replace(self, **moved)


def seeded(seed: object) -> torch.Generator:
    return torch.Generator().manual_seed(int(digest(seed)[:15], 16))


def pack(documents: Sequence[tuple[int, Tensor, Tensor, Tensor]], width: tuple[int, int]) -> Pack:
    """Pack (index, tokens, mask, states). `width` is the shape of one token's states.

    With nothing to learn from, the pack is a filler: every rank must still run a step, or the
    others would wait for it forever. A filler's loss does not count.
    """
    finite = [document for document in documents if _is_finite(document[3])]
    kept = [document for document in finite if document[2][2:].any()]
    filler = (-1, torch.zeros(3, dtype=torch.long), torch.arange(3) == 2, torch.zeros(2, *width))
    _, tokens, masks, states = zip(*kept or [filler], strict=True)
    joined = torch.cat([part for own in states for part in (own, own.new_zeros(1, *width))])
    return Pack(
        tokens=torch.cat(tokens),
        aux=joined[:, :-1].flatten(1),
        last=joined[:, -1],
        mask=torch.cat(masks),
        lengths=[len(own) for own in tokens],
        indices=[document[0] for document in kept],
        skipped=len(documents) - len(finite),
    )


def _is_finite(states: Tensor) -> bool:
    return bool(states.sum(dtype=torch.float32).isfinite())  # one pass, and no mask to allocate


def batches(order: np.ndarray, lengths: np.ndarray, budget: int) -> list[np.ndarray]:
    """Cut `order` into runs of at most `budget` tokens. A longer sample goes alone."""
    ends = np.cumsum(lengths[order])
    cuts, start = [], 0
    while start < len(order):
        before = ends[start - 1] if start else 0
        stop = max(int(np.searchsorted(ends, before + budget, side="right")), start + 1)
        cuts.append(order[start:stop])
        start = stop
    return cuts


def deal(batch: Iterable[int], lengths: np.ndarray, hands: int) -> list[list[int]]:
    """Share a batch out evenly by tokens. Some hands may stay empty."""
    shares: list[list[int]] = [[] for _ in range(hands)]
    loads = np.zeros(hands)
    for index in sorted(batch, key=lambda index: -lengths[index]):
        lightest = int(loads.argmin())
        shares[lightest].append(int(index))
        loads[lightest] += lengths[index]
    return shares
