"""The target and the draft as modules that trace into the graphs that GenAI recognises.

It finds states by the names of nodes: the MLP's residual addition under `layers.N` in the target,
and under `midlayer` in the draft. It moves `fc` into the target, so nothing may come before it.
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
from specflow.data.template import ChatTemplate
from specflow.formats.config import OpenVinoWeights
from specflow.formats.format import Export
from specflow.formats.layers import layer_config
from specflow.formats.openvino.tracing import ATTENTION, Past, save, trace
from specflow.target.config import Target
from specflow.target.head import load_embedding


class _Target(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.lm_head = model.model, model.lm_head

    def forward(self, ids: Tensor, mask: Tensor, positions: Tensor, *cached: Tensor) -> Any:
        past, state = Past(cached, mask, ids), self.model.embed_tokens(ids)
        angles = self.model.rotary_emb(state, positions)
        for layer in self.model.layers:
            state = layer(state, position_embeddings=angles, past=past)
        return self.lm_head(self.model.norm(state)), *past.present


class _Midlayer(nn.Module):
    def __init__(self, layer: Any, config: Any) -> None:
        super().__init__()
        self.layer, self.attention = layer, LlamaAttention(config, 0)
        for name in ("q_proj", "k_proj", "v_proj", "o_proj"):
            setattr(self.attention, name, getattr(layer.self_attn, name))

    def forward(self, embedded: Tensor, state: Tensor, angles: Any, past: Past) -> Tensor:
        joined, residual = self.layer.enter(embedded, state)
        state = residual + self.attention(joined, angles, None, past=past)[0]
        return state + self.layer.mlp(self.layer.post_attention_layernorm(state))


class _Draft(nn.Module):
    def __init__(self, draft: Any, embedding: Tensor, config: Any) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding.from_pretrained(embedding.float())
        self.fc, self.norm, self.lm_head = draft.fc, draft.norm, draft.lm_head
        self.rotary_emb = LlamaRotaryEmbedding(config)
        self.midlayer = _Midlayer(draft.layers[0], config)

    def forward(
        self, ids: Tensor, mask: Tensor, positions: Tensor, states: Tensor, *cached: Tensor
    ) -> Any:
        past, embedded = Past(cached, mask, ids), self.embed_tokens(ids)
        state = self.midlayer(embedded, self.fc(states), self.rotary_emb(embedded, positions), past)
        return self.lm_head(self.norm(state)), *past.present


def write_target(folder: Path, target: Target, weights: OpenVinoWeights) -> None:
    options = {"dtype": "float32", "attn_implementation": ATTENTION, **target.loading_options()}
    model = AutoModelForCausalLM.from_pretrained(target.path, use_kernels=False, **options)
    save(trace(_Target(model), model.config, {}), folder, weights)
    template = ChatTemplate(target)
    model.config.save_pretrained(folder)
    GenerationConfig(eos_token_id=template.stop_ids).save_pretrained(folder)
    parts = convert_tokenizer(copy.deepcopy(template.tokenizer), with_detokenizer=True)
    for name, part in zip(("tokenizer", "detokenizer"), parts, strict=True):
        ov.save_model(part, folder / f"openvino_{name}.xml")


def write_draft(folder: Path, export: Export) -> None:
    shape = export.header.architecture
    draft = export.algorithm.build(shape)
    draft.restore(export.weights)
    config = LlamaConfig(**layer_config(shape) | {"attn_implementation": ATTENTION})
    states = {"hidden_states": torch.zeros(2, 3, 3 * shape["hidden_size"])}
    model = trace(_Draft(draft, load_embedding(export.target), config), config, states)
    offsets = ops.constant(export.weights["d2t"].numpy().astype(np.int64), name="d2t")
    offsets.output(0).set_names({"d2t"})
    model.add_results([ops.result(offsets)])
    model.set_rt_info("True", "eagle3_mode")
    model.set_rt_info(" ".join(str(i - 1) for i in shape["layer_ids"]), "hidden_layers_list")
    save(model, folder, export.settings.openvino_weights)
    write_json(folder / "config.json", layer_config(shape))
