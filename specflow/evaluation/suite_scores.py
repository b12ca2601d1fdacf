"""Works out a suite's mean, and names whatever keeps it from being the suite's own figure."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from specflow.base.decode_requests import Reply
from specflow.chat.messages import Chat
from specflow.evaluation.config import Evaluation
from specflow.evaluation.harness import Harness
from specflow.evaluation.prompts import PromptSet
from specflow.evaluation.results import EvaluateResult
from specflow.evaluation.suites import SUITES, Suite
from specflow.target.config import Target


def departures(
    suite: Suite, settings: Evaluation, target: Target, chats: Sequence[Chat]
) -> list[str]:
    """Name each way in which measuring `chats` under these settings is not the authors' way."""
    found = [
        f"eval.{name}={_as_typed(getattr(settings, name))}"
        for name, value in suite.settings.items()
        if getattr(settings, name) != value
    ]
    found += [
        f"target.template_options.{name}={_as_typed(target.template_options[name])}"
        for name, value in suite.template_options.items()
        if target.template_options.get(name, value) != value
    ]
    rows = {chat.origin: chat.category for chat in chats}  # the turns of a row share its origin
    counts = Counter(rows.values())
    short = [name for name, size in suite.sizes.items() if counts[name] < size]
    if settings.max_prompts and len(chats) >= settings.max_prompts:
        found.append(f"eval.max_prompts={settings.max_prompts}")
    elif short:
        found.append(
            f"{len(rows)} of its {sum(suite.sizes.values())} rows (too few in {', '.join(short)})"
        )
    return found


def _as_typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def add_suite_scores(
    result: EvaluateResult, harness: Harness, prompt_set: PromptSet, replies: Sequence[Reply]
) -> None:
    """Add the plain mean of the categories' acceptance lengths. With one missing, there is none."""
    result.suite = str(harness.settings.suite)
    suite = SUITES[result.suite]
    incomplete = {
        "skipped prompts": prompt_set.skipped,
        "failed replies": result.failed_replies,
        "replies that the target's context cut short": sum(
            request.max_new_tokens <= len(reply.tokens) < prompt_set.max_new_tokens
            for request, reply in zip(prompt_set.requests, replies, strict=True)
        ),
    }
    found = departures(suite, harness.settings, harness.target, prompt_set.chats)
    found += [f"{count} {what}" for what, count in incomplete.items() if count]
    mean, interval, groups = None, None, result.acceptance_by_category
    if groups.keys() == suite.sizes.keys():
        margins = []
        for group in groups.values():
            length, (low, high) = group["acceptance_length"], group["acceptance_interval"]
            margins.append(max(length - low, high - length))  # a bound may have clipped one side
        mean = fmean(group["acceptance_length"] for group in groups.values())
        # The categories are drawn independently, so the squares of their margins add up.
        margin = math.hypot(*margins) / len(groups)
        interval = [max(mean - margin, 1.0), min(mean + margin, 1.0 + result.num_draft_tokens)]
    result.category_mean, result.category_mean_interval = mean, interval
    result.suite_acceptance_length, result.suite_departures = None if found else mean, found
