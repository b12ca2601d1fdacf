"""Say why a result of an earlier release is wrong, or cannot be shown to be right.

A result that is only made otherwise today, such as another split of the same rows, is not wrong.
"""

import re
from itertools import islice
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.chat.messages import Chat
from specflow.data.readers import read_chats
from specflow.data.same_prompt import Prompts
from specflow.data.split import read_split
from specflow.drafts.layered import MaskTokenAlgorithm
from specflow.flow.plan import Plan, Step
from specflow.migration.format_1 import Formers
from specflow.stages import Generate, Prepare, Train
from specflow.target.families import is_listed
from specflow.target.tokenizer import saved_template

_CHECKED_ROWS = 2000


def find_fault(
    step: Step, plan: Plan, found: dict[str, Formers], made_keys: set[str]
) -> str | None:
    """Judge what is stored for a step. A run with these very settings made the `made_keys`."""
    stage, former = step.stage, found[step.name].used()
    folder, manifest = former.folder(), former.manifest()
    inputs = [found[need].used().manifest() for need in step.needs.values()]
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
    if isinstance(stage, Prepare) and _has_misread_rows(stage, former.artifact.path):
        return "it read other text from the data than the data holds"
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


def _has_misread_rows(stage: Prepare, folder: Path) -> bool:
    """Look for the first stored rows among those that are read today. No hub data is fetched."""
    sources = stage.data.sources()
    if not sources or any(source.is_hub for source in sources):
        return False
    stored = list(islice(read_split(folder, "train"), _CHECKED_ROWS))
    try:
        rows = read_chats(sources, stage.data.seed)
        prompts = Prompts.of(row for row in rows if isinstance(row, Chat))
    except UserError:
        return True
    return len(Prompts.of(stored) | prompts) > len(prompts)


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
