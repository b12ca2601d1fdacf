"""Complete a run's settings from what the checkpoints of its drafts say.

A draft brings its template options into any pipeline. `pipeline=gate` and `pipeline=refresh` need
only paths, whatever the drafts' algorithms are.
"""

from copy import deepcopy
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, open_dict

from specflow.base.errors import UserError
from specflow.base.hub import check_confirmed
from specflow.base.settings import unparse
from specflow.cli.config import Config
from specflow.drafts.builtin import identify_draft
from specflow.drafts.config import Method
from specflow.target.config import TINY

Metadata = dict[str, Any]  # what a checkpoint records about its training


def has_stage(pipeline: dict[str, Any], class_name: str) -> bool:
    """Whether a pipeline, as it was read, names this built-in stage."""
    entries = [entry for entry in pipeline["stages"].values() if isinstance(entry, dict)]
    return any(entry.get("_target_") == f"specflow.stages.{class_name}" for entry in entries)


def with_checkpoint_settings(
    raw_config: DictConfig, config: Config, pipeline: dict[str, Any]
) -> DictConfig:
    """Return the config with the drafts' template options, as defaults that a row's own beat.

    For a gate, it also gets both drafts' algorithms and, if none is named, their target.
    """
    has_gate = has_stage(pipeline, "Gate")
    if config.gate.baseline and not has_gate:
        raise UserError(
            f"gate.baseline is set, and pipeline={config.pipeline} has no gate. Use "
            "pipeline=gate or pipeline=refresh."
        )
    completed, draft = deepcopy(raw_config), config.draft
    recorded: dict[str, Metadata] = {}  # by the draft's path
    with open_dict(completed):
        if draft.path and (has_gate or draft.is_trained):
            found, metadata = identify_draft(draft.path, "draft.path", draft.revision, type(draft))
            recorded[draft.path] = metadata
            if has_gate and config.target.path is None:
                completed.target.path = _recorded_target(draft.path, metadata)
                completed.target.revision = config.target.revision or metadata.get(
                    "target_revision"
                )
            if has_gate and found.name != draft.name:
                draft = found
                completed.draft = unparse(found)
        baseline = config.gate.baseline_draft
        if has_gate and baseline is None:
            path = config.gate.baseline
            if path is not None and path != draft.path:
                baseline, recorded[path] = identify_draft(path, "gate.baseline", plugin=type(draft))
            else:
                baseline = _own_baseline(path, draft, has_stage(pipeline, "Train"))
            completed.gate.baseline_draft = unparse(baseline)
        if has_gate and baseline and baseline.path:
            check_confirmed(baseline.path, baseline.revision)
        inherited = _inherited_options(recorded, config.target.template_options)
        for name, value in inherited.items():
            completed.target.template_options[name] = value
        if inherited:
            defaults = {*inherited, *(config.target.default_options or [])}
            completed.target.default_options = sorted(defaults)
    return completed


def _recorded_target(path: str, metadata: Metadata) -> str | None:
    """A published draft has only the last part of a local target's path, which is no hub name."""
    name = metadata.get("target")
    if name in (None, TINY) or metadata.get("target_revision") or Path(str(name)).is_dir():
        return name
    if Path(str(name)).is_absolute() or "/" not in str(name):
        raise UserError(
            f"{path} was trained for the model in a folder '{name}', which is not here. Set "
            "target.path=HUB_NAME_OR_FOLDER."
        )
    return str(name)


def _inherited_options(recorded: dict[str, Metadata], named: dict[str, Any]) -> dict[str, Any]:
    """The template options that the drafts were trained with, but for those that the user named."""
    inherited: dict[str, Any] = {}
    for path, metadata in recorded.items():
        options = metadata.get("template_options", {})
        if not isinstance(options, dict) or "${" in str(options):  # Hydra would evaluate that
            raise UserError(f"{path} records template options that are malformed. Export it again.")
        for name, value in options.items():
            if name not in named and inherited.setdefault(name, value) != value:
                raise UserError(
                    f"The two drafts were trained with {name}={inherited[name]} and {name}={value}"
                    f". Say which one is served, with +target.template_options.{name}=VALUE."
                )
    return inherited


def _own_baseline(path: str | None, draft: Method, is_refresh: bool) -> Method:
    """Without another baseline, the draft is judged against what it started from."""
    if path or (is_refresh and (draft.path or draft.in_target)):
        return draft
    if is_refresh:
        raise UserError("A refresh needs the draft that is in service. Set draft.path=OLD_DRAFT.")
    raise UserError("A gate needs two drafts. Set draft.path=NEW_DRAFT gate.baseline=OLD_DRAFT.")
