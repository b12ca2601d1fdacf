"""Work out which settings would raise a draft's acceptance length, and by how much.

Most advice estimates what share of the wrong guesses it would cure, from the measured replies or
from training's curves. docs/advice.md has the rules, and how close they came when followed.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

from specflow.base.acceptance import PREDICTED_DEPTH, length_at_rate, length_with, rate_for
from specflow.base.devices import cpu, installed_device
from specflow.base.files import read_json
from specflow.data.config import Data
from specflow.drafts.config import Method
from specflow.drafts.layered import LayeredAlgorithm
from specflow.evaluation.diagnosis import Guess
from specflow.evaluation.harness import Harness
from specflow.evaluation.results import EvaluateResult
from specflow.evaluation.roofline import Roofline, Traffic
from specflow.flow.stage import read_history
from specflow.training.config import METRICS, TOKEN_ORDER

_LEAST_GAIN = 0.02  # in acceptance length; seeds alone make half of that
_LEAST_SPEEDUP = 1.02  # of a change that makes each step slower
_RARE_SHARE = 0.1  # of the guessed tokens: the rarest, which stand for those outside the vocabulary
_COPY_RANGE = 1500  # as in draft=eagle3_copying
_MORE_ROWS = 4  # times as many
# When training is twice as long, the wrong guesses fall as this power of the validation loss.
_LOSS_EXPONENT = 0.5
_GAP_SHARE = 0.2  # of the gap to the training rows, that twice the rows close
_MAX_BEST_SHARE = 0.5  # of the steps; a best draft that comes earlier shows too many epochs


@dataclass(frozen=True)
class Advice:
    """One entry of the metric `advice`."""

    overrides: list[str]
    expected_gain: float
    because: str


def advise(
    harness: Harness,
    result: EvaluateResult,
    guesses: Sequence[Guess],
    traffic: Traffic,
    trained: Path | None,
    data: Data | None,
) -> list[dict]:
    """`trained` is the artifact of this run's `train` stage, if it has one, and `data` its data."""
    if harness.settings.suite:
        return []  # a suite judges, and its figures would flatter whatever was chosen by them
    measured = _Measured(harness, result, guesses, traffic)
    metrics = read_json(trained / METRICS) if trained else {}
    found = [_lookup(measured), _longer_draft(measured, metrics)]
    if trained and (trained / TOKEN_ORDER).exists():  # the draft is new, so its shape is open
        token_order = read_json(trained / TOKEN_ORDER)
        found += [_vocabulary(measured, token_order), _copying(measured, token_order)]
    if trained and "training_acceptance_length" in metrics:
        found += _training(measured, metrics, read_history(trained), data)
    ranked = sorted(filter(None, found), key=lambda advice: -advice.expected_gain)
    return list(map(asdict, ranked))


class _Measured:
    """A measurement, with what it takes to turn fewer wrong guesses into a gain."""

    def __init__(
        self, harness: Harness, result: EvaluateResult, guesses: Sequence[Guess], traffic: Traffic
    ) -> None:
        self.harness, self.result, self.traffic = harness, result, traffic
        self.guesses = [guess for guess in guesses if guess.token is not None]
        self.misses = max(sum(not guess.is_right for guess in self.guesses), 1)

    def miss_rate(self, length: float, draft_tokens: int | None = None) -> float:
        return 1 - rate_for(length, draft_tokens or self.result.num_draft_tokens)

    def gain(self, cured_share: float) -> float:
        """The gain in acceptance length if this share of the wrong guesses were right."""
        length, tokens = self.result.acceptance_length, self.result.num_draft_tokens
        return length_at_rate(1 - self.miss_rate(length) * (1 - cured_share), tokens) - length

    def speedup(self, length: float, draft: Method | None = None, tokens: int = 0) -> float:
        """The forecast for this machine and load, with another draft or draft length if given."""
        target = self.harness.engine.served_target(self.harness.target)
        device = installed_device() if target.on_gpu() else cpu()
        roofline = Roofline(target, draft or self.harness.draft, device, self.traffic)
        tokens = tokens or self.result.num_draft_tokens
        return roofline.speedup(self.result.concurrency, tokens, length)


def _if_it_gains(overrides: list[str], gain: float, because: str) -> Advice | None:
    return Advice(overrides, gain, because) if gain >= _LEAST_GAIN else None


def _lookup(measured: _Measured) -> Advice | None:
    result, draft = measured.result, measured.harness.draft
    if draft.lookup():
        return None
    return _if_it_gains(
        ["draft=ngram", *(["draft.path=null"] if draft.path else [])],
        result.lookup_acceptance_length - result.acceptance_length,
        f"N-gram lookup needs no training, and accepts {result.lookup_acceptance_length:.2f} on "
        "these replies.",
    )


def _longer_draft(measured: _Measured, metrics: Mapping) -> Advice | None:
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


def _vocabulary(measured: _Measured, token_order: list[int]) -> Advice | None:
    """Of the sizes that double the present one, take that with the best forecast speed-up."""
    draft, length = measured.harness.draft.trained(), measured.result.acceptance_length
    size, rank_of = draft.draft_vocab_size(len(token_order)), _ranks(token_order)
    ranked = sorted((rank_of[guess.token], guess.is_right) for guess in measured.guesses)
    outside = [rank for rank, _ in ranked if rank >= size]
    inside = [is_right for rank, is_right in ranked if rank < size]
    if not (inside and outside):
        return None
    rare_rate = fmean(inside[-math.ceil(_RARE_SHARE * len(inside)) :])
    gains, speedups = {}, {}
    while size < len(token_order):
        size = min(2 * size, len(token_order))
        cured = rare_rate * sum(rank < size for rank in outside)
        gains[size] = measured.gain(cured / measured.misses)
        larger = draft.model_copy(update={"vocab_size": size})
        speedups[size] = measured.speedup(length + gains[size], larger)
    best = max(speedups, key=speedups.__getitem__)
    if speedups[best] < _LEAST_SPEEDUP * measured.speedup(length):
        return None
    return _if_it_gains(
        [f"draft.vocab_size={best}"],
        gains[best],
        f"{len(outside) / measured.misses:.0%} of the wrong guesses are at tokens outside its "
        f"vocabulary, and it gets {rare_rate:.0%} of its own rarest tokens right.",
    )


def _ranks(token_order: list[int]) -> dict[int | None, int]:
    return {token: rank for rank, token in enumerate(token_order)}


def _copying(measured: _Measured, token_order: list[int]) -> Advice | None:
    """Copying heads, and a window that reaches the text, gain where a lookup beats the draft."""
    draft, target = measured.harness.draft, measured.harness.target
    if not isinstance(draft, LayeredAlgorithm):
        return None
    vocabulary = set(token_order[: draft.draft_vocab_size(len(token_order))])
    window = draft.window(target)
    reach = min(window or math.inf, draft.copy_range or math.inf)

    def lookups_lead(nearest: float, farthest: float) -> int:
        """Count how many more it gets right, over the sizes of match at which it is ahead."""
        leads: dict[int, int] = {}
        for guess in measured.guesses:
            if guess.match and nearest <= guess.match.distance < farthest:
                lead = (guess.is_repeat and guess.token in vocabulary) - guess.is_right
                leads[guess.match.size] = leads.get(guess.match.size, 0) + lead
        return sum(max(lead, 0) for lead in leads.values())

    overrides, cured, causes = [], lookups_lead(reach, math.inf), []
    if cured:
        farthest = max(guess.match.distance for guess in measured.guesses if guess.match)
        causes.append(f"it sees only {reach} tokens back")
        overrides += ["draft.sliding_window=0"] if window else []
        if draft.copy_range and draft.copy_range < farthest:
            overrides.append(f"draft.copy_range={min(farthest, 32768)}")
    if not draft.copy_range and draft.can_fit_copying():
        cured += lookups_lead(0, reach)
        causes.append("it has no copying heads")
        overrides.append(f"draft.copy_range={_COPY_RANGE}")
    return _if_it_gains(
        overrides,
        measured.gain(cured / measured.misses),
        f"Copying from the context would cure {cured / measured.misses:.0%} of the wrong guesses, "
        f"and {' and '.join(causes)}.",
    )


def _training(
    measured: _Measured, metrics: Mapping, history: list[dict], data: Data | None
) -> list[Advice | None]:
    """Advise on epochs and rows, from the validation curve and the gap to the training rows."""
    losses = {point["step"]: point["values"].get("val_loss") for point in history}
    steps, epochs = metrics["steps"], metrics["epochs"]
    halfway_loss, last_loss = losses.get(steps // 2), losses.get(steps)
    if not (halfway_loss and last_loss):
        return []
    held_out, learned = metrics["acceptance_length"], metrics["training_acceptance_length"]
    held_out_misses, learned_misses = (
        measured.miss_rate(length, metrics["num_draft_tokens"]) for length in (held_out, learned)
    )
    gap = max(1 - learned_misses / held_out_misses, 0) if held_out_misses > 0 else 0
    kept_by_steps = min(last_loss / halfway_loss, 1) ** _LOSS_EXPONENT  # of the wrong guesses
    has_peaked = epochs > 1 and metrics["best_step"] <= _MAX_BEST_SHARE * steps
    return []
