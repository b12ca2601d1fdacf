"""Decides from a server's latest requests whether its draft is stale."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from specflow.base.intervals import Counts

# The numbers of latest prompts that are judged. A small one sees a large fall early.
_FEWEST, _USUAL, _MOST = 32, 128, 512
_LEAST_FALL = 0.05  # as a share of the reference
# Of standard errors. It is high, since a server is asked thousands of times a day.
_LEAST_EVIDENCE = 4
_UNKNOWN_ERROR = 0.04  # as a share of a published figure that has no interval


@dataclass(frozen=True)
class Observed:
    """One request."""

    started: float
    counts: Counts
    prompt_tokens: int
    reply_tokens: int
    load: int


class Estimate(NamedTuple):
    """An acceptance length, with its standard error."""

    length: float
    error: float

    @classmethod
    def of(cls, requests: Sequence[Observed]) -> "Estimate":
        """The error is that of a ratio of two sums, in which each prompt is one draw."""
        counts = [request.counts for request in requests]
        steps = sum(each.steps for each in counts)
        rate = sum(each.accepted for each in counts) / steps
        squares = sum((each.accepted - rate * each.steps) ** 2 for each in counts)
        return cls(1 + rate, math.sqrt(squares * len(counts) / max(len(counts) - 1, 1)) / steps)

    def is_clearly_below(self, reference: "Estimate") -> bool:
        least = _LEAST_EVIDENCE * math.hypot(self.error, reference.error)
        return reference.length - self.length > max(least, _LEAST_FALL * reference.length)


def published_estimate(about: dict[str, Any], draft_tokens: int) -> Estimate | None:
    """What a draft's training predicted for this many draft tokens, if its folder says."""
    own_length, own_tokens = about.get("acceptance_length"), about.get("num_draft_tokens")
    lengths = about.get("acceptance_by_draft_tokens") or {str(own_tokens): own_length}
    if not (own_length and (length := lengths.get(str(draft_tokens)))):
        return None
    interval = about.get("acceptance_interval")  # 95%, and so four standard errors wide
    error_share = (interval[1] - interval[0]) / 4 / own_length if interval else _UNKNOWN_ERROR
    return Estimate(length, error_share * length)


class Watch:
    """Keeps the first and the latest prompts that the draft in service has had, each once."""

    def __init__(self) -> None:
        self._since = 0.0
        self._first: dict[int, Observed] = {}  # by the prompt's hash
        self._latest: dict[int, Observed] = {}

    def add(self, prompt_hash: int, request: Observed) -> None:
        if not request.counts.steps or request.started < self._since:
            return
        if len(self._first) < _MOST:
            self._first.setdefault(prompt_hash, request)
        self._latest.pop(prompt_hash, None)
        self._latest[prompt_hash] = request
        if len(self._latest) > _MOST:
            del self._latest[next(iter(self._latest))]

    def forget_before(self, since: float) -> None:
        """Drop the requests that an earlier draft had a part in."""
        self._since = since
        self._first, self._latest = (
            {key: request for key, request in requests.items() if request.started >= since}
            for requests in (self._first, self._latest)
        )

    def judge(self, published: Estimate | None) -> dict[str, Any]:
        """Return the status's fields, for the fewest prompts that show any fall."""
        # Of requests that start together, those that accept least end last.
        latest = sorted(self._latest.values(), key=lambda request: request.started)
        for size in (_FEWEST, _USUAL, _MOST):
            window = latest[-size:]
            if len(window) < _FEWEST:
                break
            first = [each for each in self._first.values() if each.started < window[0].started]
            references = {"what it was published with": published}
            if len(first) >= _FEWEST:
                references["what it had on its first requests here"] = Estimate.of(first)
            now, newest = Estimate.of(window), Estimate.of(latest[-_FEWEST:])
            for name, reference in references.items():
                has_recovered = reference and newest.length >= reference.length
                if reference and now.is_clearly_below(reference) and not has_recovered:
                    return _figures(window) | {"stale_against": f"{name}, {reference.length:.2f}"}
        return _figures(latest[-_USUAL:]) | {"stale_against": None}


def _figures(window: list[Observed]) -> dict[str, Any]:
    if not window:
        return {"prompts": 0, "acceptance_length": None}
    return {
        "prompts": len(window),
        "acceptance_length": Estimate.of(window).length,
        "prompt_tokens": fmean(request.prompt_tokens for request in window),
        "reply_tokens": fmean(request.reply_tokens for request in window),
        "load": fmean(request.load for request in window),
    }
