"""Attention in training, where a draft runs from many starting points of a pack at once.

A run is the draft's guesses from one row of the pack. It sees its document's context up to that
row, and K keys of its own, which stand at the positions after the row. Its Q queries stand where
its last Q keys do, or at the row if K is 0.

Two documents of 3 and 4 tokens, with causal runs from rows 1 and 6, and Q = K = 2:

                        context              keys of    keys of
                        0 1 2 | 3 4 5 6      run 0      run 1
    run 0, query 0      x x . | . . . .      x .        . .
    run 0, query 1      x x . | . . . .      x x        . .
    run 1, query 0      . . . | x x x x      . .        x .
    run 1, query 1      . . . | x x x x      . .        x x

So each query sees two ranges of keys, and four numbers describe its row of the mask. A GPU gives
those to FlexAttention. A CPU builds small dense masks from them, for one block of runs at a time.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from specflow.base.transfers import to_device
from specflow.drafts.nn.flex import attend_ranges

# How a draft's layer attends: over a pack in training, and over a KV cache in decoding.
# (layer, queries [n, heads, D], new keys and values [2, N, kv heads, D]) -> [n, heads, D]
Attend = Callable[[int, Tensor, Tensor], Tensor]

_BLOCK = 256  # queries at a time; each pays for the keys of all the runs in its block
_KEPT_KEYS = 1024  # a block that sees more is computed again for its gradient, and not kept


def attend_runs(
    query: Tensor,  # [n, Q, heads, D]
    rows: Tensor,  # [n], each run's row in the pack; rising, and on the CPU
    context: Tensor,  # [2, T, kv heads, D], keys and values
    run_keys: Tensor,  # [2, n, K, kv heads, D], keys and values
    lengths: Sequence[int],  # of the pack's documents
    window: int | None = None,  # a query sees only keys that are nearer than this
    causal: bool = True,  # within a run
) -> Tensor:
    """Return [n, Q, heads, D]. Work and memory follow the documents' lengths, not the pack's."""
    document_starts = torch.tensor([0, *accumulate(lengths)])
    documents = torch.searchsorted(document_starts, rows, right=True) - 1  # [n]
    ranges = _visible_ranges(
        rows,
        document_starts[documents],
        query_count=query.shape[1],
        key_count=run_keys.shape[2],
        window=window,
        causal=causal,
    )
    if _uses_flex(query.device):
        ranges[..., 2:] += context.shape[1]  # the runs' keys go after the context
        key_value = torch.cat([context, run_keys.flatten(1, 2)], dim=1)
        return attend_ranges(query.flatten(0, 1), key_value, ranges.flatten(0, 1)).view(query.shape)
    ranges[..., :2] -= document_starts[documents, None, None]  # each document counts from 0
    # Split, not sliced: the gradient of each slice would be as large as the whole tensor.
    contexts = context.split(list(lengths), dim=1)
    return _attend_by_blocks(query, contexts, run_keys, documents, ranges)


def _uses_flex(device: torch.device) -> bool:
    return device.type == "cuda"  # elsewhere it has no backward pass


def _visible_ranges(
    rows: Tensor,
    document_starts: Tensor,
    query_count: int,
    key_count: int,
    window: int | None,
    causal: bool,
) -> Tensor:
    """Return [n, Q, 4]: each query's start and stop in the context, and among the runs' keys."""
    past_row = torch.arange(key_count + 1)[-query_count:]  # [Q], how far each query is past its row
    window = window or int(rows[-1]) + key_count + 1  # by default, one that hides nothing

    context_stop = rows[:, None] + 1
    context_start = (context_stop + past_row - window).clamp(document_starts[:, None], context_stop)

    first_key = torch.arange(len(rows))[:, None] * key_count  # [n, 1], of each run
    run_start = first_key + (past_row - window).clamp(min=0)
    run_stop = first_key + (past_row if causal else (past_row + window - 1).clamp(max=key_count))

    bounds = torch.broadcast_tensors(context_start, context_stop, run_start, run_stop)
    return torch.stack(bounds, dim=-1)


def _attend_by_blocks(
    query: Tensor, contexts: Sequence[Tensor], run_keys: Tensor, documents: Tensor, ranges: Tensor
) -> Tensor:
    """Cut each document's runs into blocks, and attend block by block."""
    max_runs = max(_BLOCK // query.shape[1], 1)
    _, runs_per_document = documents.unique_consecutive(return_counts=True)
    block_sizes = [
        min(max_runs, run_count - start)
        for run_count in runs_per_document.tolist()
        for start in range(0, run_count, max_runs)
    ]
    blocks = zip(
        accumulate([0, *block_sizes[:-1]]),
        query.split(block_sizes),
        run_keys.split(block_sizes, dim=1),
        ranges.split(block_sizes),
        strict=True,
    )
    outputs = []
    for first_run, block_query, block_keys, block_ranges in blocks:
        context = contexts[int(documents[first_run])]
        arguments = (block_query, context, block_keys, block_ranges.flatten(0, 1), first_run)
        context_keys_seen = int(block_ranges[-1, -1, 1] - block_ranges[0, 0, 0])
        if context_keys_seen > _KEPT_KEYS:
            outputs.append(checkpoint(_attend_block, *arguments, use_reentrant=False))
        else:
            outputs.append(_attend_block(*arguments))
    return torch.cat(outputs).view(query.shape)


def _attend_block(
    query: Tensor, context: Tensor, run_keys: Tensor, ranges: Tensor, first_run: int
) -> Tensor:
    """Attend with a dense mask, for consecutive runs of one document. `ranges` is [queries, 4]."""
    start, stop = int(ranges[0, 0]), int(ranges[-1, 1])  # of the context that any query sees
    run_count, key_count = run_keys.shape[1:3]
    context_indices = torch.arange(start, stop)
    run_indices = torch.arange(run_count * key_count) + first_run * key_count

    context_start, context_stop, run_start, run_stop = ranges.T[..., None]
    sees_context = (context_start <= context_indices) & (context_indices < context_stop)
    sees_run = (run_start <= run_indices) & (run_indices < run_stop)
    mask = torch.cat([sees_context, sees_run], dim=1)

    key_value = torch.cat([context[:, start:stop], run_keys.flatten(1, 2)], dim=1)
    keys, values = key_value.transpose(1, 2)
    output = scaled_dot_product_attention(
        query.flatten(0, 1).transpose(0, 1)[None],
        keys[None],
        values[None],
        attn_mask=to_device(mask, query.device),
        enable_gqa=True,
    )
    return output[0].transpose(0, 1)
