"""FlexAttention for queries that each see two ranges of keys."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.fx.experimental._config
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from specflow.base.compiling import allow_enough_graphs
from specflow.base.transfers import to_device

TILE = 128


@cache
def _kernel() -> Callable[..., Any]:
    """With `fullgraph` it fails where it cannot compile. Uncompiled, it would hold all scores."""
    allow_enough_graphs()
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)


def _padding(length: int) -> int:
    """To whole tiles, and at least two: a size of 1 would get a graph of its own."""
    return max(-length % TILE, 2 * TILE - length)


def attend_ranges(query: Tensor, key_value: Tensor, ranges: Tensor) -> Tensor:
    """[N, heads, D], from queries of that shape and [2, M, kv heads, D].

    `ranges` [N, 4] has a start and a stop, twice. It is on the CPU, so nothing waits for the GPU.
    """

    def tiled(x: Tensor) -> Tensor:
        # Not a view, or the graph would depend on the shape of the tensor behind it too.
        return pad(x.transpose(0, 1)[None], (0, 0, 0, _padding(len(x)))).contiguous()

    queries, keys, values = tiled(query.to(key_value.dtype)), *map(tiled, key_value)
    ranges = torch.cat([ranges, ranges[-1:].expand(_padding(len(ranges)), -1)])
    mask = block_mask(ranges, keys.shape[2], query.device)
    # Dynamo would take sizes that happen to be equal as always equal, and compile again later.
    shapes_config: Any = torch.fx.experimental._config
    no_autocast = torch.autocast(query.device.type, enabled=False)
    with shapes_config.patch(use_duck_shape=False), no_autocast:
        output = _kernel()(queries, keys, values, block_mask=mask, enable_gqa=True)
    return output[0, :, : len(query)].transpose(0, 1).contiguous()


def block_mask(ranges: Tensor, keys: int, device: torch.device) -> BlockMask:
    """Lists only the tiles that some query sees. Both sizes are whole tiles.

    A full tile is one in which every query sees every key. The kernel skips the mask there.
    """
    edges = torch.arange(0, keys, TILE)
    starts, stops = ranges.view(-1, TILE, 2, 2).unbind(-1)  # [query tiles, TILE, the two ranges]
    empty = starts >= stops
    first = starts.masked_fill(empty, keys).amin(1)[..., None]
    last = stops.masked_fill(empty, 0).amax(1)[..., None]
    seen = ((first < edges + TILE) & (edges < last)).any(1)
    full = ((starts.amax(1)[..., None] <= edges) & (edges + TILE <= stops.amin(1)[..., None])).any(
        1
    )
    low, high, own_low, own_high = (to_device(part.int(), device) for part in ranges.T)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        in_context = (low[query] <= key) & (key < high[query])
        return in_context | ((own_low[query] <= key) & (key < own_high[query]))

    def listed(side: str, tiles: Tensor) -> dict[str, Any]:
        """For each row, how many tiles are marked, and their indices before the others'."""
        marks = tiles.int()[None, None]
        indices = marks.argsort(dim=-1, descending=True, stable=True)
        lists = {f"{side}_num_blocks": marks.sum(-1), f"{side}_indices": indices}
        return {name: to_device(tensor.int(), device) for name, tensor in lists.items()}

    partial = seen & ~full
    return BlockMask(
        seq_lengths=(len(ranges), keys),
        **listed("kv", partial),
        **listed("full_kv", full),
        **listed("q", partial.T),  # the backward pass goes by keys
        **listed("full_q", full.T),
        BLOCK_SIZE=(TILE, TILE),
        mask_mod=sees,
    )
