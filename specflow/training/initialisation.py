"""Build the draft that a run starts with: from a checkpoint, from a saved draft, or a new one."""

from pathlib import Path

import torch
from torch import distributed

from specflow.base.hardware import cores
from specflow.drafts.config import Algorithm
from specflow.drafts.draft import Draft, can_change_vocabulary
from specflow.drafts.vocabulary import choose_vocabulary, refreshed_vocabulary
from specflow.formats.checkpoint import target_ids
from specflow.target.config import Target
from specflow.target.head import TargetHead
from specflow.target.tokenizer import load_tokenizer
from specflow.training.checkpoints import restore_draft
from specflow.training.data_module import DraftDataModule


def starting_draft(
    algorithm: Algorithm,
    target: Target,
    head: TargetHead,
    data_module: DraftDataModule,
    checkpoint: Path | None,
    new_tokens: float | None,
) -> tuple[Draft, int | None]:
    """Return the same draft on every rank, on the CPU, and how many of its tokens were replaced.

    `new_tokens` is the largest share of a saved draft's vocabulary that may be replaced. The count
    is None if there was no such attempt.

    Computing the first weights can be slow. For a draft with `init_only_sets_state_dict`, the first
    rank computes them and broadcasts its state dict, and a resumed run skips them.
    """
    rank, vocab_size = data_module.rank, head.config.vocab_size
    draft_vocab_size = algorithm.draft_vocab_size(vocab_size)
    saved_weights = None
    if algorithm.source(target):  # fine-tuning
        header, saved_weights = algorithm.read(target)
        draft = algorithm.build(header.architecture)
    else:
        algorithm, layers = algorithm.for_embedding(head.embedding), algorithm.layers(target)
        draft = algorithm.build(algorithm.architecture(head.config, layers, draft_vocab_size))

    corpus, refreshed, replaced = data_module.splits["train"].corpus, None, None
    if saved_weights is not None and new_tokens and can_change_vocabulary(draft):
        saved = target_ids(saved_weights["d2t"])
        refreshed = refreshed_vocabulary(
            saved,
            counts=corpus.token_counts(vocab_size),
            most_changes=int(new_tokens * len(saved)),
            protected=list(load_tokenizer(target).added_tokens_decoder),  # such as <tool_call>
        )
        replaced = int((~torch.isin(refreshed, saved)).sum())

    def set_first_weights() -> None:
        example = data_module.example(rank.device, draft.example_tokens)
        if saved_weights is not None:
            draft.restore(saved_weights, example)
            if refreshed is not None and replaced:
                draft.change_vocabulary(refreshed, head)
        else:
            token_counts = corpus.token_counts(vocab_size)
            draft.initialise(head, choose_vocabulary(token_counts, draft_vocab_size), example)

    if not draft.init_only_sets_state_dict:
        set_first_weights()
    elif checkpoint is None:
        if rank.is_first:
            # The node's other ranks are waiting, so this one can use their cores.
            threads = torch.get_num_threads()
            torch.set_num_threads(min(cores(), threads * rank.per_node))
            set_first_weights()
            torch.set_num_threads(threads)
        if rank.has_process_group:
            for tensor in draft.state_dict().values():
                on_device = tensor.to(rank.device)  # NCCL cannot send tensors that are on the CPU
                distributed.broadcast(on_device, src=0)
                tensor.copy_(on_device)
    if checkpoint:
        restore_draft(checkpoint, draft)
    return draft, replaced
