"""Knows which targets vLLM runs, by architecture and quantisation. The docs have the same tables.

Asking vLLM itself means importing it, which takes too long for planning. So `architectures.json`
lists what its model registry lacks, for the oldest and the newest tested release.
`make vllm-table` writes that file, and a test holds it to the registry.
"""

from functools import cache
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.base.files import read_json
from specflow.base.hardware import gpus, is_another_machine
from specflow.drafts.config import Method
from specflow.drafts.layered import LayeredAlgorithm
from specflow.engines.vllm import versions
from specflow.engines.vllm.versions import Installation, release_of
from specflow.target.config import Target
from specflow.target.quantisation import Quantisation, read_quantisation
from specflow.target.shape import read_tower


def check_usable(
    target: Target, alternative: str, needs_states: bool, python: str | None = None
) -> None:
    """Raise `UserError` unless vLLM can run the target. The message suggests `alternative`."""
    vllm = Installation.find(python)
    if not is_another_machine():
        if versions.installed_version(python) is None:
            raise UserError(
                f"vLLM is not installed{f' for {python}' if python else ''}. Install specflow's "
                f"'vllm' extra, or use {alternative}."
            )
        if not (vllm.cpu_build or gpus() or Path("/dev/kfd").exists()):  # the driver of AMD's GPUs
            raise UserError(
                f"This vLLM is built for GPUs, and none is visible. Install a CPU build of vLLM "
                f"(docs/engines.md), or use {alternative}."
            )
    error = target_error(target, vllm, needs_states)
    if error:
        raise UserError(f"{error} Use {alternative}.")


def target_error(target: Target, vllm: Installation, needs_states: bool) -> str | None:
    """Say why vLLM cannot run the target, or not with the hidden states that a draft reads."""
    return _architecture_error(target, vllm, needs_states) or _quantisation_error(target, vllm)


def export_warnings(target: Target, method: Method, is_for_vllm: bool) -> list[str]:
    """Say what will keep vLLM from serving an export. `is_for_vllm`: it is in vLLM's format."""
    error = _architecture_error(target, Installation.find(), needs_states=not method.in_target)
    warnings = [
        versions.release_warning(method.name) if is_for_vllm else None,
        error and f"The command to serve this draft will not work as it is: {error}",
    ]
    return list(filter(None, warnings))


def check_rope_overrides(method: Method, arguments: dict[str, Any]) -> None:
    """vLLM lays an override of the target's RoPE on the draft too. `arguments` are the user's."""
    vllm, overrides = Installation.find(), arguments.get("hf_overrides") or {}
    keys = [key for key in ("rope_parameters", "rope_theta") if key in overrides]
    if keys and isinstance(method, LayeredAlgorithm) and vllm.release > versions.OLDEST_TESTED:
        raise UserError(
            f"vLLM {vllm.version} also applies hf_overrides.{keys[0]} to the draft, which has "
            "another RoPE and would be accepted less. Put that key in the config.json of a copy "
            "of the target instead."
        )


@cache
def unsupported(release: versions.Release) -> dict[str, list[str]]:
    """Return the architectures that are `not_run`, and those that run `without_states`.

    A release between two in the table counts as the nearer one. Of a newer one, nothing is known.
    """
    if release > versions.NEWEST_TESTED:
        return {"not_run": [], "without_states": []}
    tables = read_json(versions.TABLE)
    newest_first = sorted(tables, key=release_of, reverse=True)
    nearest = min(newest_first, key=lambda version: abs(release_of(version)[1] - release[1]))
    return dict(tables[nearest])


def _architecture_error(target: Target, vllm: Installation, needs_states: bool) -> str | None:
    if target.vllm_args.get("model_impl") == "transformers":
        # The registry is bypassed.
        if needs_states and vllm.release <= versions.OLDEST_TESTED and read_tower(target):
            return (
                f"With model_impl=transformers, vLLM {vllm.version} gives drafts no hidden states "
                "of a vision-language target. vLLM 0.36 does."
            )
        return None
    architecture, lacking = target.shape().architecture, unsupported(vllm.release)
    if architecture in lacking["not_run"]:
        return f"vLLM {vllm.version} has no model for {architecture}."
    if needs_states and architecture in lacking["without_states"]:
        return (
            f"vLLM {vllm.version} gives drafts no hidden states of {architecture}, unless it runs "
            "with +target.vllm_args.model_impl=transformers."
        )
    return None


def _quantisation_error(target: Target, vllm: Installation) -> str | None:
    quantisation = read_quantisation(target.repository())
    if quantisation is None:
        return None
    is_quantised = f"{target.path} is quantised ({quantisation.method})"
    does_not_run = f"which vLLM {vllm.version} does not run"
    if vllm.cpu_build and not _runs_on_a_cpu(quantisation):
        return (
            f"{is_quantised} in a way that needs a GPU in vLLM. Its CPU build runs 4-bit integer "
            "weights, and FP8 with a scale per channel."
        )
    if _has_reordered_groups(quantisation):
        return f"{is_quantised} with groups in activation order, {does_not_run}."
    if quantisation.method == "gptq" and not quantisation.settings.get("sym", True):
        return f"{is_quantised} with sym=false, {does_not_run}."
    if target.vllm_args.get("dtype", target.dtype) == "float32":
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
    return bool(groups) and all(_group_runs_on_a_cpu(*group) for group in groups)


def _group_runs_on_a_cpu(weights: dict[str, Any], activations: dict[str, Any]) -> bool:
    kind = weights.get("type"), weights.get("num_bits")
    if kind == ("float", 8):
        return weights.get("strategy") == "channel" and activations.get("strategy") == "token"
    return kind == ("int", 4) and not activations


def _has_reordered_groups(quantisation: Quantisation) -> bool:
    settings = quantisation.settings
    if quantisation.method == "gptq":  # with one group per channel, their order has no effect
        return bool(settings.get("desc_act")) and settings.get("group_size") != -1
    orders = [weights.get("actorder") for weights, _ in _config_groups(quantisation)]
    return any(order in ("group", "dynamic", True) for order in orders)


def _config_groups(quantisation: Quantisation) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """How compressed-tensors quantises the weights and the activations of each group of layers."""
    if quantisation.method != "compressed-tensors":
        return []
    listed = (quantisation.settings.get("config_groups") or {}).values()
    groups = [group if isinstance(group, dict) else {} for group in listed]
    return [(group.get("weights") or {}, group.get("input_activations") or {}) for group in groups]
