"""The target's attention over whole documents that lie end to end, with no cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

_QUERY_BLOCK = 512  # queries at a time, where a mask or the scores have to be held
# Not cuDNN's, which plans anew for every length, and takes longer over that than over the work.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class AttentionOptions:
    """What a layer of the target asks of its attention."""

    scale: float | None = None
    window: int | None = None
    sinks: Tensor | None = None  # [heads]
    softcap: float | None = None


def attend_by_scores(
    queries: Tensor,  # [..., kv heads, groups * Q, D], with the heads that share keys end to end
    keys: Tensor,  # [..., kv heads, K, D]
    values: Tensor,
    visible: Tensor,  # [..., groups * Q, K]
    options: AttentionOptions,
) -> Tensor:
    """Attention with sinks or capped scores, which torch's fused kernels do not have."""
    scores = (queries @ keys.mT).float() * (options.scale or queries.shape[-1] ** -0.5)
    if options.softcap:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    log_total = scores.logsumexp(-1, keepdim=True)
    if options.sinks is not None:
        sinks = options.sinks.view(keys.shape[-3], -1)  # [kv heads, groups]
        sinks = sinks.repeat_interleave(queries.shape[-2] // sinks.shape[1], dim=1)
        log_total = torch.logaddexp(log_total, sinks[..., None].float())
    return (scores - log_total).exp().to(values.dtype) @ values


def attend_documents(
    lengths: Sequence[int], query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
) -> Tensor:
    """Causal attention within each document. Inputs and output are [tokens, (kv) heads, D]."""
    by_document = (part.transpose(0, 1).split(list(lengths), dim=1) for part in (query, key, value))
    outputs = [
        _attend_document(queries, keys, values, options).transpose(0, 1)
        for queries, keys, values in zip(*by_document, strict=True)
    ]
    return torch.cat(outputs)


def _attend_document(
    queries: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions
) -> Tensor:
    """Inputs and output are [(kv) heads, tokens, D]."""
    heads, length, size = queries.shape
    groups, window = heads // len(keys), min(options.window or length, length)
    if options.sinks is None and options.softcap is None and window == length:
        if queries.is_cuda and queries.dtype == torch.float32:  # its fused kernel has no groups
            keys, values = (part.repeat_interleave(groups, dim=0) for part in (keys, values))
        with sdpa_kernel(BACKENDS):
            return scaled_dot_product_attention(
                queries[None],
                keys[None],
                values[None],
                is_causal=True,
                scale=options.scale,
                enable_gqa=True,
            )[0]
    positions, blocks = torch.arange(length, device=queries.device), []
    for start in range(0, length, _QUERY_BLOCK):
        asking = slice(start, start + _QUERY_BLOCK)
        in_reach = slice(max(start - window + 1, 0), asking.stop)
        distance = positions[asking, None] - positions[in_reach]
        visible = ((distance >= 0) & (distance < window)).repeat(groups, 1)
        grouped = queries[:, asking].reshape(len(keys), -1, size)
        output = attend_by_scores(grouped, keys[:, in_reach], values[:, in_reach], visible, options)
        blocks.append(output.reshape(heads, -1, values.shape[-1]))
    return torch.cat(blocks, dim=1)
