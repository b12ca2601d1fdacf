"""A target's multi-token-prediction (MTP) head, as a draft.

The head is one more of the target's own decoder layers, so Transformers supplies its classes.
`unrolled.py` shows how its steps are trained and decoded.
"""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from specflow.base.transfers import to_device
from specflow.drafts.nn.attention import Attend
from specflow.drafts.unrolled import Rows, UnrolledDraft
from specflow.runtime.cpu.linear import Linear
from specflow.target.config_json import transformers_config
from specflow.target.families import family_of


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attend: Attend, **_: Any
) -> tuple[Tensor, None]:
    """Let a Transformers layer, whose tensors are [1, heads, N, D], attend through `attend`."""
    key_value = torch.cat([key.to(value.dtype), value]).transpose(1, 2)
    return attend(0, query[0].transpose(0, 1), key_value)[None], None


AttentionInterface.register("specflow_mtp", _attention)


class MtpDraft(UnrolledDraft):
    layers: Any
    init_only_sets_state_dict = True

    def __init__(self, architecture: dict[str, Any], steps: int, decay: float) -> None:
        super().__init__(architecture)
        self.step_shares = [1.0] * steps
        self.step_weights = [decay**step for step in range(steps)]

        one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
        config = transformers_config(architecture["config"] | one_layer)
        config._attn_implementation = "specflow_mtp"
        mtp = family_of(architecture["config"]["model_type"]).mtp
        assert mtp
        self._position_axes, self.is_mimo = mtp.position_axes, mtp.mimo_layout
        modeling = import_module(f"transformers.models.{mtp.package}.modeling_{mtp.package}")
        norm_class = getattr(modeling, f"{mtp.class_prefix}RMSNorm")
        layer_class = getattr(modeling, f"{mtp.class_prefix}DecoderLayer")
        rotary_class = getattr(modeling, f"{mtp.rotary_prefix}RotaryEmbedding")

        def new_norm() -> nn.Module:
            return norm_class(config.hidden_size, eps=config.rms_norm_eps)

        # vLLM gives Qwen's heads the last state after the target's norm, and MiMo's before it.
        self.target_norm = nn.Identity() if self.is_mimo else new_norm().requires_grad_(False)
        self.pre_fc_norm_embedding = new_norm()
        self.pre_fc_norm_hidden = new_norm()
        self.norm = new_norm()
        self.fc = Linear(2 * config.hidden_size, config.hidden_size)
        self.layers = nn.ModuleList([layer_class(config, 0)])
        # In a tuple, not as a submodule, so that casting the draft leaves its frequencies exact.
        self._rotary = (rotary_class(config),)

    def sharded_layers(self) -> list[nn.Module]:
        return list(self.layers)

    def first_state(self, aux: Tensor, last: Tensor) -> Tensor:
        return self.target_norm(last)

    def step(
        self, tokens: Tensor, state: Tensor, positions: Tensor, attend: Attend, output_rows: Rows
    ) -> tuple[Tensor, Tensor]:
        state = self._fuse(tokens, state, positions)[None]  # Transformers wants a batch
        (rotary,) = self._rotary
        rotary.inv_freq = to_device(rotary.inv_freq, state.device)
        cos_sin = rotary(state, positions.expand(*self._position_axes, 1, -1))

        layer = self.layers[0]
        attended, _ = layer.self_attn(layer.input_layernorm(state), cos_sin, None, attend=attend)
        state = (state + attended)[:, output_rows]
        features = self.norm(state + layer.mlp(layer.post_attention_layernorm(state)))[0]
        return features, features

    def _fuse(self, tokens: Tensor, state: Tensor, positions: Tensor) -> Tensor:
        """Join each token's embedding and the state before it into the layer's input [N, H]."""
        embedded = self.embedding[tokens]
        if self.is_mimo:
            embedded = embedded * (positions > 0)[:, None]
        embedded, state = self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(state)
        joined = torch.cat([state, embedded] if self.is_mimo else [embedded, state], dim=-1)
        return self.fc(joined.to(self.norm.weight.dtype))  # type: ignore[arg-type]
