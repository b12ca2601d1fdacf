"""The Lightning data module, which turns stored samples into each rank's packs.

An epoch is cut into batches, one for each optimizer step. A batch is shared out among the ranks,
and a rank's share among its passes (the micro-batches of gradient accumulation). Each pass gets one
pack. The batches depend only on the seed, so a run trains on the same data with any number of
ranks, and can resume at any step.
"""

import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, compress, pairwise

import numpy as np
import torch
from lightning import LightningDataModule
from torch import Tensor

from specflow.grammars.state import Grammars
from specflow.states.corpus import Corpus
from specflow.states.files import StoredTensors
from specflow.states.packing import (
    Pack,
    balance_by_tokens,
    batch_by_tokens,
    pack_tokens,
    seeded_generator,
)
from specflow.states.sources import States
from specflow.training.config import Training
from specflow.training.distributed import Rank

_PREFETCHED_PACKS = 2  # are read while a pass runs, each in a thread of its own


@dataclass
class Constraints:
    """Adds grammar masks to packs as they are read. On disk they would rival the hidden states.

    The teacher is limited to the allowed tokens, as the target was when it wrote the reply.
    """

    grammars: Grammars
    vocabulary: np.ndarray  # the target's id for each token of the draft's vocabulary
    _compiling: threading.Lock = field(default_factory=threading.Lock)  # packs are read in threads

    def add(self, pack: Pack, corpus: Corpus) -> Pack:
        """Return the pack with `allowed`, `rule` and `grammars`, if a document has a grammar."""
        grammars = [corpus.grammar(index) for index in pack.indices]
        if not any(grammars):
            return pack
        # Many tokens share a mask, so each distinct mask is kept once. Row 0 allows everything.
        row_of_mask = {np.ones(len(self.vocabulary), bool).tobytes(): 0}
        rule = np.zeros(len(pack.mask), np.int64)
        for position, mask in self._masks(pack, grammars):
            rule[position] = row_of_mask.setdefault(mask.tobytes(), len(row_of_mask))
        allowed = np.stack([np.frombuffer(mask, bool) for mask in row_of_mask])
        return replace(
            pack, allowed=torch.from_numpy(allowed), rule=torch.from_numpy(rule), grammars=grammars
        )

    def _masks(self, pack: Pack, grammars: list[str | None]) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each constrained token's position in the pack, and its mask [draft vocabulary]."""
        tokens, is_supervised = pack.tokens.tolist(), pack.mask.tolist()
        documents = zip(grammars, accumulate(pack.lengths), pack.lengths, strict=True)
        for grammar, end, length in documents:
            if grammar is None:
                continue
            with self._compiling:
                state = self.grammars.start(grammar)
            reply_start = end - length  # the grammar starts afresh with each reply
            for position in range(end - length, end):
                if is_supervised[position]:
                    yield position, state.allowed(tokens[reply_start:position])[self.vocabulary]
                else:
                    reply_start = position + 1


@dataclass
class Split:
    """One split of the data (train, validation or held_out), with its source of hidden states."""

    corpus: Corpus
    states: States
    width: tuple[int, int]  # the shape of one token's states: (layers + 1, H)
    constraints: Constraints | None = None

    def read(
        self,
        indices: Sequence[int],
        noise: float = 0.0,
        seed: object = None,
        contexts: Mapping[int, int] | None = None,
        as_text: bool = False,
    ) -> "HostPack":
        """Read samples into host memory. `noise` is `train.input_noise`; `seed` is the epoch's."""
        sample = self.corpus.sample_as_text if as_text else self.corpus.sample
        pack = pack_tokens([(index, *sample(index)) for index in indices])
        pack.seed, pack.contexts = seed, contexts or {}
        pack.images = [self.corpus.images(index) for index in pack.indices]
        if self.constraints:
            pack = self.constraints.add(pack, self.corpus)
        stored = self.states.read(pack.indices) if pack.indices else {}
        return HostPack(split=self, pack=pack, stored=stored, noise=noise)


@dataclass
class HostPack:
    """As much of a pack as a background thread can prepare without using the device."""

    split: Split
    pack: Pack  # with no hidden states yet
    stored: StoredTensors
    noise: float

    def to(self, device: torch.device) -> Pack:
        """Move the pack to `device`, and complete it there with its hidden states."""
        pack = self.pack.to(device)
        if not pack.indices:  # a filler
            return pack.with_states(torch.zeros(len(pack.mask), *self.split.width, device=device))
        states = self.split.states.on_device(pack, self.stored)
        if self.noise:
            for index, document in zip(pack.indices, states.split(pack.lengths), strict=True):
                # The last token has no states, and the last layer's are the teacher's input.
                _add_noise(document[:-1, :-1], self.noise, seed=[pack.seed, index])
        return pack.with_states(states)


def _add_noise(aux: Tensor, share: float, seed: object) -> None:
    """Add Gaussian noise in place to one sample's states, at `share` of each channel's RMS.

    The seed is the sample's, so the noise depends neither on the rank nor on a resume.
    """
    clean = aux.float()
    rms = clean[1:].square().mean(0).sqrt()  # the first token's states are far larger than the rest
    noise = torch.randn(aux.shape, generator=seeded_generator(seed, aux.device), device=aux.device)
    aux.copy_(clean + share * rms * noise)


class DraftDataModule(LightningDataModule):
    """Gives one rank its packs. To Lightning, all the epochs of a run are one long epoch."""

    def __init__(
        self, splits: dict[str, Split], settings: Training, seed: int, rank: Rank, passes: int
    ) -> None:
        super().__init__()
        self.splits = splits
        self.settings = settings
        self.seed = seed
        self.rank = rank
        self.passes = passes  # in each optimizer step
        # The learning rate's schedule needs the total. The batches are not kept until their turn.
        self.epoch_ends: list[int] = []  # the last step of each epoch that the run begins
        lengths, steps = splits["train"].corpus.lengths, 0
        for epoch in range(settings.epochs):
            steps += len(batch_by_tokens(self._order(epoch), lengths, settings.batch_tokens))
            self.epoch_ends.append(steps)
            if settings.max_steps and steps >= settings.max_steps:
                break
        self.steps = min(steps, settings.max_steps or steps)
        self.text_steps = round((settings.text_share or 0) * self.steps)
        self.first_step = 0  # the callback raises this when the run resumes
        self.waited_seconds = 0.0  # in all, for packs that were not read in time

    @property
    def halfway_step(self) -> int:
        """It is validated for the curves alone, as the advice on training longer needs it."""
        return self.steps // 2

    def _order(self, epoch: int) -> np.ndarray:
        samples = len(self.splits["train"].corpus)
        return np.random.RandomState([self.seed, epoch]).permutation(samples)

    def epoch_batches(self, epoch: int) -> list[np.ndarray]:
        """Return the indices of the samples for each of an epoch's steps."""
        lengths = self.splits["train"].corpus.lengths
        return batch_by_tokens(self._order(epoch), lengths, self.settings.batch_tokens)

    def example(self, device: torch.device, tokens: int) -> Pack:
        """Return a pack of usable training samples on the CPU, to initialise a draft on.

        `device` is the rank's, where the target may have to compute the pack's states.
        """
        train = self.splits["train"]
        order = np.random.RandomState(0).permutation(len(train.corpus))
        indices = batch_by_tokens(order, train.corpus.lengths, tokens)[0].tolist()
        pack = train.read(indices).to(device)
        usable_indices = list(compress(pack.indices, pack.usable_documents().tolist()))
        if usable_indices != pack.indices:
            pack = train.read(usable_indices).to(device)
        return pack.to(torch.device("cpu"))

    def shares(self, split: str, batch: np.ndarray) -> list[list[list[int]]]:
        """Share a batch out, so that `shares[rank][pass]` lists the samples of one pack."""
        contexts = self._contexts(split, batch)
        lengths = self.splits[split].corpus.lengths
        sizes = np.array([lengths[context].sum() for context in contexts])
        return [
            [
                [int(index) for number in numbers for index in contexts[number]]
                for numbers in balance_by_tokens(share, sizes, self.passes)
            ]
            for share in balance_by_tokens(range(len(contexts)), sizes, self.rank.world_size)
        ]

    def _contexts(self, split: str, batch: np.ndarray) -> list[np.ndarray]:
        """Group a batch's samples into contexts. Only training joins any, never validation.

        That happens before the batch is shared out, so the number of ranks changes nothing.
        """
        budget = self.settings.join_tokens if split == "train" else None
        # With a budget of 0, each sample is a context of its own.
        return batch_by_tokens(batch, self.splits[split].corpus.lengths, budget or 0)

    def train_dataloader(self) -> Iterable[HostPack]:
        return _TrainingLoader(self)

    def transfer_batch_to_device(self, batch: HostPack, device: torch.device, *_: object) -> Pack:
        return batch.to(device)

    def training_reads(self) -> Iterator[partial[HostPack]]:
        """Yield the call that reads this rank's pack for each pass, from `first_step` on."""
        read = partial(self.splits["train"].read, noise=self.settings.input_noise)
        for epoch, (epoch_start, epoch_end) in enumerate(pairwise([0, *self.epoch_ends])):
            if epoch_end <= self.first_step:
                continue
            for step, batch in enumerate(self.epoch_batches(epoch), epoch_start):
                if step < self.first_step:
                    continue
                numbered = enumerate(self._contexts("train", batch))
                contexts = {int(index): number for number, members in numbered for index in members}
                seed, as_text = [self.seed, epoch], step < self.text_steps
                for indices in self.shares("train", batch)[self.rank.index]:
                    yield partial(read, indices, seed=seed, contexts=contexts, as_text=as_text)

    def in_order(self, split: str, limit: int | None = None) -> Iterator[Pack]:
        """Yield this rank's packs of a split, unshuffled and on its device.

        Every rank gets the same number of packs, some of which may be fillers. With `limit`, the
        split is the training one, and so many of its samples are drawn.
        """
        lengths = self.splits[split].corpus.lengths
        samples = np.sort(self._order(epoch=0)[:limit]) if limit else np.arange(len(lengths))
        batches = batch_by_tokens(samples, lengths, self.settings.batch_tokens)
        reads = (
            partial(self.splits[split].read, indices)
            for batch in batches
            for indices in self.shares(split, batch)[self.rank.index]
        )
        return (pack.to(self.rank.device) for pack in _prefetch(reads))


@dataclass
class _TrainingLoader:
    """What Lightning iterates over. Its length is where Lightning ends the run."""

    data_module: DraftDataModule

    def __len__(self) -> int:
        return (self.data_module.steps - self.data_module.first_step) * self.data_module.passes

    def __iter__(self) -> Iterator[HostPack]:
        data_module = self.data_module
        asked_at = time.monotonic()
        for pack in _prefetch(data_module.training_reads()):
            data_module.waited_seconds += time.monotonic() - asked_at
            yield pack
            asked_at = time.monotonic()


def _prefetch(reads: Iterable[partial[HostPack]]) -> Iterator[HostPack]:
    """Yield the packs in order, while threads read the next few."""
    pending: deque[Future[HostPack]] = deque()
    with ThreadPoolExecutor(_PREFETCHED_PACKS) as readers:
        for read in reads:
            pending.append(readers.submit(read))
            if len(pending) > _PREFETCHED_PACKS:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
