"""Attention in training, where a draft runs from many starts of a pack at once.

Each run sees its document's context up to its row, and K keys of its own, which stand at the
positions after that row. Its Q queries stand where its last Q keys do, or at the row if K is 0.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from specflow.base.transfers import to_device
from specflow.drafts.nn.flex import attend_ranges

_BLOCK = 256  # queries at a time; each pays for the own keys of all the runs in its block
_KEPT_KEYS = 1024  # a block that sees more is computed again for its gradient, and not kept


def attend_runs(
    query: Tensor,  # [n, Q, heads, D]
    rows: Tensor,  # [n], rising places in the pack, on the CPU
    context: Tensor,  # [2, T, kv heads, D], keys and values
    own: Tensor,  # [2, n, K, kv heads, D]
    lengths: Sequence[int],
    window: int | None = None,  # a query sees only keys that are nearer than this
    causal: bool = True,  # within a run
) -> Tensor:
    """[n, Q, heads, D]. Work and memory follow the documents' lengths, not the pack's."""
    starts = torch.tensor([0, *accumulate(lengths)])
    documents = torch.searchsorted(starts, rows, right=True) - 1
    ranges = _ranges(rows, starts[documents], query.shape[1], own.shape[2], window, causal)
    if _uses_flex(query.device):
        ranges[..., 2:] += context.shape[1]
        keys = torch.cat([context, own.flatten(1, 2)], dim=1)
        return attend_ranges(query.flatten(0, 1), keys, ranges.flatten(0, 1)).view(query.shape)
    ranges[..., :2] -= starts[documents, None, None]
    # Split, not sliced: the gradient of each slice would be as large as the whole tensor.
    return _by_blocks(query, context.split(list(lengths), dim=1), own, documents, ranges)


def _uses_flex(device: torch.device) -> bool:
    return device.type == "cuda"  # elsewhere it has no backward pass


def _ranges(
    rows: Tensor, starts: Tensor, queries: int, keys: int, window: int | None, causal: bool
) -> Tensor:
    """[n, Q, 4]: the start and stop of what each query sees in the context, and among own keys."""
    ahead = torch.arange(keys + 1)[-queries:]  # of the row
    reach = window or int(rows[-1]) + keys + 1
    stop, first = rows[:, None] + 1, torch.arange(len(rows))[:, None] * keys
    start = (stop + ahead - reach).clamp(starts[:, None], stop)
    last = ahead if causal else (ahead + reach - 1).clamp(max=keys)
    parts = (start, stop, first + (ahead - reach).clamp(min=0), first + last)
    return torch.stack(torch.broadcast_tensors(*parts), dim=-1)


def _by_blocks(
    query: Tensor, contexts: Sequence[Tensor], own: Tensor, documents: Tensor, ranges: Tensor
) -> Tensor:
    size = max(_BLOCK // query.shape[1], 1)
    counts = documents.unique_consecutive(return_counts=True)[1].tolist()
    sizes = [min(size, count - at) for count in counts for at in range(0, count, size)]
    parts = (query.split(sizes), own.split(sizes, dim=1), ranges.split(sizes))
    outputs = []
    for first, queries, theirs, seen in zip(accumulate([0, *sizes[:-1]]), *parts, strict=True):
        inputs = (queries, contexts[int(documents[first])], theirs, seen.flatten(0, 1), first)
        if int(seen[-1, -1, 1] - seen[0, 0, 0]) > _KEPT_KEYS:
            outputs.append(checkpoint(_block, *inputs, use_reentrant=False))
        else:
            outputs.append(_block(*inputs))
    return torch.cat(outputs).view(query.shape)


def _block(query: Tensor, context: Tensor, own: Tensor, ranges: Tensor, first: int) -> Tensor:
    """For runs of one document, from the pack's `first` run on."""
    start, stop = int(ranges[0, 0]), int(ranges[-1, 1])
    places = torch.arange(start, stop)
    theirs = torch.arange(own.shape[1] * own.shape[2]) + first * own.shape[2]
    low, high, own_low, own_high = ranges.T[..., None]
    mask = torch.cat(
        [(low <= places) & (places < high), (own_low <= theirs) & (theirs < own_high)], dim=1
    )
    keys, values = torch.cat([context[:, start:stop], own.flatten(1, 2)], dim=1).transpose(1, 2)
    output = scaled_dot_product_attention(
        query.flatten(0, 1).transpose(0, 1)[None],
        keys[None],
        values[None],
        to_device(mask, query.device),
        enable_gqa=True,
    )
    return output[0].transpose(0, 1)
