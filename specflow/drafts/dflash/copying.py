"""With `draft.copy_range`, have some of the second layer's heads copy from the context.

After the first layer, a slot holds the anchor and the rows before it (see `initialisation.py`). A
copying head makes its query of those, finds the row of the context that followed similar text, and
votes for that row's token. A row's key has to tell what came before the row. The target's states
hold that only in part, so queries and keys are fitted on rows of the training data.

The match uses the slowest three quarters of RoPE's frequencies, which hardly turn within the range.

Shapes: as in `initialisation.py`, with K channels in a query or key.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import dropout, normalize

from specflow.drafts.dflash.initialisation import (
    DISTANCES,
    GUESS_WEIGHTS,
    OUTPUT_RMS,
    Codes,
    regression_on_first_channels,
    rms,
    sample_rows,
)
from specflow.drafts.fitting import ExampleRows, copying_loss, fit_matcher
from specflow.drafts.nn.layers import Attention

_STRETCH = 768  # rows that attend to each other in one step
_DROPOUT = 0.2  # on the states' axes; without it, the fit learns the example by heart
_FITTED_SCORE, _SCORE = 13.0, 20.0  # of a perfect match, before the softmax
_OWN_ROWS = 8  # from an anchor on, which hold the answer itself
_RANDOM_SCALE = 0.3  # on the random weights of queries and keys, beside those that are set
_VOTE_RMS = 1.5 * OUTPUT_RMS
_VOTE_RIDGE = 0.01


class Matcher(NamedTuple):
    query: Tensor  # [K, H], from the first layer's output
    key: Tensor  # [K, S], from a row's whitened states
    summary: Tensor  # [C, S], refined so that it holds what the queries need


def fitted_matcher(codes: Codes, rows: ExampleRows, embedding: Tensor, head_dim: int) -> Matcher:
    """Fit queries and keys for heads of this size. `embedding` is the normalised table."""
    channels = 2 * max(min(3 * head_dim // 8, embedding.shape[1] // 12), 1)
    states, sample = rows.states @ codes.state_axes.T, sample_rows(rows)
    token_codes = embedding[rows.tokens] @ codes.token_axes.T

    # 1. Start with the directions in which an anchor's token tells most about the guessed row.
    covariance = torch.zeros(codes.output.shape[1], len(codes.state_axes))
    for guess, weight in enumerate(GUESS_WEIGHTS):
        anchor_alone = codes.read(token_codes, torch.zeros_like(token_codes), sample, guess)
        covariance += weight * anchor_alone.T @ states[sample + guess + 1]
    left, strengths, right = torch.linalg.svd(codes.output @ covariance, full_matrices=False)
    strengths = strengths[:channels, None] / strengths[0].clamp(min=1e-12)
    query, key = left.T[:channels] * strengths, right[:channels] * strengths
    matcher = Matcher(query, key, codes.summary.clone())

    # 2. Refine that, by how much attention goes to rows with the right token and the one before it.
    def loss(stretch: slice) -> Tensor:
        tokens, noisy_states = rows.tokens[stretch], dropout(states[stretch], _DROPOUT)
        anchors = torch.arange(DISTANCES, len(tokens) - DISTANCES)
        past_anchor = torch.arange(len(tokens)) - anchors[:, None]
        is_hidden = (past_anchor >= 0) & (past_anchor < _OWN_ROWS)
        keys, summaries = normalize(noisy_states @ matcher.key.T), noisy_states @ matcher.summary.T
        query_from_heads = matcher.query @ codes.output

        total = torch.zeros(())
        for guess, weight in enumerate(GUESS_WEIGHTS):
            previous, answers = tokens[anchors + guess, None], tokens[anchors + guess + 1, None]
            is_right = (tokens.roll(1) == previous) & (tokens == answers) & ~is_hidden
            can_copy = is_right.any(1)
            outputs = codes.read(token_codes[stretch], summaries, anchors[can_copy], guess)
            scores = _FITTED_SCORE * normalize(outputs @ query_from_heads.T) @ keys.T
            total = total + weight * copying_loss(scores, is_right[can_copy], is_hidden[can_copy])
        return total / len(tokens)

    fit_matcher(matcher, loss, len(states), _STRETCH, passes=2.5, learning_rate=3e-3)
    return matcher


def context_channels(
    matcher: Matcher, codes: Codes, rows: ExampleRows, embedding: Tensor
) -> Tensor:
    """Return [C + K, W]: a row's token code and its key, which `fc` has to pass to the heads."""
    sample = sample_rows(rows)
    states, token_codes = rows.states[sample], embedding[rows.tokens[sample]] @ codes.token_axes.T
    key = matcher.key @ codes.state_axes
    return torch.cat([regression_on_first_channels(states, token_codes), key / rms(states @ key.T)])


def set_copying_heads(
    attention: Attention,
    matcher: Matcher,
    context_axes: Tensor,  # [C + K, H], which pick `context_channels` out of the context
    token_codes: Tensor,  # [draft vocabulary, C]
    head: Tensor,  # [draft vocabulary, H]
) -> None:
    """Have the first query head of some kv heads copy. Together they carry a token's code."""
    head_dim, code_size, hidden_size = attention.head_dim, token_codes.shape[1], head.shape[1]
    kv_heads = attention.k_proj.out_features // head_dim
    copiers, slow = math.ceil(code_size / head_dim), len(matcher.key) // 2
    channels = torch.arange(copiers * head_dim) % code_size

    # A channel is one of the two members of RoPE's pair, at a frequency.
    keys = attention.k_proj.weight.view(kv_heads, 2, -1, hidden_size)[:copiers]
    queries = attention.q_proj.weight.view(kv_heads, -1, *keys.shape[1:])[:copiers, 0]
    keys *= _RANDOM_SCALE
    queries *= _RANDOM_SCALE
    keys[:, :, -slow:] = context_axes[code_size:][: 2 * slow].view(2, slow, -1)
    unit_query = matcher.query / (rms(matcher.query) * hidden_size**0.5)
    queries[:, :, -slow:] = unit_query[: 2 * slow].view(2, slow, -1)
    attention.get_parameter("q_norm.weight").fill_(_SCORE / head_dim**0.5)

    attention.v_proj.weight[: len(channels)] = context_axes[channels]
    outputs = attention.o_proj.weight.view(hidden_size, kv_heads, -1, head_dim)
    outputs[:, :copiers, 0] = _votes(token_codes[:, channels], head).view(hidden_size, copiers, -1)


def _votes(values: Tensor, head: Tensor) -> Tensor:
    """Return the map [H, channels] that turns a token's value into a high logit for that token."""
    values, head = values - values.mean(0), head - head.mean(0)
    moments = head.T @ head
    moments.diagonal().add_(_VOTE_RIDGE * moments.diagonal().mean())
    votes = torch.linalg.solve(moments, head.T @ values)
    return votes * _VOTE_RMS / rms(values @ votes.T)
