"""Wraps the target and the draft as modules that trace into the graphs that GenAI recognises.

GenAI finds hidden states by the names of nodes: the MLP's residual addition under `layers.N` in the
target, and under `midlayer` in the draft. So the attribute names here matter. It also moves `fc`
into the target, so no operation may come before `fc`.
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
from specflow.formats.format import Export, OpenVinoWeights
from specflow.formats.layers import layer_config, with_target_context
from specflow.formats.openvino.tracing import ATTENTION, TracedCache, save, trace
from specflow.target.config import Target
from specflow.target.config_json import for_transformers_4
from specflow.target.head import load_embedding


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
    """Export the draft, with the marks by which GenAI knows it for EAGLE-3."""
    architecture = with_target_context(export.header.architecture, export.target)
    draft = export.algorithm.build(architecture)
    draft.restore(export.weights)
    config = LlamaConfig(**layer_config(architecture) | {"attn_implementation": ATTENTION})
    states = {"hidden_states": torch.zeros(2, 3, 3 * architecture["hidden_size"])}
    model = trace(_Draft(draft, load_embedding(export.target), config), config, states)
    # GenAI reads the vocabulary map from a constant output.
    offsets = ops.constant(export.weights["d2t"].numpy().astype(np.int64), name="d2t")
    offsets.output(0).set_names({"d2t"})
    model.add_results([ops.result(offsets)])
    model.set_rt_info("True", "eagle3_mode")
    # It names a state by the layer whose output it is.
    output_ids = [layer_id - 1 for layer_id in architecture["layer_ids"]]
    model.set_rt_info(" ".join(map(str, output_ids)), "hidden_layers_list")
    save(model, folder, export.settings.openvino_weights)
    write_json(folder / "config.json", layer_config(architecture))
