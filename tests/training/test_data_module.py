"""Which batches a run trains on, and when they are planned."""

from itertools import islice

import numpy as np
import pytest
import torch

from specflow.training.config import Training
from specflow.training.data_module import DraftDataModule, Split
from specflow.training.distributed import Rank

BUDGET = 100


class Lengths:
    """All that planning needs of a corpus. Some samples exceed the budget."""

    lengths = np.random.RandomState(0).randint(3, 130, size=50)

    def __len__(self):
        return len(self.lengths)


def make(**settings):
    splits = {"train": Split(Lengths(), states=None, width=(1, 1))}
    rank = Rank(index=0, world_size=1, device=torch.device("cpu"))
    return DraftDataModule(splits, Training(batch_tokens=BUDGET, **settings), 7, rank, passes=1)


def plain_batches(epochs):
    for epoch in range(epochs):
        batch = []
        for index in np.random.RandomState([7, epoch]).permutation(50).tolist():
            if batch and Lengths.lengths[[*batch, index]].sum() > BUDGET:
                yield sorted(batch)
                batch = []
            batch.append(index)
        yield sorted(batch)


@pytest.mark.parametrize("max_steps", [None, 1, 60])
@pytest.mark.parametrize("first_step", [0, 1])
def test_the_batches_are_each_epochs_shuffle_cut_at_the_budget(max_steps, first_step):
    module, expected = make(epochs=3, max_steps=max_steps), list(plain_batches(3))[:max_steps]
    assert module.steps == len(expected)
    module.first_step = first_step * module.steps * 3 // 4
    reads = islice(module.training_reads(), module.steps - module.first_step)
    assert [sorted(read.args[0]) for read in reads] == expected[module.first_step :]


def test_only_the_epoch_at_hand_is_planned(monkeypatch):
    planned, real = [], DraftDataModule.epoch_batches
    monkeypatch.setattr(DraftDataModule, "epoch_batches", lambda *a: planned.append(1) or real(*a))
    module = make(epochs=100)
    module.first_step = module.epoch_ends[60]
    assert next(module.training_reads()).keywords["seed"] == [7, 61]
    assert len(planned) == 1


def test_epochs_past_max_steps_are_not_even_counted():
    assert len(make(epochs=1000, max_steps=60).epoch_ends) == 2
