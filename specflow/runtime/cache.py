"""A key-value cache for many sequences, each of which can roll back on its own.

Each sequence has a *slot*, a row of the cache. A token's *place* is its index in that row, and its
*position* is its index in the text. The two are the same on the *trunk*, where every token follows
the one in the place before. A tree of draft tokens also has *branches*, where they differ.

Here a slot holds the text "a b c", and a draft offers "x y", "x z" and "w" to follow it:

    a - b - c - x - y        token      a  b  c  x  y  z  w
            |   |            place      0  1  2  3  4  5  6
            |   + - z        parent        0  1  2  3  3  2
            + - w            position   0  1  2  3  4  4  3

"a b c x y" is the trunk. z is on a branch and attends to places 0-3 and 5; w to 0-2 and 6.

    step = cache.begin_pass([slot], [4], parents=[2, 3, 3, 2])  # once per forward pass
    cache.store(layer, step, key, value)                     # in each layer
    output = cache.attend(layer, step, query, options)       # in each layer
    cache.roll_back(slot, 3, path=[3, 5])                     # the target accepted "x z"

`roll_back` moves z from place 5 to place 4, which leaves the plain sequence "a b c x z".

In shapes, B counts the sequences of a pass, N its new tokens, and Q the most new tokens of any one
sequence. D is the head size.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from specflow.base.transfers import lists_to_device, to_device
from specflow.runtime.attention import BACKENDS, AttentionOptions, attend_by_scores
from specflow.runtime.cpu.attention import RaggedAttention, attend_prompt

_MIN_RAGGED_BATCH = 8  # the fewest sequences in a pass for which the sparse CPU kernel is used
_MIN_PROMPT_TOKENS = 256  # the fewest new tokens of a sequence for which a CPU builds no mask

# What a token off the trunk attends to: so many places from the start, and then these places, of
# which the last is its own. For z above, that is (4, (5,)).
Branch = tuple[int, tuple[int, ...]]


@dataclass
class PassLayout:
    """Where the new tokens of one forward pass go in the cache, and what each may attend to.

    The tokens lie end to end, with no padding. Only attention pads them, to [B, Q]. For two
    sequences with 3 and 1 new tokens, `padded_tokens` is [[0, 1, 2], [3, 3, 3]] and `unpadded` is
    [0, 1, 2, 3]. Masks are built on first use, and shared by all the layers.
    """

    slots: Tensor | slice  # [B]; consecutive slots are a slice, which reads the cache with no copy
    token_slots: Tensor  # [N]
    places: Tensor  # [N]
    positions: Tensor  # [N]
    padded_tokens: Tensor  # [B, Q], indices of tokens; a short row repeats its last one
    unpadded: Tensor  # [N], each token's index in the flattened [B, Q]
    length: int  # places in use in the fullest slot, the new tokens included
    branches: dict[int, Branch]  # by token index, for the tokens that are off the trunk
    _masks: dict[object, Tensor] = field(default_factory=dict)
    _ragged: dict[object, RaggedAttention] = field(default_factory=dict)

    def tail(self, count: int) -> tuple[Tensor, "PassLayout"]:
        """The indices of each sequence's last `count` tokens, and a pass with only those.

        It serves a final layer, whose output is not needed for the other tokens.
        """
        indices = torch.arange(len(self.padded_tokens) * count, device=self.padded_tokens.device)
        last_tokens = self.padded_tokens[:, -1:]  # [B, 1]
        kept = (last_tokens + indices[:count] + 1 - count).flatten()  # [B * count]
        return kept, PassLayout(
            slots=self.slots,
            token_slots=self.token_slots[kept],
            places=self.places[kept],
            positions=self.positions[kept],
            padded_tokens=indices.view(-1, count),
            unpadded=indices,
            length=self.length,
            branches={},
        )

    def sequences(self) -> Iterator[tuple[int, slice, int]]:
        """Each sequence's slot, its new tokens among the N, and its length with those."""
        for first, last in self.padded_tokens[:, [0, -1]].tolist():
            yield int(self.token_slots[last]), slice(first, last + 1), int(self.places[last]) + 1

    def mask(self, options: AttentionOptions, groups: int, device: torch.device) -> Tensor:
        """[B, 1, groups * Q, length], true for the places that each query attends to.

        `groups` query heads share each key head.
        """
        key = (options.mask_key, groups, device)
        if key not in self._masks:
            tokens = self.padded_tokens.to(device)
            distance = self._distances().to(device)[tokens]  # [B, Q, length]
            in_sight = (distance if options.causal else distance[:, -1:]) >= 0
            visible = in_sight & (distance.abs() < (options.window or self.length))
            if options.chunk:
                visible &= distance <= self.positions.to(device)[tokens, None] % options.chunk
            self._masks[key] = visible.repeat(1, groups, 1)[:, None]
        return self._masks[key]

    def bias(self, options: AttentionOptions, groups: int, keys: Tensor) -> Tensor:
        """`mask` as 0 and -inf, a conversion that torch would otherwise repeat in every layer."""
        key = (options.mask_key, groups, keys.device, keys.dtype)
        if key not in self._masks:
            visible = self.mask(options, groups, keys.device)
            self._masks[key] = keys.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)
        return self._masks[key]

    def ragged(self, options: AttentionOptions, heads: int, keys: Tensor) -> RaggedAttention:
        """`mask` as a sparse kernel, for a pass with one token in each sequence."""
        key = (options.mask_key, heads, keys.shape)
        if key not in self._ragged:
            visible = self.mask(options, groups=1, device=keys.device)[:, 0, 0]
            self._ragged[key] = RaggedAttention(visible, self.token_slots, heads, keys.shape)
        return self._ragged[key]

    def _distances(self) -> Tensor:
        """[N, length]: how many positions back each place is from each token.

        It is negative for a place that is later, or on another path of the tree. For z above, the
        row is [4, 3, 2, 1, -1, 0, -1].
        """
        places = torch.arange(self.length, device=self.positions.device)
        distance = self.positions[:, None] - places
        if not self.branches:
            return distance

        # For a token on a branch, hide all that follows the fork, then show the branch itself.
        trunk_lengths = [self.length] * len(distance)
        for token, (trunk_length, _) in self.branches.items():
            trunk_lengths[token] = trunk_length
        entries = [
            (token, place, steps_back)
            for token, (_, branch_places) in self.branches.items()
            for steps_back, place in enumerate(reversed(branch_places))
        ]
        forks, rows, columns, branch_distances = lists_to_device(
            [trunk_lengths, *zip(*entries, strict=True)], places.device
        )
        distance.masked_fill_(places >= forks[:, None], -1)
        distance[rows, columns] = branch_distances
        return distance


class KVCache:
    """The keys and values of `slots` sequences, of up to `capacity` tokens each.

    Rolling back only lowers a slot's length, as the masks hide whatever lies beyond it. No mask
    hides a NaN, though, so what a sequence leaves in a slot is erased before the next one uses it.
    """

    def __init__(self, slots: int, capacity: int, device: torch.device) -> None:
        self.lengths = [0] * slots  # places in use, branches included
        self._written = [0] * slots  # all later places hold zeros
        # What the target's RoPE adds to a slot's positions. With M-RoPE, an image takes fewer
        # positions than it has tokens.
        self.rope_shifts = [0] * slots
        self.capacity = capacity
        self.device = device
        # Each is [2, slots, kv heads, capacity, D]. A layer's first `store` allocates it, on the
        # device and in the dtype of that layer.
        self._layers: dict[int, Tensor] = {}
        self._branches: list[dict[int, Branch]] = [{} for _ in range(slots)]  # by slot and place

    def begin_pass(
        self, slots: Sequence[int], counts: Sequence[int], parents: Sequence[int] | None = None
    ) -> PassLayout:
        """Begin a forward pass, by taking the next `counts[i]` places of `slots[i]`.

        `parents` has the place that each new token follows; by default, the one before its own.
        """
        width = max(counts)
        token_slots: list[int] = []
        places: list[int] = []
        padded_tokens: list[int] = []
        unpadded: list[int] = []
        for row, (slot, count) in enumerate(zip(slots, counts, strict=True)):
            first_token = len(places)
            padded_tokens += [first_token + min(column, count - 1) for column in range(width)]
            unpadded += range(row * width, row * width + count)
            token_slots += [slot] * count
            places += range(self.lengths[slot], self.lengths[slot] + count)
            self.lengths[slot] += count
            self._written[slot] = max(self._written[slot], self.lengths[slot])

        positions = list(places)
        branches: dict[int, Branch] = {}
        for token, parent in enumerate(parents or ()):
            slot_branches, place = self._branches[token_slots[token]], places[token]
            leaves_trunk = parent != place - 1
            if leaves_trunk or parent in slot_branches:
                trunk_length, ancestors = slot_branches.get(parent, (parent + 1, ()))
                branches[token] = slot_branches[place] = (trunk_length, (*ancestors, place))
                positions[token] = trunk_length + len(ancestors)

        lists = {
            "slots": slots,
            "token_slots": token_slots,
            "places": places,
            "positions": positions,
            "padded_tokens": padded_tokens,
            "unpadded": unpadded,
        }
        tensors = dict(zip(lists, lists_to_device(list(lists.values()), self.device), strict=True))
        consecutive = list(slots) == list(range(slots[0], slots[0] + len(slots)))
        return PassLayout(
            slots=slice(slots[0], slots[-1] + 1) if consecutive else tensors["slots"],
            token_slots=tensors["token_slots"],
            places=tensors["places"],
            positions=tensors["positions"],
            padded_tokens=tensors["padded_tokens"].view(-1, width),
            unpadded=tensors["unpadded"],
            length=max(places) + 1,
            branches=branches,
        )

    def roll_back(self, slot: int, length: int, path: Sequence[int] = ()) -> None:
        """Roll a slot back to its first `length` places, followed by the places of `path`."""
        end = length + len(path)
        # A path's places rise, so if the last is where it belongs, all are.
        if path and path[-1] != end - 1:
            places = to_device(torch.tensor(path), self.device)
            for layer in self._layers.values():
                layer[:, slot, :, length:end] = layer[:, slot][:, :, places.to(layer.device)]
        self.lengths[slot] = end
        self._branches[slot].clear()
        if end == 0:
            self.erase(slot, 0)

    def erase(self, slot: int, length: int) -> None:
        """Roll a slot back to its first `length` places, and put zeros in all the later ones."""
        if length < self._written[slot]:
            for layer in self._layers.values():
                layer[:, slot, :, length : self._written[slot]] = 0
        self.lengths[slot] = self._written[slot] = length
        if length == 0:
            self.rope_shifts[slot] = 0
        self._branches[slot].clear()

    def copy(self, source: int, destination: int, length: int) -> None:
        """Replace what the slot `destination` holds with the first `length` places of `source`."""
        if source != destination:
            for layer in self._layers.values():
                layer[:, destination, :, :length] = layer[:, source, :, :length]
        self.rope_shifts[destination] = self.rope_shifts[source]
        self.erase(destination, length)

    def store(self, layer: int, step: PassLayout, key: Tensor, value: Tensor) -> None:
        """Write one layer's keys and values of the new tokens, each [N, kv heads, D]."""
        if layer not in self._layers:
            _, kv_heads, head_size = key.shape
            shape = (2, len(self.lengths), kv_heads, self.capacity, head_size)
            self._layers[layer] = value.new_zeros(shape)
        keys, values = self._layers[layer]
        if isinstance(step.slots, slice) and len(step.padded_tokens) == 1:
            # A single sequence can be written by slices, which are quicker than index tensors.
            slot, start = step.slots.start, step.length - len(key)
            keys[slot, :, start : step.length] = key.transpose(0, 1)
            values[slot, :, start : step.length] = value.transpose(0, 1)
        else:
            slots, places = step.token_slots.to(key.device), step.places.to(key.device)
            keys[slots, :, places] = key.to(keys.dtype)
            values[slots, :, places] = value

    def attend(
        self, layer: int, step: PassLayout, query: Tensor, options: AttentionOptions
    ) -> Tensor:
        """Attend to one layer with the new tokens' queries [N, heads, D]. Call `store` first."""
        device = query.device  # a target's layers may be on several
        keys, values = self._layers[layer]
        _, kv_heads, _, head_size = keys.shape
        batch, width = step.padded_tokens.shape
        scale, window = options.scale or head_size**-0.5, options.window
        plain_softmax = options.sinks is None and options.softcap is None

        # Many single tokens on a CPU have a kernel that needs no padding.
        cpu_float32 = self.device.type == "cpu" and keys.dtype == torch.float32
        if plain_softmax and cpu_float32 and width == 1 and batch >= _MIN_RAGGED_BATCH:
            return step.ragged(options, query.shape[1], keys).attend(query, keys, values, scale)

        # So do long pieces of prompts, whose masks would cost more than their attention.
        is_prompt = width >= _MIN_PROMPT_TOKENS and not (options.chunk or step.branches)
        if plain_softmax and options.causal and is_prompt and device.type == "cpu":
            outputs = [
                attend_prompt(query[new], keys[slot, :, :end], values[slot, :, :end], scale, window)
                for slot, new, end in step.sequences()
            ]
            return torch.cat(outputs)

        # 1. Take the part of the cache that is in use: [B, kv heads, length, D].
        slots = step.slots if isinstance(step.slots, slice) else step.slots.to(device)
        keys, values = keys[slots, :, : step.length], values[slots, :, : step.length]

        # 2. Pad the queries to [B, Q, heads, D]. Heads that share keys then go in as further
        # queries, [B, kv heads, groups * Q, D], so that the cache is read once.
        groups = query.shape[1] // kv_heads
        needs_padding = len(query) != batch * width
        if needs_padding:
            queries = query[step.padded_tokens.to(device)]
        else:
            queries = query.unflatten(0, (batch, width))
        queries = queries.transpose(1, 2).to(keys.dtype).reshape(batch, kv_heads, -1, head_size)

        # 3. Attend.
        if plain_softmax:
            bias = step.bias(options, groups, keys)
            with sdpa_kernel(BACKENDS) if keys.is_cuda else nullcontext():
                output = scaled_dot_product_attention(queries, keys, values, bias, scale=scale)
        else:
            visible = step.mask(options, groups, device)
            output = attend_by_scores(queries, keys, values, visible, options)

        # 4. Go back to [B * Q, heads, D], and drop the padding.
        output = output.reshape(batch, -1, width, head_size).transpose(1, 2).flatten(0, 1)
        return output[step.unpadded.to(device)] if needs_padding else output
