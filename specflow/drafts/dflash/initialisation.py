"""Compute first weights for a block draft's first layer from the target's embedding and states.

A mask slot knows only what it attends to, and what it needs most lies just before it: the anchor,
and the last rows of the context. From random weights, a short run hardly finds them. So each head
starts out attending a fixed distance back. There it reads a code of the anchor's token, a summary
of the target's states, or nothing from a mask. With the anchor at position a:

    heads at distance     0         1          2          3
    guess 0 reads         anchor    row a-1    row a-2    row a-3
    guess 1 reads         -         anchor     row a-1    row a-2
    guess 2 reads         -         -          anchor     row a-1

That takes a query and a key that are the same at every row, so that only RoPE tells rows apart. The
projections have no bias, but a direction in which all their inputs agree serves as one. Embeddings
have such a direction in their mean, and the context is given the same.

Shapes: N rows, hidden size H, W = layers * H, S axes of the states, C channels in a code.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from specflow.drafts.fitting import (
    ExampleRows,
    leading_whitened_axes,
    nearest_rotation,
    ridge_regression,
    whitened_axes,
    without_direction,
)
from specflow.drafts.nn.layers import Attention

DISTANCES = 4  # the heads cycle through this many
GUESS_WEIGHTS = (1.0, 0.8, 0.6)  # of the first guesses, for which the weights are fitted
OUTPUT_RMS = 1.5  # of the heads; with less, training soon drowns them out
_SPARE_RMS = 0.6  # of what the context holds beside the summaries and the mean
_MEAN_RMS = 0.6  # of the embeddings' mean in the context
_TOKEN_SHARE = 0.3  # of a summary, which so resembles the code of its row's token
_STATE_AXES = 768
_SAMPLE_ROWS = 32768  # for the closed-form fits
_MAX_CHANNELS = 4096  # in a regression, whose time grows with their cube
_QUERY_GAIN = 5.0  # on the norm of the queries, which caps a score at this times sqrt(head_dim)
_RANDOM_SCALE = 0.1  # on the random weights of queries and keys, beside those that are set


def sample_rows(rows: ExampleRows) -> Tensor:
    """Return the indices of evenly spread rows, each with a few rows on both sides."""
    indices = torch.arange(DISTANCES, len(rows.tokens) - DISTANCES)
    return indices[:: len(indices) // _SAMPLE_ROWS + 1]


@dataclass
class Codes:
    """What the first layer's heads read from a row, and what they make of it."""

    token_axes: Tensor  # [C, H], from a normalised embedding to its code
    state_axes: Tensor  # [S, W], which whiten the states
    summary: Tensor  # [C, S], from whitened states to their summary
    spare_axes: Tensor  # [H - C - 1, H], the context's directions that the heads do not read
    mean_direction: Tensor  # [H], of the embeddings
    head_channels: Tensor  # [heads, D], the channels of a code that each head carries
    output: Tensor  # [H, heads * D], the heads' output projection

    def read(self, token_codes: Tensor, summaries: Tensor, anchors: Tensor, guess: int) -> Tensor:
        """Return the heads' outputs [anchors, heads * D] for a guess, from all rows' codes."""
        by_distance = [torch.zeros_like(token_codes[anchors])] * guess + [token_codes[anchors]]
        by_distance += [summaries[anchors - back] for back in range(1, DISTANCES - guess)]
        distances = torch.arange(len(self.head_channels))[:, None] % DISTANCES
        columns = distances * len(self.token_axes) + self.head_channels
        return torch.cat(by_distance, dim=1).index_select(1, columns.flatten())


def choose_codes(
    attention: Attention,
    rows: ExampleRows,
    head_inputs: Tensor,
    embedding: Tensor,
    common_tokens: Tensor,
    mask: int,
) -> Codes:
    """Choose codes that tell tokens and states apart. `embedding` is the normalised table."""
    hidden_size, sample = embedding.shape[1], sample_rows(rows)
    heads = attention.q_proj.out_features // attention.head_dim
    value_size = attention.v_proj.out_features

    # 1. Give tokens a code, in which the mask token is zero.
    common = embedding[common_tokens]
    without_mask = without_direction(common, embedding[mask])
    token_axes = whitened_axes(without_mask)[: min(value_size, hidden_size // 3)]
    code_size, mean_direction = len(token_axes), normalize(common.mean(0), dim=0)
    basis, _ = torch.linalg.qr(torch.cat([token_axes, mean_direction[None]]).T, mode="complete")

    # 2. Summarise a row by its states' leading axes, turned to agree with its token's code.
    state_axes = leading_whitened_axes(rows.states[sample], max(_STATE_AXES, code_size))
    states, token_codes = rows.states @ state_axes.T, embedding[rows.tokens] @ token_axes.T
    to_token = token_codes[sample].T @ states[sample] / len(sample)
    leading = nearest_rotation(to_token[:, :code_size])
    summary = pad(leading, (0, len(state_axes) - leading.shape[1])).lerp(to_token, _TOKEN_SHARE)

    # 3. Turn the heads' outputs toward the target's own prediction, which loses none of them.
    channels = torch.arange(value_size).view(-1, attention.head_dim) % code_size
    codes = Codes(
        token_axes=token_axes,
        state_axes=state_axes,
        summary=summary,
        spare_axes=basis.T[code_size + 1 :],
        mean_direction=mean_direction,
        head_channels=channels.repeat_interleave(heads // len(channels), dim=0),
        output=torch.zeros_like(attention.o_proj.weight),
    )
    summaries, predictions = states @ summary.T, head_inputs - head_inputs.mean(0)
    for guess, weight in enumerate(GUESS_WEIGHTS):
        outputs = codes.read(token_codes, summaries, sample, guess)
        codes.output += weight**2 * predictions[sample + guess].T @ outputs
    codes.output = nearest_rotation(codes.output)
    return codes


def set_context(fc: nn.Linear, codes: Codes, rows: ExampleRows, extra_channels: Tensor) -> Tensor:
    """Have `fc` give the summaries, the embeddings' mean, and these [n, W] on the first spare axes.

    Its other spare axes stay random. Returns the axes [n, H] that give the extra channels back.
    """
    states = rows.states[sample_rows(rows)]
    to_one = regression_on_first_channels(states, torch.ones(len(states), 1))[0]
    random_channels = fc.weight[len(extra_channels) : len(codes.spare_axes)].clone()
    random_channels -= (random_channels @ rows.states.mean(0))[:, None] * to_one
    random_channels *= 0.5 / rms(states @ random_channels.T)

    weight = torch.linalg.pinv(codes.token_axes) @ codes.summary @ codes.state_axes
    weight += _SPARE_RMS * codes.spare_axes.T @ torch.cat([extra_channels, random_channels])
    weight += _MEAN_RMS * len(weight) ** 0.5 * codes.mean_direction[:, None] * to_one
    context_rms = rms(states @ weight.T)
    fc.weight.copy_(weight / context_rms)
    return codes.spare_axes[: len(extra_channels)] * context_rms / _SPARE_RMS


def set_reading_heads(attention: Attention, codes: Codes, inputs: Tensor, nearest: int) -> None:
    """Have the first head read `nearest` rows back, the next one row further, and so on.

    `inputs` [n, H] are typical of what the attention gets: the context, tokens and masks.
    """
    head_dim, hidden_size = attention.head_dim, inputs.shape[1]
    groups = attention.q_proj.out_features // attention.k_proj.out_features
    attention.v_proj.weight.copy_(codes.token_axes[codes.head_channels[::groups].flatten()])
    attention.o_proj.weight.copy_(codes.output * OUTPUT_RMS)

    # The key is a constant at RoPE's fastest frequencies. Each query is that key, rotated back.
    fast = max(head_dim // 8, 1)
    to_one = regression_on_first_channels(inputs, torch.ones(len(inputs), 1))[0]
    constant = to_one * (head_dim / fast) ** 0.5
    # A channel is one of the two members of RoPE's pair, at a frequency.
    keys = attention.k_proj.weight.view(-1, 2, head_dim // 2, hidden_size)
    queries = attention.q_proj.weight.view(-1, 2, head_dim // 2, hidden_size)
    keys *= _RANDOM_SCALE
    queries *= _RANDOM_SCALE
    keys[:, 0, :fast] += constant
    for head, query in enumerate(queries):
        angles = -(nearest + head % DISTANCES) * attention.rotate.frequencies[:fast, None]
        query[0, :fast] += angles.cos() * constant
        query[1, :fast] += angles.sin() * constant
    attention.get_parameter("q_norm.weight").fill_(_QUERY_GAIN)


def regression_on_first_channels(x: Tensor, y: Tensor) -> Tensor:
    """`ridge_regression`, with zero weights for the channels of `x` past a limit."""
    weight = ridge_regression(x[:, :_MAX_CHANNELS], y)
    return pad(weight, (0, x.shape[1] - weight.shape[1]))


def rms(x: Tensor) -> float:
    return max(float(x.square().mean().sqrt()), 1e-6)
