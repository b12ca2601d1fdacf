"""The DFlash network.

A block is the token at its anchor and then mask tokens, and each of those guesses the token at its
own position. Every layer attends to the target's states before the anchor, and to the block.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from specflow.base.transfers import to_device
from specflow.decoding.proposer import CacheLimits, Proposer
from specflow.drafts.dflash.config import DFlash, DFlashArchitecture
from specflow.drafts.draft import Guesses
from specflow.drafts.nn.attention import attend_runs
from specflow.drafts.nn.layers import Layer, RMSNorm
from specflow.drafts.parallel import Parallel
from specflow.drafts.scaled import ScaledInputDraft
from specflow.states.packing import Pack
from specflow.target.head import TargetHead


class DFlashDraft(ScaledInputDraft):
    layers: Any
    starts_from_state_dict = True

    def __init__(self, shape: DFlashArchitecture, settings: DFlash) -> None:
        super().__init__(shape.model_dump(), settings.scale_inputs)
        self.shape, self.settings = shape, settings
        self.hidden_norm = RMSNorm(shape.hidden_size, shape.rms_norm_eps)
        self.layers = nn.ModuleList(
            Layer(shape, head_norms=True) for _ in range(shape.num_hidden_layers)
        )
        self.norm = RMSNorm(shape.hidden_size, shape.rms_norm_eps)
        # vLLM's CPU build gives every layer's context the first layer's k_norm, so in a new draft
        # they stay equal.
        for layer in self.layers:
            layer.self_attn.k_norm.requires_grad_(settings.path is not None)

    def sharded_layers(self) -> list[nn.Module]:
        return list(self.layers)

    def context(self, aux: Tensor, positions: Tensor) -> list[Tensor]:
        """Each layer's keys and values for the target's states."""
        state = self.hidden_norm(self.fuse(aux))
        return [layer.self_attn.key_value(state, positions) for layer in self.layers]

    def blocks(
        self, anchors: Tensor, positions: Tensor, attend: Callable[[int, Tensor, Tensor], Tensor]
    ) -> Tensor:
        """The head's input [n, B - 1, H], from the anchors' tokens [n] and positions [n, B]."""
        tokens = torch.full_like(positions, self.shape.mask_token_id)
        tokens[:, 0] = anchors
        state, at = self.embedding[tokens.flatten()].to(self.norm.weight.dtype), positions.flatten()
        for index, layer in enumerate(self.layers):
            x, attention = layer.input_layernorm(state), layer.self_attn
            attended = attend(index, attention.query(x, at), attention.key_value(x, at))
            state = layer.leave(attended, state)
        return self.norm(state.unflatten(0, positions.shape)[:, 1:])

    def forward(self, pack: Pack, depth: int | None = None) -> Guesses:
        device, positions = pack.tokens.device, pack.positions
        starts = pack.mask & pack.mask.roll(-1) & (positions > 0) & (positions.roll(-1) > 0)
        if depth is None:
            starts &= pack.chance() < self.settings.anchor_share
        # Without an anchor, a rank still has to take a step. It guesses once, at no weight.
        anchors = starts.nonzero()[:, 0] if starts.any() else torch.tensor([1])
        slots = torch.arange(depth + 1 if depth else self.shape.block_size)
        at = positions[anchors, None] + slots  # [n, B]
        context = self.context(pack.aux, to_device(positions, device))

        def attend(layer: int, query: Tensor, key_value: Tensor) -> Tensor:
            seen = (context[layer], key_value.unflatten(1, at.shape), pack.lengths)
            sight = (self.shape.window(layer), self.shape.is_causal(layer))
            return attend_runs(query.unflatten(0, at.shape), anchors - 1, *seen, *sight).flatten(
                0, 1
            )

        features = self.blocks(
            pack.tokens[to_device(anchors, device)], to_device(at, device), attend
        )
        places = (anchors[:, None] + slots[1:]).clamp(max=len(positions) - 1)
        counted = pack.mask[places] & (positions[places] == at[:, 1:])
        counted[:, 0] = True
        block, guess = counted.nonzero().T
        features = features[to_device(block, device), to_device(guess, device)]
        guesses = Guesses(features, places[block, guess], guess, starts[anchors[block]].float())
        if self.settings.slot_weights == "dpace":
            guesses.reweigh = partial(_dpace, counted)
        else:
            guesses.weight *= (-guess / self.settings.slot_decay).exp()
        return guesses

    def predicted_lengths(self) -> list[int]:
        """An engine's block is as long as it drafts, and a block's slots see each other."""
        return [self.shape.block_size - 1]

    def proposer(self, room: CacheLimits) -> Proposer:
        return _Proposer(self, room)

    def initialise(self, target: TargetHead, vocabulary: Tensor, example: Pack) -> None:
        super().initialise(target, vocabulary, example)
        self.norm.weight.data.copy_(target.norm)


def _dpace(counted: Tensor, confidence: Tensor) -> Tensor:
    """A guess weighs the chances, smoothed, of accepting up to it and up to each later one."""
    places = tuple(to_device(counted.nonzero().T, confidence.device))
    smoothed = confidence.new_ones(counted.shape).index_put(places, (confidence + 1) / 2)
    chances = smoothed.cumprod(1) * to_device(counted, confidence.device)
    return chances.flip(1).cumsum(1).flip(1)[places]


class _Proposer(Parallel):
    draft: DFlashDraft

    def guess(self, tokens: Sequence[list[int]], states: Sequence[Tensor]) -> Tensor:
        draft, cache, slots = self.draft, self.cache, range(len(tokens))
        known = cache.advance(slots, self.rewind(tokens, states))
        aux = torch.cat(list(states))[:, :-1].flatten(1)
        for layer, key_value in enumerate(draft.context(aux, known.positions)):
            cache.store(layer, known, *key_value)
        step = cache.advance(slots, [self.depth + 1] * len(slots))

        def attend(layer: int, query: Tensor, key_value: Tensor) -> Tensor:
            cache.store(layer, step, *key_value)
            window, causal = draft.shape.window(layer), draft.shape.is_causal(layer)
            return cache.attend(layer, step, query, window=window, causal=causal)

        anchors = self.vocabulary.new_tensor([own[-1] for own in tokens])
        return draft.blocks(anchors, step.positions.view(len(slots), -1), attend)
