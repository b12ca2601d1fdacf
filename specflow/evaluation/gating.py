"""Has the `gate` settings, and judges a draft against a baseline on the same prompts."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, Literal

from pydantic import PositiveInt

from specflow.base.decode_requests import Request
from specflow.base.errors import UserError
from specflow.base.files import file_digest
from specflow.base.intervals import (
    CONFIDENCE,
    Counts,
    Interval,
    PromptCounts,
    acceptance_interval,
    difference_interval,
    length_of,
    margin_of_mean,
    with_interval,
    write_counts,
)
from specflow.base.settings import Settings
from specflow.chat.template import ChatTemplate
from specflow.drafts.config import Method
from specflow.evaluation.harness import Harness
from specflow.evaluation.prompts import PromptSet, make_prompt_set
from specflow.evaluation.results import MAX_CATEGORIES_SHOWN, Groups, Measurement
from specflow.flow.metrics import ABSENT, Facts

# A draft passes only if a loss of this share of the baseline's acceptance length is ruled out.
TOLERATED_LOSS = 0.05
# A few prompts can happen to show the same small difference, and so give a narrow interval. The
# lower end assumes that they vary at least this much, as a share of the baseline's length.
_MIN_DEVIATION = 0.06
_MAX_PROMPTS = 1_000_000  # that the gate would ask for
_CATEGORY_TEXT = (
    "{verdict}: {baseline_acceptance_length:.3f} to {acceptance_length:.3f}, {prompts} prompts"
)


class Gating(Settings):
    """What to compare a draft with, and how."""

    baseline: str | None = None  # a folder, a hub name or ngram; null in a refresh: draft.path
    baseline_draft: Method | None = None  # its `draft` settings; null: as its checkpoint says
    # auto: by prediction if engine=auto finds no vLLM, and else in the engine.
    by: Literal["auto", "engine", "prediction"] = "auto"
    concurrency: PositiveInt | None = None  # null: the engine's choice, as nothing is timed

    unkeyed = {"baseline"}  # `baseline_draft` has its content


@dataclass(kw_only=True)
class GateResult(Measurement):
    """A draft's acceptance beside the baseline's. docs/releases.md defines the metrics."""

    by: str
    baseline_draft: str
    baseline_acceptance_length: float
    baseline_acceptance_interval: Interval
    difference: float
    interval: Interval  # of the difference
    verdict: str
    more_prompts: int | None = ABSENT  # that would decide an inconclusive verdict
    by_category: Groups
    worse_categories: list[str]

    def summary(self) -> str:
        before, after = self.baseline_acceptance_length, self.acceptance_length
        return f"{self.verdict}: {before:.3f} before, {after:.3f} after"

    def facts(self) -> Facts:
        before = with_interval(self.baseline_acceptance_length, self.baseline_acceptance_interval)
        difference = with_interval(self.difference, self.interval, signed=True)
        share = self.difference / self.baseline_acceptance_length
        facts = [
            ("before (the baseline)", before),
            ("after (the draft)", self.acceptance()),
            ("difference", f"{difference}, or {share:+.1%}"),
            ("verdict", self.verdict),
        ]
        if self.more_prompts:
            facts.append(("to decide it", f"about {self.more_prompts} more prompts"))
        worse_first = sorted(self.by_category, key=lambda name: name not in self.worse_categories)
        if len(worse_first) > 1:
            for name in worse_first[:MAX_CATEGORIES_SHOWN]:
                facts.append((f"in {name[:30]}", _CATEGORY_TEXT.format(**self.by_category[name])))
        return facts


def compare_drafts(draft: Harness, baseline: Harness, by: str, concurrency: int) -> GateResult:
    """Count what both get accepted on the same prompts, `by` "engine" or "prediction"."""
    engine, context, tokens = draft.engine, draft.context, draft.settings.draft_tokens
    prompt_set = make_prompt_set(draft, ChatTemplate(draft.target))
    if len(set(prompt_set.chat_keys)) < 2:
        raise UserError(
            "A gate needs at least two different prompts, and 50 or more to see small changes. "
            "Give more, with eval.prompts or data.held_out."
        )
    requests = prompt_set.requests
    how = f"in {engine.name}" if by == "engine" else "by prediction"
    context.note(f"Comparing two drafts on {len(requests)} prompts, {how}.")
    if by == "engine":
        draft.check_engine(prompt_set.chats)
        baseline.check_engine(prompt_set.chats)
        ours = _measure("the draft", draft, requests, concurrency)
        theirs = _measure("the baseline", baseline, requests, concurrency)
    else:
        ours, theirs = _predict([draft, baseline], requests)
    write_counts(context.folder, prompt_set.prompt_counts(ours))

    is_copy = ours == theirs and _weights(draft) == _weights(baseline)
    result = GateResult(
        **gate_metrics(prompt_set, ours, theirs, tokens, is_copy),
        **prompt_set.metrics(),
        by=by,
        engine=engine.name if by == "engine" else None,
        engine_version=engine.version() if by == "engine" else None,
        draft=draft.draft.name,
        baseline_draft=baseline.draft.name,
        num_draft_tokens=tokens,
        serve_command=draft.serve_command(
            draft.speculation(tokens), draft.load(requests, concurrency)
        ),
    )
    result.warnings = gate_warnings(result) + result.warnings
    return result


def _weights(side: Harness) -> Any:
    """What two drafts have in common if one is a copy of the other."""
    if side.converted is None:
        return side.draft.identity()
    return sorted(map(file_digest, side.converted.glob("*/*.safetensors")))


def _measure(label: str, side: Harness, requests: list[Request], concurrency: int) -> list[Counts]:
    progress, done = partial(side.context.progress, label, total=len(requests)), count(1)
    progress(0)
    tokens = side.settings.draft_tokens
    replies = side.decode(requests, tokens, concurrency, on_reply=lambda: progress(next(done)))
    for reply in replies:
        if reply.refusal:
            raise UserError(f"With {label}, a prompt got no whole reply: {reply.refusal}.")
    return [Counts.of(reply.accepted) for reply in replies]


def _predict(sides: list[Harness], requests: list[Request]) -> list[list[Counts]]:
    """The target writes its replies once, and both drafts are scored on them."""
    from specflow.evaluation.prediction import write_replies

    folders = [side.folder_for_prediction() for side in sides]
    draft = sides[0]  # the baseline has the same target and settings
    draft.context.progress("writing replies", 0, len(requests))
    replies = write_replies(draft.target, requests, draft.settings.draft_tokens, draft.generation)
    method = draft.settings.draft_sample_method or "greedy"
    return [
        [row.counts for row in side.predict(folder, requests, replies)[method]]
        for side, folder in zip(sides, folders, strict=True)
    ]


def judge(
    prompt_counts: PromptCounts,
    baseline: PromptCounts,
    confidence: float = CONFIDENCE,
    is_copy: bool = False,
) -> dict[str, Any]:
    """Compare two drafts. Every verdict but `inconclusive` is what the whole interval says.

    `is_copy` says that they have the same weights, so that a tie is no accident.
    """
    difference = length_of(prompt_counts) - length_of(baseline)
    low, high = difference_interval(prompt_counts, baseline, confidence)
    if not is_copy:
        deviation = _MIN_DEVIATION * length_of(baseline)
        low = min(low, difference - margin_of_mean(deviation, len(baseline), confidence))
    if high < 0:
        verdict = "worse"
    elif low > -TOLERATED_LOSS * length_of(baseline):
        verdict = "better" if low > 0 else "same"
    else:
        verdict = "inconclusive"
    return {
        "verdict": verdict,
        "difference": difference,
        "interval": [low, high],
        "acceptance_length": length_of(prompt_counts),
        "baseline_acceptance_length": length_of(baseline),
    }


def _is_clear_loss(judged: dict[str, Any]) -> bool:
    """Whether the whole interval of a result of `judge` is a loss of more than 5%."""
    return bool(judged["interval"][1] < -TOLERATED_LOSS * judged["baseline_acceptance_length"])


def _more_prompts(judged: dict[str, Any], prompts: int) -> int:
    """About how many more prompts would decide, if they were like these."""
    difference, (low, high) = judged["difference"], judged["interval"]
    tolerated = TOLERATED_LOSS * judged["baseline_acceptance_length"]

    def decides(more: int) -> bool:
        narrowing = margin_of_mean(1, prompts + more) / margin_of_mean(1, prompts)
        passes = difference + narrowing * (low - difference) > -tolerated
        return bool(passes or difference + narrowing * (high - difference) < 0)

    return bisect_left(range(_MAX_PROMPTS), True, lo=1, key=decides)


def gate_metrics(
    prompt_set: PromptSet,
    counts: Sequence[Counts],
    baseline_counts: Sequence[Counts],
    draft_tokens: int,
    is_copy: bool = False,
) -> dict[str, Any]:
    """Judge all the prompts, and each category. The counts have an entry for each request.

    The prompts with images are one more category, and so are those without.
    """
    prompt_counts = prompt_set.prompt_counts(counts)
    baseline = prompt_set.prompt_counts(baseline_counts)
    ours: dict[str, PromptCounts] = {}
    theirs: dict[str, PromptCounts] = {}
    for groups in filter(None, [prompt_set.image_groups, prompt_set.categories]):
        ours |= prompt_set.counts_by_group(counts, groups)
        theirs |= prompt_set.counts_by_group(baseline_counts, groups)
    labels = prompt_set.image_groups + prompt_set.categories
    names = [name for name in ours if len(ours[name]) > 1]  # one prompt has no interval
    # Bonferroni's correction, or else one category in forty would be worse by chance.
    confidence = 1 - (1 - CONFIDENCE) / max(len(names), 1)
    by_category = {
        name: {"prompts": labels.count(name)} | judge(ours[name], theirs[name], confidence, is_copy)
        for name in names
    }
    metrics = judge(prompt_counts, baseline, is_copy=is_copy)
    if any(map(_is_clear_loss, by_category.values())):
        metrics["verdict"] = "worse"
    is_open = metrics["verdict"] == "inconclusive"
    return metrics | {
        "more_prompts": _more_prompts(metrics, len(baseline)) if is_open else None,
        "acceptance_interval": acceptance_interval(prompt_counts, draft_tokens),
        "baseline_acceptance_interval": acceptance_interval(baseline, draft_tokens),
        "by_category": by_category,
        "worse_categories": [name for name in names if by_category[name]["verdict"] == "worse"],
    }


def _before_and_after(judged: dict[str, Any]) -> str:
    lengths = judged["acceptance_length"], judged["baseline_acceptance_length"]
    return "its acceptance length is {:.3f}, against {:.3f}".format(*lengths)


def gate_rejection(metrics: dict[str, Any], on_earlier_data: bool = False) -> str | None:
    """Return why the draft does not pass, if it does not."""
    if on_earlier_data:
        forgotten = (
            f"The draft has forgotten too much of the earlier data: {_before_and_after(metrics)}. "
            "Raise refresh.earlier_share or, if that traffic is gone, remove refresh.earlier."
        )
        return forgotten if _is_clear_loss(metrics) else None
    if metrics["verdict"] == "inconclusive":
        return (
            f"The gate is inconclusive: {metrics['prompts']} prompts cannot rule out that the "
            f"draft is {TOLERATED_LOSS:.0%} worse ({_before_and_after(metrics)}). About "
            f"{metrics['more_prompts']} more would decide it: give them with eval.prompts, or with "
            "more data and data.held_out."
        )
    if metrics["verdict"] != "worse":
        return None
    where, judged = "", metrics
    if metrics["interval"][1] >= 0:
        categories = metrics["by_category"]
        name = next(name for name in categories if _is_clear_loss(categories[name]))
        where, judged = f" in the category '{name}'", categories[name]
    return (
        f"The draft is worse than the baseline{where}: {_before_and_after(judged)}. Keep serving "
        "the baseline."
    )


def gate_warnings(result: GateResult) -> list[str]:
    """Return a sentence for each thing that the verdict alone does not show."""
    messages = []
    if result.verdict != "worse" and result.worse_categories:
        messages.append(f"The draft got a little worse in: {', '.join(result.worse_categories)}.")
    if result.draft != result.baseline_draft:
        messages.append(
            f"A step of {result.draft} and one of {result.baseline_draft} take different "
            "times, and the gate compares only acceptance. Time both with pipeline=evaluate."
        )
    return messages
