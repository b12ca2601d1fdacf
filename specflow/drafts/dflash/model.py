"""The DFlash network, which guesses a whole block of tokens in one pass.

A block starts at its anchor, the last token that is known. Its other slots hold mask tokens, and
each guesses the token at its own position. With the anchor at position 3 and a block size of 4:

    position    0    1    2  |  3    4     5     6
    input       h0   h1   h2 |  x3   mask  mask  mask
    guess                    |       x4    x5    x6
                the context  |  the block

The context is the target's hidden states, which give every layer keys and values but never go
through the layers. Only the block does, and it attends to the context and to itself. Training runs
the blocks of many anchors at once, over one shared context.

Shapes: n blocks of B slots, hidden size H.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from specflow.base.transfers import to_device
from specflow.decoding.proposer import CacheLimits, Proposer
from specflow.drafts.dflash.config import DFlash, DFlashArchitecture
from specflow.drafts.dflash.copying import context_channels, fitted_matcher, set_copying_heads
from specflow.drafts.dflash.initialisation import choose_codes, set_context, set_reading_heads
from specflow.drafts.draft import Guesses, ParameterGroup
from specflow.drafts.fitting import COPYING_EXAMPLE_TOKENS, ExampleRows
from specflow.drafts.nn.attention import Attend, attend_runs
from specflow.drafts.nn.layers import Layer, RMSNorm
from specflow.drafts.parallel import Parallel
from specflow.drafts.scaled import ScaledInputDraft
from specflow.runtime.attention import AttentionOptions
from specflow.states.packing import Pack
from specflow.target.head import TargetHead

_SAMPLE_TOKENS = 8192  # of the data, and of the vocabulary, whose lowest ids are the common ones
_MIN_EXAMPLE_ROWS = 16  # with fewer there is nothing to fit, and the attention stays random
_LOGIT_SHARE = 0.6  # of the usual first logits, as these lie where the head's rows differ most


class DFlashDraft(ScaledInputDraft):
    """DFlash's backbone. A subclass can add a head through the hooks of `Draft`."""

    layers: Any
    mask_embedding: Tensor | None  # [H]; frozen, like the rest of the embedding
    init_only_sets_state_dict = True

    def __init__(self, shape: DFlashArchitecture, settings: DFlash) -> None:
        super().__init__(shape.model_dump(), settings.scale_inputs)
        self.shape, self.settings = shape, settings
        self.fits_copying = settings.fits_copying()
        if self.fits_copying:
            self.example_tokens = COPYING_EXAMPLE_TOKENS
        self.hidden_norm = RMSNorm(shape.hidden_size, shape.rms_norm_eps)
        self.layers = nn.ModuleList(
            Layer(shape, head_norms=True) for _ in range(shape.num_hidden_layers)
        )
        self.norm = RMSNorm(shape.hidden_size, shape.rms_norm_eps)
        mask_embedding = torch.zeros(shape.hidden_size) if shape.has_mask_embedding else None
        self.register_buffer("mask_embedding", mask_embedding)
        # vLLM's CPU build gives every layer's context the first layer's k_norm, so in a new draft
        # they stay equal.
        for layer in self.layers:
            layer.self_attn.k_norm.requires_grad_(settings.path is not None)

    @torch.no_grad()
    def initialise(self, target: TargetHead, vocabulary: Tensor, example: Pack) -> None:
        super().initialise(target, vocabulary, example)
        self.norm.weight.copy_(target.norm * target.scale)
        if not self.settings.init_from_target:
            return
        self.norm.weight.fill_(_LOGIT_SHARE * self.modest_norm_weight())
        for layer in self.layers:  # each starts close to the identity
            layer.self_attn.o_proj.weight.mul_(0.1)
            layer.mlp.down_proj.weight.mul_(0.1)
        rows = self.example_rows(example, ahead=1)
        if len(rows.tokens) >= _MIN_EXAMPLE_ROWS:
            self._initialise_attention(rows, target, vocabulary)

    def _initialise_attention(
        self, rows: ExampleRows, target: TargetHead, vocabulary: Tensor
    ) -> None:
        reading, mask = self.layers[0].self_attn, self.shape.mask_token_id
        embedding = rms_norm(target.embedding.float(), [self.shape.hidden_size])
        some_rows = slice(None, None, len(rows.tokens) // _SAMPLE_TOKENS + 1)
        common_tokens = torch.cat([rows.tokens[some_rows], vocabulary[:_SAMPLE_TOKENS]])
        head_inputs = target.head_input(rows.last_states)
        codes = choose_codes(reading, rows, head_inputs, embedding, common_tokens, mask)

        if self.fits_copying:
            matcher = fitted_matcher(codes, rows, embedding, self.shape.head_dim)
            codes.summary = matcher.summary
            channels = context_channels(matcher, codes, rows, embedding)
            context_axes = set_context(self.fc, codes, rows, extra_channels=channels)
            set_copying_heads(
                self.layers[1].self_attn,
                matcher,
                context_axes=context_axes,
                token_codes=embedding[vocabulary] @ codes.token_axes.T,
                head=self.lm_head.weight,
            )
        else:
            set_context(self.fc, codes, rows, extra_channels=self.fc.weight[:0])

        context = self.hidden_norm(self.fc(rows.states[some_rows]))
        masks = embedding[mask].expand(len(common_tokens) // 4, -1)
        inputs = torch.cat([context, embedding[common_tokens], masks])
        set_reading_heads(reading, codes, inputs, nearest=self.shape.first_guess_slot)

    def parameter_groups(self) -> list[ParameterGroup]:
        """At the full learning rate, training would wash the fitted matcher out."""
        if not self.fits_copying:
            return []
        reading, copying = self.layers[0].self_attn, self.layers[1].self_attn
        reading_matrices = [weight for weight in reading.parameters() if weight.ndim == 2]
        return [
            ParameterGroup([self.fc.weight, *reading_matrices], lr_scale=0.35),
            ParameterGroup([copying.q_proj.weight, copying.k_proj.weight], lr_scale=0.2),
        ]

    def sharded_layers(self) -> list[nn.Module]:
        return list(self.layers)

    def predicted_lengths(self) -> list[int]:
        """An engine's block is as long as it drafts, and a block's slots see each other."""
        return [self.shape.block_size - self.shape.first_guess_slot]

    def proposer(self, room: CacheLimits) -> Proposer:
        return _DFlashProposer(self, room)

    # The network, which training and decoding share

    def context_key_values(self, aux: Tensor, positions: Tensor) -> list[Tensor]:
        """Return each layer's keys and values for the target's hidden states."""
        state = self.hidden_norm(self.fc(self.fc_input(aux)))
        return [layer.self_attn.key_value(state, positions) for layer in self.layers]

    def run_blocks(self, anchor_tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Return the head's input [n, guesses, H], for anchors [n] and block positions [n, B]."""
        tokens = torch.full_like(positions, self.shape.mask_token_id)
        tokens[:, 0] = anchor_tokens
        state = self.embedding[tokens.flatten()].to(self.norm.weight.dtype)
        if self.mask_embedding is not None:
            is_mask = tokens.view(-1, 1) == self.shape.mask_token_id
            state = torch.where(is_mask, self.mask_embedding.to(state.dtype), state)
        for index in range(len(self.layers)):
            state = self.run_layer(index, state, positions, attend)
        return self.norm(state.unflatten(0, positions.shape)[:, self.shape.first_guess_slot :])

    def run_layer(self, index: int, state: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Take the blocks' states [n * B, H], at `positions` [n, B], through one layer."""
        layer, flat_positions = self.layers[index], positions.flatten()
        normed = layer.input_layernorm(state)
        query = layer.self_attn.query(normed, flat_positions)
        key_value = layer.self_attn.key_value(normed, flat_positions)
        return layer.after_attention(attend(index, query, key_value), residual=state)

    # Training

    def forward(self, pack: Pack, depth: int | None = None) -> Guesses:
        device, positions = pack.tokens.device, pack.positions
        first_guess_slot = self.shape.first_guess_slot
        block_size = depth + first_guess_slot if depth else self.shape.block_size

        # 1. Choose anchors: reply tokens that another follows in the same document.
        can_guess = pack.mask & (positions > 0)
        is_anchor = can_guess & can_guess.roll(-1)
        if depth is None:
            is_anchor &= pack.chance() < self.settings.anchor_share
        # Without an anchor, a rank still has to take a step. It guesses once, at no weight.
        anchors = is_anchor.nonzero()[:, 0] if is_anchor.any() else torch.tensor([1])

        # 2. Run a block from each.
        features = self._run_from_anchors(pack, anchors, block_size)

        # 3. Keep the guesses whose token is in a reply of the anchor's document.
        offsets = torch.arange(1, block_size - first_guess_slot + 1)
        guessed = (anchors[:, None] + offsets).clamp(max=len(positions) - 1)  # [n, guesses]
        in_same_document = positions[guessed] == positions[anchors, None] + offsets
        is_kept = pack.mask[guessed] & in_same_document
        is_kept[:, 0] = True
        blocks, depths = is_kept.nonzero().T
        guesses = Guesses(
            features=features[to_device(blocks, device), to_device(depths, device)],
            token=guessed[blocks, depths],
            depth=depths,
            weight=is_anchor[anchors[blocks]].float(),
        )

        # 4. Weigh early guesses more, since a later one counts only if they are right.
        if self.settings.slot_weights == "dpace":
            guesses.reweigh = partial(_dpace_weights, is_kept)
        else:
            guesses.weight *= (-depths / self.settings.slot_decay).exp()
        return guesses

    def _run_from_anchors(self, pack: Pack, anchors: Tensor, block_size: int) -> Tensor:
        """`run_blocks` for the anchors at these indices of a pack."""
        device, positions = pack.tokens.device, pack.context_positions
        block_positions = positions[anchors, None] + torch.arange(block_size)  # [n, B]
        context = self.context_key_values(pack.aux, to_device(positions, device))

        def attend(layer: int, query: Tensor, key_value: Tensor) -> Tensor:
            attended = attend_runs(
                query.unflatten(0, block_positions.shape),
                rows=anchors - 1,
                context=context[layer],
                run_keys=key_value.unflatten(1, block_positions.shape),
                lengths=pack.context_lengths,
                window=self.shape.window(layer),
                causal=self.shape.is_causal(layer),
            )
            return attended.flatten(0, 1)

        anchor_tokens = pack.tokens[to_device(anchors, device)]
        return self.run_blocks(anchor_tokens, to_device(block_positions, device), attend)


def _dpace_weights(is_kept: Tensor, confidences: Tensor) -> Tensor:
    """Weigh each guess by its part in its block's expected acceptance length (D-PACE).

    That part is the sum of the chances of accepting up to it and up to each later guess.
    `is_kept` is [n, guesses], and `confidences` [M] has a value for each of its true entries.
    """
    device = confidences.device
    kept = tuple(to_device(is_kept.nonzero().T, device))
    smoothed = confidences.new_ones(is_kept.shape).index_put(kept, (confidences + 1) / 2)
    accepted_up_to = smoothed.cumprod(1) * to_device(is_kept, device)
    return accepted_up_to.flip(1).cumsum(1).flip(1)[kept]


class _DFlashProposer(Parallel):
    draft: DFlashDraft

    def guess(self, tokens: Sequence[list[int]], states: Sequence[Tensor]) -> Tensor:
        draft, cache, slots = self.draft, self.cache, range(len(tokens))
        # 1. Drop the last block from the cache, and add the target's new states to the context.
        context_pass = cache.begin_pass(slots, self.rewind(tokens, states))
        aux = torch.cat(list(states))[:, :-1].flatten(1)
        for layer, key_value in enumerate(draft.context_key_values(aux, context_pass.positions)):
            cache.store(layer, context_pass, *key_value)

        # 2. Run one block for each sequence, anchored at its last token.
        block_size = self.depth + draft.shape.first_guess_slot
        block_pass = cache.begin_pass(slots, [block_size] * len(slots))

        def attend(layer: int, query: Tensor, key_value: Tensor) -> Tensor:
            cache.store(layer, block_pass, *key_value)
            window, causal = draft.shape.window(layer), draft.shape.is_causal(layer)
            return cache.attend(
                layer, block_pass, query, AttentionOptions(window=window, causal=causal)
            )

        anchor_tokens = self.vocabulary.new_tensor([sequence[-1] for sequence in tokens])
        return draft.run_blocks(anchor_tokens, block_pass.positions.view(len(slots), -1), attend)
