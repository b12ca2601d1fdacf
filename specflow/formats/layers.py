"""Translates a draft's decoder layers to and from a Transformers config, for several formats.

A new draft's Llama layers are sized after its target's config, whatever the target's own layers are
like. This file also names the features that formats made for plain EAGLE-3 cannot hold.
"""

from collections.abc import Collection
from typing import Any

from specflow.base.errors import UserError
from specflow.formats.checkpoint import DraftHeader
from specflow.formats.declared import TRANSFORMERS_KEYS, agreed, harmless, read
from specflow.target.config import Target
from specflow.target.config_json import for_transformers_4, text_section

NORM_FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")  # EAGLE-3's
OTHER_WIDTH = "another width than its target's"
# The fields of an architecture that a Transformers config has under the same names.
_SHARED_KEYS = (
    *("model_type", "hidden_size", "vocab_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "rms_norm_eps"),
    *("rope_parameters", "max_position_embeddings"),
)
_DEFAULT_HEAD_DIM = 128  # for a target without attention
_DEFAULT_ROPE_THETA = 1e6  # for a target without RoPE
# Families whose layers all slide, although their configs have no `layer_types` to say so.
_ALL_SLIDING = ("mistral", "mixtral", "phi3", "phimoe", "starcoder2")
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_ROPE_KEYS = {
    **read("rope_theta factor original_max_position_embeddings low_freq_factor high_freq_factor"),
    **read("attention_factor beta_fast beta_slow mscale mscale_all_dim truncate"),  # YaRN's
    **harmless("mrope_section mrope_interleaved"),  # on text, M-RoPE is plain RoPE
    "rope_type": _ROPE_TYPES,
    "type": _ROPE_TYPES,
    "partial_rotary_factor": (1,),
}
# The keys of a Transformers config of Llama's or Qwen3's layers.
LAYER_KEYS = {
    **TRANSFORMERS_KEYS,
    **read(*_SHARED_KEYS, "target_hidden_size rope_theta hidden_act"),
    **read("layer_types sliding_window use_sliding_window max_window_layers"),
    # The shapes of the tensors show these sizes, and are checked.
    **harmless("num_aux_hidden_states num_aux_layers v_head_dim"),
    **harmless("has_own_lm_head"),
    **dict.fromkeys(["attention_bias", "mlp_bias", "bias"], (False,)),
    "rope_parameters": _ROPE_KEYS,
    "rope_scaling": _ROPE_KEYS,
    "partial_rotary_factor": (1,),
    "logit_scale": (1,),
}


def llama_sizes(target_config: Any) -> dict[str, Any]:
    """Return the target's sizes, and usual ones for those that it lacks or Llama cannot have."""

    def first_of(*names: str) -> Any:
        value = next(filter(None, (getattr(target_config, name, None) for name in names)), None)
        return max(value) if isinstance(value, list | tuple) else value  # some differ by layer

    hidden_size = target_config.hidden_size
    heads = first_of("num_attention_heads") or max(hidden_size // _DEFAULT_HEAD_DIM, 1)
    kv_heads = first_of("num_key_value_heads") or heads
    head_dim = first_of("head_dim") or hidden_size // heads
    if first_of("kv_lora_rank"):
        # Latent attention has many heads and a small cache. Llama's has that if they share keys.
        head_dim = first_of("v_head_dim") or head_dim
        heads = min(heads, max(hidden_size // head_dim, 1))
        kv_heads = min(kv_heads, 8)
    heads = _largest_divisor(hidden_size, heads)  # Transformers refuses any other Llama config
    rope = first_of("rope_parameters") or {}
    # Targets with several kinds of layer have RoPE parameters for each kind.
    rope = rope.get("full_attention") or rope
    rope_theta = float(rope.get("rope_theta") or _DEFAULT_ROPE_THETA)
    return {
        "intermediate_size": first_of("intermediate_size_mlp", "intermediate_size")
        or 4 * hidden_size,
        "num_attention_heads": heads,
        "num_key_value_heads": _largest_divisor(heads, kv_heads),
        "head_dim": head_dim,
        "rms_norm_eps": first_of("rms_norm_eps") or 1e-6,
        # A draft learns its attention from nothing, so it needs none of the target's RoPE scaling,
        # and plain RoPE is the one kind that all engines compute alike.
        "rope_parameters": {"rope_type": "default", "rope_theta": rope_theta},
        "max_position_embeddings": first_of("max_position_embeddings", "max_seq_len") or 2**17,
    }


def window_of_all_layers(config: dict[str, Any]) -> int | None:
    """Return the window of a target whose layers all slide, if a sequence can outgrow it."""
    config = text_section(config)
    layer_types = config.get("layer_types")
    if layer_types:
        all_slide = set(layer_types) == {"sliding_attention"}
    else:
        all_slide = config.get("model_type") in _ALL_SLIDING
    window = config.get("sliding_window") if all_slide else None
    return window if window and window < config.get("max_position_embeddings", 2**31) else None


def _largest_divisor(number: int, at_most: int) -> int:
    return next(divisor for divisor in range(at_most, 0, -1) if number % divisor == 0)


def read_layers(config: dict[str, Any], name: str) -> dict[str, Any]:
    """Turn a config with `LAYER_KEYS` into an architecture's fields. `name` is the checkpoint's."""
    if config.get("hidden_act", "silu") != "silu":
        raise UserError(
            f"{name} uses the activation {config['hidden_act']} (hidden_act), which specflow does "
            "not run. Use another draft."
        )
    hidden_size, heads = config["hidden_size"], config["num_attention_heads"]
    target_hidden_size = config.get("target_hidden_size")
    windows = _read_windows(config)
    return {key: config[key] for key in _SHARED_KEYS if key in config} | {
        "num_key_value_heads": config.get("num_key_value_heads") or heads,
        "head_dim": config.get("head_dim") or hidden_size // heads,
        "draft_vocab_size": config.get("draft_vocab_size") or config["vocab_size"],
        "rope_parameters": _read_rope(config),
        "target_hidden_size": None if target_hidden_size == hidden_size else target_hidden_size,
        "windows": windows if any(windows) else None,
    }


def _read_windows(config: dict[str, Any]) -> list[int | None]:
    """Return each layer's window. Without `layer_types`, only Qwen's configs imply any."""
    count, layer_types = config.get("num_hidden_layers", 1), config.get("layer_types")
    if not layer_types:
        slides = config.get("model_type") in ("qwen2", "qwen3") and config.get("use_sliding_window")
        first = config.get("max_window_layers", 28) if slides else count
        return [config.get("sliding_window") if layer >= first else None for layer in range(count)]
    # A config that was copied from the target's may still have all of the target's layers.
    layer_types = layer_types[:count]
    if len(layer_types) < count or set(layer_types) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"layer_types is not {count} of full_attention or sliding_attention")
    if "sliding_attention" in layer_types and not config.get("sliding_window"):
        raise KeyError("sliding_window")
    return [None if kind == "full_attention" else config["sliding_window"] for kind in layer_types]


def _read_rope(config: dict[str, Any]) -> dict[str, Any]:
    """Return Transformers 5's `rope_parameters`, from the keys of Transformers 4, 5 or both."""
    sections = [dict(config.get(key) or {}) for key in ("rope_parameters", "rope_scaling")]
    sections += [{"rope_type": section.pop("type", None)} for section in sections]
    sections.append({"rope_theta": config.get("rope_theta")})
    given = {key: agreed(key, *sections) for section in sections for key in section}
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": 10000.0}
    rope |= {key: value for key, value in given.items() if value is not None}
    return rope | {"rope_theta": float(rope["rope_theta"])}


def with_target_context(architecture: dict[str, Any], target: Target) -> dict[str, Any]:
    """Give an imported draft as many positions as its target has.

    vLLM sizes its table of angles by that number, and 0.32 stops drafting past it. YaRN's
    frequencies can depend on the number, so such a draft keeps its own.
    """
    if architecture["rope_parameters"]["rope_type"] == "yarn":
        return architecture
    key = "max_position_embeddings"
    return architecture | {key: max(architecture[key], llama_sizes(target.text_config())[key])}


def layer_config(architecture: dict[str, Any]) -> dict[str, Any]:
    """Turn an architecture into the Transformers config of its layers."""
    config = {"hidden_act": "silu", "attention_bias": False, "tie_word_embeddings": False}
    config |= {name: architecture[name] for name in _SHARED_KEYS}
    config = for_transformers_4(config)
    windows = architecture["windows"]
    if windows:
        layer_types = ["sliding_attention" if window else "full_attention" for window in windows]
        config |= {"layer_types": layer_types, "use_sliding_window": True}
        config["sliding_window"] = max(filter(None, windows))
    return config


def size_config(architecture: dict[str, Any]) -> dict[str, int]:
    """Return the keys for the draft's vocabulary and, if it differs, the target's width."""
    keys = ("draft_vocab_size", "target_hidden_size")
    return {key: architecture[key] for key in keys if key in architecture}


def engine_default_layers(layer_count: int) -> list[int]:
    """Return the layer ids that engines assume for a checkpoint that does not name its own."""
    if 2 < layer_count // 2 < layer_count - 3:
        return [2, layer_count // 2, layer_count - 3]
    return sorted({min(1, layer_count - 1), layer_count // 2, layer_count - 1})


def beyond_plain_eagle3(header: DraftHeader, supported: Collection[str]) -> list[str]:
    """Name what a draft has beyond one full-attention EAGLE-3 layer that reads three states.

    `supported` lists the architecture's fields in which the format can hold more all the same.
    """
    if header.algorithm != "eagle3":
        return [f"draft={header.algorithm}"]
    architecture = header.architecture
    features = {  # by field, its name for the user and whether the draft has it
        **{flag: (f"draft.{flag}=true", architecture[flag]) for flag in NORM_FLAGS},
        "num_hidden_layers": ("draft.num_layers above 1", architecture["num_hidden_layers"] > 1),
        "windows": ("draft.sliding_window", architecture["windows"]),
        "model_type": ("norms on its queries and keys", architecture["model_type"] == "qwen3"),
        "layer_ids": ("other than three draft.layer_ids", len(architecture["layer_ids"]) != 3),
        "target_hidden_size": (OTHER_WIDTH, "target_hidden_size" in architecture),
    }
    return [name for key, (name, is_used) in features.items() if is_used and key not in supported]
