"""Exports a DFlash draft as the graph that GenAI runs once for each step.

With n newly accepted rows and N guesses, it gets the n rows' hidden states, the block's N + 1
tokens, and the positions of both. GenAI never trims its cache, so only the context goes into that.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import repeat_kv

from specflow.base.files import write_json
from specflow.formats.checkpoint import state_size
from specflow.formats.format import Export
from specflow.formats.layers import layer_config, with_target_context
from specflow.formats.openvino.tracing import save, trace

_OUTSIDE_VOCABULARY = -1e4  # as a logit


class _BlockDraft(nn.Module):
    def __init__(self, draft: Any, embedding: Tensor) -> None:
        super().__init__()
        self.draft = draft
        self.embed_tokens = nn.Embedding.from_pretrained(embedding.float())
        # GenAI has no vocabulary map for DFlash, so each of the target's tokens picks its logit.
        ids = draft.draft_ids(torch.arange(len(embedding)))
        self.register_buffer("draft_ids", ids.clamp(min=0))
        self.register_buffer("penalty", (ids < 0) * _OUTSIDE_VOCABULARY)

    def forward(
        self, ids: Tensor, mask: Tensor, positions: Tensor, states: Tensor, *cached: Tensor
    ) -> Any:
        draft, new_rows = self.draft, states.shape[1]
        context, state = draft.hidden_norm(draft.fc(states)), self.embed_tokens(ids)
        context_positions, block_positions = positions[:, :new_rows], positions[:, new_rows:]
        padding = (mask[:, None, None, :] == 0).float() * torch.finfo(torch.float16).min
        present: list[Tensor] = []
        for layer in draft.layers:
            attention, normed = layer.self_attn, layer.input_layernorm(state)
            new = _keys_and_values(attention, context, context_positions)
            kept = [torch.cat([cached[len(present) + part], new[part]], 2) for part in (0, 1)]
            present += kept
            own = _keys_and_values(attention, normed, block_positions)
            query = _rotated(attention, attention.q_norm, attention.q_proj(normed), block_positions)
            group = draft.shape.num_attention_heads // draft.shape.num_key_value_heads
            key, value = (
                repeat_kv(torch.cat(pair, 2), group) for pair in zip(kept, own, strict=True)
            )
            attended = nn.functional.scaled_dot_product_attention(query, key, value, padding)
            state = state + attention.o_proj(attended.transpose(1, 2).flatten(2))
            state = state + layer.mlp(layer.post_attention_layernorm(state))
        logits = draft.lm_head(draft.norm(state[:, 1:]))  # the anchor's row makes no guess
        return logits.index_select(-1, self.draft_ids) + self.penalty, *present


def _keys_and_values(attention: Any, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Return two of [batch, kv heads, rows, head_dim]."""
    key = _rotated(attention, attention.k_norm, attention.k_proj(x), positions)
    return key, _by_head(attention, attention.v_proj(x))


def _by_head(attention: Any, x: Tensor) -> Tensor:
    return x.view(x.shape[0], x.shape[1], -1, attention.head_dim).transpose(1, 2)


def _rotated(attention: Any, norm: nn.Module, x: Tensor, positions: Tensor) -> Tensor:
    first, second = norm(_by_head(attention, x)).chunk(2, dim=-1)
    angles = positions[:, None, :, None].float() * attention.rotate.frequencies
    cos, sin = angles.cos() * attention.rotate.scale, angles.sin() * attention.rotate.scale
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def write_block_draft(folder: Path, export: Export) -> None:
    """Export the draft, with the marks by which GenAI knows it for DFlash."""
    architecture = with_target_context(export.header.architecture, export.target)
    draft = export.algorithm.build(architecture)
    draft.restore(export.weights)
    layers = layer_config(architecture)
    width = state_size(architecture) * len(architecture["layer_ids"])
    # The example has 5 cached rows, 4 new ones and a block of 3.
    inputs = {
        "attention_mask": torch.ones(2, 12, dtype=torch.long),
        "position_ids": torch.arange(5, 12).repeat(2, 1),
        "hidden_states": torch.zeros(2, 4, width),
    }
    config = LlamaConfig(**layers | {"model_type": "llama"})
    model = trace(_BlockDraft(draft, export.embedding()), config, inputs)
    model.set_rt_info("True", "dflash_mode")
    model.set_rt_info(str(architecture["mask_token_id"]), ["dflash", "mask_token_id"])
    # It names a state by the layer whose output it is.
    output_ids = [layer_id - 1 for layer_id in architecture["layer_ids"]]
    model.set_rt_info(",".join(map(str, output_ids)), ["dflash", "target_layer_ids"])
    save(model, folder, export.settings.openvino_weights)
    write_json(folder / "config.json", layers)
