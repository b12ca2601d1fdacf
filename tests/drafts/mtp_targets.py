"""Tiny seeded targets with an untrained MTP head, in their makers' layouts."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.target.families import make_target

HYBRID = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 128,  # as vLLM's CPU kernel needs
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "max_position_embeddings": 4096,
}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
MOE |= {"shared_expert_intermediate_size": 64}
ROPE = {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 0.25}
IMAGES = {"rope_parameters": ROPE | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}}
KINDS = {
    "mimo": ("qwen2", {"hidden_size": 128, "max_position_embeddings": 4096}),
    "qwen3_next": ("qwen3_next", HYBRID | MOE),
    "qwen3_5": ("qwen3_5_text", HYBRID | IMAGES),
    "qwen3_5_moe": ("qwen3_5_moe_text", HYBRID | MOE | IMAGES),
}
MIMO_CODE = """from transformers import Qwen2Config

class MiMoConfig(Qwen2Config):
    model_type = "mimo"
"""


def make_mtp_target(kind, folder, tokenizer_folder):
    family, traits = KINDS[kind]
    make_target(family, folder, tokenizer_folder, Path(), traits)
    config = json.loads((folder / "config.json").read_text())
    body, size = load_file(folder / "model.safetensors"), config["hidden_size"]
    (folder / "model.safetensors").unlink()
    layer = {k.split(".layers.3.")[1]: v.clone() for k, v in body.items() if ".layers.3." in k}
    one, joining = torch.ones(size), torch.randn(size, 2 * size) / size**0.5
    if kind == "mimo":
        head = {f"{name}_layernorm.weight": one.clone() for name in ("token", "hidden", "final")}
        head |= layer | {"input_proj.weight": joining}
        head = {f"model.mtp_layers.0.{name}": tensor for name, tensor in head.items()}
        config |= {"model_type": "mimo", "architectures": ["MiMoForCausalLM"]}
        config["auto_map"] = {"AutoConfig": "configuration_mimo.MiMoConfig"}
        config["num_nextn_predict_layers"] = 1
        (folder / "configuration_mimo.py").write_text(MIMO_CODE)
    else:
        norms = ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
        head = {f"mtp.{name}.weight": 0 * one for name in norms} | {"mtp.fc.weight": joining}
        head |= {f"mtp.layers.0.{name}": tensor for name, tensor in layer.items()}
    if kind.startswith("qwen3_5"):  # published with a vision tower
        config = {"model_type": kind, "text_config": config, "tie_word_embeddings": False}
        body = {
            k.replace("model.", "model.language_model.", 1): v
            for k, v in body.items()
            if "language_model" not in k
        } | {k: v for k, v in body.items() if "language_model" in k}
    shards = {"last.safetensors": head | {"lm_head.weight": body.pop("lm_head.weight")}}
    shards["first.safetensors"] = body
    for name, tensors in shards.items():
        save_file(tensors, folder / name, {"format": "pt"})
    index = {key: name for name, tensors in shards.items() for key in tensors}
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": index})
    )
    (folder / "config.json").write_text(json.dumps(config))
    return folder
