"""Lightning's data module: the same batches whatever the ranks, from any step on."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate, compress

import numpy as np
import torch
from lightning import LightningDataModule
from torch import Tensor

from specflow.states.corpus import Corpus, States
from specflow.states.files import StoredTensors
from specflow.states.packing import Pack, balance_by_tokens, batches, pack_tokens, seeded_generator
from specflow.training.config import Training
from specflow.training.constraints import Constraints
from specflow.training.distributed import Rank

_AHEAD = 2  # packs that are read, each in a thread of its own, while a pass runs
_EXAMPLE_TOKENS = 16384


@dataclass
class Split:
    corpus: Corpus
    states: States
    width: tuple[int, int]  # of one token's states
    constraints: Constraints | None = None

    def read(self, indices: Sequence[int], noise: float = 0.0, seed: object = None) -> "HostPack":
        pack = pack_tokens([(index, *self.corpus.sample(index)) for index in indices])
        pack.seed = seed
        if self.constraints:
            pack = self.constraints.add(pack, self.corpus)
        return HostPack(self, pack, self.states.read(pack.indices) if pack.indices else {}, noise)


@dataclass
class HostPack:
    """As much of a pack as can be made ahead of its step, without the device."""

    split: Split
    pack: Pack  # with no hidden states yet
    stored: StoredTensors
    noise: float

    def to(self, device: torch.device) -> Pack:
        pack = self.pack.to(device)
        if not pack.indices:
            return pack.with_states(torch.zeros(len(pack.mask), *self.split.width, device=device))
        states = self.split.states.on_device(pack, self.stored)
        if self.noise:
            for index, document in zip(pack.indices, states.split(pack.lengths), strict=True):
                _add_noise(document[:-1, :-1], self.noise, seed=[pack.seed, index])
        return pack.with_states(states)


def _add_noise(aux: Tensor, share: float, seed: object) -> None:
    """Seeded by sample, so that it does not depend on the rank or on a resume."""
    exact = aux.float()
    rms = exact[1:].square().mean(0).sqrt()  # the first token's states are far larger than the rest
    noise = torch.randn(aux.shape, generator=seeded_generator(seed, aux.device), device=aux.device)
    aux.copy_(exact + share * rms * noise)


class DraftDataModule(LightningDataModule):
    def __init__(
        self, splits: dict[str, Split], settings: Training, seed: int, rank: Rank, passes: int
    ) -> None:
        super().__init__()
        self.splits, self.settings, self.seed = splits, settings, seed
        self.rank, self.passes = rank, passes
        self.epoch_ends = list(accumulate(len(self.epoch(e)) for e in range(settings.epochs)))
        self.steps = min(self.epoch_ends[-1], settings.max_steps or self.epoch_ends[-1])
        self.first_step = 0
        self.waited = 0.0  # seconds so far, for packs that were not read in time

    def epoch(self, epoch: int) -> list[np.ndarray]:
        """The samples of each step. They do not depend on the number of ranks."""
        lengths = self.splits["train"].corpus.lengths
        order = np.random.RandomState([self.seed, epoch]).permutation(len(lengths))
        return batches(order, lengths, self.settings.batch_tokens)

    def example(self, device: torch.device) -> Pack:
        """Some training data on the CPU, to measure the inputs on. `device` is the rank's."""
        train = self.splits["train"]
        order = np.random.RandomState(0).permutation(len(train.corpus))
        pack = train.read(batches(order, train.corpus.lengths, _EXAMPLE_TOKENS)[0].tolist()).to(
            device
        )
        usable = list(compress(pack.indices, pack.usable_documents().tolist()))
        if usable != pack.indices:
            pack = train.read(usable).to(device)
        return pack.to(torch.device("cpu"))

    def shares(self, split: str, batch: np.ndarray) -> list[list[list[int]]]:
        """The samples of a batch, by rank and then by pass."""
        lengths = self.splits[split].corpus.lengths
        by_rank = balance_by_tokens(batch, lengths, self.rank.world_size)
        return [balance_by_tokens(share, lengths, self.passes) for share in by_rank]

    def train_dataloader(self) -> Iterable[HostPack]:
        return _TrainingPacks(self)

    def transfer_batch_to_device(self, batch: HostPack, device: torch.device, *_: object) -> Pack:
        return batch.to(device)

    def training_work(self) -> Iterator[tuple[list[int], float, object]]:
        for epoch, start in enumerate([0, *self.epoch_ends[:-1]]):
            for batch in self.epoch(epoch)[max(self.first_step - start, 0) :]:
                for share in self.shares("train", batch)[self.rank.index]:
                    yield share, self.settings.input_noise, [self.seed, epoch]

    def in_order(self, split: str) -> Iterator[Pack]:
        """This rank's packs of a whole split, on its device. Every rank gets as many."""
        lengths = self.splits[split].corpus.lengths
        work = (
            (share, 0.0, None)
            for batch in batches(np.arange(len(lengths)), lengths, self.settings.batch_tokens)
            for share in self.shares(split, batch)[self.rank.index]
        )
        return (pack.to(self.rank.device) for pack in _read_ahead(self.splits[split], work))


@dataclass
class _TrainingPacks:
    data_module: DraftDataModule

    def __len__(self) -> int:
        return (self.data_module.steps - self.data_module.first_step) * self.data_module.passes

    def __iter__(self) -> Iterator[HostPack]:
        asked = time.monotonic()
        for pack in _read_ahead(self.data_module.splits["train"], self.data_module.training_work()):
            self.data_module.waited += time.monotonic() - asked
            yield pack
            asked = time.monotonic()


def _read_ahead(
    split: Split, work: Iterable[tuple[list[int], float, object]]
) -> Iterator[HostPack]:
    pending: deque[Future[HostPack]] = deque()
    with ThreadPoolExecutor(_AHEAD) as readers:
        for arguments in work:
            pending.append(readers.submit(split.read, *arguments))
            if len(pending) > _AHEAD:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
