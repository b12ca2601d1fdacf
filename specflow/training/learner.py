"""A draft with its teacher: a pack goes in, a loss comes out. This is what ranks replicate."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from specflow.data.packing import Pack
from specflow.devices import send
from specflow.drafts.draft import Draft
from specflow.drafts.layers import compile_layers
from specflow.target.head import TargetHead, final_logits
from specflow.training.chunked import head_and_loss
from specflow.training.losses import RowLoss

_BANNED = -1e4  # a logit; -inf would make the losses NaN


@dataclass
class Outcome:
    loss: Tensor  # summed over tokens
    tokens: int  # that are supervised
    token: Tensor  # [M], the place of each guessed token
    depth: Tensor  # [M]
    hit: Tensor  # [M], whether the guess is the token that stands there


class Learner(nn.Module):
    teacher_norm: Tensor
    teacher_head: Tensor

    def __init__(
        self, draft: Draft, target: TargetHead, loss: RowLoss, temperature: float, bf16: bool
    ) -> None:
        super().__init__()
        self.draft = draft
        draft.embedding = target.embedding
        head = target.head[draft.vocabulary].to(torch.bfloat16 if bf16 else torch.float32)
        self.register_buffer("teacher_norm", target.norm, persistent=False)
        self.register_buffer("teacher_head", head, persistent=False)
        self.eps, self.softcap = target.config.rms_norm_eps, target.softcap
        self.row_loss, self.temperature = loss, temperature
        self.compiled = False

    def compile_parts(self) -> None:
        """Which rows go on is decided on the CPU between these parts, so there is no one graph."""
        compile_layers(self.draft)
        self.compiled = True

    def forward(self, pack: Pack, depth: int | None = None) -> Outcome:
        def teacher(places: Tensor) -> Tensor:
            logits = final_logits(
                pack.last[places - 1], self.teacher_norm, self.teacher_head, self.eps, self.softcap
            )
            logits.div_(self.temperature)
            if pack.allowed is not None and pack.rule is not None:
                logits.masked_fill_(~pack.allowed[pack.rule[places]], _BANNED)
            return logits.log_softmax(-1)

        guesses = self.draft(pack, depth)
        guessed = send(guesses.token, pack.tokens.device)
        if pack.allowed is not None and pack.rule is not None:
            # Where the grammar allows nothing that the draft can say, there is nothing to learn.
            sayable = pack.allowed.any(-1)[pack.rule[guessed]]
            guesses.weight = send(guesses.weight, sayable.device) * sayable
        head = self.draft.lm_head.weight
        loss, best = head_and_loss(guesses, head, teacher, self.row_loss, self.compiled)
        hit = self.draft.vocabulary[best] == pack.tokens[guessed]
        real = bool(pack.indices)
        tokens = int((pack.mask & (pack.positions > 1)).sum()) * real
        return Outcome(loss * real, tokens, guesses.token, guesses.depth, hit)
