"""A draft with its teacher: a pack goes in, a loss comes out. This is what ranks replicate."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from specflow.base.compiling import compile_for_any_rows
from specflow.base.transfers import to_device
from specflow.drafts.draft import Draft
from specflow.drafts.nn.layers import compile_layers
from specflow.states.packing import Pack
from specflow.target.head import TargetHead
from specflow.training.chunked import head_and_loss
from specflow.training.losses import RowLoss

_BANNED = -1e4  # a logit; -inf would make the losses NaN


class PassResult(NamedTuple):
    """A tuple, because FSDP has to find the loss in it, and does not look in other classes."""

    loss: Tensor  # summed over tokens
    tokens: Tensor  # how many are supervised
    token: Tensor  # [M], the place of each guessed token; on the CPU
    depth: Tensor  # [M], on the CPU
    hit: Tensor  # [M], whether the guess is the token that stands there
    counts: Tensor  # [M], false in a filler, and in documents whose states are not finite


def _teacher_log_probs(
    logits: Tensor, allowed: Tensor | None, temperature: float, softcap: float | None
) -> Tensor:
    logits = logits.float()
    if softcap:
        logits = torch.tanh(logits / softcap) * softcap
    logits = logits / temperature
    return (logits if allowed is None else logits.where(allowed, _BANNED)).log_softmax(-1)


class Distillation(nn.Module):
    teacher_norm: Tensor
    teacher_head: Tensor

    def __init__(
        self, draft: Draft, target: TargetHead, loss: RowLoss, temperature: float, bf16: bool
    ) -> None:
        super().__init__()
        self.draft = draft
        draft.share_embedding(target.embedding)
        head = target.head[draft.vocabulary.cpu()].to(torch.bfloat16 if bf16 else torch.float32)
        self.register_buffer("teacher_norm", target.norm, persistent=False)
        self.register_buffer("teacher_head", head, persistent=False)
        self.eps, self.softcap = target.config.rms_norm_eps, target.softcap
        self.row_loss, self.temperature = loss, temperature
        self.compiled = False

    def compile_parts(self) -> None:
        """Which rows go on is decided on the CPU between these parts, so there is no one graph."""
        compile_layers(self.draft)
        self.compiled = True

    def forward(self, pack: Pack, depth: int | None = None) -> PassResult:
        device = pack.tokens.device
        # Lightning turns autocast's cache off. Without it, each of a draft's steps would cast the
        # weights again, and keep its own copy for the backward pass.
        mixed_precision = torch.is_autocast_enabled(device.type)
        with torch.autocast(device.type, enabled=mixed_precision, cache_enabled=True):
            guesses = self.draft(pack, depth)
        guessed = to_device(guesses.token, device)
        counts = pack.usable[guessed]
        guesses.weight = to_device(guesses.weight, device) * counts
        if pack.allowed is not None and pack.rule is not None:
            # Where the grammar allows nothing that the draft can say, there is nothing to learn.
            guesses.weight *= pack.allowed.any(-1)[pack.rule[guessed]]
        loss, best = head_and_loss(
            guesses,
            self.draft.lm_head.weight,
            teacher=lambda places: self._teacher(pack, places),
            row_loss=self.row_loss,
            compiled=self.compiled,
        )
        hit = self.draft.vocabulary[best] == pack.tokens[guessed]
        tokens = (to_device(pack.mask & (pack.positions > 1), device) & pack.usable).sum()
        return PassResult(loss, tokens, guesses.token, guesses.depth, hit, counts)

    def _teacher(self, pack: Pack, places: Tensor) -> Tensor:
        """The target's log-probabilities over the draft's vocabulary, for the tokens there."""
        norm, head = self.teacher_norm, self.teacher_head
        normed = rms_norm(pack.last[places - 1].float(), norm.shape, norm, self.eps)
        allowed = None
        if pack.allowed is not None and pack.rule is not None:
            allowed = pack.allowed[pack.rule[places]]
        log_probs = _teacher_log_probs
        if self.compiled:
            log_probs = compile_for_any_rows(log_probs, varying=1 if allowed is None else 2)
        return log_probs(normed.to(head.dtype) @ head.T, allowed, self.temperature, self.softcap)
