"""A draft's layers as a Transformers config has them, and what sets a draft off from plain ones."""

from typing import Any

from specflow.base.errors import UserError
from specflow.drafts.architecture import Layers
from specflow.drafts.checkpoints import DraftHeader
from specflow.drafts.eagle3.config import NORM_FLAGS

_OF_THE_WHOLE_DRAFT = ("draft_vocab_size", "layer_ids", "target_hidden_size", "windows")
_SIZES = [name for name in Layers.model_fields if name not in _OF_THE_WHOLE_DRAFT]


def read_layers(config: dict[str, Any], name: str) -> dict[str, Any]:
    scaling = dict(config.get("rope_parameters") or config.get("rope_scaling") or {})
    rope = {"rope_type": scaling.pop("type", "default")}
    rope |= {"rope_theta": config.get("rope_theta", 10000.0)} | scaling
    rope["rope_theta"] = float(rope["rope_theta"])
    size, heads = config["hidden_size"], config["num_attention_heads"]
    unsupported = {
        "partial rotary embeddings": (config | rope).get("partial_rotary_factor", 1) != 1,
        f"{rope['rope_type']} RoPE": rope["rope_type"]
        not in ("default", "linear", "llama3", "yarn"),
        f"the activation {config.get('hidden_act')}": config.get("hidden_act", "silu") != "silu",
    }
    if found := [feature for feature, present in unsupported.items() if present]:
        raise UserError(f"{name} uses {found[0]}, which specflow does not run. Use another draft.")
    target_size = config.get("target_hidden_size")
    sliding = [kind == "sliding_attention" for kind in config.get("layer_types") or []]
    windows = [config["sliding_window"] if slides else None for slides in sliding]
    return {key: config[key] for key in [*_SIZES, "model_type"] if key in config} | {
        "num_key_value_heads": config.get("num_key_value_heads") or heads,
        "head_dim": config.get("head_dim") or size // heads,
        "rope_parameters": rope,
        "target_hidden_size": None if target_size == size else target_size,
        "windows": windows if any(windows) else None,
    }


def layer_config(shape: dict[str, Any]) -> dict[str, Any]:
    config = {"hidden_act": "silu", "attention_bias": False, "tie_word_embeddings": False}
    config |= {name: shape[name] for name in ["model_type", *_SIZES]}
    # Transformers 4 reads only these two, and would otherwise take theta to be 10,000.
    scaling = dict(shape["rope_parameters"])
    config["rope_theta"] = scaling.pop("rope_theta")
    if scaling["rope_type"] != "default":
        config["rope_scaling"] = scaling
    if windows := shape["windows"]:
        kinds = ["sliding_attention" if window else "full_attention" for window in windows]
        config |= {"layer_types": kinds, "use_sliding_window": True}
        config["sliding_window"] = max(filter(None, windows))
    return config


def width_config(shape: dict[str, Any]) -> dict[str, int]:
    return {key: shape[key] for key in ["target_hidden_size"] if key in shape}


def beyond_plain_eagle3(header: DraftHeader, *flags: str) -> list[str]:
    """What a draft has beyond one full-attention EAGLE-3 layer on three states, and `flags`."""
    if header.algorithm != "eagle3":
        return [f"draft={header.algorithm}"]
    shape = header.architecture
    features = {
        **{f"draft.{flag}=true": shape[flag] for flag in NORM_FLAGS if flag not in flags},
        "draft.num_layers above 1": shape["num_hidden_layers"] > 1,
        "draft.sliding_window": shape["windows"],
        "other than three draft.layer_ids": len(shape["layer_ids"]) != 3,
        "another width than its target's": "target_hidden_size" in shape.keys() - flags,
    }
    return [feature for feature, present in features.items() if present]


def first_layer_read(header: DraftHeader) -> list[str]:
    """An obstacle to formats that name a state by the layer whose output it is."""
    return ["0 among draft.layer_ids"] if 0 in header.architecture["layer_ids"] else []
