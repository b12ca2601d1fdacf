"""First weights for EAGLE-3's attention, computed from the target's embedding, head and states.

From random weights, a draft spends most of a short run finding two things. They are set at once:

- Reading. The new token reaches the layer only through attention, so some heads match its
  embedding with itself. They use the fast half of RoPE's channels, which favours the nearest match.
- Copying. Row t has token t in its state, and token t + 1 as its embedding. Other heads match the
  new token with the rows' states, and so vote for what followed it before. They use the slow half,
  which hardly turns with distance.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, rms_norm

from specflow.drafts.nn.layers import Attention

_READING_SCORE, _COPYING_SCORE = 6.4, 6.0  # of a match, before the softmax
_KEPT = 0.3  # of the random weights, beside those that are set
_OUTPUT = 0.85  # each kind of head's RMS, as a share of the state's
_RIDGE = 0.01


@torch.no_grad()
def wire(
    attention: Attention,
    fc: nn.Linear,
    inputs: Tensor,  # [N, layers * H], what `fc` reads in some rows
    embedded: Tensor,  # [N, H], the tokens of those states
    vocabulary: tuple[Tensor, Tensor],  # the embedding and head of the draft's tokens
) -> None:
    size, width = fc.out_features, attention.head_dim
    embedded, embedding = (rms_norm(x.float(), [size]) for x in (embedded, vocabulary[0]))
    axes = _whitening(torch.cat([embedded[: len(embedding)], embedding]))
    state_rms = fc(inputs).square().mean().sqrt()

    # Rows by kv head, (query head,) RoPE's pair, and channel; columns by embedding or state.
    kv_heads, fast, slow = (
        len(attention.k_proj.weight) // width,
        width // 4,
        width // 2 - width // 4,
    )
    queries = attention.q_proj.weight.mul_(_KEPT).view(kv_heads, -1, 2, width // 2, 2, size)
    keys = attention.k_proj.weight.mul_(_KEPT).view(kv_heads, 2, width // 2, 2, size)
    values = attention.v_proj.weight.mul_(_KEPT).view(kv_heads, width, 2, size)
    outputs = attention.o_proj.weight.view(size, kv_heads, -1, width)

    # Some channels of the state spell its token, as the earliest of the target's layers has it.
    spelling = _mixed(axes, min(kv_heads * 2 * slow, max(size // 6, 1)))
    fc.weight[: len(spelling)] = 0
    fc.weight[: len(spelling), :size] = (
        _regress(inputs[:, :size], embedded @ spelling.T) * state_rms
    )

    # A kv head serves both kinds, unless it has only one query head. Then they take turns.
    shared = queries.shape[1] > 1
    pairs = [(h, h) for h in range(kv_heads)] if shared else _neighbours(kv_heads)
    gain = _OUTPUT * state_rms * (len(pairs) * width) ** -0.5
    for number, (reader, copier) in enumerate(pairs):
        carried = axes[(torch.arange(width) + number * width) % len(axes)]
        values[reader, :, 0] = values[copier, :, 0] = carried

        match = _mixed(axes, 2 * fast).view(2, fast, size) * _gain(_READING_SCORE, 2 * fast, width)
        queries[reader, 0, :, :fast, 0] = keys[reader, :, :fast, 0] = match
        outputs[:, reader, 0] = torch.randn(size, width) * gain

        channels = (torch.arange(2 * slow).view(2, slow) + number * 2 * slow) % len(spelling)
        strength = _gain(_COPYING_SCORE, 2 * slow, width)
        keys[copier, :, fast:] *= _KEPT
        keys[copier, :, fast:, 1] += nn.functional.one_hot(channels, size) * strength
        queries[copier, int(shared), :, fast:, 0] = spelling[channels] * strength
        votes = _votes(embedding @ carried.T, vocabulary[1].float())
        outputs[:, copier, int(shared)] = votes * gain * size**0.5


def _neighbours(count: int) -> list[tuple[int, int]]:
    return [(first, first + 1) for first in range(0, count - 1, 2)]


def _gain(score: float, channels: int, width: int) -> float:
    """On queries and keys alike, so that a match in so many whitened channels has this score."""
    return float((score * width**0.5 / channels) ** 0.5)


def _whitening(embeddings: Tensor) -> Tensor:
    """[2H / 3, H]: the main axes along which tokens differ, scaled to unit variance."""
    x = embeddings.double()
    common = normalize(x.mean(0), dim=0)
    x = x - (x @ common)[:, None] * common
    variances, axes = torch.linalg.eigh(x.T @ x / len(x))
    count = min(2 * len(axes) // 3, int((variances > 1e-6 * variances[-1]).sum()))
    variances, axes = variances.flip(0)[:count], axes.flip(1)[:, :count]
    signs = axes.sum(0).sign()  # which are arbitrary, and must not differ between ranks
    return (axes * signs * variances.rsqrt()).T.float()


def _mixed(axes: Tensor, count: int) -> Tensor:
    """Random mixes of the axes, again of unit variance."""
    return normalize(nn.init.orthogonal_(torch.empty(count, len(axes)))) @ axes


def _regress(x: Tensor, y: Tensor) -> Tensor:
    """The weight of the linear layer that best gives `y` from `x`."""
    scale = x.square().mean(0).clamp(min=1e-12).rsqrt()
    x = (x * scale).double()
    moments = x.T @ x / len(x) + _RIDGE * torch.eye(x.shape[1])
    return torch.linalg.solve(moments, x.T @ y.double() / len(x)).T.float() * scale


def _votes(values: Tensor, head: Tensor) -> Tensor:
    """[H, D]: the rotation that best turns each token's value into its row of the head."""
    left, strengths, right = torch.linalg.svd(((head - head.mean(0)).T @ values).double(), False)
    return ((left * (strengths > 1e-4 * strengths[0])) @ right).float()
