"""Refuses settings with which vLLM would treat a draft's positions otherwise than training did."""

from typing import Any

from specflow.base.errors import UserError
from specflow.drafts.config import Method
from specflow.drafts.layered import LayeredAlgorithm
from specflow.engines.vllm.versions import OLDEST_TESTED, Installation


def check_rope_overrides(
    method: Method, installation: Installation, arguments: dict[str, Any]
) -> None:
    """vLLM lays an override of the target's RoPE on the draft too. `arguments` are the user's."""
    overrides = arguments.get("hf_overrides") or {}
    keys = [key for key in ("rope_parameters", "rope_theta") if key in overrides]
    if keys and isinstance(method, LayeredAlgorithm) and installation.release > OLDEST_TESTED:
        raise UserError(
            f"vLLM {installation.version} also applies hf_overrides.{keys[0]} to the draft, which "
            "has another RoPE and would be accepted less. Put that key in the config.json of a "
            "copy of the target instead."
        )
