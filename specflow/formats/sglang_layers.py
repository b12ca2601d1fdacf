"""Translates the layer ids in an `eagle_config`, whose meaning depends on the target's family.

SpecForge, ModelOpt and SGLang mostly name a state by the layer whose output it is, which is one
less than specflow's id. Other writers put specflow's own ids under the same key.
"""

from specflow.drafts.config import engine_default_layers
from specflow.target.shape import TargetShape

# The families that SGLang 1.0 runs with its code for DeepSeek, or with a copy of that.
_DEEPSEEK_KIN = (
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2", "kimi_k25"),
    *("glm4_moe_lite", "glm_moe_dsa"),
)


def _captured(saved_ids: list[int], target: TargetShape) -> list[int]:
    """Return the layers whose inputs SGLang gives to a draft with these ids."""
    if target.model_type in _DEEPSEEK_KIN and saved_ids[0] != 1:
        return saved_ids
    return [saved_id + 1 for saved_id in saved_ids]


def ids_to_save(layer_ids: list[int], target: TargetShape) -> list[int] | None:
    """Return the ids with which SGLang captures these layers, or None if there are none."""
    if target.layers in layer_ids and target.model_type != "gpt_oss":
        return None  # it captures the last state of no other family
    output_ids = [layer_id - 1 for layer_id in layer_ids]
    for saved_ids in (output_ids, layer_ids):
        if min(saved_ids) >= 0 and _captured(saved_ids, target) == layer_ids:
            return saved_ids
    return None


def readings(
    saved_ids: list[int], vllm_ids: list[int] | None, is_own_export: bool, target: TargetShape
) -> list[list[int]]:
    """Return each list of layers that a checkpoint may mean, in specflow's numbers.

    `vllm_ids` are those that its config gives to vLLM under another key, if any. specflow's own
    exports either have those, or name the layers' outputs whatever the family.
    """
    captured = _captured(saved_ids, target)
    if target.layers in saved_ids:  # no layer has that number, as in [24, 30, 36] for gpt-oss-120b
        possible = [saved_ids]
    elif is_own_export and vllm_ids is None:
        possible = [[saved_id + 1 for saved_id in saved_ids]]
    elif captured != saved_ids == engine_default_layers(target.layers):
        possible = [saved_ids, captured]  # drafts are published with these ids in both senses
    else:
        possible = [captured]
    if vllm_ids is None:
        return possible
    return [vllm_ids] if vllm_ids in possible else [vllm_ids, *possible]
