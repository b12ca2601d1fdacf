"""With `draft.copy_range`, give the first heads queries and keys that hold up in long prompts.

Their values and outputs come from `initialisation.py`. The draft's RoPE theta is so large that its
frequencies can take four jobs:

    the fastest quarter    reading heads match the new token's embedding
    the next one           turns half a radian within the range, and makes far keys fade
    the slower ones        hardly turn at all, and hold the fitted matcher
    the slowest            cancels the fading's score at distance 0

The fading is a soft window that needs nothing of an engine. Queries and keys both get a constant at
its frequency w, so a key at distance d scores `_FADING * (cos(w * d) - 1)`. That is about -2.4 at
the range, and -9 at twice the range.

Matching only the new token finds every earlier use of it. The target's states also tell what came
before, and what is likely to follow, so the matcher can prefer the use in a similar context. It
learns from every row of the example, prompts included.

Shapes: hidden size H, C channels in a query or key.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from specflow.drafts.eagle3.initialisation import (
    EMBEDDING,
    RANDOM_SCALE,
    STATE,
    match_gain,
    view_heads,
)
from specflow.drafts.fitting import (
    ExampleRows,
    copying_loss,
    fit_matcher,
    leading_half,
    random_mixes,
    ridge_regression,
    whitened_axes,
)
from specflow.drafts.nn.layers import Attention

# Scores of a match, before the softmax. It has to stand out among thousands of keys.
_READING_SCORE, _COPYING_SCORE = 16.0, 20.0
_FADING = 20.0
_VOTE_GAIN = 1.4  # on the copying heads' output, since a fitted matcher is right more often
_SAMPLE_TOKENS = 8192
_STRETCH = 1536  # rows that attend to each other in one step
_MATCH_SCORE = 16.0  # of equal tokens, before the fit
_STATE_AXES = 256  # of each of the target's layers
_CLOSED_FORM_ROWS = 32768  # for the axes and the regression


class Matcher(NamedTuple):
    """Linear maps onto C channels. A query or key is the sum of its two parts."""

    query_from_token: Tensor  # [C, H]
    query_from_state: Tensor  # [C, layers * H]
    key_from_token: Tensor
    key_from_state: Tensor


def fitted_matcher(
    rows: ExampleRows, embedding: Tensor, token_axes: Tensor, channels: int
) -> Matcher:
    """Fit a matcher whose channels start with unit variance.

    `embedding` is the whole normalised table, and `token_axes` are its whitened axes.
    """
    hidden_size, sample = embedding.shape[1], slice(_CLOSED_FORM_ROWS)
    tokens = embedding @ token_axes.T
    by_layer = rows.states[sample].split(hidden_size, dim=1)
    state_axes = torch.block_diag(*(whitened_axes(layer)[:_STATE_AXES] for layer in by_layer))
    states = rows.states @ state_axes.T

    # 1. Start by matching the new token with the state's token, which a regression recovers from
    # the earliest of the target's layers.
    gain = (_MATCH_SCORE / channels) ** 0.5
    code = random_mixes(leading_half(torch.eye(len(token_axes))), channels) * gain
    code_from_layer = ridge_regression(by_layer[0], tokens[rows.tokens[sample]] @ code.T)
    first_keys = rows.states[:, :hidden_size] @ code_from_layer.T

    # 2. Refine that, on the whitened axes.
    fitted = Matcher(
        query_from_token=code,
        query_from_state=torch.zeros(channels, len(state_axes)),
        key_from_token=torch.zeros_like(code),
        key_from_state=torch.zeros(channels, len(state_axes)),
    )

    def loss(stretch: slice) -> Tensor:
        new_tokens, state = rows.next_tokens[stretch], states[stretch]
        token, indices = tokens[new_tokens], torch.arange(len(state))
        queries = token @ fitted.query_from_token.T + state @ fitted.query_from_state.T
        keys = token @ fitted.key_from_token.T + state @ fitted.key_from_state.T
        scores = queries @ (first_keys[stretch] + keys).T
        is_next_row = indices[:, None] + 1 == indices
        has_same_token = new_tokens[:, None] == rows.tokens[stretch]
        is_right = has_same_token & (rows.true_guesses[stretch, None] == new_tokens) & ~is_next_row
        can_copy = is_right.any(1)
        total = copying_loss(scores[can_copy], is_right[can_copy], is_next_row[can_copy])
        return total / max(int(can_copy.sum()), 1)

    fit_matcher(fitted, loss, len(states), _STRETCH, passes=5, learning_rate=2e-3)

    # 3. Fold the axes in.
    key_from_state = fitted.key_from_state @ state_axes
    key_from_state[:, :hidden_size] += code_from_layer
    return Matcher(
        query_from_token=fitted.query_from_token @ token_axes / gain,
        query_from_state=fitted.query_from_state @ state_axes / gain,
        key_from_token=fitted.key_from_token @ token_axes / gain,
        key_from_state=key_from_state / gain,
    )


@torch.no_grad()
def fit_copying_heads(
    attention: Attention, fc: nn.Linear, rows: ExampleRows, embedding: Tensor, vocabulary: Tensor
) -> None:
    """Replace the first layer's queries and keys, and their input in `fc`."""
    hidden_size, head_dim = fc.out_features, attention.head_dim
    queries, keys, _, outputs, pairs, copying_query = view_heads(attention)
    frequencies = head_dim // 2
    fast = frequencies // 4
    fading_frequency = fast  # the first that is not among the fast ones
    slow = min(frequencies - fast - 2, hidden_size // 12)
    if not pairs or min(fast, slow) < 1:  # the attention is too small for all these jobs
        return
    matching, channels = slice(-1 - slow, -1), 2 * slow

    # 1. Fit the matcher, and a linear map that takes every token's embedding to about 1.
    embedding = rms_norm(embedding.float(), [hidden_size])
    sample = embedding[torch.cat([rows.tokens[:_SAMPLE_TOKENS], vocabulary[:_SAMPLE_TOKENS]])]
    token_axes = whitened_axes(sample)
    matcher = fitted_matcher(rows, embedding, token_axes, channels)
    to_one = ridge_regression(sample, torch.ones(len(sample), 1))[0]

    # 2. The attention sees the target's states only through `fc`. So the matcher's maps of those
    # states become the first rows of `fc`, and the heads pick out their channels.
    state_rms = fc(rows.states[:_SAMPLE_TOKENS]).square().mean().sqrt()
    state_parts = torch.cat([matcher.key_from_state, matcher.query_from_state])
    fc.weight[: 2 * channels] = state_parts * state_rms
    key_part, query_part = torch.eye(2 * channels, hidden_size).view(2, 2, slow, hidden_size)

    # 3. Set the heads, on top of small random weights.
    for projection, scale in (attention.q_proj, RANDOM_SCALE), (attention.k_proj, RANDOM_SCALE**2):
        projection.reset_parameters()
        projection.weight.mul_(scale)
    gain = match_gain(_COPYING_SCORE, channels, head_dim)
    keys[:, :, matching, STATE] += key_part * gain
    keys[:, :, matching, EMBEDDING] += matcher.key_from_token.view(2, slow, -1) * gain
    for reader, copier in pairs:
        copying = queries[copier, copying_query]
        copying[:, matching, EMBEDDING] = matcher.query_from_token.view(2, slow, -1) * gain
        copying[:, matching, STATE] += query_part * gain
        outputs[:, copier, copying_query] *= _VOTE_GAIN

        # A reading head looks for its own row: by the new token, and by that row's key.
        match = random_mixes(leading_half(token_axes), 2 * fast)
        match = match.view(2, fast, -1) * match_gain(_READING_SCORE, 2 * fast, head_dim)
        queries[reader, 0, :, :fast, EMBEDDING] = keys[reader, :, :fast, EMBEDDING] = match
        queries[reader, 0, :, matching, STATE] += key_part * gain * _READING_SCORE / _COPYING_SCORE

    # 4. Make far keys fade, in all heads.
    constant = to_one * match_gain(_FADING, 1, head_dim)
    for frequency, sign in (fading_frequency, 1), (-1, -1):
        keys[:, :, frequency] = queries[:, :, :, frequency] = 0
        keys[:, 0, frequency, EMBEDDING] = constant
        queries[:, :, 0, frequency, EMBEDDING] = sign * constant
