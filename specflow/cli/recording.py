"""Record how a job's artifacts are made, for `specflow store` and for later runs to compare."""

import json
import re
from pathlib import Path, PurePath
from typing import Any

from specflow.base.settings import Settings, unparse
from specflow.cli.config import Config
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
