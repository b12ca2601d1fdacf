"""The error bars, on simulated prompts whose true acceptance length is known."""

import numpy
import pytest

from specflow.base.intervals import (
    Counts,
    acceptance_interval,
    counts_by_prompt,
    difference_interval,
    length_of,
    speedup_with_range,
)

DRAFT_TOKENS = 3
GAIN = 0.03  # of the better draft, in the chance that a guess is accepted


def simulate(rng, prompts, gain=GAIN, share=1):
    """Two drafts' prompt_counts. Prompts differ in difficulty, a tenth loop, and replies in length.

    The first draft has the `gain` on that `share` of the prompts.
    """
    chance = numpy.where(rng.random(prompts) < 0.1, 0.9, rng.beta(4, 5, prompts))
    length = rng.integers(8, 128, prompts)
    sides = []
    gains = gain if share == 1 else gain * (rng.random(prompts) < share)
    for change in (gains, 0):
        is_right = rng.random((prompts, 128, DRAFT_TOKENS)) < (chance + change)[:, None, None]
        accepted = is_right.cumprod(-1).sum(-1)  # by prompt and step
        is_taken = (accepted + 1).cumsum(-1) - (accepted + 1) < length[:, None]
        counts = zip((accepted * is_taken).sum(-1), is_taken.sum(-1), strict=True)
        sides.append({str(index): Counts(*pair) for index, pair in enumerate(counts)})
    return sides


@pytest.mark.parametrize(
    ("prompts", "trials"),
    [
        (30, 400),
        *(pytest.param(count, 2000, marks=pytest.mark.exhaustive) for count in (8, 64, 250)),
    ],
)
def test_the_intervals_cover_the_truth_95_times_in_100(prompts, trials):
    rng = numpy.random.default_rng(0)
    true_length, true_baseline = map(length_of, simulate(rng, 40_000))
    covered = numpy.zeros(2)
    for _ in range(trials):
        prompt_counts, baseline = simulate(rng, prompts)
        low, high = acceptance_interval(prompt_counts, DRAFT_TOKENS)
        least, most = difference_interval(prompt_counts, baseline)
        covered += [low <= true_length <= high, least <= true_length - true_baseline <= most]
    print(f"Coverage of the length and the difference with {prompts} prompts: {covered / trials}")
    assert covered / trials == pytest.approx([0.95, 0.95], abs=0.03)


def test_one_prompt_gets_the_widest_interval():
    assert acceptance_interval({"a": Counts(5, 10)}, DRAFT_TOKENS) == [1, 4]


def test_repeats_of_a_prompt_do_not_narrow_the_interval():
    counts = [Counts(index, 10) for index in range(10)]
    once = counts_by_prompt("abcdefghij", counts)
    often = counts_by_prompt("abcdefghij" * 20, counts * 20)
    assert acceptance_interval(often, 3) == pytest.approx(acceptance_interval(once, 3))


@pytest.mark.parametrize(
    ("speedup", "extremes", "text"),
    [
        (1.82, [1.67, 1.97], "1.8x (1.6 to 2.0)"),
        (1.214, [1.2, 1.231], "1.21x (1.20 to 1.24)"),
        (1.214, None, "1.2x (timed once)"),
    ],
)
def test_a_speedup_has_only_the_digits_that_its_repeats_agree_on(speedup, extremes, text):
    assert speedup_with_range(speedup, extremes) == text
