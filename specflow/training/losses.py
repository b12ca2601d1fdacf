"""The losses that `train.loss` can name.

Each takes the log-probabilities [rows, vocabulary] of the draft and of its teacher, and returns one
loss for each row. Masking and weighting happen once, in `chunked.py`.
"""

from collections.abc import Callable

from torch import Tensor

RowLoss = Callable[[Tensor, Tensor], Tensor]


def soft_ce(draft: Tensor, teacher: Tensor) -> Tensor:
    """Cross-entropy against the teacher's whole distribution. Its gradient is that of `kl`."""
    return -(teacher.exp() * draft).sum(-1)


def kl(draft: Tensor, teacher: Tensor) -> Tensor:
    """The forward KL divergence, KL(teacher || draft)."""
    return (teacher.exp() * (teacher - draft)).sum(-1)


def ce(draft: Tensor, teacher: Tensor) -> Tensor:
    """Cross-entropy against the teacher's likeliest token."""
    return -draft.gather(-1, teacher.argmax(-1, keepdim=True))[:, 0]


def tv(draft: Tensor, teacher: Tensor) -> Tensor:
    """Total variation: the chance that rejection sampling refuses a token drawn from the draft."""
    return 1 - draft.minimum(teacher).exp().sum(-1)


def lk(draft: Tensor, teacher: Tensor) -> Tensor:
    """Minus the log of the chance of acceptance. Unlike `tv`, it gives a poor draft a gradient."""
    return -draft.minimum(teacher).logsumexp(-1)


def lk_hybrid(draft: Tensor, teacher: Tensor) -> Tensor:
    """A blend that is mostly KL while acceptance is low, and total variation as it rises."""
    distance = tv(draft, teacher)
    acceptance = 1 - distance.detach()
    kl_share = (-3 * acceptance).exp()
    return kl_share * kl(draft, teacher) + (1 - kl_share) * distance


def at_temperature(loss: RowLoss, temperature: float) -> RowLoss:
    """Return `loss`, taken on the distribution that the draft samples from at this temperature."""

    def tempered(draft: Tensor, teacher: Tensor) -> Tensor:
        return loss((draft / temperature).log_softmax(-1), teacher)

    return tempered


def mixed(terms: list[tuple[RowLoss, float]]) -> RowLoss:
    """Return the weighted sum of (loss, weight) pairs, as one loss."""
    if len(terms) == 1 and terms[0][1] == 1:
        return terms[0][0]  # unwrapped, so that `chunked.py` can recognise `kl`, its fast path

    def total(draft: Tensor, teacher: Tensor) -> Tensor:
        first, *rest = (weight * loss(draft, teacher) for loss, weight in terms)
        return sum(rest, first)

    return total
