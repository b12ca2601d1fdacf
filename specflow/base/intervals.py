"""Put error bars on acceptance lengths, by a bootstrap over prompts. Imports no torch.

The steps of one reply are far from independent, so whole prompts are resampled. An interval is the
estimate plus or minus a multiple of the bootstrap's standard error. The multiple is Student's t,
because the bootstrap's own percentiles are too narrow when there are few prompts.
"""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from specflow.base.files import read_json, write_json

CONFIDENCE = 0.95
_RESAMPLES = 2000
_RESAMPLES_AT_ONCE = 100  # which bounds the memory, however many prompts there are
_COUNTS_FILE = "tallies.json"

Interval = list[float]  # [low, high]


class Counts(NamedTuple):
    """What a decoder counted for one prompt. The acceptance length is 1 + accepted / steps."""

    accepted: float  # draft tokens
    steps: float  # verification steps

    @classmethod
    def of(cls, accepted_per_step: Sequence[int]) -> "Counts":
        return cls(sum(accepted_per_step), len(accepted_per_step))


PromptCounts = dict[str, Counts]  # by `prompt_key`


def counts_by_prompt(keys: Iterable[str], counts: Iterable[Counts]) -> PromptCounts:
    """Add up the counts that have the same key. They are then resampled as one."""
    by_prompt: PromptCounts = {}
    for key, (accepted, steps) in zip(keys, counts, strict=True):
        earlier = by_prompt.get(key, Counts(0, 0))
        by_prompt[key] = Counts(earlier.accepted + accepted, earlier.steps + steps)
    return by_prompt


def length_of(prompt_counts: PromptCounts) -> float:
    """The acceptance length over all the steps of these prompts."""
    steps = sum(counts.steps for counts in prompt_counts.values())
    return 1 + sum(counts.accepted for counts in prompt_counts.values()) / (steps or 1)


def acceptance_interval(prompt_counts: PromptCounts, draft_tokens: int) -> Interval:
    """The 95% interval of the acceptance length. One prompt says nothing, and gets the widest."""
    low, high = difference_interval(prompt_counts, dict.fromkeys(prompt_counts, Counts(0, 0)))
    # Tokens that a grammar forces can exceed the draft.
    longest = max(1.0 + draft_tokens, length_of(prompt_counts))
    return [max(1 + low, 1.0), min(1 + high, longest)]


def difference_interval(
    prompt_counts: PromptCounts, baseline: PromptCounts, confidence: float = CONFIDENCE
) -> Interval:
    """The interval of one acceptance length minus the baseline's, on the same prompts.

    A prompt is resampled for both at once, so what is easy or hard for both cancels out.
    """
    import numpy
    from scipy import stats

    def difference(
        accepted: Any, steps: Any, their_accepted: Any, their_steps: Any, axis: int
    ) -> Any:
        ours = accepted.sum(axis) / steps.sum(axis).clip(min=1e-9)
        return ours - their_accepted.sum(axis) / their_steps.sum(axis).clip(min=1e-9)

    count = len(prompt_counts)
    if count < 2:
        return [-math.inf, math.inf]
    pairs = [(*prompt_counts[key], *baseline[key]) for key in prompt_counts]
    result = stats.bootstrap(
        tuple(numpy.array(sorted(pairs), dtype=float).T),  # sorted: any order gives one result
        difference,
        paired=True,
        n_resamples=_RESAMPLES,
        batch=_RESAMPLES_AT_ONCE,
        method="percentile",
        rng=0,
    )
    # The bootstrap's variance divides by n, where an unbiased one divides by n - 1.
    standard_error = result.standard_error * math.sqrt(count / (count - 1))
    margin = margin_of_mean(standard_error * math.sqrt(count), count, confidence)
    estimate = length_of(prompt_counts) - length_of(baseline)
    return [estimate - margin, estimate + margin]


def margin_of_mean(deviation: float, prompts: int, confidence: float = CONFIDENCE) -> float:
    """Half the width of the interval of a mean, if the prompts have this standard deviation."""
    from scipy import stats

    return float(stats.t.ppf((1 + confidence) / 2, df=prompts - 1) * deviation / math.sqrt(prompts))


def with_interval(value: float, interval: Interval | None, signed: bool = False) -> str:
    """An acceptance length, or a difference of two, as in "1.855 (95%: 1.79 to 1.92)"."""
    sign = "+" if signed else ""
    if not interval:
        return f"{value:{sign}.3f}"
    digits = 3 if signed else 2  # a paired difference is known more closely
    low, high = (f"{end:{sign}.{digits}f}" for end in interval)
    return f"{value:{sign}.3f} (95%: {low} to {high})"


def speedup_with_range(speedup: float, extremes: Interval | None) -> str:
    """As in "1.8x (1.6 to 2.0)". It gets a second decimal only if the repeats agree within 0.1."""
    if not extremes:
        return f"{speedup:.1f}x (timed once)"
    low, high = extremes
    digits = 2 if high - low < 0.1 else 1
    # The ends are rounded outwards, so that the range still holds every repeat.
    scale = 10**digits
    low, high = math.floor(round(low * scale, 6)), math.ceil(round(high * scale, 6))
    return f"{speedup:.{digits}f}x ({low / scale:.{digits}f} to {high / scale:.{digits}f})"


def write_counts(folder: Path, prompt_counts: PromptCounts) -> None:
    """Keep them in an artifact, so that the jobs of a sweep can be compared prompt by prompt."""
    write_json(folder / _COUNTS_FILE, prompt_counts)


def read_counts(folder: Path) -> PromptCounts:
    """The result is empty for an artifact that has none."""
    with suppress(OSError, ValueError):
        return {key: Counts(*counts) for key, counts in read_json(folder / _COUNTS_FILE).items()}
    return {}
