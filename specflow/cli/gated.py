"""Complete the settings of a pipeline with a gate from what its two checkpoints say.

So `pipeline=gate` and `pipeline=refresh` need only paths, whatever the drafts' algorithms are.
"""

from copy import deepcopy
from typing import Any

from omegaconf import DictConfig, open_dict

from specflow.base.errors import UserError
from specflow.base.settings import unparse
from specflow.cli.config import Config
from specflow.drafts.config import Method
from specflow.drafts.identification import identify_draft


def has_stage(pipeline: dict[str, Any], class_name: str) -> bool:
    """Whether a pipeline, as it was read, names this built-in stage."""
    entries = [entry for entry in pipeline["stages"].values() if isinstance(entry, dict)]
    return any(entry.get("_target_") == f"specflow.stages.{class_name}" for entry in entries)


def with_checkpoint_settings(
    raw_config: DictConfig, config: Config, pipeline: dict[str, Any]
) -> DictConfig:
    """Return the config with both drafts' algorithms and, if none is named, their target."""
    if not has_stage(pipeline, "Gate"):
        if config.gate.baseline:
            raise UserError(
                f"gate.baseline is set, and pipeline={config.pipeline} has no gate. Use "
                "pipeline=gate or pipeline=refresh."
            )
        return raw_config
    completed, draft = deepcopy(raw_config), config.draft
    with open_dict(completed):
        if draft.path:
            found, about = identify_draft(draft.path, "draft.path", draft.revision, type(draft))
            if found.name != draft.name:
                draft = found
                completed.draft = unparse(found)
            if config.target.path is None:
                completed.target.path = about.get("target")
                completed.target.revision = config.target.revision or about.get("target_revision")
                options = about.get("template_options", {}) | config.target.template_options
                completed.target.template_options = options
        if config.gate.baseline_draft is None:
            baseline = _baseline(config.gate.baseline, draft, has_stage(pipeline, "Train"))
            completed.gate.baseline_draft = unparse(baseline)
    return completed


def _baseline(path: str | None, draft: Method, is_refresh: bool) -> Method:
    if path is not None and path != draft.path:
        return identify_draft(path, "gate.baseline", plugin=type(draft))[0]
    if path or (is_refresh and (draft.path or draft.in_target)):
        return draft
    if is_refresh:
        raise UserError("A refresh needs the draft that is in service. Set draft.path=OLD_DRAFT.")
    raise UserError("A gate needs two drafts. Set draft.path=NEW_DRAFT gate.baseline=OLD_DRAFT.")
