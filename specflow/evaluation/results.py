"""The result of measuring a draft, and how it is put into words."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from specflow.base.decode_requests import DraftSampleMethod
from specflow.base.intervals import Interval, speedup_with_range, with_interval
from specflow.engines.engine import Command
from specflow.flow.metrics import ABSENT, Facts, Result

# The figures of each group of prompts, such as a category, by the group's name.
Groups = dict[str, dict[str, Any]]
MAX_CATEGORIES_SHOWN = 20
CAUSES = {
    "outside_vocabulary": "outside the vocabulary",
    "repeats_context": "repeats the context",
    "target_unsure": "the target is unsure",
    "other": "other wrong guesses",
    "reply_ended": "the reply had ended",
}


@dataclass(kw_only=True)
class Measurement(Result):
    """What `evaluate` and `gate` both find. docs/engines.md defines the metrics."""

    engine: str | None  # None if the acceptance was predicted
    engine_version: str | None
    draft: str = ABSENT
    prompts: int
    skipped_prompts: int = ABSENT
    trained_prompts: int = ABSENT
    ignored_turns: int = ABSENT
    max_new_tokens: int
    num_draft_tokens: int
    temperature: float | None  # None if the requests have several
    sampled_prompts: int = ABSENT  # in that case, how many have one above 0
    acceptance_length: float
    acceptance_interval: Interval | None = ABSENT
    serve_command: Command | None = ABSENT

    def acceptance(self) -> str:
        return with_interval(self.acceptance_length, self.acceptance_interval)

    def method(self) -> str:
        return f"{self.engine} {self.engine_version}" if self.engine else "predicted"

    def conditions(self) -> str:
        sampled = f" ({self.sampled_prompts} sampled)" if self.sampled_prompts else ""
        prompts = f"{self.prompts} prompts{sampled}"
        return f"{self.method()}, {prompts}, {self.num_draft_tokens} draft tokens"


def temperature_metrics(temperatures: Sequence[float]) -> dict[str, Any]:
    """The fields of a `Measurement` that say how its requests were sampled."""
    if len(set(temperatures)) == 1:
        return {"temperature": temperatures[0]}
    return {"temperature": None, "sampled_prompts": sum(map(bool, temperatures))}


@dataclass(kw_only=True)
class EvaluateResult(Measurement):
    """A draft's acceptance and speed in one engine."""

    concurrency: int
    constrained_prompts: int = ABSENT
    failed_replies: int = ABSENT
    acceptance_by_position: list[float]
    acceptance_by_category: Groups = ABSENT
    acceptance_by_prompt_length: Groups = ABSENT
    acceptance_by_images: Groups = ABSENT  # if any prompt has one
    lookup_acceptance_length: float = ABSENT
    outside_vocabulary: float | None = ABSENT
    repeated_ngrams: float = ABSENT
    diagnosis: dict[str, Any] = ABSENT  # docs/advice.md defines these two
    advice: list[dict[str, Any]] = ABSENT

    tokens_per_second: float
    baseline_tokens_per_second: float | None
    speedup: float | None
    speedup_range: Interval | None = ABSENT
    repeats: int = ABSENT

    # With greedy replies:
    identical_outputs: float | None = None
    differing_outputs: int = ABSENT
    near_ties: int = ABSENT
    near_tie_margin: float = ABSENT
    largest_logit_margin: float = ABSENT
    first_divergence: dict[str, Any] = ABSENT

    # With a prediction:
    predicted_acceptance_length: float = ABSENT
    predicted_acceptance_by_position: list[float] = ABSENT
    comparable: bool = ABSENT
    not_comparable_because: str = ABSENT

    # With sampled replies:
    predicted_by_draft_sample_method: dict[DraftSampleMethod, float] = ABSENT
    draft_sample_method: str = ABSENT
    served_draft_sample_method: str = ABSENT

    # With `eval.suite`:
    suite: str = ABSENT
    category_mean: float | None = ABSENT
    category_mean_interval: Interval | None = ABSENT
    suite_acceptance_length: float | None = ABSENT  # the mean, if there are no departures
    suite_departures: list[str] = ABSENT

    # With `eval.url`:
    url: str = ABSENT
    failed_requests: int = ABSENT
    time_to_first_token_ms: dict[str, float] = ABSENT
    inter_token_latency_ms: dict[str, float] = ABSENT

    def summary(self) -> str:
        if self.suite:
            return f"{': '.join(self._suite_facts()[0])} in {self.engine}"
        return f"acceptance length {self.acceptance()} in {self.engine}"

    def conditions(self) -> str:
        return f"{super().conditions()}, concurrency {self.concurrency}"

    def facts(self) -> Facts:
        facts = self._suite_facts() if self.suite else []
        facts += self._acceptance_facts() + self._speed_facts() + self._output_facts()
        return facts + self._diagnosis_facts()

    def groupings(self) -> dict[str, Groups]:
        by_category, by_length = self.acceptance_by_category, self.acceptance_by_prompt_length
        return {"category": by_category or {}, "prompt_length": by_length or {}}

    def speedup_text(self) -> str:
        return speedup_with_range(self.speedup, self.speedup_range) if self.speedup else ""

    def category_mean_text(self) -> str:
        if self.category_mean is None:
            return "none, as some are missing"
        return with_interval(self.category_mean, self.category_mean_interval)

    def _suite_facts(self) -> Facts:
        """The mean bears the suite's name only if it was measured as the authors measure it."""
        if not self.suite_departures:
            return [(f"mean of {self.suite}", self.category_mean_text())]
        return [
            ("mean of the categories", self.category_mean_text()),
            (f"not {self.suite}'s, given", ", ".join(self.suite_departures)),
        ]

    def _acceptance_facts(self) -> Facts:
        facts = [("acceptance length", self.acceptance())]
        by_method = self.predicted_by_draft_sample_method or {}
        if self.predicted_acceptance_length:
            predicted = f"{self.predicted_acceptance_length:.3f}"
            if not self.comparable:
                predicted += f" (not comparable: {self.not_comparable_because})"
            facts.append(("predicted" if by_method else "predicted in training", predicted))
        for method, length in by_method.items():
            text = f"{length:.3f} predicted"
            text += "; measured above" * (method == self.draft_sample_method)
            text += "; in the serve command" * (method == self.served_draft_sample_method)
            facts.append((f"{method} drafting", text))
        if self.lookup_acceptance_length:
            facts.append(("n-gram lookup would get", f"{self.lookup_acceptance_length:.3f}"))
        if self.outside_vocabulary not in (None, ABSENT):
            share = f"{self.outside_vocabulary:.1%} of the replies' tokens"
            facts.append(("outside its vocabulary", share))
        by_position = "  ".join(f"{share:.3f}" for share in self.acceptance_by_position)
        facts.append(("by position", by_position))
        for groups in (self.acceptance_by_images or {}, self.acceptance_by_category or {}):
            if len(groups) < 2:
                continue
            for name, group in list(groups.items())[:MAX_CATEGORIES_SHOWN]:
                text = f"{group_acceptance(group)}, {group['prompts']} prompts"
                facts.append((f"in {name[:30]}", text))
        if self.repeated_ngrams is not ABSENT:
            facts.append(("repeated 4-grams", f"{self.repeated_ngrams:.1%}"))
        return facts

    def _diagnosis_facts(self) -> Facts:
        if not self.diagnosis:
            return []
        causes = self.diagnosis["by_cause"].items()
        lost = "".join(f"\n{tokens:.2f} {CAUSES[cause]}" for cause, tokens in causes)
        facts = [("lost tokens in a step", f"{self.diagnosis['lost_tokens']:.2f}, of which{lost}")]
        if "training_gap" in self.diagnosis:
            gap = f"{self.diagnosis['training_gap']:+.2f} against the held-out ones"
            facts.append(("on its training prompts", gap))
        return facts

    def _speed_facts(self) -> Facts:
        speed = f"{self.tokens_per_second:.1f}"
        if self.url:
            latency = "{median:.1f} ms median, {p95:.1f} ms at p95"
            return [
                ("tokens/s", speed),
                ("time to first token", latency.format(**self.time_to_first_token_ms)),
                ("inter token latency", latency.format(**self.inter_token_latency_ms)),
            ]
        speed += f", against {self.baseline_tokens_per_second:.1f} without the draft"
        return [("tokens/s", f"{speed}: {self.speedup_text()}")]

    def _output_facts(self) -> Facts:
        if self.identical_outputs is None:
            return []
        facts = [("identical outputs", f"{self.identical_outputs:.1%}")]
        if self.differing_outputs:
            unknown = self.differing_outputs - self.near_ties
            text = f"{self.differing_outputs}, {self.near_ties if unknown else 'all'} at near-ties"
            if self.near_ties:
                text += f" (logit margins up to {self.largest_logit_margin:.2g})"
            if unknown:
                text += f", and {unknown} at unknown margins"
            first = "prompt {prompt}, token {token}"
            if self.first_divergence["logit_margin"] is not None:  # llama.cpp cannot always tell
                first += ", logit margin {logit_margin:.2g}"
            facts.append(("replies that differ", text))
            facts.append(("first divergence", first.format(**self.first_divergence)))
        return facts


def group_acceptance(group: dict[str, Any]) -> str:
    return with_interval(group["acceptance_length"], group.get("acceptance_interval"))
