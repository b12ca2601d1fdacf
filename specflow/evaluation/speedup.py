"""Times an engine with a draft and without it, in repeats that take turns. Imports no torch.

A GPU holds one engine at a time, and starting one is slow. So the order is A B, B A, A B, in which
a drift in the machine's speed favours neither side, and neighbouring turns share a start.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any

from specflow.base.decode_requests import Reply, Request
from specflow.base.errors import UserError
from specflow.engines.engine import Session

DEFAULT_REPEATS = 3
_WARM_UP_TOKENS = 8
# A repeat needs this many requests for each that runs at once, or it would mostly time the engine
# running empty.
_MIN_REQUESTS_PER_SLOT = 4


@dataclass
class TimedReplies:
    """The replies to a set of requests, and the wall-clock time that they took together."""

    replies: list[Reply]
    seconds: float


def tokens_per_second(*timings: TimedReplies) -> float:
    tokens = sum(len(reply.tokens) for timing in timings for reply in timing.replies)
    return tokens / sum(timing.seconds for timing in timings)


def time_requests(
    session: Session,
    requests: Sequence[Request],
    concurrency: int,
    on_reply: Callable[[], None] = lambda: None,
) -> TimedReplies:
    """Warm the engine up, then time all the requests, including the passes over their prompts."""
    warm_up = [
        replace(request, max_new_tokens=min(request.max_new_tokens, _WARM_UP_TOKENS))
        for request in requests[:concurrency]
    ]
    session.generate(warm_up, concurrency=concurrency)
    started = time.perf_counter()
    replies = session.generate(requests, on_reply, concurrency)
    seconds = time.perf_counter() - started
    if all(reply.refusal for reply in replies):
        raise UserError(f"No prompt got a whole reply: {replies[0].refusal}.")
    return TimedReplies(session.complete_replies(requests, replies), seconds)


@dataclass
class SpeedComparison:
    """Each side's reply to each request, and the engine without the draft, which is still open."""

    replies: list[Reply]
    baseline_replies: list[Reply]
    baseline_session: Session
    metrics: dict[str, Any]


def _speed_metrics(drafted: list[TimedReplies], baseline: list[TimedReplies]) -> dict[str, Any]:
    """The speed-up over all repeats and, if there are several, the range of their own."""
    speedup = tokens_per_second(*drafted) / tokens_per_second(*baseline)
    pairs = zip(drafted, baseline, strict=True)
    ratios = [tokens_per_second(ours) / tokens_per_second(theirs) for ours, theirs in pairs]
    extremes = [min(speedup, *ratios), max(speedup, *ratios)]
    return {
        "tokens_per_second": tokens_per_second(*drafted),
        "baseline_tokens_per_second": tokens_per_second(*baseline),
        "speedup": speedup,
        "speedup_range": extremes if len(ratios) > 1 else None,
        "repeats": len(ratios),
    }


def can_share(request_count: float, concurrency: int, repeats: int) -> bool:
    """Whether there are enough requests for each repeat to have its own."""
    return request_count >= repeats * concurrency * _MIN_REQUESTS_PER_SLOT


@contextmanager
def compare_speed(
    open_engine: Callable[[bool], AbstractContextManager[Session]],
    requests: Sequence[Request],
    concurrency: int,
    repeats: int,
    progress: Callable[[str, int, int], None],
) -> Iterator[SpeedComparison]:
    """Time the requests on both sides. `open_engine` is told whether to load the draft."""
    shares = [requests] * repeats  # with too few to share out, each repeat times them all
    if can_share(len(requests), concurrency, repeats):
        bounds = [len(requests) * repeat // repeats for repeat in range(repeats + 1)]
        shares = [requests[start:end] for start, end in pairwise(bounds)]
    turns = []  # each timing's (has the draft, repeat); the last one has no draft
    for repeat in range(repeats):
        draft_is_first = (repeats - repeat) % 2 == 1
        turns += [(draft_is_first, repeat), (not draft_is_first, repeat)]
    drafted: list[TimedReplies] = []
    baseline: list[TimedReplies] = []
    finished, total = 0, 2 * sum(map(len, shares))

    def count_reply() -> None:
        nonlocal finished
        finished += 1
        progress(label, finished, total)

    with ExitStack() as open_session:
        for has_draft, neighbours in groupby(turns, key=lambda turn: turn[0]):
            label = "with the draft" if has_draft else "without the draft"
            progress(f"starting {label}", finished, total)
            open_session.close()
            session = None  # so that its memory is free before the next one loads
            session = open_session.enter_context(open_engine(has_draft))
            for _, repeat in neighbours:
                timed = time_requests(session, shares[repeat], concurrency, count_reply)
                (drafted if has_draft else baseline).append(timed)
        assert session
        replies, baseline_replies = (
            [reply for timed in side for reply in timed.replies][: len(requests)]
            for side in (drafted, baseline)
        )
        yield SpeedComparison(replies, baseline_replies, session, _speed_metrics(drafted, baseline))
