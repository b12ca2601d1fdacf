"""Spell a config's RoPE so that Transformers 4 reads it too."""

from typing import Any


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
