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
"""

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
from specflow.drafts.eagle3.matcher import ExampleRows, fit_matcher
from specflow.drafts.nn.layers import Attention
from specflow.drafts.nn.linear_algebra import (
    leading_half,
    random_mixes,
    ridge_regression,
    whitened_axes,
)

# Scores of a match, before the softmax. It has to stand out among thousands of keys.
_READING_SCORE, _COPYING_SCORE = 16.0, 20.0
_FADING = 20.0
_VOTE_GAIN = 1.4  # on the copying heads' output, since a fitted matcher is right more often
_SAMPLE_TOKENS = 8192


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
    sample = embedding[torch.cat([rows.state_tokens[:_SAMPLE_TOKENS], vocabulary[:_SAMPLE_TOKENS]])]
    token_axes = whitened_axes(sample)
    matcher = fit_matcher(rows, embedding, token_axes, channels)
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
