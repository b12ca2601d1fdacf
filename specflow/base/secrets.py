"""Keep access tokens and passwords out of everything that is saved.

Hydra, W&B and the store all record settings, so a secret is refused as a setting, and has to come
from the environment. The secrets in the environment are blanked out of logs.
"""

import os
import re
from typing import Any

from specflow.base.errors import UserError
from specflow.base.settings import flatten_keys

_SECRET_SETTING = re.compile(
    r"(^|[.])(token|(hf|hub|access|auth|use_auth)_token|\w*(api_?key|password|secret))$", re.I
)
# A token of the hub or of W&B, or a URL with a password.
_SECRET_VALUE = re.compile(r"\bhf_[A-Za-z0-9]{30,}|\bwandb_v1_\w{20,}|://[^/\s:@]*:[^/\s@]+@")
_SECRET_VARIABLE = re.compile(r"(TOKEN|API_KEY|SECRET|SECRET_ACCESS_KEY|PASSWORD)$")
_MIN_SECRET_LENGTH = 8  # a shorter value would blank ordinary text


def known_secrets() -> list[str]:
    """Return the values of the environment variables whose names mark them as secret."""
    values = [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
    return [value for value in values if len(value) >= _MIN_SECRET_LENGTH]


def redact(text: str, secrets: list[str]) -> str:
    """Replace each of the secrets in `text` with asterisks."""
    for secret in secrets:
        text = text.replace(secret, "***")
    return text


def refuse_secrets(values: dict[str, Any]) -> None:
    """Raise `UserError` if a setting looks like a secret, by its name or by its value."""
    secrets = known_secrets()
    for key, value in flatten_keys(values).items():
        text = str(value)
        has_value = text.lower() not in ("none", "null", "true", "false", "")
        has_secret_name = has_value and _SECRET_SETTING.search(key)
        if has_secret_name or _SECRET_VALUE.search(text) or text in secrets:
            raise UserError(
                f"'{key}' holds a secret, which would be saved with the run. Leave it out, and "
                "use the environment: HF_TOKEN, WANDB_API_KEY or SPECFLOW_API_KEY."
            )
