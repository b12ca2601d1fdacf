"""Compute first weights for EAGLE-3's attention from the target's embedding, head and states.

From random weights, a draft spends most of a short run finding two kinds of attention head. They
are set here instead:

- Reading heads. The new token reaches the layer only through attention, so these heads match its
  embedding with itself. They use the fast half of RoPE's channels, which favours the nearest match.
- Copying heads. Row t has token t in its state, and token t + 1 as its embedding. These heads match
  the new token with the rows' states, and so vote for what followed it before. They use the slow
  half, which hardly turns with distance.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot, rms_norm

from specflow.drafts.fitting import random_mixes, ridge_regression, whitened_axes
from specflow.drafts.nn.layers import Attention

_READING_SCORE, _COPYING_SCORE = 6.4, 6.0  # of a match, before the softmax
RANDOM_SCALE = 0.3  # on the random weights, beside those that are set
_OUTPUT_RMS = 0.85  # of each kind of head, as a share of the state's
EMBEDDING, STATE = 0, 1  # the two halves of the attention's input


class Heads(NamedTuple):
    """Views of an attention's weights, and which of its heads read and copy.

    A query or key channel is a member of RoPE's pair, at a frequency. A column is a channel in one
    half of the input.
    """

    queries: Tensor  # [kv heads, query heads of each, 2 members, frequencies, 2 halves, H]
    keys: Tensor  # [kv heads, 2 members, frequencies, 2 halves, H]
    values: Tensor  # [kv heads, D, 2 halves, H]
    outputs: Tensor  # [H, kv heads, query heads of each, D]
    pairs: list[tuple[int, int]]  # the kv heads of a reading and of a copying head
    copying_query: int  # which query head of its kv head copies; the first one reads


def view_heads(attention: Attention) -> Heads:
    head_dim, hidden_size = attention.head_dim, attention.o_proj.out_features
    kv_heads, frequencies = len(attention.k_proj.weight) // head_dim, head_dim // 2
    queries = attention.q_proj.weight.view(kv_heads, -1, 2, frequencies, 2, hidden_size)
    # A kv head serves both jobs, through its first two query heads. If it has only one, the kv
    # heads take turns.
    if queries.shape[1] > 1:
        pairs, copying_query = [(kv_head, kv_head) for kv_head in range(kv_heads)], 1
    else:
        pairs, copying_query = [(first, first + 1) for first in range(0, kv_heads - 1, 2)], 0
    return Heads(
        queries=queries,
        keys=attention.k_proj.weight.view(kv_heads, 2, frequencies, 2, hidden_size),
        values=attention.v_proj.weight.view(kv_heads, head_dim, 2, hidden_size),
        outputs=attention.o_proj.weight.view(hidden_size, kv_heads, -1, head_dim),
        pairs=pairs,
        copying_query=copying_query,
    )


def match_gain(score: float, channels: int, head_dim: int) -> float:
    """Return the factor, on queries and keys alike, that gives a match this attention score."""
    return float((score * head_dim**0.5 / channels) ** 0.5)


@torch.no_grad()
def initialise_attention(
    attention: Attention,
    fc: nn.Linear,
    fc_inputs: Tensor,  # [N, layers * H], what `fc` reads in some rows of the training data
    row_embeddings: Tensor,  # [N, H], of the tokens of those rows
    vocabulary_embeddings: Tensor,  # [draft vocabulary, H]
    head: Tensor,  # [draft vocabulary, H]
) -> None:
    """Set reading and copying heads in the first layer's `attention`, and their input in `fc`."""
    hidden_size, head_dim = fc.out_features, attention.head_dim
    kv_heads = len(attention.k_proj.weight) // head_dim
    frequencies = head_dim // 2  # RoPE turns a pair of channels at each, the fastest first
    fast = head_dim // 4
    slow = frequencies - fast

    # 1. Find the directions in which tokens differ.
    row_embeddings = rms_norm(row_embeddings.float(), [hidden_size])
    vocabulary_embeddings = rms_norm(vocabulary_embeddings.float(), [hidden_size])
    sample = torch.cat([row_embeddings[: len(vocabulary_embeddings)], vocabulary_embeddings])
    token_axes = whitened_axes(sample)
    state_rms = fc(fc_inputs).square().mean().sqrt()

    # 2. Have some channels of the state hold a code for the row's token, which the earliest of the
    # target's layers gives away.
    code_size = min(kv_heads * 2 * slow, max(hidden_size // 6, 1))
    token_code = random_mixes(token_axes, code_size)  # [code size, H], applied to an embedding
    code_from_state = ridge_regression(fc_inputs[:, :hidden_size], row_embeddings @ token_code.T)
    fc.weight[:code_size] = 0
    fc.weight[:code_size, :hidden_size] = code_from_state * state_rms

    # 3. Set each pair of a reading and a copying head.
    for projection in (attention.q_proj, attention.k_proj, attention.v_proj):
        projection.weight.mul_(RANDOM_SCALE)
    queries, keys, values, outputs, pairs, copying_query = view_heads(attention)
    if not pairs:  # a single head cannot do both jobs, and keeps its random weights
        return
    output_gain = _OUTPUT_RMS * state_rms * (len(pairs) * head_dim) ** -0.5

    for pair, (reader, copier) in enumerate(pairs):
        # Both carry the attended row's embedding, and each pair carries other axes of it.
        value_axes = token_axes[(torch.arange(head_dim) + pair * head_dim) % len(token_axes)]
        values[reader, :, EMBEDDING] = values[copier, :, EMBEDDING] = value_axes

        reading_gain = match_gain(_READING_SCORE, 2 * fast, head_dim)
        match = random_mixes(token_axes, 2 * fast).view(2, fast, hidden_size) * reading_gain
        queries[reader, 0, :, :fast, EMBEDDING] = keys[reader, :, :fast, EMBEDDING] = match
        outputs[:, reader, 0] = torch.randn(hidden_size, head_dim) * output_gain

        copying_gain = match_gain(_COPYING_SCORE, 2 * slow, head_dim)
        channels = (torch.arange(2 * slow).view(2, slow) + pair * 2 * slow) % code_size
        keys[copier, :, fast:] *= RANDOM_SCALE
        keys[copier, :, fast:, STATE] += one_hot(channels, hidden_size) * copying_gain
        queries[copier, copying_query, :, fast:, EMBEDDING] = token_code[channels] * copying_gain
        votes = _rotation_onto_head(vocabulary_embeddings @ value_axes.T, head.float())
        outputs[:, copier, copying_query] = votes * output_gain * hidden_size**0.5


def _rotation_onto_head(values: Tensor, head: Tensor) -> Tensor:
    """Return [H, head_dim]: the rotation that best turns each token's value into its head row."""
    covariance = ((head - head.mean(0)).T @ values).double()
    left, singular_values, right = torch.linalg.svd(covariance, full_matrices=False)
    is_significant = singular_values > 1e-4 * singular_values[0]
    return ((left * is_significant) @ right).float()
