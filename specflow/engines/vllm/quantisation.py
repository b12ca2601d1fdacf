"""Knows which quantised targets vLLM runs, and in which dtype. The docs have the same table."""

from typing import Any

from specflow.engines.vllm.versions import Installation
from specflow.target.config import Target
from specflow.target.quantisation import Quantisation, read_quantisation


def engine_dtype(target: Target) -> str:
    """The dtype that vLLM is to compute in. Its kernels for quantised weights take no float32."""
    if target.dtype == "auto" and not target.on_gpu() and target.quantisation():
        return "bfloat16"
    return target.compute_dtype()


def quantisation_obstacle(
    target: Target, installation: Installation, arguments: dict[str, Any]
) -> str | None:
    """Say why vLLM cannot run the target's quantised weights. `arguments` are the user's."""
    quantisation = read_quantisation(target.repository())
    if quantisation is None:
        return None
    is_quantised = f"{target.path} is quantised ({quantisation.method})"
    vllm = f"vLLM {installation.version}"
    if installation.cpu_build and not _runs_on_a_cpu(quantisation):
        return (
            f"{is_quantised} in a way that needs a GPU in vLLM. Its CPU build runs 4-bit integer "
            "weights, and FP8 with a scale per channel."
        )
    if _has_reordered_groups(quantisation):
        return f"{is_quantised} with groups in activation order, which {vllm} does not run."
    if quantisation.method == "gptq" and not quantisation.settings.get("sym", True):
        return f"{is_quantised} with sym=false, which {vllm} does not run."
    if arguments.get("dtype", target.dtype) == "float32":
        return f"{is_quantised}, which vLLM runs with target.dtype=auto, and not in float32."
    return None


def _runs_on_a_cpu(quantisation: Quantisation) -> bool:
    """Whether the CPU builds are known to compute it right.

    Of the others, INT8 activations give wrong values on some CPUs, and the rest fail to load.
    """
    settings = quantisation.settings
    if quantisation.method in ("awq", "gptq"):
        return bool(settings.get("bits", settings.get("w_bit")) == 4)
    groups = _config_groups(quantisation)
    return bool(groups) and all(map(_group_runs_on_a_cpu, groups))


def _group_runs_on_a_cpu(group: dict[str, Any]) -> bool:
    weights, activations = group.get("weights") or {}, group.get("input_activations") or {}
    kind = weights.get("type"), weights.get("num_bits")
    if kind == ("float", 8):
        return weights.get("strategy") == "channel" and activations.get("strategy") == "token"
    return kind == ("int", 4) and not activations


def _has_reordered_groups(quantisation: Quantisation) -> bool:
    settings = quantisation.settings
    if quantisation.method == "gptq":  # with one group per channel, their order has no effect
        return bool(settings.get("desc_act")) and settings.get("group_size") != -1
    orders = [
        (group.get("weights") or {}).get("actorder") for group in _config_groups(quantisation)
    ]
    return any(order in ("group", "dynamic", True) for order in orders)


def _config_groups(quantisation: Quantisation) -> list[dict[str, Any]]:
    """The settings for each group of layers, if the method is compressed-tensors."""
    if quantisation.method != "compressed-tensors":
        return []
    groups = (quantisation.settings.get("config_groups") or {}).values()
    return [group if isinstance(group, dict) else {} for group in groups]
