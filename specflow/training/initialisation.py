"""Build the draft that a run starts with: from a checkpoint, from a saved draft, or a new one."""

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
    """Return the same draft on every rank, on the CPU.

    Computing the first weights can be slow. For a draft with `init_only_sets_state_dict`, the first
    rank computes them and broadcasts its state dict, and a resumed run skips them.
    """
    vocab_size = head.config.vocab_size
    draft_vocab_size = min(algorithm.vocab_size or vocab_size, vocab_size)
    saved_weights = None
    if algorithm.source(target):  # fine-tuning
        header, saved_weights = algorithm.read(target)
        draft = algorithm.build(header.architecture)
    else:
        layers = algorithm.layers(target)
        draft = algorithm.build(algorithm.architecture(head.config, layers, draft_vocab_size))

    def set_first_weights() -> None:
        example = data_module.example(rank.device, draft.example_tokens)
        if saved_weights is not None:
            draft.restore(saved_weights, example)
        else:
            token_counts = data_module.splits["train"].corpus.token_counts(vocab_size)
            draft.initialise(head, choose_vocabulary(token_counts, draft_vocab_size), example)

    if not draft.init_only_sets_state_dict:
        set_first_weights()
    elif checkpoint is None:
        if rank.is_first:
            # The node's other ranks are waiting, so this one can use their cores.
            with _torch_threads(min(cores(), torch.get_num_threads() * rank.per_node)):
                set_first_weights()
        if rank.has_process_group:
            _broadcast_from_first_rank(draft, rank.device)
    if checkpoint:
        restore_draft(checkpoint, draft)
    return draft


@contextmanager
def _torch_threads(count: int) -> Iterator[None]:
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def _broadcast_from_first_rank(draft: Draft, device: torch.device) -> None:
    for tensor in draft.state_dict().values():
        on_device = tensor.to(device)  # NCCL cannot send tensors that are on the CPU
        distributed.broadcast(on_device, src=0)
        tensor.copy_(on_device)
