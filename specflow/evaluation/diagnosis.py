"""Say where a draft loses tokens, from the steps that an engine took. Imports no torch.

With 3 draft tokens, a step that accepts 1 has lost 2, and both count against the token that the
draft got wrong. Per step, the lost tokens and the acceptance length thus add up to 3 + 1.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any, NamedTuple

from specflow.base.decode_requests import Reply, Request
from specflow.chat.messages import Message
from specflow.chat.template import ChatTemplate
from specflow.drafts.ngram.config import Ngram
from specflow.evaluation.measurement import prompt_band
from specflow.evaluation.prompts import PromptSet

_LEAST_KNOWN_SHARE = 0.9  # of the tokens, for the target's uncertainty to be a cause of its own


class Match(NamedTuple):
    """An earlier place where the last few tokens stood too, as `draft=ngram` finds it."""

    size: int  # how many tokens are the same
    distance: int  # how far back it is
    token: int  # that followed there


@dataclass(frozen=True)
class Guess:
    """A draft token that the target checked, since all before it in its step were right."""

    reply: int  # which one it is in
    index: int  # in that reply
    position: int  # in the draft, from 0
    lost_tokens: int  # 0 if it is right; else itself and the rest of the draft
    token: int | None  # the true one; None at the reply's end, where a right guess gains nothing
    is_in_vocabulary: bool  # the true token, in the draft's
    match: Match | None

    @property
    def is_right(self) -> bool:
        return not self.lost_tokens

    @property
    def is_repeat(self) -> bool:
        """Whether a lookup would have guessed the true token."""
        return bool(self.match and self.match.token == self.token)


def checked_guesses(
    requests: Sequence[Request],
    replies: Sequence[Reply],
    draft_tokens: int,
    vocabulary: Sequence[int] | None,
) -> Iterator[Guess]:
    """`vocabulary` has the target's tokens that the draft can propose, if they are not all."""
    known = set(vocabulary or [])
    for number, (request, reply) in enumerate(zip(requests, replies, strict=True)):
        matches = _matches(request.prompt + reply.tokens)[len(request.prompt) :]
        first = 1  # the index of a step's first guess; token 0 comes with the prompt's pass
        for accepted in reply.accepted:
            for position in range(min(accepted + 1, draft_tokens)):
                index = first + position
                token = reply.tokens[index] if index < len(reply.tokens) - 1 else None
                yield Guess(
                    reply=number,
                    index=index,
                    position=position,
                    lost_tokens=draft_tokens - accepted if position == accepted else 0,
                    token=token,
                    is_in_vocabulary=vocabulary is None or token in known,
                    match=None if token is None else matches[index],
                )
            first += accepted + 1


def _matches(tokens: list[int]) -> list[Match | None]:
    """For each token, the latest of the longest matches of those before it."""
    shortest, longest = Ngram().lookup()
    follower_of: dict[tuple[int, ...], int] = {}  # the index of the token that last followed
    matches = []
    for index in range(len(tokens)):
        match = None
        for size in range(shortest, min(longest, index) + 1):
            ngram = tuple(tokens[index - size : index])
            if ngram in follower_of:
                match = Match(size, index - follower_of[ngram], tokens[follower_of[ngram]])
            follower_of[ngram] = index
        matches.append(match)
    return matches


def diagnose(
    guesses: Sequence[Guess],
    prompt_set: PromptSet,
    replies: Sequence[Reply],
    messages: Sequence[Message],
    template: ChatTemplate,
    predictions: Iterable[Mapping[str, Any]],
) -> dict[str, Any]:
    """Return the lost tokens per step, and several ways to divide them that each add up to those.

    `messages` are the replies as the template reads them, and `predictions` are training's rows.
    """
    steps = max(sum(len(reply.accepted) for reply in replies), 1)
    misses = [guess for guess in guesses if guess.lost_tokens]
    unsure = _unsure_tokens(prompt_set.requests, replies, predictions)
    categories, bands = prompt_set.categories, list(map(prompt_band, prompt_set.requests))
    parts = [_parts(template, *pair) for pair in zip(replies, messages, strict=True)]

    def cause(miss: Guess) -> str:
        if miss.token is None:
            return "reply_ended"
        if not miss.is_in_vocabulary:
            return "outside_vocabulary"
        if miss.is_repeat:
            return "repeats_context"
        return "target_unsure" if (miss.reply, miss.index) in unsure else "other"

    def part(miss: Guess) -> str:
        return parts[miss.reply][min(miss.index, len(parts[miss.reply]) - 1)]

    def by(label: Callable[[Guess], str]) -> dict[str, float]:
        lost: Counter[str] = Counter()
        for miss in misses:
            lost[label(miss)] += miss.lost_tokens
        return {name: tokens / steps for name, tokens in lost.most_common()}

    return {
        "lost_tokens": sum(miss.lost_tokens for miss in misses) / steps,
        "by_cause": by(cause),
        "by_position": by(lambda miss: str(miss.position + 1)),
        "by_category": by(lambda miss: categories[miss.reply]),
        "by_prompt_length": by(lambda miss: bands[miss.reply]),
        "by_part": by(part),
    }


def _unsure_tokens(
    requests: Sequence[Request], replies: Sequence[Reply], predictions: Iterable[Mapping[str, Any]]
) -> set[tuple[int, int]]:
    """Return the reply and the index of each token that the target was unsure of.

    An engine does not say. Training knows it for its held-out replies, while these are the same.
    """
    rows = {row["prompt"]: row for row in predictions}
    unsure, known_tokens = set(), 0
    for number, (request, reply) in enumerate(zip(requests, replies, strict=True)):
        row = rows.get(request.key, {})
        shared = len(commonprefix([row.get("reply", []), reply.tokens]))
        unsure |= {(number, index) for index in row.get("unsure", []) if index < shared}
        known_tokens += shared
    is_known = known_tokens >= _LEAST_KNOWN_SHARE * sum(len(reply.tokens) for reply in replies)
    return unsure if is_known else set()


def _parts(template: ChatTemplate, reply: Reply, message: Message) -> list[str]:
    """Name the part that each token is in. They come as reasoning, answer, and then tool calls."""
    text, count = template.decode(reply.tokens), len(reply.tokens)

    def end_of(part: str, start: int) -> int:
        return max(text.find(part, start), start) + len(part)

    def tokens_in(characters: int) -> int:
        return bisect_left(
            range(count), characters, key=lambda end: len(template.decode(reply.tokens[:end]))
        )

    reasoning_end = end_of(message.get("reasoning_content", ""), start=0)
    reasoning = tokens_in(reasoning_end) if reasoning_end else 0
    has_calls = bool(message.get("tool_calls"))
    calls = count - tokens_in(end_of(message["content"], reasoning_end)) if has_calls else 0
    answer = count - reasoning - calls
    return ["reasoning"] * reasoning + ["answer"] * answer + ["tool calls"] * calls
