"""Fit the queries and keys with which a copying head finds the row to copy from.

Matching only the new token finds every earlier use of it. The target's states also tell what came
before, and what is likely to follow, so a fit can prefer the use in a similar context. It costs
little beside training, as it runs neither the draft's layer nor its head. And it learns from every
row of the example, prompts included.

Shapes: N rows, hidden size H, C channels in a query or key.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from specflow.drafts.nn.linear_algebra import (
    leading_half,
    random_mixes,
    ridge_regression,
    whitened_axes,
)

_PASSES = 5  # over the rows
_STRETCH = 1536  # rows that attend to each other in one step
_LEARNING_RATE = 2e-3
_MATCH_SCORE = 16.0  # of equal tokens, before the fit
_STATE_AXES = 256  # of each of the target's layers
_CLOSED_FORM_ROWS = 32768  # for the axes and the regression
_IMPOSSIBLE = -1e4


class ExampleRows(NamedTuple):
    """Consecutive rows of training data, as the first step of the draft sees them."""

    states: Tensor  # [N, layers * H], what `fc` reads
    state_tokens: Tensor  # [N], the token at which the target had that state
    new_tokens: Tensor  # [N], the next one, whose embedding the row reads
    true_guesses: Tensor  # [N], and the one after that


class Matcher(NamedTuple):
    """Linear maps onto C channels. A query or key is the sum of its two parts."""

    query_from_token: Tensor  # [C, H]
    query_from_state: Tensor  # [C, layers * H]
    key_from_token: Tensor
    key_from_state: Tensor


def fit_matcher(rows: ExampleRows, embedding: Tensor, token_axes: Tensor, channels: int) -> Matcher:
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
    code_from_layer = ridge_regression(by_layer[0], tokens[rows.state_tokens[sample]] @ code.T)
    first_keys = rows.states[:, :hidden_size] @ code_from_layer.T

    # 2. Refine that, on the whitened axes.
    fitted = Matcher(
        query_from_token=code,
        query_from_state=torch.zeros(channels, len(state_axes)),
        key_from_token=torch.zeros_like(code),
        key_from_state=torch.zeros(channels, len(state_axes)),
    )
    optimizer = torch.optim.Adam([weight.requires_grad_() for weight in fitted])
    steps = _PASSES * len(states) // _STRETCH
    for step in range(steps):
        start = int(torch.randint(max(len(states) - _STRETCH, 1), ()))
        stretch = slice(start, start + _STRETCH)
        token, state = tokens[rows.new_tokens[stretch]], states[stretch]
        with torch.enable_grad():
            queries = token @ fitted.query_from_token.T + state @ fitted.query_from_state.T
            keys = token @ fitted.key_from_token.T + state @ fitted.key_from_state.T
            scores = queries @ (first_keys[stretch] + keys).T
            _copying_loss(scores, ExampleRows(*(column[stretch] for column in rows))).backward()
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / steps)
        optimizer.step()
        optimizer.zero_grad()

    # 3. Fold the axes in.
    key_from_state = fitted.key_from_state.detach() @ state_axes
    key_from_state[:, :hidden_size] += code_from_layer
    return Matcher(
        query_from_token=fitted.query_from_token.detach() @ token_axes / gain,
        query_from_state=fitted.query_from_state.detach() @ state_axes / gain,
        key_from_token=fitted.key_from_token.detach() @ token_axes / gain,
        key_from_state=key_from_state / gain,
    )


def _copying_loss(scores: Tensor, rows: ExampleRows) -> Tensor:
    """Return minus the log of the attention that goes to rows which would copy the right token.

    Rows attend in both directions, which doubles the examples. Only the very next row is hidden,
    since it holds the answer itself.
    """
    count = len(scores)
    is_next_row = torch.arange(count)[:, None] + 1 == torch.arange(count)
    has_same_token = rows.new_tokens[:, None] == rows.state_tokens
    is_right = has_same_token & (rows.true_guesses[:, None] == rows.new_tokens) & ~is_next_row
    can_copy = is_right.any(1)
    attention = scores.masked_fill(is_next_row, _IMPOSSIBLE)[can_copy].log_softmax(-1)
    losses = -attention.masked_fill(~is_right[can_copy], _IMPOSSIBLE).logsumexp(-1)
    return losses.sum() / max(len(losses), 1)
