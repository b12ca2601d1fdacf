"""A target's MTP head: one more of its own decoder layers, which Transformers supplies."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from specflow.base.transfers import to_device
from specflow.drafts.unrolled import Attend, Kept, UnrolledDraft
from specflow.target.config import transformers_config
from specflow.target.families import family_of


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attend: Attend, **_: Any
) -> tuple[Tensor, None]:
    key_value = torch.cat([key.to(value.dtype), value]).transpose(1, 2)
    return attend(0, query[0].transpose(0, 1), key_value)[None], None


AttentionInterface.register("specflow_mtp", _attention)


class MtpDraft(UnrolledDraft):
    layers: Any
    starts_from_state_dict = True

    def __init__(self, architecture: dict[str, Any], steps: int, decay: float) -> None:
        super().__init__(architecture)
        self.shares, self.weights = [1.0] * steps, [decay**step for step in range(steps)]
        one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
        config = transformers_config(architecture["config"] | one_layer)
        config._attn_implementation = "specflow_mtp"
        head = family_of(architecture["config"]["model_type"]).mtp
        assert head
        folder, prefix, rotary = head.package, head.class_prefix, head.rotary_prefix
        self._axes, self.is_mimo = head.position_axes, head.mimo_layout
        classes = vars(import_module(f"transformers.models.{folder}.modeling_{folder}"))

        def norm() -> nn.Module:
            return classes[f"{prefix}RMSNorm"](config.hidden_size, eps=config.rms_norm_eps)

        # vLLM gives Qwen's heads the last state after the target's norm, and MiMo's before it.
        self.target_norm = nn.Identity() if self.is_mimo else norm().requires_grad_(False)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = norm(), norm(), norm()
        self.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.layers = nn.ModuleList([classes[f"{prefix}DecoderLayer"](config, 0)])
        # In a tuple, not as a submodule, so that casting the draft leaves its frequencies exact.
        self._rotary = (classes[f"{rotary}RotaryEmbedding"](config),)

    def sharded_layers(self) -> list[nn.Module]:
        return list(self.layers)

    def first_state(self, aux: Tensor, last: Tensor) -> Tensor:
        return self.target_norm(last)

    def step(
        self, tokens: Tensor, state: Tensor, positions: Tensor, attend: Attend, kept: Kept
    ) -> tuple[Tensor, Tensor]:
        layer, embedded = self.layers[0], self.embedding[tokens]
        if self.is_mimo:
            embedded = embedded * (positions > 0)[:, None]
        parts = [self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(state)]
        joined = torch.cat(parts[::-1] if self.is_mimo else parts, dim=-1)
        state = self.fc(joined.to(self.norm.weight.dtype))[None]  # type: ignore[arg-type]
        (rotary,) = self._rotary
        rotary.inv_freq = to_device(rotary.inv_freq, state.device)
        angles = rotary(state, positions.expand(*self._axes, 1, -1))
        attended, _ = layer.self_attn(layer.input_layernorm(state), angles, None, attend=attend)
        state = (state + attended)[:, kept]
        features = self.norm(state + layer.mlp(layer.post_attention_layernorm(state)))[0]
        return features, features
