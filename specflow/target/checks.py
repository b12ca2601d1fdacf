"""Decide, before any stage and without loading it, what this machine can do with a target.

Torch is imported only for a family that is not in the table. Either way, the loaded target is
checked again (`runtime/checks.py`). An `alternative` is the setting that an error suggests.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from specflow.base.errors import DEMO_HINT, UserError
from specflow.base.files import check_disk
from specflow.base.hardware import gpus, is_another_machine
from specflow.target.config import Target
from specflow.target.families import is_listed
from specflow.target.integrity import check_files
from specflow.target.quantisation import read_quantisation
from specflow.target.size import saved_bytes

if TYPE_CHECKING:
    from specflow.target.anatomy import Anatomy

_MAX_CPU_PARAMETERS = 3e9  # a larger target runs on a CPU only with `target.device=cpu`


def check_machine(target: Target) -> None:
    """Refuse a target that this machine cannot run, and point to the demo that runs anywhere."""
    if is_another_machine():
        return
    errors = []
    for check in (_check_device, _check_has_weights):
        try:
            check(target)
        except UserError as error:
            errors.append(str(error))
    if errors:
        raise UserError("\n".join([*errors, DEMO_HINT]))
    if not target.repository().commit:  # a hub model's are checked once they are downloaded
        check_weights(target)


def _check_device(target: Target) -> None:
    parameters = target.shape().parameters
    if target.device == "cuda" and not gpus():
        raise UserError("target.device=cuda, but no GPU is visible. Use target.device=auto.")
    if target.device == "auto" and not gpus() and parameters > _MAX_CPU_PARAMETERS:
        raise UserError(
            f"{target.path} has about {parameters // 1e9:.0f}B parameters and no GPU is visible. "
            "Run it on a GPU machine, or insist with target.device=cpu."
        )


def _check_has_weights(target: Target) -> None:
    """A folder has to hold weights, and a hub model needs the disk to download them."""
    from huggingface_hub import constants

    repository, cache = target.repository(), Path(constants.HF_HUB_CACHE)
    if any((repository.file("config.json") or cache).parent.glob("*.safetensors")):
        return
    if not repository.commit:
        raise UserError(f"{target.path} has no .safetensors weights. Save the target with them.")
    fix = "Free some space, or move it with HF_HOME."
    check_disk(str(target.path), saved_bytes(target), cache, fix)


def check_weights(target: Target) -> None:
    """Refuse weights that are not finite, which an engine would run without a word."""
    if runs_in_transformers(target):  # other quantisations may pack integers into floats
        check_files(target.repository())


def runs_in_transformers(target: Target) -> bool:
    """Whether specflow can load it with Transformers, dequantised if need be."""
    quantisation = read_quantisation(target.repository())
    return not (quantisation and quantisation.unsupported())


def check_transformers(target: Target, alternative: str) -> None:
    """Refuse a target that cannot be dequantised."""
    quantisation = read_quantisation(target.repository())
    if quantisation and quantisation.unsupported():
        raise UserError(
            f"{target.path} is quantised ({quantisation.unsupported()}), which specflow does not "
            f"run in Transformers. Use {alternative} on a GPU, or the unquantised target."
        )


def transformers_warnings(target: Target) -> list[str]:
    """Warnings for a stage that runs the target in Transformers."""
    quantisation = read_quantisation(target.repository())
    if not (quantisation and quantisation.rounds_activations()):
        return []
    return [
        f"Transformers runs {target.path} with dequantised weights and without rounding its "
        "activations, so vLLM's hidden states differ slightly. Measure with engine=vllm."
    ]


def check_architecture(target: Target) -> "Anatomy | None":
    """Refuse a target whose logits cannot be rebuilt from its states. A listed one is trusted."""
    if is_listed(target.read_file("config.json").get("model_type")):
        return None
    from specflow.target.anatomy import examine

    return examine(target)


def why_it_needs_own_cache(target: Target) -> str | None:
    """Say what the target has that specflow's attention and cache cannot run, if anything."""
    shape = target.shape()
    if shape.recurrent:
        return "a recurrent state"
    anatomy = check_architecture(target)
    # Only layers that call Transformers' attention interface can call specflow's.
    if shape.own_attention or (anatomy and not anatomy.skeleton._supports_attention_backend):
        return "an attention of its own"
    return None


def check_rollback(target: Target, alternative: str) -> None:
    """Refuse a target that the built-in decoder cannot run."""
    reason = why_it_needs_own_cache(target)
    if reason:
        raise rollback_error(target, reason, alternative)


def rollback_error(target: Target, reason: str, alternative: str) -> UserError:
    return UserError(
        f"{target.path} ({target.shape().model_type}) has {reason}, which the built-in decoder "
        f"cannot roll back. Use {alternative}, or stop before measuring with until=convert."
    )
