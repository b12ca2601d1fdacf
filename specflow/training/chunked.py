"""A loss summed over a pack, without ever holding all the logits."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from specflow.devices import send
from specflow.drafts.draft import Guesses
from specflow.training.losses import RowLoss, ce, kl

Teacher = Callable[[Tensor], Tensor]  # places in the pack -> log-probabilities
_CPU_LOGITS, _GPU_LOGITS = 1 << 20, 1 << 26  # in a chunk: about what fits a cache, or fills a GPU
_MIN_ROWS = 128  # with fewer, reading the head takes longer than multiplying by it


def _chunks(
    guesses: Guesses, matrix: Tensor, teacher: Teacher
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Some of the guesses, with their logits and their teacher."""
    device = guesses.features.device
    # Guesses at one token share a chunk, so its teacher is computed once.
    order = guesses.token.argsort(stable=True)
    budget = _GPU_LOGITS if device.type == "cuda" else _CPU_LOGITS
    for chunk in order.split(max(budget // len(matrix), _MIN_ROWS)):
        places, which = guesses.token[chunk].unique_consecutive(return_inverse=True)
        rows = send(chunk, device)
        logits = (guesses.features.detach()[rows] @ matrix.T).float()
        yield rows, logits, teacher(send(places, device))[send(which, device)]


def _weights(guesses: Guesses, matrix: Tensor, teacher: Teacher) -> Tensor:
    weights = send(guesses.weight, matrix.device)
    if guesses.reweigh is None:
        return weights
    confidence = torch.empty(len(weights), device=matrix.device)
    for rows, logits, wanted in _chunks(guesses, matrix, teacher):
        confidence[rows] = (-ce(logits.log_softmax(-1), wanted)).exp()
    return weights * guesses.reweigh(confidence)


def _by_autograd(row_loss: RowLoss, logits: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's loss, and its gradient by the logits."""
    with torch.enable_grad():
        losses = row_loss(logits.requires_grad_().log_softmax(-1), wanted)
        return losses.detach(), torch.autograd.grad(losses.sum(), logits)[0]


def _kl(logits: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The same for KL, whose gradient is the difference of the two distributions."""
    draft, teacher = logits.log_softmax(-1), wanted.exp()
    return torch.linalg.vecdot(teacher, wanted - draft), draft.exp_().sub_(teacher)


@cache
def _compiled_kl() -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    return torch.compile(_kl, dynamic=True)


def head_and_loss(
    guesses: Guesses, head: Tensor, teacher: Teacher, row_loss: RowLoss, compiled: bool = False
) -> tuple[Tensor, Tensor]:
    """The weighted sum of the losses, and each guess's likeliest draft id.

    Each chunk's gradient is taken at once, so that its logits can be dropped.
    """
    features, device = guesses.features, guesses.features.device
    learning = torch.is_grad_enabled()
    feature_gradient = torch.zeros_like(features)
    head_gradient = torch.zeros_like(head) if learning and head.requires_grad else None
    total = torch.zeros((), device=device)
    best = torch.empty(len(features), dtype=torch.long, device=device)
    autocast = torch.is_autocast_enabled(device.type)
    matrix = head.detach().to(torch.get_autocast_dtype(device.type) if autocast else head.dtype)
    weights = _weights(guesses, matrix, teacher)
    judge: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] = partial(_by_autograd, row_loss)
    if row_loss is kl:
        judge = _compiled_kl() if compiled else _kl
    for rows, logits, wanted in _chunks(guesses, matrix, teacher):
        best[rows] = logits.argmax(-1)
        (losses, gradient), weight = judge(logits, wanted), weights[rows, None]
        total += (losses[:, None] * weight).sum()
        if learning:
            feature_gradient[rows] = (gradient @ matrix * weight).to(features.dtype)
        if head_gradient is not None:
            head_gradient += gradient.T @ (features.detach()[rows] * weight)
    return _KnownGradient.apply(total, features, feature_gradient, head, head_gradient), best


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, value: Tensor, x: Tensor, x_gradient: Tensor, w: Tensor, w_gradient: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(x_gradient, w_gradient)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        x_gradient, w_gradient = (g if g is None else g * outer[0] for g in ctx.saved_tensors)
        return None, x_gradient, None, w_gradient, None
