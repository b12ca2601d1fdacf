"""Keep tokens out of everything that is saved.

Hydra, W&B and the store all record settings, so a token is refused as a setting, and has to come
from the environment. Those that are there are blanked out of logs.
"""

import os
import re
from typing import Any

from specflow.base.errors import UserError
from specflow.base.settings import dotted

_KEY = re.compile(
    r"(^|[.])(token|(hf|hub|access|auth|use_auth)_token|\w*(api_?key|password|secret))$", re.I
)
_VALUE = re.compile(r"\bhf_[A-Za-z0-9]{30,}|\bwandb_v1_\w{20,}|://[^/\s:@]*:[^/\s@]+@")
_VARIABLE = re.compile(r"(TOKEN|API_KEY|SECRET|SECRET_ACCESS_KEY|PASSWORD)$")
_SHORTEST = 8  # a shorter value would blank ordinary text


def known_secrets() -> list[str]:
    return [v for k, v in os.environ.items() if _VARIABLE.search(k) and len(v) >= _SHORTEST]


def blank(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, "***")
    return text


def refuse_secrets(values: dict[str, Any]) -> None:
    secrets = known_secrets()
    for key, value in dotted(values).items():
        text = str(value)
        named = _KEY.search(key) and text.lower() not in ("none", "null", "true", "false", "")
        if named or _VALUE.search(text) or text in secrets:
            raise UserError(
                f"'{key}' holds a secret, which would be saved with the run. Leave it out, and "
                "use the environment: HF_TOKEN, WANDB_API_KEY or SPECFLOW_API_KEY."
            )
