"""Record how a job's artifacts are made, and turn such a record back into a command line."""

import json
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import hydra
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from specflow.base.errors import UserError, first_line
from specflow.base.settings import Settings, unparse
from specflow.cli.config import Config, packaged_folder
from specflow.data.config import Data
from specflow.drafts.config import Method
from specflow.evaluation.config import Evaluation
from specflow.flow.graph import Graph
from specflow.flow.keys import code_identity
from specflow.flow.manifest import Provenance, Recipe
from specflow.flow.plan import Plan
from specflow.flow.stage import Stage
from specflow.target.config import Target

RECIPE_FILE = "recipe.json"  # in a run's folder
_COMMIT = re.compile(r"\b[0-9a-f]{40}\b")
_PLUGIN_GROUPS = ("draft", "engine", "logger")
# These say what one command was to do with its stages, and not what the stages make.
_NOT_REPEATED = ("store", "force", "dry_run", "plan", "objective", "objective_goal")
_NEEDS_NO_QUOTES = re.compile(r"(?!(null|true|false|inf|nan)$)[a-z/][\w/.:-]*", re.I | re.ASCII)


def record_provenance(plan: Plan, graph: Graph, config: Config, values: dict[str, Any]) -> Recipe:
    """Give each step the record for its manifest. `values` is the config as plain data."""
    steps = [step for step in plan.values() if step.artifact]
    pinned = {step.name: _pinned_sections(graph[step.name].stage, step.stage) for step in steps}
    values = dict(values)
    for name, sections in pinned.items():
        # A pipeline may also give a stage other settings than those of the config.
        values |= {
            section: settings
            for section, settings in sections.items()
            if getattr(graph[name].stage, section) == getattr(config, section, None)
        }
    recipe = Recipe(folder=str(Path.cwd()), config=_as_json(values))

    subjects: dict[str, dict[str, str]] = {}
    for step in steps:
        stage = graph[step.name].stage  # as it was typed, which is what people recognise
        subjects[step.name] = {}
        for name in reversed(step.needs.values()):
            subjects[step.name] |= subjects[name]
        subjects[step.name] |= _subject_of(stage)
        step.provenance = Provenance(
            stage=step.name,
            subject=subjects[step.name],
            settings=_as_json(unparse(dict(stage)) | pinned[step.name]),
            identity=_as_json(step.identity),
            code=code_identity(step.stage),
            recipe=recipe,
        )
    return recipe


def _subject_of(stage: Stage) -> dict[str, str]:
    """Name the target, the data and the draft, as far as the stage's keyed settings have them."""
    labels = {}
    for name, settings in stage:
        if name in stage.unkeyed:
            continue
        if isinstance(settings, Target):
            labels["target"] = _short_names([settings.path, settings.adapter])
        elif isinstance(settings, Data | Evaluation) and settings.sources():
            labels["data"] = _short_names([source.path for source in settings.sources()])
        elif isinstance(settings, Data):
            labels["data"] = "own prompts"
        elif isinstance(settings, Method):
            labels["draft"] = f"{settings.name} {_short_names([settings.path])}".strip()
    return labels


def _short_names(paths: list[str | None]) -> str:
    """Shorten hub names and paths to their last part, and a glob to its last two."""
    parts = [PurePath(path).parts[-2 if "*" in path else -1 :] for path in paths if path]
    return " + ".join("/".join(last) or "." for last in parts)


def _pinned_sections(typed: Stage, resolved: Stage) -> dict[str, Any]:
    """Return the groups of settings in which `resolve` has fixed a commit of the hub."""
    sections = {}
    for name, before in typed:
        after = getattr(resolved, name, None)
        if isinstance(before, Settings) and after and _commits(after) != _commits(before):
            sections[name] = unparse(after)
    return sections


def _commits(settings: Settings) -> set[str]:
    return set(_COMMIT.findall(str(unparse(settings))))


def _as_json(values: Any) -> Any:
    """Return the values as they will be read back, so that they compare equal to stored ones."""
    return json.loads(json.dumps(values, default=str))


def recipe_of_run(folder: Path) -> Recipe:
    """Read a run's recipe. For a run of release 081a037, which has none, take Hydra's config."""
    try:
        with suppress(FileNotFoundError):
            return Recipe.model_validate_json((folder / RECIPE_FILE).read_bytes())
        saved = OmegaConf.load(folder / ".hydra" / "config.yaml")
        runtime = OmegaConf.load(folder / ".hydra" / "hydra.yaml").hydra.runtime
        config: Any = OmegaConf.to_container(saved, resolve=True)
        return Recipe(folder=runtime.cwd, config=config)
    except FileNotFoundError:
        raise UserError(
            f"{folder} is not a run's folder. Name the one that has results.json."
        ) from None
    except (ValueError, YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"Cannot read the settings in {folder}: {first_line(error)}") from None


def command_for(config: dict[str, Any], **changes: str) -> str:
    """Return the shell command that gives `config`, with `changes` to its top-level settings.

    It sets whatever differs from the defaults, so it does not depend on an experiment's file.
    """
    wanted = {name: value for name, value in config.items() if name not in _NOT_REPEATED}
    wanted.update(changes)
    overrides = []
    for group in _PLUGIN_GROUPS:
        class_path = str(wanted.get(group, {}).get("_target_"))
        option = class_path.rpartition(".")[2].lower()
        is_built_in = class_path.startswith("specflow.")
        if is_built_in and (packaged_folder("conf") / group / f"{option}.yaml").exists():
            overrides.append(f"{group}={option}")
            wanted[group] = {key: item for key, item in wanted[group].items() if key != "_target_"}
        else:
            overrides.append(f"~{group}")
    with hydra.initialize_config_dir(str(packaged_folder("conf")), version_base="1.3"):
        try:
            for _ in range(2):  # again, since a default may be an interpolation of a changed value
                composed = OmegaConf.to_container(hydra.compose("config", overrides), resolve=True)
                overrides += _overrides_between(composed, wanted, prefix="")
        except HydraException as error:
            raise UserError(f"No override can hold these settings: {first_line(error)}") from None
    return shlex.join(["python", "-m", "specflow", *overrides])


def _overrides_between(current: Any, wanted: dict[str, Any], prefix: str) -> Iterator[str]:
    for name, value in wanted.items():
        key = f"{prefix}{name}"
        if name not in current:
            yield f"++{key}={_literal(value)}"
        elif json.dumps(current[name], sort_keys=True) == json.dumps(value, sort_keys=True):
            continue
        elif not isinstance(value, dict):
            yield f"{key}={_literal(value)}"
        elif current[name] and isinstance(current[name], dict):
            yield from _overrides_between(current[name], value, f"{key}.")
        else:  # written whole, since its keys may have dots
            yield f"++{key}={_literal(value)}"


def _literal(value: Any) -> str:
    """Write a value in Hydra's override grammar."""
    if isinstance(value, dict):
        keys = [re.sub(r"([\\()\[\]{}:=, ])", r"\\\1", str(key)) for key in value]
        pairs = zip(keys, value.values(), strict=True)
        return "{" + ",".join(f"{key}:{_literal(item)}" for key, item in pairs) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_literal, value))}]"
    if not isinstance(value, str):
        return json.dumps(value)
    if _NEEDS_NO_QUOTES.fullmatch(value):
        return value
    not_interpolated = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return QuotedString(not_interpolated, Quote.double).with_quotes()
