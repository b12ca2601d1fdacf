"""FlexAttention for queries that each see two ranges of keys."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from specflow.devices import send

TILE = 128


@cache
def _kernel() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=True)  # uncompiled, it would hold all the scores


def attend_ranges(query: Tensor, key_value: Tensor, ranges: Tensor) -> Tensor:
    """[N, heads, D], from queries of that shape and [2, M, kv heads, D].

    `ranges` [N, 4] has a start and a stop, twice. It is on the CPU, so nothing waits for the GPU.
    """

    def tiled(x: Tensor) -> Tensor:
        return pad(x.transpose(0, 1), (0, 0, 0, -len(x) % TILE))[None].contiguous()

    queries, keys, values = tiled(query.to(key_value.dtype)), *map(tiled, key_value)
    ranges = torch.cat([ranges, ranges[-1:].expand(-len(ranges) % TILE, -1)])
    mask = block_mask(ranges, keys.shape[2], query.device)
    output = _kernel()(queries, keys, values, block_mask=mask, enable_gqa=True)
    return output[0, :, : len(query)].transpose(0, 1).contiguous()


def block_mask(ranges: Tensor, keys: int, device: torch.device) -> BlockMask:
    """Lists only the tiles that some query sees. Both sizes are whole tiles."""
    edges = torch.arange(0, keys, TILE)
    starts, stops = ranges.view(-1, TILE, 2, 2).unbind(-1)
    empty = starts >= stops
    first = starts.masked_fill(empty, keys).amin(1)[..., None]
    last = stops.masked_fill(empty, 0).amax(1)[..., None]
    seen = ((first < edges + TILE) & (edges < last)).any(1).int()[None, None]
    low, high, own_low, own_high = (send(part.int(), device) for part in ranges.T)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        in_context = (low[query] <= key) & (key < high[query])
        return in_context | ((own_low[query] <= key) & (key < own_high[query]))

    tiles = seen.argsort(dim=-1, descending=True, stable=True)
    lists = (send(seen.sum(-1).int(), device), send(tiles.int(), device))
    return BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=TILE, mask_mod=sees)
