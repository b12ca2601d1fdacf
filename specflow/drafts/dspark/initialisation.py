"""Compute a Markov head that starts out with the target's own bigram statistics.

The target's logits are its head times its last state. So the mean of that state over the places
where a token stands gives the logits of what follows the token, already in factors of low rank.
A token that the example has seldom or never borrows from tokens with a similar embedding.
"""

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from specflow.drafts.fitting import ridge_regression
from specflow.states.packing import Pack
from specflow.target.head import TargetHead

_PRIOR_COUNT = 2.0  # a token's own mean state counts for half once it was seen this often
_STRENGTH = 0.4  # below 1, as the layers will come to predict much of the same


def bigram_factors(
    target: TargetHead, vocabulary: Tensor, example: Pack, rank: int
) -> tuple[Tensor, Tensor]:
    """Return [target's vocabulary, r] and [draft's vocabulary, r], with r at most `rank`."""
    positions = example.positions
    has_next = (positions > 0) & (positions.roll(-1) > 0)  # a first token's state is unusual
    tokens = example.tokens[has_next]
    states = target.head_input(example.last[has_next]) * target.scale
    states = states - states.mean(0)  # what follows every token alike is left to `lm_head`

    # 1. Keep the directions of the state in which the logits vary most.
    head = target.head[vocabulary].float()
    head = head - head.mean(0)
    strengths, axes = torch.linalg.eigh(head.T @ head / len(head))
    to_logit_scale = axes * strengths.clamp(min=1e-12).sqrt()
    scaled = states @ to_logit_scale
    _, directions = torch.linalg.eigh(scaled.T @ scaled)
    directions = directions.flip(1)[:, :rank]
    codes = scaled @ directions  # [N, r]
    to_bias = head @ (axes * strengths.clamp(min=1e-12).rsqrt()) @ directions

    # 2. Predict a token's code from its embedding, and correct that by the token's own mean.
    embeddings = rms_norm(target.embedding.float(), target.embedding.shape[1:])
    by_token = embeddings @ ridge_regression(embeddings[tokens], codes).T
    errors = torch.zeros_like(by_token).index_add_(0, tokens, codes - by_token[tokens])
    counts = torch.bincount(tokens, minlength=len(by_token))
    by_token += errors / (counts[:, None] + _PRIOR_COUNT)

    # 3. Give both factors the same size, so that one learning rate suits them.
    by_token *= _STRENGTH
    balance = (to_bias.std() / by_token[tokens].std().clamp(min=1e-6)).sqrt()
    return by_token * balance, to_bias / balance
