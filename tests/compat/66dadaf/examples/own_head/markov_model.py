"""DFlash with a low-rank bias from the previous token, and a head that predicts acceptance.

DFlash's slots cannot see each other's guesses. The bias gives each guess the token before it.
"""

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

from specflow import DFlashDraft, ParameterGroup


class MarkovDraft(DFlashDraft):
    def __init__(self, shape, settings):
        super().__init__(shape, settings)
        self.previous_embedding = nn.Embedding(shape.vocab_size, shape.rank)
        self.to_bias = nn.Linear(shape.rank, shape.draft_vocab_size, bias=False)
        self.confidence = nn.Linear(shape.hidden_size + shape.rank, 1)
        nn.init.zeros_(self.to_bias.weight)  # so it starts as plain DFlash

    def adjust_logits(self, logits, features, previous_tokens):
        return logits + self.to_bias(self.previous_embedding(previous_tokens))

    def extra_loss(self, guesses):
        # The chance that the target accepts a token sampled from the draft.
        draft_probs = guesses.logits.detach().float().softmax(-1)
        acceptance = draft_probs.minimum(guesses.teacher_log_probs.exp()).sum(-1)
        inputs = torch.cat([guesses.features, self.previous_embedding(guesses.previous_tokens)], -1)
        predicted = self.confidence(inputs)[:, 0].float()
        losses = binary_cross_entropy_with_logits(predicted, acceptance, reduction="none")
        return self.settings.confidence_weight * losses

    def parameter_groups(self):
        # Muon suits hidden matrices, and not tables with a row for each token, or a single row.
        tables = [self.previous_embedding.weight, self.to_bias.weight]
        return [
            ParameterGroup(tables, optimizer="adamw", lr_scale=2.0, weight_decay=0.0),
            ParameterGroup(self.confidence.parameters(), optimizer="adamw"),
        ]
