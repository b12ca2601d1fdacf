"""The draft that a run starts with: from a checkpoint, from a saved draft, or a new one."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import distributed

from specflow.base.hardware import cores
from specflow.drafts.config import Algorithm
from specflow.drafts.draft import Draft
from specflow.drafts.vocabulary import choose_vocabulary
from specflow.target.config import Target
from specflow.target.head import TargetHead
from specflow.training.checkpoints import restore_draft
from specflow.training.data_module import DraftDataModule
from specflow.training.distributed import Rank


def starting_draft(
    algorithm: Algorithm,
    target: Target,
    head: TargetHead,
    data_module: DraftDataModule,
    rank: Rank,
    checkpoint: Path | None,
) -> Draft:
    """The same draft on every rank, on the CPU. First weights are computed once, if at all."""
    size, saved_weights = head.config.vocab_size, None
    draft_vocab_size = min(algorithm.vocab_size or size, size)
    if algorithm.source(target):
        header, saved_weights = algorithm.read(target)
        draft = algorithm.build(header.architecture)
    else:
        layers = algorithm.layers(target)
        draft = algorithm.build(algorithm.architecture(head.config, layers, draft_vocab_size))

    def set_first_weights() -> None:
        example = data_module.example(rank.device)
        if saved_weights is not None:
            draft.restore(saved_weights, example)
        else:
            counts = data_module.splits["train"].corpus.token_counts(size)
            draft.initialise(head, choose_vocabulary(counts, draft_vocab_size), example)

    if not draft.starts_from_state_dict:
        set_first_weights()
    elif checkpoint is None:
        if rank.is_first:
            with _threads(min(cores(), torch.get_num_threads() * rank.per_node)):
                set_first_weights()
        if rank.in_group:
            _broadcast(draft, rank.device)
    if checkpoint:
        restore_draft(checkpoint, draft)
    return draft


@contextmanager
def _threads(count: int) -> Iterator[None]:
    """The first rank may use the cores of those that wait for it."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _broadcast(draft: Draft, device: torch.device) -> None:
    for tensor in draft.state_dict().values():
        shared = tensor.to(device)
        distributed.broadcast(shared, src=0)
        tensor.copy_(shared)
