"""Losses per row. Each takes the log-probabilities [rows, V] of the draft and of its teacher."""

from collections.abc import Callable

from torch import Tensor

RowLoss = Callable[[Tensor, Tensor], Tensor]


def soft_ce(draft: Tensor, teacher: Tensor) -> Tensor:
    return -(teacher.exp() * draft).sum(-1)


def kl(draft: Tensor, teacher: Tensor) -> Tensor:
    return (teacher.exp() * (teacher - draft)).sum(-1)


def ce(draft: Tensor, teacher: Tensor) -> Tensor:
    """Against the teacher's likeliest token."""
    return -draft.gather(-1, teacher.argmax(-1, keepdim=True))[:, 0]


def tv(draft: Tensor, teacher: Tensor) -> Tensor:
    """Total variation: the chance that rejection sampling refuses a token drawn from the draft."""
    return 1 - draft.minimum(teacher).exp().sum(-1)


def lk(draft: Tensor, teacher: Tensor) -> Tensor:
    """Minus the log of the chance of acceptance. In logs, so that a poor draft has a gradient."""
    return -draft.minimum(teacher).logsumexp(-1)


def lk_hybrid(draft: Tensor, teacher: Tensor) -> Tensor:
    """KL while acceptance is low, and total variation as it rises."""
    distance = tv(draft, teacher)
    share = (-3 * (1 - distance.detach())).exp()
    return share * kl(draft, teacher) + (1 - share) * distance


def mixed(terms: list[tuple[RowLoss, float]]) -> RowLoss:
    if len(terms) == 1 and terms[0][1] == 1:
        return terms[0][0]

    def total(draft: Tensor, teacher: Tensor) -> Tensor:
        first, *rest = (weight * loss(draft, teacher) for loss, weight in terms)
        return sum(rest, first)

    return total
