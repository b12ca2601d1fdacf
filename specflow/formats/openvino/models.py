"""Wraps the target and the draft as modules that trace into the graphs that GenAI recognises.

GenAI finds hidden states by the names of nodes: the MLP's residual addition under `layers.N` in the
target, and under `midlayer` in EAGLE-3. So the attribute names here matter. It also moves that
draft's `fc` into the target, so no operation may come before it.
"""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import torch
from openvino import opset13 as ops
from openvino_tokenizers import convert_tokenizer
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, GenerationConfig, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaRotaryEmbedding

from specflow.base.files import write_json
from specflow.chat.template import ChatTemplate
from specflow.formats.checkpoint import state_size
from specflow.formats.format import Export, OpenVinoWeights
from specflow.formats.layers import layer_config, with_target_context
from specflow.formats.openvino.tracing import ATTENTION, TracedCache, attend, save, trace
from specflow.target.config import Target
from specflow.target.config_json import for_transformers_4

_OUTSIDE_VOCABULARY = -1e4  # as a logit


class _Target(nn.Module):
    """A Transformers LLM that takes its cache as flat tensors, and returns it after the logits."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.lm_head = model.model, model.lm_head

    def forward(self, ids: Tensor, mask: Tensor, positions: Tensor, *cached: Tensor) -> Any:
        past, state = TracedCache(cached, mask, ids), self.model.embed_tokens(ids)
        angles = self.model.rotary_emb(state, positions)
        for layer in self.model.layers:
            state = layer(state, position_embeddings=angles, past=past)
        return self.lm_head(self.model.norm(state)), *past.present


class _Midlayer(nn.Module):
    """The draft's layer, with its projections moved into Transformers' attention, which traces."""

    def __init__(self, layer: Any, config: Any) -> None:
        super().__init__()
        self.layer, self.attention = layer, LlamaAttention(config, 0)
        for name in ("q_proj", "k_proj", "v_proj", "o_proj"):
            setattr(self.attention, name, getattr(layer.self_attn, name))

    def forward(self, embedded: Tensor, state: Tensor, angles: Any, past: TracedCache) -> Tensor:
        joined, residual = self.layer.enter(embedded, state)
        state = residual + self.attention(joined, angles, None, past=past)[0]
        return state + self.layer.mlp(self.layer.post_attention_layernorm(state))


class _Draft(nn.Module):
    """The draft, called like `_Target` but also with the target's three hidden states, joined."""

    def __init__(self, draft: Any, embedding: Tensor, config: Any) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding.from_pretrained(embedding.float())
        self.fc, self.norm, self.lm_head = draft.fc, draft.norm, draft.lm_head
        self.rotary_emb = LlamaRotaryEmbedding(config)
        self.midlayer = _Midlayer(draft.layers[0], config)

    def forward(
        self, ids: Tensor, mask: Tensor, positions: Tensor, states: Tensor, *cached: Tensor
    ) -> Any:
        past, embedded = TracedCache(cached, mask, ids), self.embed_tokens(ids)
        state = self.midlayer(embedded, self.fc(states), self.rotary_emb(embedded, positions), past)
        return self.lm_head(self.norm(state)), *past.present


class _BlockDraft(nn.Module):
    """A DFlash draft, as the graph that GenAI runs once for each step.

    With n newly accepted rows and N guesses, it gets the n rows' hidden states, the block's N + 1
    tokens, and the positions of both. GenAI never trims its cache, so only the context goes there.
    """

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
        draft, new_rows, past = self.draft, states.shape[1], TracedCache(cached, mask, ids)
        context = draft.context_key_values(states.flatten(0, 1), positions[:, :new_rows].flatten())
        padding = (mask[:, None, None, :] == 0).float() * torch.finfo(torch.float16).min
        groups = draft.shape.num_attention_heads // draft.shape.num_key_value_heads

        def batched(x: Tensor) -> Tensor:
            """[batch * rows, heads, head_dim] -> [batch, heads, rows, head_dim]"""
            return x.reshape(ids.shape[0], -1, *map(int, x.shape[1:])).transpose(1, 2)

        def attend_block(layer: int, query: Tensor, key_value: Tensor) -> Tensor:
            kept = past.update(batched(context[layer][0]), batched(context[layer][1]))
            key, value = (torch.cat([kept[part], batched(key_value[part])], 2) for part in (0, 1))
            return attend(batched(query), key, value, padding, groups).flatten(0, 1)

        state = self.embed_tokens(ids).flatten(0, 1)
        for layer in range(len(draft.layers)):
            state = draft.run_layer(layer, state, positions[:, new_rows:], attend_block)
        state = state.reshape(*ids.shape, draft.shape.hidden_size)
        logits = draft.lm_head(draft.norm(state[:, 1:]))  # the anchor's row makes no guess
        return logits.index_select(-1, self.draft_ids) + self.penalty, *past.present


def write_target(folder: Path, target: Target, weights: OpenVinoWeights) -> None:
    """Export an LLM with its tokenizer, under the file names that optimum-intel uses."""
    options = {"dtype": "float32", "attn_implementation": ATTENTION, **target.loading_options()}
    model = AutoModelForCausalLM.from_pretrained(target.path, use_kernels=False, **options)
    save(trace(_Target(model), model.config, extra_inputs={}), folder, weights)
    template = ChatTemplate(target)
    write_json(folder / "config.json", for_transformers_4(model.config.to_diff_dict()))
    GenerationConfig(eos_token_id=template.stop_ids).save_pretrained(folder)
    tokenizer, detokenizer = convert_tokenizer(
        copy.deepcopy(template.tokenizer), with_detokenizer=True
    )
    ov.save_model(tokenizer, folder / "openvino_tokenizer.xml")
    ov.save_model(detokenizer, folder / "openvino_detokenizer.xml")


def write_draft(folder: Path, export: Export) -> None:
    """Export the draft, with the `rt_info` by which GenAI knows it for DFlash or EAGLE-3."""
    architecture = with_target_context(export.header.architecture, export.target)
    draft = export.algorithm.build(architecture)
    draft.restore(export.weights)
    layers = layer_config(architecture)
    config = LlamaConfig(**layers | {"model_type": "llama", "attn_implementation": ATTENTION})
    width = state_size(architecture) * len(architecture["layer_ids"])
    # GenAI names a state by the layer whose output it is.
    output_ids = [str(layer_id - 1) for layer_id in architecture["layer_ids"]]
    if export.header.algorithm == "dflash":
        inputs = {  # an example with 5 cached rows, 4 new ones and a block of 3
            "attention_mask": torch.ones(2, 12, dtype=torch.long),
            "position_ids": torch.arange(5, 12).repeat(2, 1),
            "hidden_states": torch.zeros(2, 4, width),
        }
        model = trace(_BlockDraft(draft, export.embedding()), config, inputs)
        model.set_rt_info("True", "dflash_mode")
        model.set_rt_info(str(architecture["mask_token_id"]), ["dflash", "mask_token_id"])
        model.set_rt_info(",".join(output_ids), ["dflash", "target_layer_ids"])
    else:
        inputs = {"hidden_states": torch.zeros(2, 3, width)}
        model = trace(_Draft(draft, export.embedding(), config), config, inputs)
        # GenAI reads the vocabulary map from a constant output.
        offsets = ops.constant(export.weights["d2t"].numpy().astype(np.int64), name="d2t")
        offsets.output(0).set_names({"d2t"})
        model.add_results([ops.result(offsets)])
        model.set_rt_info("True", "eagle3_mode")
        model.set_rt_info(" ".join(output_ids), "hidden_layers_list")
    save(model, folder, export.settings.openvino_weights)
    write_json(folder / "config.json", layers)
