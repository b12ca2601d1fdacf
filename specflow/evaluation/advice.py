"""Work out which settings would raise a draft's acceptance length, and by how much.

Most advice estimates what share of the wrong guesses it would cure, from the measured replies or
from training's curves. docs/advice.md has the rules, and how close they came when followed.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from specflow.base.acceptance import PREDICTED_DEPTH, length_at_rate, length_with, rate_for
from specflow.base.devices import cpu, installed_device
from specflow.base.files import read_json
from specflow.data.config import Data
from specflow.data.sample import sample_sources
from specflow.drafts.config import Method
from specflow.drafts.layered import LayeredAlgorithm
from specflow.evaluation.diagnosis import Guess
from specflow.evaluation.harness import Harness
from specflow.evaluation.results import EvaluateResult
from specflow.evaluation.roofline import Roofline, Traffic
from specflow.flow.stage import read_history
from specflow.training.config import METRICS, TOKEN_ORDER, Training

_LEAST_GAIN = 0.02  # in acceptance length; seeds alone make half of that
_LEAST_SPEEDUP = 1.02  # of a change that makes each step slower
_RARE_SHARE = 0.1  # of the guessed tokens: the rarest, which stand for those outside the vocabulary
_NEWCOMER_SHARE = 0.6  # of their rate, at which it would get the still rarer ones right
_COPY_RANGE = 1500  # as in draft=eagle3_copying
# The shares of a lookup's lead that copying heads win back, and that a longer reach does.
_COPY_SHARE, _REACH_SHARE = 0.3, 0.6
_LEAST_COPYING_TOKENS = 50_000  # of training data; on less, the fit of copying heads does harm
_MOST_ROWS, _LEAST_ROWS = 4, 1.5  # times as many, that are worth advising
# Twice the steps on new rows scale the odds of a wrong guess by this power of the share to which
# the validation loss fell in the second half of training.
_LOSS_EXPONENT = 2
_GAP_SHARE = 0.1  # twice the rows also lower those odds by this share of the `_Curve.gap`
_LARGE_GAP, _MEMORISED_GAP = 0.5, 0.8


@dataclass(frozen=True)
class Advice:
    """One entry of the metric `advice`."""

    overrides: list[str]
    expected_gain: float
    because: str


@dataclass(frozen=True)
class TrainingRun:
    """The artifact of this run's `train` stage, and the settings that made it."""

    folder: Path
    data: Data | None
    settings: Training | None

    @cached_property
    def metrics(self) -> dict[str, Any]:
        return dict(read_json(self.folder / METRICS))


def advise(measured: "Measured", training: TrainingRun | None) -> list[dict[str, Any]]:
    """Return the metric `advice`. Without `training`, it is only on how to use the draft."""
    if measured.harness.settings.suite:
        return []  # a suite judges, and its figures would flatter whatever was chosen by them
    found = [_lookup(measured), _longer_draft(measured, training.metrics if training else {})]
    if training and (training.folder / TOKEN_ORDER).exists():  # a new draft, whose shape is open
        found += [_vocabulary(measured, training), _copying(measured)]
    if training and (curve := _Curve.of(training)):
        found += [_more_epochs(measured, training, curve), _more_rows(measured, training, curve)]
    ranked = sorted(filter(None, found), key=lambda advice: -advice.expected_gain)
    return list(map(asdict, ranked))


class Measured:
    """A measurement, with what it takes to turn fewer wrong guesses into a gain."""

    def __init__(
        self, harness: Harness, result: EvaluateResult, guesses: Sequence[Guess], traffic: Traffic
    ) -> None:
        self.harness, self.result, self.traffic = harness, result, traffic
        self.guesses = [guess for guess in guesses if guess.token is not None]
        self.misses = max(sum(not guess.is_right for guess in self.guesses), 1)

    def gain(self, cured: float) -> float:
        """The gain in acceptance length if so many of the wrong guesses were right."""
        length, tokens = self.result.acceptance_length, self.result.num_draft_tokens
        miss_rate = (1 - rate_for(length, tokens)) * (1 - cured / self.misses)
        return length_at_rate(1 - miss_rate, tokens) - length

    def gain_from_odds(self, factor: float) -> float:
        """The gain if the odds of a wrong guess, at tokens that it can say, were scaled so."""
        inside = [guess for guess in self.guesses if guess.is_in_vocabulary]
        right = sum(guess.is_right for guess in inside)
        wrong = len(inside) - right
        still_wrong = len(inside) * factor * wrong / (factor * wrong + right) if wrong else 0
        return self.gain(wrong - still_wrong)

    def speedup(self, length: float, draft: Method | None = None, tokens: int = 0) -> float:
        """The forecast for this machine and load, with another draft or draft length if given."""
        target = self.harness.engine.served_target(self.harness.target)
        device = installed_device() if target.on_gpu() else cpu()
        roofline = Roofline(target, draft or self.harness.draft, device, self.traffic)
        tokens = tokens or self.result.num_draft_tokens
        return roofline.speedup(self.result.concurrency, tokens, length)


def _if_it_gains(overrides: list[str], gain: float, because: str) -> Advice | None:
    return Advice(overrides, gain, because) if gain >= _LEAST_GAIN else None


def _lookup(measured: Measured) -> Advice | None:
    result, draft = measured.result, measured.harness.draft
    if draft.lookup():
        return None
    return _if_it_gains(
        ["draft=ngram", *(["draft.path=null"] if draft.path else [])],
        result.lookup_acceptance_length - result.acceptance_length,
        f"N-gram lookup needs no training, and accepts {result.lookup_acceptance_length:.2f} on "
        "these replies.",
    )


def _longer_draft(measured: Measured, metrics: Mapping) -> Advice | None:
    """A longer draft always accepts more, so this goes by the forecast speed-up."""
    harness, result = measured.harness, measured.result
    length, tokens = result.acceptance_length, result.num_draft_tokens
    longest = harness.draft.longest_draft(harness.target) or PREDICTED_DEPTH
    if tokens >= longest or harness.settings.drafting_options():
        return None
    # Training knows how acceptance falls along the draft, and the measurement how high it is.
    predicted = {int(key): x for key, x in metrics.get("acceptance_by_draft_tokens", {}).items()}
    known = {tokens: length}
    if predicted.get(tokens, 1) > 1:
        scale = (length - 1) / (predicted[tokens] - 1)
        known = {count: 1 + scale * (each - 1) for count, each in predicted.items()}
    speedups = {
        count: measured.speedup(length_with(count, known), tokens=count)
        for count in range(tokens, longest + 1)
    }
    best = max(speedups, key=speedups.__getitem__)
    if speedups[best] < _LEAST_SPEEDUP * speedups[tokens]:
        return None
    return _if_it_gains(
        [f"eval.num_draft_tokens={best}"],
        length_with(best, known) - length,
        f"At a load of {result.concurrency}, the forecast speed-up on this machine rises from "
        f"{speedups[tokens]:.2f}x to {speedups[best]:.2f}x.",
    )


def _vocabulary(measured: Measured, training: TrainingRun) -> Advice | None:
    """Of the sizes that double the present one, take that with the best forecast speed-up."""
    draft, length = measured.harness.draft.trained(), measured.result.acceptance_length
    token_order = read_json(training.folder / TOKEN_ORDER)
    size = training.metrics.get("vocab_size") or draft.draft_vocab_size(len(token_order))
    present = draft.model_copy(update={"vocab_size": size})
    rank_of: dict[int | None, int] = {token: rank for rank, token in enumerate(token_order)}
    ranked = [(rank_of[guess.token], guess.is_right) for guess in measured.guesses]
    ranked.sort(key=lambda pair: pair[0])
    outside = [rank for rank, _ in ranked if rank >= size]
    inside = [is_right for rank, is_right in ranked if rank < size]
    if not (inside and outside):
        return None
    rare_rate = fmean(inside[-math.ceil(_RARE_SHARE * len(inside)) :])
    gains, speedups = {}, {}
    while size < len(token_order):
        size = min(2 * size, len(token_order))
        newcomers = sum(rank < size for rank in outside)
        gains[size] = measured.gain(_NEWCOMER_SHARE * rare_rate * newcomers)
        larger = draft.model_copy(update={"vocab_size": size})
        speedups[size] = measured.speedup(length + gains[size], larger)
    best = max(speedups, key=speedups.__getitem__)
    if speedups[best] < _LEAST_SPEEDUP * measured.speedup(length, present):
        return None
    return _if_it_gains(
        [f"draft.vocab_size={best}"],
        gains[best],
        f"{len(outside) / measured.misses:.0%} of the wrong guesses are at tokens outside its "
        f"vocabulary, and it gets {rare_rate:.0%} of its own rarest tokens right.",
    )


def _copying(measured: Measured) -> Advice | None:
    """Copying heads, and a window that reaches the text, gain where a lookup beats the draft."""
    draft, target = measured.harness.draft, measured.harness.target
    if not isinstance(draft, LayeredAlgorithm):
        return None
    window = draft.window(target)
    reach = min(window or math.inf, draft.copy_range or math.inf)

    def lookups_lead(nearest: float, farthest: float) -> int:
        """Count how many more it gets right, over the sizes of match at which it is ahead."""
        leads: dict[int, int] = {}
        for guess in measured.guesses:
            if guess.match and nearest <= guess.match.distance < farthest:
                lead = (guess.is_repeat and guess.is_in_vocabulary) - guess.is_right
                leads[guess.match.size] = leads.get(guess.match.size, 0) + lead
        return sum(max(lead, 0) for lead in leads.values())

    overrides, causes, near_lead, far_lead = [], [], 0, lookups_lead(reach, math.inf)
    if far_lead:
        farthest = max(guess.match.distance for guess in measured.guesses if guess.match)
        causes.append(f"it sees only {reach} tokens back")
        overrides += ["draft.sliding_window=0"] if window else []
        if draft.copy_range and draft.copy_range < farthest:
            overrides.append(f"draft.copy_range={min(farthest, 32768)}")
    has_enough_data = measured.harness.metadata["trainings"][-1]["tokens"] >= _LEAST_COPYING_TOKENS
    if not draft.copy_range and draft.can_fit_copying() and has_enough_data:
        near_lead = lookups_lead(0, reach)
        causes.append("it has no copying heads")
        overrides.append(f"draft.copy_range={_COPY_RANGE}")
    return _if_it_gains(
        overrides,
        measured.gain(_COPY_SHARE * near_lead + _REACH_SHARE * far_lead),
        f"{(near_lead + far_lead) / measured.misses:.0%} of the wrong guesses could have been "
        f"copied from the context, and {' and '.join(causes)}.",
    )


class _Curve(NamedTuple):
    """What training shows of how the draft learns."""

    loss_ratio: float  # of the last validation loss to that halfway; at most 1
    gap: float  # the share of the wrong guesses that it does not make on its own training rows

    @classmethod
    def of(cls, training: TrainingRun) -> "_Curve | None":
        metrics, history = training.metrics, read_history(training.folder)
        losses = {point["step"]: point["values"].get("val_loss") for point in history}
        halfway, last = losses.get(metrics["steps"] // 2), losses.get(metrics["steps"])
        if not (halfway and last and "training_acceptance_length" in metrics):
            return None
        on_held_out, on_training = (
            1 - rate_for(metrics[name], metrics["num_draft_tokens"])
            for name in ("acceptance_length", "training_acceptance_length")
        )
        gap = 1 - max(on_training, 0) / on_held_out if on_training < on_held_out > 0 else 0
        return cls(min(last / halfway, 1), gap)


def _longer_run(training: TrainingRun, times: float) -> list[str]:
    """What it takes to let a run that `train.max_steps` ends be so much longer."""
    max_steps = training.settings and training.settings.max_steps
    return [f"train.max_steps={math.ceil(times * max_steps)}"] if max_steps else []


def _more_epochs(measured: Measured, training: TrainingRun, curve: _Curve) -> Advice | None:
    """A further epoch teaches only as far as the draft does not know its rows already."""
    if _has_too_many_epochs(training, curve):
        return None
    return _if_it_gains(
        [f"train.epochs={2 * training.metrics['epochs']}", *_longer_run(training, times=2)],
        measured.gain_from_odds(curve.loss_ratio ** (_LOSS_EXPONENT * (1 - curve.gap))),
        f"The validation loss still fell by {1 - curve.loss_ratio:.0%} in the second half of "
        "training.",
    )


def _has_too_many_epochs(training: TrainingRun, curve: _Curve) -> bool:
    needed_gap = _LARGE_GAP if _peaked_early(training) else _MEMORISED_GAP
    return training.metrics["epochs"] >= _MOST_ROWS and curve.gap > needed_gap


def _peaked_early(training: TrainingRun) -> bool:
    return bool(training.metrics["best_step"] <= training.metrics["steps"] / 2)


def _more_rows(measured: Measured, training: TrainingRun, curve: _Curve) -> Advice | None:
    """With too many epochs, the new rows take their place, and the steps stay the same."""
    metrics, has_too_many = training.metrics, _has_too_many_epochs(training, curve)
    because = (
        f"It accepts {metrics['training_acceptance_length']:.2f} on its training prompts, and "
        f"{metrics['acceptance_length']:.2f} on held-out ones."
    )
    rows, available = _row_counts(training.data)
    if available < _LEAST_ROWS * rows:
        if not (has_too_many and _peaked_early(training)):
            return None
        # Training keeps its best draft, so the later epochs did no harm but take time.
        epochs = math.ceil(metrics["epochs"] * metrics["best_step"] / metrics["steps"])
        because += f" It was at its best in epoch {epochs}, so the rest only took time."
        return Advice([f"train.epochs={epochs}"], 0.0, because)

    times = available / rows
    per_doubling = curve.loss_ratio**_LOSS_EXPONENT * (1 - _GAP_SHARE * curve.gap)
    overrides = [f"data.max_samples={available}", *_longer_run(training, times)]
    if has_too_many:
        overrides = [f"train.epochs={math.ceil(metrics['epochs'] / times)}", overrides[0]]
        because += " It has learned its rows by heart, so spend the same steps on more of them."
    else:
        because += f" Its validation loss fell by {1 - curve.loss_ratio:.0%} in the second half."
    return _if_it_gains(
        overrides, measured.gain_from_odds(per_doubling ** math.log2(times)), because
    )


def _row_counts(data: Data | None) -> tuple[int, int]:
    """Return the rows that were taken, and how many could be, up to `_MOST_ROWS` times those."""
    if data is None or (data.path and not data.max_samples):
        return 1, 1  # all of them
    rows = data.max_samples or data.own_prompts
    more = data.model_copy(update={"max_samples": _MOST_ROWS * rows})
    return rows, sample_sources(more, rows=None).rows
