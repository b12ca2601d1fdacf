"""A tiny seeded model of each family, with the traits that have broken other trainers."""

import json
import shutil
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,  # not hidden_size / heads
    "vocab_size": 320,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MIXED = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 16}
# Each family's public config, if there is one, and what is laid over it.
FAMILIES = {
    "llama": (
        "meta-llama--Meta-Llama-3.1-8B",
        {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}, "rope_theta": 5e5},
    ),
    "qwen2": (None, {"rope_scaling": YARN, "max_position_embeddings": 4096, "hidden_size": 128}),
    "qwen3": ("Qwen--Qwen3-0.6B", {"tie_word_embeddings": True, "rope_theta": 1e6}),
    "qwen3_moe": (None, {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}),
    "mistral": (None, {"sliding_window": 16}),
    "gemma3_text": (None, MIXED | {"query_pre_attn_scalar": 48}),
    "gemma3": (None, MIXED),  # with a vision tower, and so a nested text_config
    "gpt_oss": ("openai--gpt-oss-20b", MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "phi3": (None, {"partial_rotary_factor": 0.5, "hidden_size": 128}),
}


def make_target(family, folder, tokenizer_folder, public_configs, traits=None):
    source, traits = (None, traits) if traits else FAMILIES[family]
    path = public_configs / f"{source}_config.json"
    base = json.loads(path.read_text()) if path.exists() else {}
    dropped = ("model_type", "quantization_config", "torch_dtype", "experts_per_token")
    values = {key: value for key, value in base.items() if key not in dropped} | SIZES | traits
    if family == "gemma3":
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
        vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
        values = {"text_config": values, "vision_config": vision, "mm_tokens_per_image": 4}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **values))
    for name, weight in model.named_parameters():  # large enough that every part matters
        if weight.ndim == 1:
            weight.data += 0.2 * torch.randn_like(weight)
        elif "embed_tokens" in name:
            weight.data.normal_(std=0.4)
        else:
            weight.data.normal_(std=(4 if "lm_head" in name else 0.6) / 64**0.5)
    model.save_pretrained(folder)
    for file in Path(tokenizer_folder).glob("tokenizer*"):
        shutil.copy(file, folder)
    return folder
