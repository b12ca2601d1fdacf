"""The target's attention over whole documents that lie end to end, with no cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

_QUERY_BLOCK = 512  # queries at a time, where a mask or the scores have to be held in memory
# cuDNN's kernel is left out: it plans anew for every length, which takes longer than the work.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class AttentionOptions:
    """What a layer asks of its attention."""

    scale: float | None = None  # of the scores; by default 1 / sqrt(D)
    window: int | None = None  # a token attends to this many positions, its own included
    chunk: int | None = None  # the text is cut into chunks this long, and it attends within its own
    sinks: Tensor | None = None  # [heads], a score that joins the softmax and has no value
    softcap: float | None = None  # tanh squeezes the scores to within this bound
    causal: bool = True  # if not, a token also sees the later new tokens; only over a `KVCache`

    @property
    def mask_key(self) -> tuple[int | None, int | None, bool]:
        """Layers that agree in this can share a mask."""
        return self.window, self.chunk, self.causal


def attend_by_scores(
    queries: Tensor,  # [..., kv heads, groups * Q, D], with the heads that share keys end to end
    keys: Tensor,  # [..., kv heads, K, D]
    values: Tensor,  # [..., kv heads, K, D]
    visible: Tensor,  # [..., groups * Q, K]
    options: AttentionOptions,
) -> Tensor:
    """Attention written out, for sinks and capped scores, which torch's fused kernels lack."""
    scale = options.scale or queries.shape[-1] ** -0.5
    scores = (queries @ keys.mT).float() * scale
    if options.softcap:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    log_total = scores.logsumexp(-1, keepdim=True)
    if options.sinks is not None:
        sinks = options.sinks.view(keys.shape[-3], -1)  # [kv heads, groups]
        queries_per_head = queries.shape[-2] // sinks.shape[1]
        sinks = sinks.repeat_interleave(queries_per_head, dim=1)  # [kv heads, groups * Q]
        log_total = torch.logaddexp(log_total, sinks[..., None].float())
    weights = (scores - log_total).exp()
    return weights.to(values.dtype) @ values


def attend_documents(
    lengths: Sequence[int], query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
) -> Tensor:
    """Causal attention within each document. Inputs and output are [tokens, (kv) heads, D]."""
    chunk = options.chunk
    if chunk:  # each is then like a document
        lengths = [
            min(chunk, length - start) for length in lengths for start in range(0, length, chunk)
        ]
    by_document = (part.transpose(0, 1).split(list(lengths), dim=1) for part in (query, key, value))
    has_plain_softmax = options.sinks is None and options.softcap is None
    outputs = []
    for queries, keys, values in zip(*by_document, strict=True):  # [(kv) heads, tokens, D]
        length = queries.shape[1]
        window = min(options.window or length, length)
        if has_plain_softmax and window == length:
            output = _attend_fused(queries, keys, values, options.scale)
        else:
            output = _attend_in_blocks(queries, keys, values, window, options)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


def _attend_fused(queries: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
    if queries.is_cuda and queries.dtype == torch.float32:
        # The only fused kernel for float32 cannot share keys between heads.
        groups = len(queries) // len(keys)
        keys, values = (part.repeat_interleave(groups, dim=0) for part in (keys, values))
    with sdpa_kernel(BACKENDS):
        return scaled_dot_product_attention(
            queries[None], keys[None], values[None], is_causal=True, scale=scale, enable_gqa=True
        )[0]


def _attend_in_blocks(
    queries: Tensor, keys: Tensor, values: Tensor, window: int, options: AttentionOptions
) -> Tensor:
    """Take a block of queries at a time, so that no [tokens, tokens] matrix is ever held."""
    heads, length, head_size = queries.shape
    kv_heads = len(keys)
    positions = torch.arange(length, device=queries.device)
    outputs = []
    for start in range(0, length, _QUERY_BLOCK):
        query_span = slice(start, start + _QUERY_BLOCK)
        key_span = slice(max(start - window + 1, 0), query_span.stop)
        distance = positions[query_span, None] - positions[key_span]
        visible = (distance >= 0) & (distance < window)
        output = attend_by_scores(
            queries=queries[:, query_span].reshape(kv_heads, -1, head_size),
            keys=keys[:, key_span],
            values=values[:, key_span],
            visible=visible.repeat(heads // kv_heads, 1),
            options=options,
        )
        outputs.append(output.reshape(heads, -1, values.shape[-1]))
    return torch.cat(outputs, dim=1)
