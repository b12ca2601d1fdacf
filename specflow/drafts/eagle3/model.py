"""The EAGLE-3 network: decoder layers over a token's embedding and the state before that token.

`unrolled.py` shows how its steps are trained and decoded.
"""

from typing import Any

import torch
from torch import Tensor, nn

from specflow.drafts.draft import ParameterGroup
from specflow.drafts.eagle3.config import Eagle3Architecture, Eagle3Network
from specflow.drafts.eagle3.copying import fit_copying_heads
from specflow.drafts.eagle3.initialisation import initialise_attention
from specflow.drafts.fitting import COPYING_EXAMPLE_TOKENS
from specflow.drafts.nn.attention import Attend
from specflow.drafts.nn.layers import Layer, RMSNorm
from specflow.drafts.scaled import ScaledInputDraft
from specflow.drafts.unrolled import ALL_ROWS, Rows, UnrolledDraft
from specflow.formats.checkpoint import state_size
from specflow.states.packing import Pack
from specflow.target.head import TargetHead


class FirstLayer(Layer):
    """A layer whose attention reads the token's embedding and the state, side by side."""

    def __init__(self, shape: Eagle3Architecture) -> None:
        super().__init__(shape, 2 * shape.hidden_size, head_norms=shape.model_type == "qwen3")
        self.hidden_norm = RMSNorm(shape.hidden_size, shape.rms_norm_eps)
        self.norm_before_residual = shape.norm_before_residual

    def enter(self, embedded: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the attention's input [N, 2H], and the residual [N, H]."""
        normed_state = self.hidden_norm(state)
        attention_input = torch.cat([self.input_layernorm(embedded), normed_state], dim=-1)
        return attention_input, normed_state if self.norm_before_residual else state


class Eagle3Draft(ScaledInputDraft, UnrolledDraft):
    layers: Any
    init_only_sets_state_dict = True

    def __init__(self, shape: Eagle3Architecture, settings: Eagle3Network) -> None:
        super().__init__(shape.model_dump(), settings.scale_inputs)
        self.shape = shape
        self.init_from_target = settings.init_from_target
        is_fitted = settings.init_from_target and not settings.path
        self.fits_copying = is_fitted and bool(settings.copy_range)
        if self.fits_copying:
            self.example_tokens = COPYING_EXAMPLE_TOKENS
        self.step_shares, self.step_weights = settings.depth_shares(), settings.depth_weights()

        # Before `fc`, the target's states may get one norm together, or one for each layer.
        eps, width = shape.rms_norm_eps, state_size(self.architecture)
        layers_read = len(shape.layer_ids)
        self.input_norm = RMSNorm(layers_read * width, eps) if shape.norm_before_fc else None
        self.fc_norm = nn.ModuleList()
        if shape.fc_norm:
            self.fc_norm.extend(RMSNorm(width, eps) for _ in range(layers_read))

        self.layers = nn.ModuleList([FirstLayer(shape)])
        self.layers.extend(
            Layer(shape, head_norms=shape.model_type == "qwen3")
            for _ in range(1, shape.num_hidden_layers)
        )
        self.norm = RMSNorm(shape.hidden_size, eps)

    def sharded_layers(self) -> list[nn.Module]:
        return list(self.layers)

    def window(self, layer: int) -> int | None:
        return self.shape.window(layer)

    def first_state(self, aux: Tensor, last: Tensor) -> Tensor:
        return self.fc(self.fc_input(aux))

    def fc_input(self, aux: Tensor) -> Tensor:
        if self.input_norm is not None:
            aux = self.input_norm(aux)
        if self.fc_norm:
            by_layer = zip(self.fc_norm, aux.chunk(len(self.fc_norm), dim=-1), strict=True)
            aux = torch.cat([norm(states) for norm, states in by_layer], dim=-1)
        return super().fc_input(aux)

    def step(
        self, tokens: Tensor, state: Tensor, positions: Tensor, attend: Attend, output_rows: Rows
    ) -> tuple[Tensor, Tensor]:
        attention_input, state = self.layers[0].enter(self.embedding[tokens], state)
        for index, layer in enumerate(self.layers):
            if index > 0:
                attention_input = layer.input_layernorm(state)
            # Only the last layer can skip rows: the next layer needs a key for every one.
            rows = output_rows if layer is self.layers[-1] else ALL_ROWS
            query = layer.self_attn.query(attention_input[rows], positions[rows])
            key_value = layer.self_attn.key_value(attention_input, positions)
            state = layer.after_attention(attend(index, query, key_value), residual=state[rows])
        features = self.norm(state)
        return features, features if self.shape.norm_output else state

    @torch.no_grad()
    def initialise(self, target: TargetHead, vocabulary: Tensor, example: Pack) -> None:
        super().initialise(target, vocabulary, example)
        if not self.init_from_target:
            return
        head = self.lm_head.weight
        self.norm.weight.fill_(self.modest_norm_weight())
        for layer in self.layers:  # each starts close to the identity
            layer.self_attn.o_proj.weight.mul_(0.1)
            layer.mlp.down_proj.weight.mul_(0.1)
        reply_rows = example.mask.roll(-1)
        initialise_attention(
            self.layers[0].self_attn,
            self.fc,
            fc_inputs=self.fc_input(example.aux[reply_rows].float()),
            row_embeddings=target.embedding[example.tokens[reply_rows]],
            vocabulary_embeddings=target.embedding[vocabulary],
            head=head,
        )
        if self.fits_copying:
            attention, rows = self.layers[0].self_attn, self.example_rows(example, ahead=2)
            fit_copying_heads(attention, self.fc, rows, target.embedding, vocabulary)

    def parameter_groups(self) -> list[ParameterGroup]:
        """At the full learning rate, training would wash the fitted matcher out."""
        if not self.fits_copying:
            return []
        attention = self.layers[0].self_attn
        return [
            ParameterGroup([attention.q_proj.weight, attention.k_proj.weight], lr_scale=0.3),
            ParameterGroup([self.fc.weight], lr_scale=0.5),
        ]

    def measure_inputs(self, example: Pack) -> None:
        """A scale before `fc` would be redundant after a norm."""
        if self.input_norm is None and not self.fc_norm:
            super().measure_inputs(example)
