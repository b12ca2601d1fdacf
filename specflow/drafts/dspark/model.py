"""The DSpark network: DFlash's layers, with a Markov head and a confidence head on top.

DFlash's slots cannot see each other's guesses, so a block's tokens need not fit together. The
Markov head adds a low-rank bias from the token before each guess, which costs one small product
for each step. The anchor's slot guesses too:

    position    0    1    2  |  3    4     5
    input       h0   h1   h2 |  x3   mask  mask
    previous                 |  x3   x4    x5
    guess                    |  x4   x5    x6
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from specflow.drafts.dflash.model import DFlashDraft
from specflow.drafts.draft import ParameterGroup, ScoredGuesses
from specflow.drafts.dspark.config import DSpark, DSparkArchitecture
from specflow.drafts.dspark.initialisation import bigram_factors
from specflow.drafts.nn.layers import look_up
from specflow.runtime.cpu.linear import Linear
from specflow.states.packing import Pack
from specflow.target.head import TargetHead

_TABLE_STD = 0.01


class MarkovHead(nn.Module):
    def __init__(self, shape: DSparkArchitecture) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(shape.vocab_size, shape.markov_rank)  # by the target's id
        self.markov_w2 = Linear(shape.markov_rank, shape.draft_vocab_size)
        nn.init.normal_(self.markov_w1.weight, std=_TABLE_STD)

    def embed(self, previous_tokens: Tensor) -> Tensor:
        return look_up(self.markov_w1.weight, previous_tokens)


class ConfidenceHead(nn.Module):
    """Gives the logit of the chance that a guess is accepted. Engines may cut a draft by it."""

    def __init__(self, shape: DSparkArchitecture) -> None:
        super().__init__()
        self.reads_previous = shape.confidence_head_with_markov
        self.proj = nn.Linear(shape.hidden_size + shape.markov_rank * self.reads_previous, 1)

    def forward(self, features: Tensor, previous: Tensor) -> Tensor:
        inputs = torch.cat([features, previous], dim=-1) if self.reads_previous else features
        return self.proj(inputs)[:, 0]


class DSparkDraft(DFlashDraft):
    settings: DSpark

    def __init__(self, shape: DSparkArchitecture, settings: DSpark) -> None:
        super().__init__(shape, settings)
        self.markov_head = MarkovHead(shape)
        self.confidence_head = ConfidenceHead(shape) if shape.enable_confidence_head else None

    @torch.no_grad()
    def initialise(self, target: TargetHead, vocabulary: Tensor, example: Pack) -> None:
        super().initialise(target, vocabulary, example)
        if self.settings.init_from_target:
            tables = self.markov_head.markov_w1.weight, self.markov_head.markov_w2.weight
            factors = bigram_factors(target, vocabulary, example, rank=tables[0].shape[1])
            for table, factor in zip(tables, factors, strict=True):
                table[:, : factor.shape[1]] = factor  # a narrow target fills only some columns

    @torch.no_grad()
    def change_vocabulary(self, vocabulary: Tensor, target: TargetHead) -> None:
        previous_ids, to_bias = self.draft_ids(vocabulary), self.markov_head.markov_w2.weight
        to_bias.copy_(to_bias[previous_ids].where(previous_ids[:, None] >= 0, 0))
        super().change_vocabulary(vocabulary, target)

    def adjust_logits(self, logits: Tensor, features: Tensor, previous_tokens: Tensor) -> Tensor:
        return logits + self.markov_head.markov_w2(self.markov_head.embed(previous_tokens))

    def extra_loss(self, guesses: ScoredGuesses) -> Tensor | None:
        if self.confidence_head is None:
            return None
        # The chance that the target accepts a token that is sampled from the draft.
        draft_probs = guesses.logits.detach().float().softmax(-1)
        acceptance = draft_probs.minimum(guesses.teacher_log_probs.exp()).sum(-1)
        previous = self.markov_head.embed(guesses.previous_tokens)
        predicted = self.confidence_head(guesses.features, previous).float()
        losses = binary_cross_entropy_with_logits(predicted, acceptance, reduction="none")
        return self.settings.confidence_weight * losses

    def parameter_groups(self) -> list[ParameterGroup]:
        """Muon suits hidden matrices, and neither tables with a row for each token nor one row."""
        tables, rate = self.markov_head.parameters(), self.settings.markov_lr_scale
        groups = [ParameterGroup(tables, optimizer="adamw", lr_scale=rate, weight_decay=0.0)]
        if self.confidence_head is not None:
            groups.append(ParameterGroup(self.confidence_head.parameters(), optimizer="adamw"))
        return super().parameter_groups() + groups
