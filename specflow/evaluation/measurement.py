"""Time an engine on prompts, and turn its replies into figures. Imports no torch."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count
from os.path import commonprefix
from typing import Any

from specflow.base.acceptance import acceptance, repeated_share
from specflow.base.requests import Reply, Request
from specflow.engines.engine import Session

_WARM_UP_TOKENS = 8


@dataclass
class Timed:
    replies: list[Reply]
    seconds: float

    @property
    def tokens_per_second(self) -> float:
        return sum(len(reply.tokens) for reply in self.replies) / self.seconds


def timed(
    session: Session,
    requests: Sequence[Request],
    concurrency: int,
    progress: Callable[[int], None] = lambda done: None,
) -> Timed:
    """Wall-clock time for all the requests, their prompts included, after a warm-up."""
    short = [
        replace(request, max_new_tokens=min(request.max_new_tokens, _WARM_UP_TOKENS))
        for request in requests[:concurrency]
    ]
    session.generate(short, concurrency=concurrency)
    done = count(1)
    started = time.perf_counter()
    replies = session.generate(requests, lambda: progress(next(done)), concurrency)
    seconds = time.perf_counter() - started
    return Timed(session.complete_replies(requests, replies), seconds)


def accepted_in(replies: Sequence[Reply], draft_tokens: int) -> dict[str, Any]:
    return acceptance(chain(*(reply.accepted for reply in replies)), draft_tokens)


def by_group(replies: Sequence[Reply], groups: Sequence[Any]) -> dict[Any, dict[str, Any]]:
    members = defaultdict(list)
    for reply, group in zip(replies, groups, strict=True):
        members[group].append(reply)
    return {
        group: {"prompts": len(own), "acceptance_length": accepted_in(own, 0)["acceptance_length"]}
        for group, own in sorted(members.items())
    }


def by_prompt_length(replies: Sequence[Reply], prompts: Sequence[list[int]]) -> dict[str, Any]:
    """In bands that double, by the prompt's tokens."""
    floors = [1 << (len(prompt).bit_length() - 1) for prompt in prompts]
    return {f"{low}-{2 * low - 1}": group for low, group in by_group(replies, floors).items()}


def repeated_ngrams(replies: Sequence[Reply]) -> float:
    repeated, total = zip(*(repeated_share(reply.tokens) for reply in replies), strict=True)
    return float(sum(repeated) / max(sum(total), 1))


def compare_outputs(
    plain: Session, requests: Sequence[Request], expected: list[Reply], got: list[Reply]
) -> dict[str, Any]:
    """The share of identical outputs; if there are others, where the first parts, and how close
    the target's choice was there."""
    differing = [i for i, reply in enumerate(got) if reply.tokens != expected[i].tokens]
    result: dict[str, Any] = {"identical_outputs": 1 - len(differing) / len(got)}
    if differing:
        index = differing[0]
        shared = list(commonprefix([expected[index].tokens, got[index].tokens]))
        margin = plain.margin(requests[index].prompt + shared)
        result["first_divergence"] = {"prompt": index, "token": len(shared), "logit_margin": margin}
    return result
