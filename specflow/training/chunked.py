"""A loss summed over a pack, without ever holding all the logits."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from specflow.base.compiling import compile_for_any_rows
from specflow.base.transfers import to_device
from specflow.drafts.draft import Guesses
from specflow.training.losses import RowLoss, ce, kl

Teacher = Callable[[Tensor], Tensor]  # places in the pack -> log-probabilities
_CPU_LOGITS, _GPU_LOGITS = 1 << 20, 1 << 26  # in a chunk: about what fits a cache, or fills a GPU
_MIN_ROWS = 128  # with fewer, reading the head takes longer than multiplying by it


def _chunks(
    guesses: Guesses, head: Tensor, teacher: Teacher
) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """Some of the guesses: their rows, their logits, a teacher, and each one's row in that."""
    device = guesses.features.device
    # Guesses at one token share a chunk, so its teacher is computed once.
    order = guesses.token.argsort(stable=True)
    budget = _GPU_LOGITS if device.type == "cuda" else _CPU_LOGITS
    for chunk in order.split(max(budget // len(head), _MIN_ROWS)):
        places, teacher_rows = guesses.token[chunk].unique_consecutive(return_inverse=True)
        rows = to_device(chunk, device)
        logits = guesses.features.detach()[rows].to(head.dtype) @ head.T
        yield rows, logits, teacher(to_device(places, device)), to_device(teacher_rows, device)


def _row_losses(
    logits: Tensor, teacher: Tensor, teacher_rows: Tensor, row_loss: RowLoss
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and its likeliest id."""
    return row_loss(logits.float().log_softmax(-1), teacher[teacher_rows]), logits.argmax(-1)


def _kl_and_gradient(
    logits: Tensor, teacher: Tensor, teacher_rows: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The same for KL, with its gradient: the difference of the two distributions."""
    draft_log_probs, teacher_log_probs = logits.float().log_softmax(-1), teacher[teacher_rows]
    teacher_probs = teacher_log_probs.exp()
    losses = teacher_log_probs.sub_(draft_log_probs).mul_(teacher_probs).sum(-1)
    return losses, logits.argmax(-1), draft_log_probs.exp_().sub_(teacher_probs).to(logits.dtype)


class _ChunkLoss:
    """Everything between the product that makes a chunk's logits and those of its gradients."""

    def __init__(self, row_loss: RowLoss, compiled: bool) -> None:
        self.row_loss = row_loss
        self.row_losses, self.kl_and_gradient = _row_losses, _kl_and_gradient
        if compiled:
            self.row_losses = compile_for_any_rows(_row_losses, varying=3)
            self.kl_and_gradient = compile_for_any_rows(_kl_and_gradient, varying=3)

    def __call__(
        self, logits: Tensor, teacher: Tensor, teacher_rows: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's loss, its likeliest id, and the loss's gradient by the logits."""
        if self.row_loss is kl:
            return self.kl_and_gradient(logits, teacher, teacher_rows)
        with torch.enable_grad():
            losses, best = self.row_losses(
                logits.requires_grad_(), teacher, teacher_rows, self.row_loss
            )
            return losses.detach(), best, torch.autograd.grad(losses.sum(), logits)[0]


def _weights(guesses: Guesses, head: Tensor, teacher: Teacher, chunk_loss: _ChunkLoss) -> Tensor:
    weights = to_device(guesses.weight, head.device)
    if guesses.reweigh is None:
        return weights
    confidence = torch.empty(len(weights), device=head.device)
    for rows, logits, log_probs, teacher_rows in _chunks(guesses, head, teacher):
        confidence[rows] = (-chunk_loss.row_losses(logits, log_probs, teacher_rows, ce)[0]).exp()
    return weights * guesses.reweigh(confidence)


def head_and_loss(
    guesses: Guesses, head: Tensor, teacher: Teacher, row_loss: RowLoss, compiled: bool = False
) -> tuple[Tensor, Tensor]:
    """The weighted sum of the losses, and each guess's likeliest draft id.

    Each chunk's gradient is taken at once, so that its logits can be dropped.
    """
    features, device = guesses.features, guesses.features.device
    learning = torch.is_grad_enabled()
    feature_gradient = torch.zeros_like(features)
    head_gradient = None
    if learning and head.requires_grad:
        head_gradient = torch.zeros_like(head, dtype=torch.float32)
    total = torch.zeros((), device=device)
    best = torch.empty(len(features), dtype=torch.long, device=device)
    autocast = torch.is_autocast_enabled(device.type)
    matrix = head.detach().to(torch.get_autocast_dtype(device.type) if autocast else head.dtype)
    chunk_loss = _ChunkLoss(row_loss, compiled)
    with torch.autocast(device.type, enabled=False):  # the losses are to be in float32
        weights = _weights(guesses, matrix, teacher, chunk_loss)
        for rows, logits, log_probs, teacher_rows in _chunks(guesses, matrix, teacher):
            losses, best[rows], gradient = chunk_loss(logits, log_probs, teacher_rows)
            weight = weights[rows, None]
            total += (losses[:, None] * weight).sum()
            if learning:
                feature_gradient[rows] = (gradient @ matrix * weight).to(features.dtype)
            if head_gradient is not None:
                head_gradient += gradient.T @ (features.detach()[rows] * weight).to(matrix.dtype)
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
