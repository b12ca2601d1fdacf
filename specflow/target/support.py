"""Decide, before any stage and without the weights, what specflow can do with a target.

Torch is imported only for a family that is not in the table. Either way, the loaded target is
checked again (`runtime/checks.py`).
"""

from typing import TYPE_CHECKING

from specflow.base.errors import UserError
from specflow.target.families import is_listed

if TYPE_CHECKING:
    from specflow.target.anatomy import Anatomy
    from specflow.target.config import Target


def check_architecture(target: "Target") -> None:
    """Refuse a target whose logits cannot be rebuilt from its hidden states."""
    _examine_if_unlisted(target)


def why_it_needs_own_cache(target: "Target") -> str | None:
    """Say what the target has that specflow's attention and cache cannot run, if anything."""
    shape = target.shape()
    if shape.recurrent:
        return "a recurrent state"
    anatomy = _examine_if_unlisted(target)
    if shape.own_attention or (anatomy and not anatomy.has_replaceable_attention):
        return "an attention of its own"
    return None


def rollback_error(target: "Target", reason: str, alternative: str) -> UserError:
    """The built-in decoder's refusal. `reason` is what `why_it_needs_own_cache` returned."""
    return UserError(
        f"{target.path} ({target.shape().model_type}) has {reason}, which the built-in decoder "
        f"cannot roll back. Use {alternative}, or stop before measuring with until=convert."
    )


def _examine_if_unlisted(target: "Target") -> "Anatomy | None":
    if is_listed(target.read_file("config.json").get("model_type")):
        return None
    from specflow.target.anatomy import examine

    return examine(target)
