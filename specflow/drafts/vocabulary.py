"""Choose the reduced vocabulary that a draft predicts over."""

from collections.abc import Sequence

import torch
from torch import Tensor

_MIN_NEWCOMER_COUNT = 2  # a token that was seen once is no likelier than the one it would replace
_RIDGE = 1e-4  # as a share of the mean eigenvalue


def commonest_first(counts: Tensor) -> Tensor:
    """Return all the ids. Ties go to low ids, which in a BPE vocabulary are the common tokens."""
    return counts.argsort(descending=True, stable=True)


def choose_vocabulary(counts: Tensor, size: int) -> Tensor:
    """Return the sorted ids of the `size` most frequent tokens."""
    return commonest_first(counts)[:size].sort().values


def refreshed_vocabulary(
    vocabulary: Tensor, counts: Tensor, most_changes: int, protected: Sequence[int]
) -> Tensor:
    """Return the sorted ids after new data's frequent tokens have replaced some that it never has.

    A checkpoint does not say how common its tokens were. So those with the highest ids go first,
    as a BPE vocabulary has its rare tokens there. The `protected` ones stay.
    """
    outside = counts.index_fill(0, vocabulary, 0)
    newcomers = commonest_first(outside)
    newcomers = newcomers[outside[newcomers] >= _MIN_NEWCOMER_COUNT]
    is_protected = torch.isin(vocabulary, torch.tensor(protected, dtype=torch.long))
    unused = vocabulary[(counts[vocabulary] == 0) & ~is_protected].sort(descending=True).values
    changes = min(most_changes, len(newcomers), len(unused))
    kept = vocabulary[~torch.isin(vocabulary, unused[:changes])]
    return torch.cat([kept, newcomers[:changes]]).sort().values


def head_rows_for(tokens: Tensor, head: Tensor, vocabulary: Tensor, target_head: Tensor) -> Tensor:
    """Return rows [tokens, H] that suit a draft's `head`, whose own tokens are `vocabulary`.

    They are the target's rows, if the head is still made of those. A head that was trained, or
    comes from an earlier target, has drifted. The linear part of that drift is applied to them.
    """
    known, wanted = target_head[vocabulary].float(), target_head[tokens].float()
    if torch.equal(known, head):
        return wanted
    has_targets_width = known.shape == head.shape
    drift = head.float() - known if has_targets_width else head.float()
    gram = known.T @ known
    ridge = _RIDGE * gram.diagonal().mean() * torch.eye(len(gram))
    rows = wanted @ torch.linalg.solve(gram + ridge, known.T @ drift)
    return (rows + wanted if has_targets_width else rows).to(head.dtype)
