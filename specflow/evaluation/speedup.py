"""Times an engine with a draft and without it, in repeats that take turns. Imports no torch.

A GPU holds one engine at a time, and starting one is slow. So the order is A B, B A, A B, in which
a drift in the machine's speed favours neither side, and neighbouring turns share a start.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

from specflow.base.requests import Reply, Request
from specflow.engines.engine import Session
from specflow.evaluation.measurement import TimedReplies, time_requests

DEFAULT_REPEATS = 3
# A repeat needs this many requests for each that runs at once, or it would mostly time the engine
# running empty.
_MIN_REQUESTS_PER_SLOT = 4


@dataclass
class TimedRepeats:
    """The repeats of one side: with the draft, or without."""

    repeats: list[TimedReplies]
    request_count: int

    @property
    def replies(self) -> list[Reply]:
        """One for each request, in their order."""
        return [reply for repeat in self.repeats for reply in repeat.replies][: self.request_count]

    @property
    def tokens_per_second(self) -> float:
        tokens = sum(len(reply.tokens) for repeat in self.repeats for reply in repeat.replies)
        return tokens / sum(repeat.seconds for repeat in self.repeats)


@dataclass
class SpeedComparison:
    """Both sides' timings, and the engine without the draft, which is still open."""

    drafted: TimedRepeats
    baseline: TimedRepeats
    baseline_session: Session

    def metrics(self) -> dict[str, Any]:
        """The speed-up over all repeats and, if there are several, the range of their own."""
        speedup = self.drafted.tokens_per_second / self.baseline.tokens_per_second
        pairs = zip(self.drafted.repeats, self.baseline.repeats, strict=True)
        ratios = [drafted.tokens_per_second / plain.tokens_per_second for drafted, plain in pairs]
        extremes = [min(speedup, *ratios), max(speedup, *ratios)]
        return {
            "tokens_per_second": self.drafted.tokens_per_second,
            "baseline_tokens_per_second": self.baseline.tokens_per_second,
            "speedup": speedup,
            "speedup_range": extremes if len(ratios) > 1 else None,
            "repeats": len(ratios),
        }


def can_share(request_count: float, concurrency: int, repeats: int) -> bool:
    """Whether there are enough requests for each repeat to have its own."""
    return request_count >= repeats * concurrency * _MIN_REQUESTS_PER_SLOT


def requests_by_repeat(
    requests: Sequence[Request], concurrency: int, repeats: int
) -> list[Sequence[Request]]:
    """Share the requests out among the repeats. If they are too few, each repeat gets them all."""
    if not can_share(len(requests), concurrency, repeats):
        return [requests] * repeats
    bounds = [len(requests) * repeat // repeats for repeat in range(repeats + 1)]
    return [requests[start:end] for start, end in pairwise(bounds)]


def turns(repeats: int) -> list[tuple[bool, int]]:
    """Each timing's (has the draft, repeat), in order. The last one has no draft."""
    order = []
    for repeat in range(repeats):
        draft_is_first = (repeats - repeat) % 2 == 1
        order += [(draft_is_first, repeat), (not draft_is_first, repeat)]
    return order


@contextmanager
def compare_speed(
    open_engine: Callable[[bool], AbstractContextManager[Session]],
    requests: Sequence[Request],
    concurrency: int,
    repeats: int,
    progress: Callable[[str, int, int], None],
) -> Iterator[SpeedComparison]:
    """Time the requests on both sides. `open_engine` is told whether to load the draft."""
    shares = requests_by_repeat(requests, concurrency, repeats)
    timings = {has_draft: TimedRepeats([], len(requests)) for has_draft in (True, False)}
    finished, total = 0, 2 * sum(map(len, shares))
    label = ""

    def count_reply() -> None:
        nonlocal finished
        finished += 1
        progress(label, finished, total)

    with ExitStack() as open_session:
        for has_draft, neighbours in groupby(turns(repeats), key=lambda turn: turn[0]):
            label = "with the draft" if has_draft else "without the draft"
            progress(f"starting {label}", finished, total)
            open_session.close()
            session = None  # so that its memory is free before the next one loads
            session = open_session.enter_context(open_engine(has_draft))
            for _, repeat in neighbours:
                timed = time_requests(session, shares[repeat], concurrency, count_reply)
                timings[has_draft].repeats.append(timed)
        assert session
        yield SpeedComparison(timings[True], timings[False], baseline_session=session)
