"""Say why a result of an earlier release is wrong, or cannot be shown to be right.

A result that is only made otherwise today, such as another split of the same rows, is not wrong.
"""

import re
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError, first_line
from specflow.base.files import digest
from specflow.chat.messages import Chat
from specflow.data.same_prompt import message_text
from specflow.data.split import SPLITS, read_split
from specflow.drafts.layered import MaskTokenAlgorithm
from specflow.flow.plan import Plan, Step
from specflow.migration.format_1 import Formers
from specflow.stages import Generate, Prepare, Train
from specflow.target.families import is_listed
from specflow.target.tokenizer import saved_template


def find_faults(plan: Plan, found: dict[str, Formers], made_keys: set[str]) -> dict[str, str]:
    """Return the faults by step. A run with these very settings made the `made_keys`."""
    faults: dict[str, str] = {}
    for name in found:
        wrong_inputs = [need for need in plan[name].needs.values() if need in faults]
        if wrong_inputs:
            faults[name] = f"it was made from the result of {wrong_inputs[0]} that is left behind"
        elif fault := _fault(plan[name], plan, found, made_keys):
            faults[name] = fault
    return faults


def _fault(step: Step, plan: Plan, found: dict[str, Formers], made_keys: set[str]) -> str | None:
    stage, former = step.stage, found[step.name].used()
    folder, manifest = former.folder(), former.manifest()
    inputs = [found[need].used().manifest() for need in step.needs.values()]
    if isinstance(stage, Prepare) and manifest:
        metrics = manifest.get("metrics", {})
        return _fault_of_images(stage, metrics) or _fault_of_rows(stage, former.artifact.path)
    if folder is None:
        return None
    if not (manifest or all(inputs)):
        return "it is unfinished, and what it was being made from is gone"
    is_under_first_key = former != found[step.name].second
    if is_under_first_key and "vllm_args" in stage.identity() and folder.stem not in made_keys:
        return "its key left out target.vllm_args, and no run's folder shows that it had them"
    if "reuses replies from an older specflow" in str(manifest.get("metrics", {}).get("warnings")):
        return "it has replies of release 081a037, which the chat template may have spoilt"
    if isinstance(stage, Train) and isinstance(stage.draft, MaskTokenAlgorithm):
        return "its mask token may have no embedding, and it was validated on 3 guesses only"
    if isinstance(stage, Train) and stage.draft.derived(stage.target):
        return f"it was trained without {' and '.join(stage.draft.derived(stage.target))}"
    # Only 66dadaf recorded versions. An attempt has no manifest, so its inputs have to tell.
    if all("versions" in witness for witness in ([manifest] if manifest else inputs)):
        return None
    return _fault_of_first_release(step, plan, found)


def _fault_of_first_release(step: Step, plan: Plan, found: dict[str, Formers]) -> str | None:
    stage, former = step.stage, found[step.name].used()
    if isinstance(stage, Generate):
        prepared = found[step.needs["prepare"]].used().manifest()
        return _fault_of_replies(stage, prepared.get("metrics", {}))
    if not isinstance(stage, Train):
        return None
    if (stage.draft.path or stage.draft.in_target) and stage.train.lr == "auto":
        return "it was fine-tuned at a rate of 1e-3, which harms a well-trained draft"
    if former.manifest().get("metrics", {}).get("skipped_samples"):
        return "its NaN rows may have spoilt healthy ones, which force=[generate] writes again"
    shape = stage.target.shape()
    if shape.own_attention or not is_listed(shape.model_type):
        return "its teacher ignored any logit scale, bias or unusual final norm of the target"
    fault = _fault_of_first_release(plan[step.needs["generate"]], plan, found)  # even if pruned
    return fault and f"its hidden states were wrong: {fault}"


def _fault_of_images(stage: Prepare, metrics: dict[str, Any]) -> str | None:
    """66dadaf counted the rows whose images it dropped, and 081a037 did not."""
    if metrics.get("rows_with_images") or stage.data.has_images():
        return "it dropped its rows' images, and kept their text"
    return None


def _fault_of_rows(stage: Prepare, folder: Path) -> str | None:
    """Look for each stored row among those that are read today. No hub data is fetched."""
    sources = stage.data.sources()
    if not sources or any(source.is_hub for source in sources):
        return None
    unseen = {_content(chat) for split in SPLITS for chat in read_split(folder, split)}
    try:
        for row in stage.data.request_filter().read(sources, stage.data.seed):
            if not unseen:
                break
            if isinstance(row, Chat) and _content(row) in unseen:
                if _has_own_settings(row, stage):
                    return "it dropped its requests' own sampling or template options"
                unseen.remove(_content(row))
    except UserError as error:
        return f"its data is refused today. {first_line(error).rstrip('.')}"
    return f"{len(unseen)} of its rows are read otherwise today, or left out" if unseen else None


def _content(chat: Chat) -> str:
    """Hash a chat, but for the ids of its tool calls, which a reader may have made up."""
    messages = [[message_text(one), one.get("reasoning_content") or ""] for one in chat.messages]
    return digest([messages, chat.tools or None, chat.grammar])


def _has_own_settings(chat: Chat, stage: Prepare) -> bool:
    """Return whether the chat would be rendered or sampled as a chat without settings is not."""
    target, options = stage.target, stage.target.template_options
    if chat.template_options:
        template = str(saved_template(target.repository()))
        own = {name: value for name, value in chat.template_options.items() if name in template}
        options = options | own | target.forced_options()
    sampling = stage.generate.sampling(chat)
    is_sampled = sampling.temperature > 0 and sampling != stage.generate.sampling()
    return is_sampled or options != target.template_options


def _fault_of_replies(stage: Generate, prepared: dict[str, Any]) -> str | None:
    is_quantised = stage.target.quantisation() not in (None, "mxfp4")
    if is_quantised and stage.generate.backend == "transformers":
        return "it ran the quantised target without its scales"
    repository, uses_data = stage.target.repository(), stage.generate.replies == "data"
    template = str(saved_template(repository))
    has_later_turns = (
        prepared.get("turns") != prepared.get("rows") and stage.generate.max_turns != 1
    )
    if re.search("think|thought|reasoning_content", template) and (uses_data or has_later_turns):
        return "it mixed reasoning into earlier replies, or lost it"
    eos_token = repository.read("tokenizer_config.json").get("eos_token")
    writes_eos = "eos_token" in template or not isinstance(eos_token, str) or eos_token in template
    return "its replies lack their stop token" if uses_data and not writes_eos else None
