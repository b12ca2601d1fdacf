"""The fits that drafts' first weights are made of: closed-form ones, and that of copying heads.

A copying head finds the row of the context that followed similar text, and votes for its token.
Each algorithm's `copying.py` says how its queries and keys are made, and `fit_matcher` refines
them. That costs little beside training, as it runs neither the draft's MLPs nor its head.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

_RIDGE = 0.01
_IMPOSSIBLE = -1e4  # as a score
COPYING_EXAMPLE_TOKENS = 98304  # for `copy_range`; on 16k, a fit does more harm than good


class ExampleRows(NamedTuple):
    """Consecutive rows of training data."""

    states: Tensor  # [N, layers * H], what `fc` reads
    last_states: Tensor  # [N, H], from which the target predicts the next token
    tokens: Tensor  # [N], at which the target had those states
    next_tokens: Tensor  # [N]
    true_guesses: Tensor  # [N], the tokens after those


def fit_matcher(
    weights: Sequence[Tensor],
    loss: Callable[[slice], Tensor],  # of a stretch of rows, which attend to each other
    rows: int,
    stretch: int,
    passes: float,
    learning_rate: float,
) -> None:
    """Refine a matcher's weights in place, on random stretches of the example's rows."""
    optimizer = torch.optim.Adam([weight.requires_grad_() for weight in weights])
    steps = int(passes * rows / stretch)
    for step in range(steps):
        start = int(torch.randint(max(rows - stretch, 1), ()))
        with torch.enable_grad():
            loss(slice(start, start + stretch)).backward()
        optimizer.param_groups[0]["lr"] = learning_rate * (1 - step / steps)
        optimizer.step()
        optimizer.zero_grad()
    for weight in weights:
        weight.requires_grad_(False)


def copying_loss(scores: Tensor, is_right: Tensor, is_hidden: Tensor) -> Tensor:
    """Sum, over queries, minus the log of the attention on rows that would copy the right token.

    All three are [queries, rows]. Rows attend in both directions, which doubles the examples, so
    those that hold the answer itself have to be hidden.
    """
    attention = scores.masked_fill(is_hidden, _IMPOSSIBLE).log_softmax(-1)
    return -attention.masked_fill(~is_right, _IMPOSSIBLE).logsumexp(-1).sum()


def without_direction(x: Tensor, vector: Tensor) -> Tensor:
    """Remove from each row of `x` its component along `vector`."""
    direction = normalize(vector, dim=0)
    return x - (x @ direction)[:, None] * direction


def whitened_axes(embeddings: Tensor) -> Tensor:
    """Return [at most 2H / 3, H]: the principal axes of the embeddings, scaled to unit variance."""
    x = embeddings.double()
    x = without_direction(x, x.mean(0))
    variances, axes = torch.linalg.eigh(x.T @ x / len(x))
    count = min(2 * len(axes) // 3, int((variances > 1e-6 * variances[-1]).sum()))
    variances, axes = variances.flip(0)[:count], axes.flip(1)[:, :count]
    signs = axes.sum(0).sign()  # `eigh` picks any, and they must not differ between ranks
    return (axes * signs * variances.rsqrt()).T.float()


def leading_whitened_axes(x: Tensor, count: int) -> Tensor:
    """Return about the first `count` of `whitened_axes`, for rows too wide to find them all."""
    x = without_direction(x, x.mean(0))
    _, strengths, axes = torch.svd_lowrank(x, q=min(count, *x.shape), niter=2)
    deviations = strengths / len(x) ** 0.5
    return (axes / deviations.clamp(min=1e-3 * float(deviations[0]) + 1e-12)).T


def nearest_rotation(matrix: Tensor) -> Tensor:
    """Return the matrix with all its singular values set to 1.

    Where they are zero, rounding would choose the directions, and so the number of threads would
    change a draft. Seeded random directions take their place.
    """
    left, strengths, right = torch.linalg.svd(matrix, full_matrices=False)
    rank = int((strengths > 1e-5 * strengths[0]).sum())
    left, right = left[:, :rank], right[:rank]
    if rank == len(strengths):
        return left @ right
    filling = torch.randn(matrix.shape, generator=torch.Generator().manual_seed(0))
    filling -= left @ (left.T @ filling)
    filling -= filling @ right.T @ right
    left, _, right = torch.linalg.svd(left @ right + filling, full_matrices=False)
    return left @ right


def leading_half(axes: Tensor) -> Tensor:
    """Return the first half of principal axes: those along which the data varies most."""
    return axes[: max(len(axes) // 2, 1)]


def random_mixes(axes: Tensor, count: int) -> Tensor:
    """Return `count` random mixes of whitened axes, again of unit variance."""
    return normalize(nn.init.orthogonal_(torch.empty(count, len(axes)))) @ axes


def ridge_regression(x: Tensor, y: Tensor) -> Tensor:
    """Return the weight of the linear layer that best gives `y` from `x`."""
    scale = x.square().mean(0).clamp(min=1e-12).rsqrt()
    x = (x * scale).double()
    moments = x.T @ x / len(x) + _RIDGE * torch.eye(x.shape[1])
    return torch.linalg.solve(moments, x.T @ y.double() / len(x)).T.float() * scale
