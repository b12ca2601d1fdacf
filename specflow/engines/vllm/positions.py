"""Knows where vLLM treats a draft's positions otherwise than training did. Imports no torch."""

from typing import Any

from specflow.drafts.config import Method
from specflow.drafts.layered import LayeredAlgorithm
from specflow.engines.vllm.versions import OLDEST_TESTED, Installation
from specflow.target.config import Target

# Families whose layers all slide, although their config.json has no `layer_types` to say so.
_ALL_SLIDING = ("mistral", "mixtral", "phi3", "phimoe", "starcoder2")


def position_cautions(
    target: Target, method: Method, installation: Installation, arguments: dict[str, Any]
) -> list[str]:
    """Warn of the target's settings that vLLM lays on the draft. `arguments` are the user's."""
    if not isinstance(method, LayeredAlgorithm):
        return []
    cautions = []
    overrides = arguments.get("hf_overrides") or {}
    keys = [key for key in ("rope_parameters", "rope_theta") if key in overrides]
    if keys and installation.release > OLDEST_TESTED:
        cautions.append(
            f"vLLM {installation.version} also applies hf_overrides.{keys[0]} to the draft, which "
            "was trained with another RoPE and will be accepted less. Put that key in the "
            "config.json of a copy of the target instead."
        )
    if (window := _window_of_all_layers(target)) and not _has_windows(method, target):
        cautions.append(
            f"vLLM gives a draft with full attention this target's sliding window of {window} "
            f"tokens. For longer sequences, train the draft with draft.sliding_window={window}."
        )
    return cautions


def _window_of_all_layers(target: Target) -> int | None:
    """The window of a target whose layers all slide, if a sequence can outgrow it."""
    config = target.read_file("config.json")
    config = config.get("text_config") or config
    if layer_types := config.get("layer_types"):
        all_slide = set(layer_types) == {"sliding_attention"}
    else:
        all_slide = config.get("model_type") in _ALL_SLIDING
    window = config.get("sliding_window") if all_slide else None
    return window if window and window < config.get("max_position_embeddings", 2**31) else None


def _has_windows(method: LayeredAlgorithm, target: Target) -> bool:
    if not method.source(target):  # a new draft's header would need Transformers, a slow import
        return bool(method.sliding_window)
    return all(method.header(target).architecture["windows"] or [None])
