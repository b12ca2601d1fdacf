"""Word the mistakes of a command line so that they name the cause and the fix."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

from hydra.errors import MissingConfigException, OverrideParseException

from specflow.base.errors import closest, first_line, suggest
from specflow.base.settings import flatten_keys, unparse
from specflow.cli.config import Config, packaged_folder

# For each of Hydra's plug-ins, the extra of specflow that installs it.
_EXTRAS = {"submitit": "slurm", "joblib": "sweep", "optuna": "sweep"}


def unknown_command(word: str, commands: Iterable[str]) -> str:
    """Return the message for an argument that is neither a command nor an override."""
    commands = sorted(commands)
    pipelines = {path.stem for path in packaged_folder("pipelines").glob("*.yaml")}
    guess = f"pipeline={word}" if word in pipelines else closest(word, commands)
    hint = f" Did you mean '{guess}'?" if guess else ""
    return (
        f"There is no command '{word}'.{hint}\nThe commands are: {', '.join(commands)}. A run "
        "needs none, only settings such as +experiment=smollm2_eagle3; see --help."
    )


def reword(error: Exception) -> str:
    """Return what to tell the user of an error that arose outside a job, most likely in Hydra."""
    if isinstance(error, MissingConfigException):
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        for plugin, extra in _EXTRAS.items():
            if group.startswith("hydra/") and option.startswith(plugin):
                return f"Hydra has no '{option}'. Install specflow's '{extra}' extra."
        if error.options:
            return f"There is no {group} '{option}'. {suggest(option, error.options)}"
    if isinstance(error, OverrideParseException) and "=" not in error.override:
        return f"'{error.override}' is not a setting. Write KEY=VALUE, and put any command first."
    unknown = re.match(r"Could not override '([^']+)'\.\s+To append", str(error))
    if unknown:
        key, defaults = unknown.group(1), flatten_keys(unparse(Config()))
        if any(key.startswith(f"{name}.") for name, value in defaults.items() if value == {}):
            return f"'{key}' adds an entry to a mapping. Write it as +{key}=VALUE."
        guess = intended_setting(key)
        hint = f"Did you mean '{guess}'?" if guess else "--cfg job lists the settings."
        return f"Unknown setting '{key}'. {hint}"
    cause = f"\n{first_line(error.__cause__)}" if error.__cause__ else ""
    return "\n".join(str(error).strip().splitlines()[:4]) + cause


def intended_setting(key: str) -> str | None:
    """Mend the spelling of each part of a dotted key: "trian.lrr" gives "train.lr"."""
    values, parts = unparse(Config()), []
    for typed in key.split("."):
        names = list(values) if isinstance(values, dict) else []
        similar = get_close_matches(typed, names, cutoff=0.75)  # a lower one guesses wildly
        if not similar:
            return None
        parts.append(similar[0])
        values = values[similar[0]]
    return ".".join(parts) if parts != key.split(".") else None
