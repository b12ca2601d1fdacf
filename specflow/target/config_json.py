"""Read and write the values of a model's `config.json`. Imports no torch."""

from copy import deepcopy
from typing import Any

from specflow.target.families import family_of


def text_section(config: dict[str, Any]) -> dict[str, Any]:
    """The text model's values, which a multimodal model nests. It is no copy."""
    return config.get("text_config") or config


def transformers_config(values: dict[str, Any]) -> Any:
    """Transformers' config for these values, by their family's `runs_as`."""
    from transformers import AutoConfig

    model_type = family_of(values["model_type"]).runs_as or values["model_type"]
    options = {key: value for key, value in values.items() if key not in ("model_type", "auto_map")}
    return AutoConfig.for_model(model_type, **deepcopy(options))


def for_transformers_4(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config with the older keys beside `rope_parameters`.

    Transformers 4 ignores `rope_parameters`, and would silently take theta to be its default.
    """
    config = dict(config)
    if config.get("text_config"):
        config["text_config"] = for_transformers_4(config["text_config"])
    rope = config.get("rope_parameters") or {}
    if config.get("model_type") == "gemma3_text" and "full_attention" in rope:
        config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    if "rope_theta" not in rope:
        return config
    scaling = dict(rope)
    for key in scaling.keys() & {"rope_theta", "partial_rotary_factor"}:
        config[key] = scaling.pop(key)
    if scaling.keys() - {"rope_type", "type"}:
        config["rope_scaling"] = scaling
    return config
