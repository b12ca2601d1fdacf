"""Translates a draft's decoder layers to and from a Transformers config, for several formats.

It also names the features that formats made for plain EAGLE-3 cannot hold.
"""

from collections.abc import Collection
from typing import Any

from specflow.base.errors import UserError
from specflow.drafts.architecture import Layers
from specflow.drafts.checkpoints import DraftHeader
from specflow.drafts.eagle3.config import NORM_FLAGS
from specflow.drafts.sizes import llama_sizes
from specflow.formats.declared import TRANSFORMERS_KEYS, agreed, harmless, read
from specflow.target.config import Target
from specflow.target.config_json import for_transformers_4

_SPECFLOW_KEYS = ("draft_vocab_size", "layer_ids", "target_hidden_size", "windows")
# The fields of an architecture that a Transformers config has under the same names.
_SHARED_KEYS = [name for name in Layers.model_fields if name not in _SPECFLOW_KEYS]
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
    **read(" ".join(_SHARED_KEYS)),
    **read("model_type target_hidden_size rope_theta"),
    **read("layer_types sliding_window use_sliding_window max_window_layers"),
    # The shapes of the tensors show these sizes, and are checked.
    **harmless("num_aux_hidden_states num_aux_layers v_head_dim"),
    **harmless("has_own_lm_head"),
    **dict.fromkeys(["attention_bias", "mlp_bias", "bias"], (False,)),
    "rope_parameters": _ROPE_KEYS,
    "rope_scaling": _ROPE_KEYS,
    "partial_rotary_factor": (1,),
    "logit_scale": (1,),
    "hidden_act": "read",
}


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
    return {key: config[key] for key in [*_SHARED_KEYS, "model_type"] if key in config} | {
        "num_key_value_heads": config.get("num_key_value_heads") or heads,
        "head_dim": config.get("head_dim") or hidden_size // heads,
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
    config |= {name: architecture[name] for name in ["model_type", *_SHARED_KEYS]}
    config = for_transformers_4(config)
    if windows := architecture["windows"]:
        layer_types = ["sliding_attention" if window else "full_attention" for window in windows]
        config |= {"layer_types": layer_types, "use_sliding_window": True}
        config["sliding_window"] = max(filter(None, windows))
    return config


def width_config(architecture: dict[str, Any]) -> dict[str, int]:
    """The config key for a draft of another width than its target. Other drafts have none."""
    if "target_hidden_size" not in architecture:
        return {}
    return {"target_hidden_size": architecture["target_hidden_size"]}


def beyond_plain_eagle3(header: DraftHeader, supported: Collection[str]) -> list[str]:
    """Name what a draft has beyond one full-attention EAGLE-3 layer that reads three states.

    `supported` lists the architecture's fields in which the format can hold more all the same.
    """
    if header.algorithm != "eagle3":
        return [f"draft={header.algorithm}"]
    architecture = header.architecture
    has_other_width = "target_hidden_size" in architecture
    features = {
        **{
            f"draft.{flag}=true": architecture[flag] for flag in NORM_FLAGS if flag not in supported
        },
        "draft.num_layers above 1": architecture["num_hidden_layers"] > 1
        and "num_hidden_layers" not in supported,
        "draft.sliding_window": architecture["windows"],
        "norms on its queries and keys": architecture["model_type"] == "qwen3",
        "other than three draft.layer_ids": len(architecture["layer_ids"]) != 3
        and "layer_ids" not in supported,
        "another width than its target's": has_other_width
        and "target_hidden_size" not in supported,
    }
    return [feature for feature, is_used in features.items() if is_used]


def layer_zero_obstacle(header: DraftHeader) -> list[str]:
    """A format that names states as the outputs of layers has no name for layer 0's input."""
    return ["0 among draft.layer_ids"] if 0 in header.architecture["layer_ids"] else []
