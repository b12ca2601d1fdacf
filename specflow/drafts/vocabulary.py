"""Choose the reduced vocabulary that a draft predicts over."""

from torch import Tensor


def choose_vocabulary(counts: Tensor, size: int) -> Tensor:
    """Return the sorted ids of the `size` most frequent tokens.

    Ties, and so any shortfall, go to low ids, which in a BPE vocabulary are the common tokens.
    """
    return counts.argsort(descending=True, stable=True)[:size].sort().values
