"""A draft with its teacher: a pack goes in, and a loss comes out. DDP and FSDP wrap this module."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from specflow.base.compiling import compile_for_any_rows
from specflow.base.transfers import to_device
from specflow.drafts.draft import Draft, adjusts_logits, has_extra_loss
from specflow.drafts.nn.layers import compile_layers
from specflow.runtime.cpu.linear import matmul
from specflow.states.packing import Pack
from specflow.target.anatomy import cap_logits
from specflow.target.head import TargetHead, normalise
from specflow.training.chunked import DraftHooks, head_and_loss
from specflow.training.losses import RowLoss

_BANNED_LOGIT = -1e4  # for tokens that a grammar forbids; -inf would make the losses NaN
_CHUNK_ROWS = 256  # whose probabilities `teacher_probs` holds at a time


class PassResult(NamedTuple):
    """The loss of one pack, and how each of its M guesses did.

    It is a tuple because FSDP has to find the loss in it, and does not look in other classes.
    """

    loss: Tensor  # summed over tokens
    tokens: Tensor  # how many are supervised
    token: Tensor  # [M], the index in the pack of each guessed token; on the CPU
    depth: Tensor  # [M], how many draft tokens come before the guess; on the CPU
    hit: Tensor  # [M], whether the guess is the true token
    counts: Tensor  # [M], false in a filler pack, and in documents whose states are not finite


class Distillation(nn.Module):
    """Trains a draft toward the target's distribution over the draft's vocabulary.

    The teacher is the target's final norm and head, applied to its stored last hidden states.
    """

    teacher_norm: Tensor
    teacher_head: Tensor
    teacher_bias: Tensor | None

    def __init__(
        self, draft: Draft, target: TargetHead, loss: RowLoss, temperature: float, bf16: bool
    ) -> None:
        super().__init__()
        self.draft = draft
        draft.share_embedding(target.embedding)
        head = target.head[draft.vocabulary.cpu()].to(torch.bfloat16 if bf16 else torch.float32)
        self.register_buffer("teacher_norm", target.norm * target.scale, persistent=False)
        self.register_buffer("teacher_head", head, persistent=False)
        bias = None if target.bias is None else target.bias[draft.vocabulary.cpu()] * target.scale
        self.register_buffer("teacher_bias", bias, persistent=False)
        self.eps, self.subtracts_mean = target.eps, target.subtracts_mean
        self.softcap = target.softcap
        self.row_loss = loss
        self.temperature = temperature
        self.compiled = False

    def compile_parts(self) -> None:
        """Compile the norms, activations and losses one by one.

        The CPU picks rows between these parts, so the whole pass cannot be one graph.
        """
        compile_layers(self.draft)
        self.compiled = True

    def forward(self, pack: Pack, depth: int | None = None) -> PassResult:
        device = pack.tokens.device
        # Lightning turns autocast's cache off. Without it, each of a draft's steps would cast the
        # weights again, and keep its own copy for the backward pass.
        mixed_precision = torch.is_autocast_enabled(device.type)
        with torch.autocast(device.type, enabled=mixed_precision, cache_enabled=True):
            guesses = self.draft(pack, depth)

        indices = to_device(guesses.token, device)
        true_tokens, is_usable = pack.tokens[indices], pack.usable[indices]
        guesses.weight = to_device(guesses.weight, device) * is_usable
        if pack.allowed is not None and pack.rule is not None:
            # Where the grammar allows nothing that the draft can say, there is nothing to learn.
            guesses.weight *= pack.allowed.any(-1)[pack.rule[indices]]

        hooks = None
        if adjusts_logits(self.draft) or has_extra_loss(self.draft):
            hooks = DraftHooks(
                self.draft,
                tokens=true_tokens,
                previous_tokens=pack.tokens[indices - 1],
                mixed_precision=mixed_precision,
            )
        loss, best_ids = head_and_loss(
            guesses,
            self.draft.lm_head.weight,
            teacher=partial(self._teacher, pack),
            row_loss=self.row_loss,
            compiled=self.compiled,
            hooks=hooks,
        )
        # A draft needs a hidden state and the token after it, so it cannot guess the first two.
        is_supervised = to_device(pack.mask & (pack.positions > 1), device) & pack.usable
        return PassResult(
            loss=loss,
            tokens=is_supervised.sum(),
            token=guesses.token,
            depth=guesses.depth,
            hit=self.draft.vocabulary[best_ids] == true_tokens,
            counts=is_usable,
        )

    def teacher_probs(self, pack: Pack) -> Tensor:
        """Return the target's probability [T] of each reply token, among the draft's tokens.

        It is on the CPU. It means nothing for other tokens, or for those outside the vocabulary.
        """
        probs = torch.ones(len(pack.mask))
        for positions in pack.mask.nonzero()[:, 0].split(_CHUNK_ROWS):
            indices = to_device(positions, pack.tokens.device)
            untempered = (self._teacher(pack, indices) * self.temperature).softmax(-1)
            draft_ids = self.draft.draft_ids(pack.tokens[indices]).clamp(min=0)
            probs[positions] = untempered.gather(1, draft_ids[:, None])[:, 0].cpu()
        return probs

    def _teacher(self, pack: Pack, indices: Tensor) -> Tensor:
        """Return the target's log-probabilities [n, D] for the tokens at these indices."""
        normed = normalise(pack.last[indices - 1], self.teacher_norm, self.eps, self.subtracts_mean)
        logits = matmul(normed.to(self.teacher_head.dtype), self.teacher_head.T)
        if self.teacher_bias is not None:
            logits = logits + self.teacher_bias
        allowed = None
        if pack.allowed is not None and pack.rule is not None:
            allowed = pack.allowed[pack.rule[indices]]
        to_log_probs = _teacher_log_probs
        if self.compiled:
            to_log_probs = compile_for_any_rows(to_log_probs, varying=1 if allowed is None else 2)
        return to_log_probs(logits, allowed, self.temperature, self.softcap)


def _teacher_log_probs(
    logits: Tensor, allowed: Tensor | None, temperature: float, softcap: float | None
) -> Tensor:
    logits = cap_logits(logits.float(), softcap) / temperature
    if allowed is not None:
        logits = logits.where(allowed, _BANNED_LOGIT)
    return logits.log_softmax(-1)
