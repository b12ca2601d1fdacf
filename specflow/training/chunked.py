"""Apply the draft's head and the loss to a pack's guesses, without ever holding all the logits.

For 24,000 guesses over 32,000 tokens, the logits alone take 3 GB in float32, and plain autograd
keeps several tensors of that size until the backward pass. So the guesses go through in chunks,
and each chunk's gradients are taken during the forward pass:

    features [n, H] --@ head.T--> logits [n, D] --loss, with the teacher--> losses [n]
                                                                               |
    the features' gradient [n, H] <--@ head-- the logits' gradient [n, D] <----+
    the head's gradient [D, H]   <--@ features--'

Nothing of size [n, D] outlives its chunk. `_KnownGradients` then hands the summed gradients to
autograd, which takes them on through the draft's layers, and to DDP or FSDP, as usual.

A draft's `adjust_logits` and `extra_loss` sit between the logits and the losses. `DraftHooks` runs
them under autograd, in a small graph that also lasts for one chunk.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specflow.base.compiling import compile_for_any_rows
from specflow.base.transfers import to_device
from specflow.drafts.draft import Draft, Guesses, ScoredGuesses, has_extra_loss
from specflow.runtime.cpu.linear import matmul
from specflow.training.losses import RowLoss, ce, kl

# Maps indices of tokens in the pack to the target's log-probabilities [tokens, D] for them.
Teacher = Callable[[Tensor], Tensor]

# The logits in a chunk: about what fits a CPU's last cache, or fills a GPU.
_CPU_LOGITS, _GPU_LOGITS = 1 << 22, 1 << 26
_MIN_ROWS = 128  # with fewer, reading the head takes longer than multiplying by it


def head_and_loss(
    guesses: Guesses,
    head: Tensor,
    teacher: Teacher,
    row_loss: RowLoss,
    compiled: bool = False,
    hooks: "DraftHooks | None" = None,
) -> tuple[Tensor, Tensor]:
    """Return the weighted sum of the guesses' losses, and each guess's likeliest draft id [M]."""
    device = guesses.features.device
    mixed_precision = torch.is_autocast_enabled(device.type)
    dtype = torch.get_autocast_dtype(device.type) if mixed_precision else head.dtype
    cast_head = head.detach().to(dtype)
    chunk_loss = _ChunkLoss(row_loss, compiled)
    gradients = _Gradients(guesses.features, head, cast_head)
    total = torch.zeros((), device=device)
    best_ids = torch.empty(len(guesses.features), dtype=torch.long, device=device)

    with torch.autocast(device.type, enabled=False):  # the losses are to be in float32
        weights = to_device(guesses.weight, device)
        if guesses.reweigh is not None:
            confidences = _confidences(guesses, cast_head, teacher, chunk_loss, hooks)
            weights = weights * guesses.reweigh(confidences)
        for chunk in _chunks(guesses, cast_head, teacher):
            chunk_weights = weights[chunk.rows, None]
            if hooks is None:
                losses, best, logit_gradient = chunk_loss(chunk.logits, chunk)
                gradients.add_through_head(chunk, logit_gradient, chunk_weights)
            else:
                losses, best = hooks.losses(chunk, chunk_weights, chunk_loss, gradients)
            total += (losses[:, None] * chunk_weights).sum()
            best_ids[chunk.rows] = best
    return gradients.attach_to(total), best_ids


class _Chunk(NamedTuple):
    """Some of a pack's guesses, detached from the draft's graph."""

    rows: Tensor  # [n], their indices among all the guesses
    features: Tensor  # [n, H]
    logits: Tensor  # [n, D]
    teacher: Tensor  # [distinct tokens, D], log-probabilities
    teacher_rows: Tensor  # [n], each guess's row in `teacher`


def _chunks(guesses: Guesses, head: Tensor, teacher: Teacher) -> Iterator[_Chunk]:
    device = guesses.features.device
    max_logits = _GPU_LOGITS if device.type == "cuda" else _CPU_LOGITS
    chunk_size = max(max_logits // len(head), _MIN_ROWS)
    # Guesses at one token share a chunk, so its teacher is computed once.
    for cpu_rows in guesses.token.argsort(stable=True).split(chunk_size):
        indices, teacher_rows = guesses.token[cpu_rows].unique_consecutive(return_inverse=True)
        rows = to_device(cpu_rows, device)
        features = guesses.features.detach()[rows]
        yield _Chunk(
            rows=rows,
            features=features,
            logits=matmul(features.to(head.dtype), head.T),
            teacher=teacher(to_device(indices, device)),
            teacher_rows=to_device(teacher_rows, device),
        )


def _row_losses(
    logits: Tensor, teacher: Tensor, teacher_rows: Tensor, row_loss: RowLoss
) -> tuple[Tensor, Tensor]:
    """Return each row's loss, and its likeliest id."""
    return row_loss(logits.float().log_softmax(-1), teacher[teacher_rows]), logits.argmax(-1)


def _kl_and_gradient(
    logits: Tensor, teacher: Tensor, teacher_rows: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """`_row_losses` for KL, with its gradient: the difference of the two distributions."""
    distinct_probs = teacher.exp()  # once for each token, however many guesses predict it
    teacher_entropy = -(distinct_probs * teacher).sum(-1)[teacher_rows]
    teacher_probs = distinct_probs.index_select(0, teacher_rows)
    draft_log_probs = logits.float().log_softmax(-1)
    losses = -(teacher_probs * draft_log_probs).sum(-1) - teacher_entropy
    gradient = draft_log_probs.exp_().sub_(teacher_probs)
    return losses, logits.argmax(-1), gradient.to(logits.dtype)


class _ChunkLoss:
    """`train.loss` on one chunk's logits: the element-wise work, which compiling fuses."""

    def __init__(self, row_loss: RowLoss, compiled: bool) -> None:
        self.row_loss = row_loss
        self.row_losses, self.kl_and_gradient = _row_losses, _kl_and_gradient
        if compiled:
            self.row_losses = compile_for_any_rows(_row_losses, varying=3)
            self.kl_and_gradient = compile_for_any_rows(_kl_and_gradient, varying=3)

    def __call__(self, logits: Tensor, chunk: _Chunk) -> tuple[Tensor, Tensor, Tensor]:
        """Return each row's loss, its likeliest id, and the loss's gradient by the logits."""
        if self.row_loss is kl:
            return self.kl_and_gradient(logits, chunk.teacher, chunk.teacher_rows)
        with torch.enable_grad():
            logits.requires_grad_()
            losses, best = self.row_losses(logits, chunk.teacher, chunk.teacher_rows, self.row_loss)
            (gradient,) = torch.autograd.grad(losses.sum(), logits)
        return losses.detach(), best, gradient


def _confidences(
    guesses: Guesses,
    head: Tensor,
    teacher: Teacher,
    chunk_loss: _ChunkLoss,
    hooks: "DraftHooks | None",
) -> Tensor:
    """Return the probability [M] that each guess gives its teacher's likeliest token."""
    confidences = torch.empty(len(guesses.features), device=head.device)
    for chunk in _chunks(guesses, head, teacher):
        logits = chunk.logits
        if hooks is not None and hooks.draft.distils_adjusted_logits:
            with torch.no_grad():
                logits = hooks.adjusted_logits(chunk)
        elif hooks is not None:
            logits = hooks.draft.cap_logits(logits)
        cross_entropy, _ = chunk_loss.row_losses(logits, chunk.teacher, chunk.teacher_rows, ce)
        confidences[chunk.rows] = (-cross_entropy).exp()
    return confidences


class _Gradients:
    """The gradients of the total loss, which are summed chunk by chunk."""

    def __init__(self, features: Tensor, head: Tensor, cast_head: Tensor) -> None:
        self.features, self.head, self.cast_head = features, head, cast_head
        self.needed = torch.is_grad_enabled()
        self.of_features = torch.zeros_like(features)
        self.of_parameters: dict[Tensor, Tensor] = {}  # in float32

    def add_through_head(
        self, chunk: _Chunk, logit_gradient: Tensor, weights: Tensor | float = 1.0
    ) -> None:
        """Take a gradient by a chunk's logits back to its features and to the head.

        The weights [n, 1] go on the narrow side of each product, which saves a pass over [n, D].
        """
        if not self.needed:
            return
        feature_gradient = matmul(logit_gradient, self.cast_head) * weights
        self.of_features[chunk.rows] = feature_gradient.to(self.features.dtype)
        if self.head.requires_grad:
            weighted_features = (chunk.features * weights).to(self.cast_head.dtype)
            self.add(self.head, matmul(logit_gradient.T, weighted_features))

    def add(self, parameter: Tensor, gradient: Tensor) -> None:
        if parameter not in self.of_parameters:
            self.of_parameters[parameter] = torch.zeros_like(parameter, dtype=torch.float32)
        total = self.of_parameters[parameter]
        if gradient.is_sparse:  # some rows of a table
            total.index_add_(0, gradient._indices()[0], gradient._values().float())
        else:
            total += gradient

    def attach_to(self, total: Tensor) -> Tensor:
        """Return `total` as a tensor whose backward pass delivers these gradients."""
        inputs = [self.features, *self.of_parameters]
        gradients = [self.of_features, *self.of_parameters.values()]
        return _KnownGradients.apply(total, gradients, *inputs)


class _KnownGradients(torch.autograd.Function):
    """Ties a value to its inputs in autograd's graph, given its gradient by each of them."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        (scale,) = output_gradients  # under gradient accumulation, 1 / the number of passes
        return None, None, *(gradient * scale for gradient in ctx.saved_tensors)


@dataclass
class DraftHooks:
    """Runs a draft's `adjust_logits` and `extra_loss` on the chunks of one pass."""

    draft: Draft
    tokens: Tensor  # [M], the target id that each guess should find
    previous_tokens: Tensor  # [M]
    mixed_precision: bool  # whether the draft's `forward` ran under autocast

    def adjusted_logits(self, chunk: _Chunk) -> Tensor:
        with self._autocast():
            previous_tokens = self.previous_tokens[chunk.rows]
            return self.draft.adjust_logits(chunk.logits, chunk.features, previous_tokens)

    def losses(
        self, chunk: _Chunk, weights: Tensor, chunk_loss: _ChunkLoss, gradients: _Gradients
    ) -> tuple[Tensor, Tensor]:
        """Return a chunk's losses and likeliest ids, and add its share to `gradients`."""
        chunk.logits.requires_grad_(gradients.needed)
        chunk.features.requires_grad_(gradients.needed)

        logits = self.adjusted_logits(chunk)
        is_adjusted = self.draft.distils_adjusted_logits
        distilled = logits if is_adjusted else self.draft.cap_logits(chunk.logits)
        losses, best, distilled_gradient = chunk_loss(distilled.detach(), chunk)
        if distilled is not logits:
            best = logits.argmax(-1)
        extra_losses = self._extra_losses(chunk, logits)
        if extra_losses is not None:
            losses = losses + extra_losses.detach()

        if gradients.needed:
            outputs, output_gradients = [distilled], [distilled_gradient.mul_(weights)]
            if extra_losses is not None and extra_losses.requires_grad:
                outputs.append(extra_losses)
                output_gradients.append(weights[:, 0])
            self._backward(chunk, outputs, output_gradients, gradients)
        return losses, best

    def _extra_losses(self, chunk: _Chunk, logits: Tensor) -> Tensor | None:
        if not has_extra_loss(self.draft):
            return None
        scored = ScoredGuesses(
            features=chunk.features,
            tokens=self.tokens[chunk.rows],
            previous_tokens=self.previous_tokens[chunk.rows],
            head_logits=chunk.logits,
            logits=logits,
            teacher_log_probs=chunk.teacher[chunk.teacher_rows],
        )
        with self._autocast():
            losses = self.draft.extra_loss(scored)
        if losses is not None and losses.shape != chunk.rows.shape:
            # A mean would broadcast, and make the loss depend on how the guesses fall into chunks.
            raise ValueError(
                f"{type(self.draft).__name__}.extra_loss has to return one loss for each guess: "
                f"shape {list(chunk.rows.shape)}, not {list(losses.shape)}."
            )
        return losses

    def _backward(
        self,
        chunk: _Chunk,
        outputs: list[Tensor],
        output_gradients: list[Tensor],
        gradients: _Gradients,
    ) -> None:
        # Unlike `backward`, `grad` leaves `.grad` alone, and sets off none of DDP's or FSDP's
        # hooks. They see each parameter's gradient once, in the pass's real backward.
        parameters = [weight for weight in self.draft.parameters() if weight.requires_grad]
        logit_gradient, feature_gradient, *parameter_gradients = torch.autograd.grad(
            outputs,
            inputs=[chunk.logits, chunk.features, *parameters],
            grad_outputs=output_gradients,
            allow_unused=True,
        )
        with torch.no_grad():
            if logit_gradient is not None:
                gradients.add_through_head(chunk, logit_gradient)
            if feature_gradient is not None:
                gradients.of_features[chunk.rows] += feature_gradient
            for parameter, gradient in zip(parameters, parameter_gradients, strict=True):
                if gradient is not None:
                    gradients.add(parameter, gradient)

    def _autocast(self) -> torch.autocast:
        # No cache: a weight that was cast under `no_grad` would be used again, without a gradient.
        device_type = self.tokens.device.type
        return torch.autocast(device_type, enabled=self.mixed_precision, cache_enabled=False)
