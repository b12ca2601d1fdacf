"""A tiny seeded model of any architecture in Transformers, made by shrinking its default config."""

import shutil
from pathlib import Path

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

LAYERS = 4
MAX_PARAMETERS = 30e6
# Each value replaces the default of whichever of these keys a config has. Windows are short and
# scales are not 1, so that a runner or a head that overlooked one would show.
_SMALL = [
    (LAYERS, "num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers"),
    (LAYERS, "num_decoder_layers num_encoder_layers num_blocks depth"),
    (64, "hidden_size d_model n_embd emb_dim embedding_size embedding_dim word_embed_proj_dim"),
    (64, "input_embedding_size output_embedding_size attention_hidden_size lru_width"),
    (64, "out_hidden_size"),
    (96, "intermediate_size ffn_dim n_inner d_inner dff ffn_hidden_size decoder_ffn_dim dim_ff"),
    (96, "encoder_ffn_dim intermediate_size_mlp dense_intermediate_size"),
    (4, "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads"),
    (4, "encoder_attention_heads linear_num_value_heads index_n_heads"),
    (2, "num_key_value_heads linear_num_key_heads"),
    (16, "head_dim d_head dim_head kv_channels qk_nope_head_dim v_head_dim index_head_dim"),
    (16, "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input"),
    (8, "qk_rope_head_dim rotary_dim"),
    (32, "kv_lora_rank q_lora_rank"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok moe_k moe_topk top_k_experts"),
    (32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    (32, "expert_ffn_hidden_size moe_shared_expert_intermediate_size"),
    (1, "n_group topk_group first_k_dense_replace n_groups mamba_n_groups num_dense_layers"),
    (16, "mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size mamba_head_dim"),
    (8, "mamba_n_heads mamba_num_heads"),
    (16, "sliding_window attention_chunk_size window_size attention_window_size index_topk"),
    (16, "floor_scale"),
    (320, "vocab_size vocab_size_per_layer_input"),
    (512, "max_position_embeddings n_positions max_seq_len max_target_positions"),
    (0, "pad_token_id"),
    (1, "bos_token_id"),
    (2, "eos_token_id"),
    (0.3, "logit_scale lm_head_multiplier"),
    (3.0, "logits_scaling"),
    (5.0, "final_logit_softcapping logits_soft_cap"),
    (True, "is_decoder"),
]
SMALL = {key: value for value, keys in _SMALL for key in keys.split()}
# What the text model of some architectures needs as well, to be consistent or to show a trait.
_GEMMA4 = {"global_head_dim": 32, "num_kv_shared_layers": 2}
_THREE_AXES = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_ZAMBA = {"attention_hidden_size": 128, "attention_head_dim": 32, "kv_channels": 32}
TRAITS = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _THREE_AXES["rope_parameters"]}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "emu3": {"vocabulary_map": {"<image>": 300, "<|extra_200|>": 301}},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "glm4v_text": _THREE_AXES,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"num_experts_per_token": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8, "zero_expert_num": 2},
    "mamba2": {"num_heads": 8},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "qwen2_5_vl_text": _THREE_AXES,
    "qwen4_exp_text": _INDEXER | {"indexer_budget": 16, "indexer_compress_ratio": 2},
    "reformer": {"axial_pos_embds": False},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "youtu": {"pad_token_id": None},  # or loading would zero its row of the embedding
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA,
    "zaya": {"num_experts_per_tok": 1},
}
# Vision-language wrappers that Transformers does not list as causal language models.
WRAPPERS = ["aya_vision", "glm4v", "internvl", "llava", "mistral3"]
WRAPPERS += ["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"]
ARCHITECTURES = sorted([*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *WRAPPERS])


class CannotBuild(Exception):
    """Transformers cannot build or run this architecture from the small config."""


def _small_values(config):
    """The values to change in a default config, and in those nested in it."""
    defaults = config.to_dict()
    values = {}
    for key, default in defaults.items():
        nested = config.__dict__.get(key)
        if hasattr(nested, "to_dict"):
            values[key] = _small_values(nested) | {"model_type": nested.model_type}
        elif key in SMALL and not isinstance(default, list | dict):
            values[key] = SMALL[key]
        elif isinstance(default, list) and len(default) == defaults.get("num_hidden_layers"):
            kinds = list(dict.fromkeys(map(repr, default)))  # a layer of each kind
            firsts = [default[list(map(repr, default)).index(kind)] for kind in kinds]
            values[key] = [SMALL[key]] * LAYERS if key in SMALL else (firsts * LAYERS)[:LAYERS]
    if "kv_lora_rank" in values:  # latent attention shares no keys, and derives its head size
        values["num_key_value_heads"] = 4
        values.pop("head_dim", None)
    return values | TRAITS.get(config.model_type, {})


def make_architecture(model_type, folder, tokenizer_folder):
    """Save a tiny model with a tokenizer, and return the model as Transformers loads it again."""
    has_vision = model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    auto = AutoModelForImageTextToText if has_vision else AutoModelForCausalLM
    try:
        config_class = CONFIG_MAPPING[model_type]
        config = config_class(**_small_values(config_class()))
        with torch.device("meta"):
            size = auto.from_config(config).num_parameters()
        if size > MAX_PARAMETERS:
            raise ValueError(f"it has {size} parameters")
        torch.manual_seed(0)
        model = auto.from_config(config, dtype=torch.float32)
        _randomise(model)
        model.save_pretrained(folder)
        model = auto.from_pretrained(folder, attn_implementation="eager").requires_grad_(False)
        assert model(input_ids=torch.arange(3, 60)[None], use_cache=False).logits.isfinite().all()
    except Exception as error:
        raise CannotBuild(f"{type(error).__name__}: {error}") from error
    for file in Path(tokenizer_folder).glob("tokenizer*"):
        shutil.copy(file, folder)
    return model


@torch.no_grad()
def _randomise(model):
    """Make the weights large enough that every part matters."""
    for weight in model.parameters():
        if weight.ndim == 1:
            weight += 0.2 * torch.randn_like(weight)
        else:
            weight.normal_(std=0.1)
    model.get_input_embeddings().weight.normal_(std=0.4)
