"""A key-value cache for many sequences, each of which can roll back on its own."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from specflow.base.transfers import lists_to_device, to_device
from specflow.runtime.attention import BACKENDS, AttentionOptions, attend_by_scores
from specflow.runtime.cpu.ragged import Ragged

_RAGGED_FROM = 16  # sequences in a pass

# What a token off the trunk sees: so many places of the trunk, and then these, ending in its own.
Branch = tuple[int, tuple[int, ...]]


@dataclass
class Pass:
    """Where the new tokens of one forward pass go. They lie end to end, with no padding."""

    slots: Tensor | slice  # [B]; a slice, which needs no copy of the cache, if they are in a row
    token_slots: Tensor  # [N]
    places: Tensor  # [N], in the cache
    positions: Tensor  # [N], in the sequence; on a branch, lower than the place
    grid: Tensor  # [B, Q], token indices; a short row repeats its last
    filled: Tensor  # [N], each token's place in the flattened grid
    length: int  # of the longest sequence
    branches: dict[int, Branch]  # by token
    _masks: dict[object, Tensor] = field(default_factory=dict)
    _ragged: dict[object, Ragged] = field(default_factory=dict)

    def tail(self, count: int) -> tuple[Tensor, "Pass"]:
        """The last `count` tokens of each sequence, and a pass in which only they attend."""
        steps = torch.arange(len(self.grid) * count, device=self.grid.device)
        kept = (self.grid[:, -1:] + steps[:count] + 1 - count).flatten()
        theirs = (self.token_slots[kept], self.places[kept], self.positions[kept])
        return kept, Pass(self.slots, *theirs, steps.view(-1, count), steps, self.length, {})

    def mask(self, window: int | None, causal: bool, groups: int, device: torch.device) -> Tensor:
        """[B, 1, groups * Q, length]: which cached places each query sees."""
        if (key := (window, causal, groups, device)) not in self._masks:
            distance = self._distances().to(device)[self.grid.to(device)]
            written = (distance if causal else distance[:, -1:]) >= 0
            seen = written & (distance.abs() < (window or self.length))
            self._masks[key] = seen.repeat(1, groups, 1)[:, None]
        return self._masks[key]

    def bias(self, window: int | None, causal: bool, groups: int, keys: Tensor) -> Tensor:
        """`mask` as numbers to add, which torch would otherwise make anew for every layer."""
        if (key := (window, causal, groups, keys.device, keys.dtype)) not in self._masks:
            seen = self.mask(window, causal, groups, keys.device)
            self._masks[key] = keys.new_zeros(seen.shape).masked_fill_(~seen, -torch.inf)
        return self._masks[key]

    def ragged(self, window: int | None, heads: int, keys: Tensor) -> Ragged:
        """For a pass of one token in each sequence."""
        if (key := (window, heads, keys.shape)) not in self._ragged:
            seen = self.mask(window, True, 1, keys.device)[:, 0, 0]
            self._ragged[key] = Ragged(seen, self.token_slots, heads, keys.shape)
        return self._ragged[key]

    def _distances(self) -> Tensor:
        """[N, length]: how far back each place is for each token; negative if out of sight."""
        places = torch.arange(self.length, device=self.positions.device)
        distance = self.positions[:, None] - places
        if self.branches:
            trunks = [self.branches.get(n, (self.length,))[0] for n in range(len(distance))]
            seen = [
                (token, place, back)
                for token, (_, own) in self.branches.items()
                for back, place in enumerate(reversed(own))
            ]
            ends, *indices, backs = lists_to_device(
                [trunks, *zip(*seen, strict=True)], places.device
            )
            distance.masked_fill_(places >= ends[:, None], -1)
            distance[tuple(indices)] = backs
        return distance


class KVCache:
    """A slot holds a sequence, the trunk, and may hold a tree of guesses at its end."""

    def __init__(self, slots: int, capacity: int, device: torch.device) -> None:
        self.lengths = [0] * slots
        self.capacity = capacity
        self.device = device
        self._layers: dict[int, Tensor] = {}  # each [2, slots, kv heads, capacity, head size]
        self._branches: list[dict[int, Branch]] = [{} for _ in range(slots)]  # by place

    def advance(
        self, slots: Sequence[int], counts: Sequence[int], parents: Sequence[int] | None = None
    ) -> Pass:
        """Make room for `counts[i]` new tokens in `slots[i]`.

        `parents` has the place that each new token follows; by default, the one before its own.
        """
        width = max(counts)
        token_slots, places, grid, filled = [], [], [], []  # type: ignore[var-annotated]
        for row, (slot, count) in enumerate(zip(slots, counts, strict=True)):
            grid += [len(places) + min(i, count - 1) for i in range(width)]
            filled += range(row * width, row * width + count)
            token_slots += [slot] * count
            places += range(self.lengths[slot], self.lengths[slot] + count)
            self.lengths[slot] += count
        positions, branches = list(places), {}
        for token, parent in enumerate(parents or ()):
            known, place = self._branches[token_slots[token]], places[token]
            if parent != place - 1 or parent in known:
                trunk, own = known.get(parent, (parent + 1, ()))
                branches[token] = known[place] = (trunk, (*own, place))
                positions[token] = trunk + len(own)
        lists = {
            "slots": slots,
            "token_slots": token_slots,
            "places": places,
            "positions": positions,
            "grid": grid,
            "filled": filled,
        }
        sent = dict(zip(lists, lists_to_device(list(lists.values()), self.device), strict=True))
        in_a_row = list(slots) == list(range(slots[0], slots[0] + len(slots)))
        return Pass(
            slots=slice(slots[0], slots[-1] + 1) if in_a_row else sent["slots"],
            token_slots=sent["token_slots"],
            places=sent["places"],
            positions=sent["positions"],
            grid=sent["grid"].view(-1, width),
            filled=sent["filled"],
            length=max(places) + 1,
            branches=branches,
        )

    def keep(self, slot: int, length: int, path: Sequence[int] = ()) -> None:
        """Roll back to `length` places of the trunk, followed by the places of `path`."""
        end = length + len(path)
        if path and path[-1] != end - 1:
            places = to_device(torch.tensor(path), self.device)
            for layer in self._layers.values():
                layer[:, slot, :, length:end] = layer[:, slot][:, :, places.to(layer.device)]
        self.lengths[slot] = end
        self._branches[slot].clear()

    def copy(self, source: int, destination: int, length: int) -> None:
        """Give `destination` the first `length` places of `source`."""
        for layer in self._layers.values() if source != destination else ():
            layer[:, destination, :, :length] = layer[:, source, :, :length]
        self.keep(destination, length)

    def store(self, layer: int, step: Pass, key: Tensor, value: Tensor) -> None:
        """The new tokens' keys and values, each [N, kv heads, D]."""
        if layer not in self._layers:
            shape = (2, len(self.lengths), key.shape[1], self.capacity, key.shape[2])
            self._layers[layer] = value.new_zeros(shape)
        keys, values = self._layers[layer]
        if isinstance(step.slots, slice) and len(step.grid) == 1:  # slices are quicker than indices
            run = (step.slots.start, slice(None), slice(step.length - len(key), step.length))
            keys[run], values[run] = key.transpose(0, 1), value.transpose(0, 1)
            return
        where = (step.token_slots.to(key.device), slice(None), step.places.to(key.device))
        keys[where], values[where] = key.to(keys.dtype), value

    def attend(
        self,
        layer: int,
        step: Pass,
        query: Tensor,  # [N, heads, D]
        scale: float | None = None,
        window: int | None = None,
        sinks: Tensor | None = None,  # [heads]
        softcap: float | None = None,
        causal: bool = True,
    ) -> Tensor:
        """[N, heads, D], over what has been stored."""
        device = query.device  # a target may span several
        keys, values = self._layers[layer]
        _, kv_heads, _, size = keys.shape
        batch, width = step.grid.shape
        scale, plain = scale or size**-0.5, sinks is None and softcap is None
        in_float32 = self.device.type == "cpu" and keys.dtype == torch.float32
        if plain and in_float32 and width == 1 and batch >= _RAGGED_FROM:
            return step.ragged(window, query.shape[1], keys).attend(query, keys, values, scale)
        slots = step.slots if isinstance(step.slots, slice) else step.slots.to(device)
        keys, values = keys[slots, :, : step.length], values[slots, :, : step.length]

        # Heads that share keys go in as further queries, so that the cache is read once.
        groups = query.shape[1] // kv_heads
        even = len(query) == batch * width  # then no row is padded
        queries = query.unflatten(0, (batch, width)) if even else query[step.grid.to(device)]
        queries = queries.transpose(1, 2).to(keys.dtype).reshape(batch, kv_heads, -1, size)
        if plain:
            bias = step.bias(window, causal, groups, keys)
            with sdpa_kernel(BACKENDS) if keys.is_cuda else nullcontext():
                output = scaled_dot_product_attention(queries, keys, values, bias, scale=scale)
        else:
            visible = step.mask(window, causal, groups, device)
            options = AttentionOptions(scale, window, sinks, softcap)
            output = attend_by_scores(queries, keys, values, visible, options)
        output = output.reshape(batch, -1, width, size).transpose(1, 2).flatten(0, 1)
        return output if even else output[step.filled.to(device)]
