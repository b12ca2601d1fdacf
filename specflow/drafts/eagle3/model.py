"""The EAGLE-3 network."""

from typing import Any

import torch
from torch import Tensor, nn

from specflow.drafts.architecture import state_size
from specflow.drafts.eagle3.config import Eagle3Architecture, Eagle3Network
from specflow.drafts.eagle3.first_weights import wire
from specflow.drafts.nn.layers import Layer, RMSNorm
from specflow.drafts.scaled import ScaledInputDraft
from specflow.drafts.unrolled import ALL, Attend, Kept, UnrolledDraft
from specflow.states.packing import Pack
from specflow.target.head import TargetHead

_LOGIT_SPREAD = 2.5  # the standard deviation of a new draft's logits


class FirstLayer(Layer):
    """It attends over the token's embedding and the state, side by side."""

    def __init__(self, shape: Eagle3Architecture) -> None:
        super().__init__(shape, 2 * shape.hidden_size)
        self.hidden_norm = RMSNorm(shape.hidden_size, shape.rms_norm_eps)
        self.norm_before_residual = shape.norm_before_residual

    def enter(self, embedded: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The attention's input [N, 2H], and the residual [N, H]."""
        normed = self.hidden_norm(state)
        joined = torch.cat([self.input_layernorm(embedded), normed], dim=-1)
        return joined, normed if self.norm_before_residual else state


class Eagle3Draft(ScaledInputDraft, UnrolledDraft):
    layers: Any
    starts_from_state_dict = True

    def __init__(self, shape: Eagle3Architecture, settings: Eagle3Network) -> None:
        super().__init__(shape.model_dump(), settings.scale_inputs)
        self.shape, self.from_target = shape, settings.init_from_target
        self.shares, self.weights = settings.depth_shares(), settings.depth_weights()
        eps, count = shape.rms_norm_eps, len(shape.layer_ids)
        width = state_size(self.architecture)
        self.input_norm = RMSNorm(count * width, eps) if shape.norm_before_fc else None
        self.fc_norm = nn.ModuleList(RMSNorm(width, eps) for _ in range(count * shape.fc_norm))
        self.layers = nn.ModuleList([FirstLayer(shape)])
        self.layers.extend(Layer(shape) for _ in range(1, shape.num_hidden_layers))
        self.norm = RMSNorm(shape.hidden_size, eps)

    def sharded_layers(self) -> list[nn.Module]:
        return list(self.layers)

    def window(self, layer: int) -> int | None:
        return self.shape.window(layer)

    def first_state(self, aux: Tensor, last: Tensor) -> Tensor:
        return self.fuse(self._normed(aux))

    def _normed(self, aux: Tensor) -> Tensor:
        if self.input_norm is not None:
            aux = self.input_norm(aux)
        if self.fc_norm:
            parts = zip(self.fc_norm, aux.chunk(len(self.fc_norm), dim=-1), strict=True)
            aux = torch.cat([norm(part) for norm, part in parts], dim=-1)
        return aux

    def step(
        self, tokens: Tensor, state: Tensor, positions: Tensor, attend: Attend, kept: Kept
    ) -> tuple[Tensor, Tensor]:
        x, state = self.layers[0].enter(self.embedding[tokens], state)
        for index, layer in enumerate(self.layers):
            x = layer.input_layernorm(state) if index else x
            rows = kept if layer is self.layers[-1] else ALL  # the next layer needs every key
            query = layer.self_attn.query(x[rows], positions[rows])
            attended = attend(index, query, layer.self_attn.key_value(x, positions))
            state = layer.leave(attended, state[rows])
        features = self.norm(state)
        return features, features if self.shape.norm_output else state

    @torch.no_grad()
    def initialise(self, target: TargetHead, vocabulary: Tensor, example: Pack) -> None:
        super().initialise(target, vocabulary, example)
        if not self.from_target:
            return
        head = self.lm_head.weight
        self.norm.weight.fill_(
            _LOGIT_SPREAD / head.var(0, correction=0).sum().sqrt().clamp(min=1e-3)
        )
        for layer in self.layers:  # each starts close to the identity
            layer.self_attn.o_proj.weight.mul_(0.1)
            layer.mlp.down_proj.weight.mul_(0.1)
        rows = example.mask.roll(-1)
        inputs = self._normed(example.aux[rows].float()) * self.input_scale
        embedded = target.embedding[example.tokens[rows]]
        words = (target.embedding[vocabulary], head)
        wire(self.layers[0].self_attn, self.fc, inputs, embedded, words)

    def measure_inputs(self, example: Pack) -> None:
        if self.input_norm is None and not self.fc_norm:
            super().measure_inputs(example)
