"""Hydra's errors, reworded to name the cause and the fix."""

import re

from hydra.errors import MissingConfigException

from specflow.base.errors import first_line, suggest
from specflow.base.settings import dotted, unparse
from specflow.cli.config import Config

_EXTRAS = {"submitit": "slurm", "joblib": "sweep", "optuna": "sweep"}


def reword(error: Exception) -> str:
    if isinstance(error, MissingConfigException):
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        for plugin, extra in _EXTRAS.items():
            if group.startswith("hydra/") and option.startswith(plugin):
                return f"Hydra has no '{option}'. Install specflow's '{extra}' extra."
        if error.options:
            return f"There is no {group} '{option}'. {suggest(option, error.options)}"
    if unknown := re.match(r"Could not override '([^']+)'\.\s+To append", str(error)):
        key = unknown.group(1)
        known = dotted(unparse(Config()))
        if any(key.startswith(f"{name}.") for name in known if known[name] == {}):
            return f"'{key}' adds an entry to a mapping. Write it as +{key}=VALUE."
        siblings = [name for name in known if name.rpartition(".")[0] == key.rpartition(".")[0]]
        hint = suggest(key, known)
        if siblings and not hint.startswith("Did"):
            hint = suggest(key, siblings)
        return f"Unknown setting '{key}'. {hint if len(hint) < 500 else '--cfg job lists them.'}"
    cause = f"\n{first_line(error.__cause__)}" if error.__cause__ else ""
    return "\n".join(str(error).strip().splitlines()[:4]) + cause
