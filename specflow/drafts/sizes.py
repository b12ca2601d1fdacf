"""Size a draft's Llama layers after its target, whatever the target's own layers are like."""

from typing import Any

from specflow.target.config_json import text_section

_DEFAULT_HEAD_DIM = 128  # for a target without attention
_DEFAULT_ROPE_THETA = 1e6  # for a target without RoPE
# Families whose layers all slide, although their configs have no `layer_types` to say so.
_ALL_SLIDING = ("mistral", "mixtral", "phi3", "phimoe", "starcoder2")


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
    return {
        "intermediate_size": first_of("intermediate_size_mlp", "intermediate_size")
        or 4 * hidden_size,
        "num_attention_heads": heads,
        "num_key_value_heads": _largest_divisor(heads, kv_heads),
        "head_dim": head_dim,
        "rms_norm_eps": first_of("rms_norm_eps") or 1e-6,
        # A draft learns its attention from nothing, so it needs none of the target's RoPE scaling,
        # and plain RoPE is the one kind that all engines compute alike.
        "rope_parameters": {"rope_type": "default", "rope_theta": _rope_theta(target_config)},
        "max_position_embeddings": first_of("max_position_embeddings", "max_seq_len") or 2**17,
    }


def window_of_all_layers(config: dict[str, Any]) -> int | None:
    """Return the window of a target whose layers all slide, if a sequence can outgrow it."""
    config = text_section(config)
    if layer_types := config.get("layer_types"):
        all_slide = set(layer_types) == {"sliding_attention"}
    else:
        all_slide = config.get("model_type") in _ALL_SLIDING
    window = config.get("sliding_window") if all_slide else None
    return window if window and window < config.get("max_position_embeddings", 2**31) else None


def _rope_theta(target_config: Any) -> float:
    rope = getattr(target_config, "rope_parameters", None) or {}
    # Targets with several kinds of layer have RoPE parameters for each kind.
    rope = rope.get("full_attention") or rope
    return float(rope.get("rope_theta") or _DEFAULT_ROPE_THETA)


def _largest_divisor(number: int, at_most: int) -> int:
    return next(divisor for divisor in range(at_most, 0, -1) if number % divisor == 0)
