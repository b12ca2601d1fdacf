"""Group samples into batches, share a batch among ranks, and pack each share end to end."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from specflow.base.files import digest
from specflow.base.transfers import to_device


@dataclass
class Pack:
    """Documents end to end, with no padding."""

    tokens: Tensor  # [T]
    aux: Tensor  # [T, layers * H]; zero at a document's last token
    last: Tensor  # [T, H], before the final norm
    mask: Tensor  # [T], true on supervised tokens; stays on the CPU, where rows are picked
    lengths: list[int]
    indices: list[int]  # of the samples; empty in a filler
    # [T], on the device. False in a filler, and in documents whose states are not finite.
    usable: Tensor = field(default_factory=lambda: torch.empty(0))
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
        moved: Any = {
            name: to_device(value, device)
            for name, value in vars(self).items()
            if isinstance(value, Tensor) and name != "mask"
        }
        return replace(self, **moved)

    def with_states(self, states: Tensor) -> Self:
        """Add hidden states [T, layers + 1, H]. Those of a document's last token are ignored.

        A document with a NaN or infinite state gets zeros, and is marked as not usable. Taking it
        out would mean waiting for the device.
        """
        device, lengths = states.device, torch.tensor(self.lengths)
        document = to_device(torch.arange(len(lengths)).repeat_interleave(lengths), device)
        is_last = to_device(self.positions.roll(-1) == 0, device)
        is_broken = ~(states.sum((1, 2), dtype=torch.float32).isfinite() | is_last)
        faults = torch.zeros(len(lengths), device=device).index_add_(0, document, is_broken.float())
        usable = (faults == 0)[document] & bool(self.indices)
        kept = (usable & ~is_last)[:, None]
        aux = torch.where(kept[..., None], states[:, :-1], 0).flatten(1)
        return replace(self, aux=aux, last=torch.where(kept, states[:, -1], 0), usable=usable)

    def usable_documents(self) -> Tensor:
        """[documents], on the device."""
        ends = torch.tensor(self.lengths).cumsum(0) - 1
        return self.usable[to_device(ends, self.usable.device)]


def seeded(seed: object, device: torch.device | str = "cpu") -> torch.Generator:
    return torch.Generator(device).manual_seed(int(digest(seed)[:15], 16))


def pack_tokens(documents: Sequence[tuple[int, Tensor, Tensor]]) -> Pack:
    """Pack (index, tokens, mask). The hidden states are added by `Pack.with_states`.

    With nothing to learn from, the pack is a filler: every rank must still run a step, or the
    others would wait for it forever. A filler's loss does not count.
    """
    kept = [(index, tokens, mask) for index, tokens, mask in documents if mask[2:].any()]
    filler = (-1, torch.zeros(3, dtype=torch.long), torch.arange(3) == 2)
    _, tokens, masks = zip(*kept or [filler], strict=True)
    return Pack(
        tokens=torch.cat(tokens),
        aux=torch.empty(0),
        last=torch.empty(0),
        mask=torch.cat(masks),
        lengths=[len(document) for document in tokens],
        indices=[index for index, _, _ in kept],
    )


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


def balance_by_tokens(batch: Iterable[int], lengths: np.ndarray, hands: int) -> list[list[int]]:
    """Share a batch out evenly by tokens. Some hands may stay empty."""
    shares: list[list[int]] = [[] for _ in range(hands)]
    loads = np.zeros(hands)
    for index in sorted(batch, key=lambda index: -lengths[index]):
        lightest = int(loads.argmin())
        shares[lightest].append(int(index))
        loads[lightest] += lengths[index]
    return shares
