"""With no data set, the target writes the prompts: it is left to continue a user's turn."""

import re
from collections.abc import Callable, Iterator

from specflow.base.requests import Reply, Request
from specflow.data.chat import Chat
from specflow.data.template import ChatTemplate

MAX_PROMPT_TOKENS = 48
_TOP_K = 100
_MAX_ROUNDS = 8


def own_prompts(
    template: ChatTemplate, write: Callable[[list[Request]], list[Reply]], count: int, seed: int
) -> Iterator[Chat]:
    """Up to `count` distinct prompts; fewer only if the target keeps repeating itself."""
    prefix = template.user_prefix()
    seen: set[str] = set()
    for attempt in range(_MAX_ROUNDS):
        wanted = count - len(seen)
        if not wanted:
            return
        first = ((seed * _MAX_ROUNDS + attempt) * 2 * count) % 2**31
        requests = [
            Request(prefix, MAX_PROMPT_TOKENS, template.stop_ids, 1.0, _TOP_K, seed=first + index)
            for index in range(wanted + wanted // 20 + 1)
        ]
        for reply in write(requests):
            text = _prompt(template, reply.tokens)
            key = " ".join(text.casefold().split())
            if key and key not in seen and len(seen) < count:
                seen.add(key)
                yield Chat([{"role": "user", "content": text}], origin=f"own prompt {len(seen)}")


def _prompt(template: ChatTemplate, tokens: list[int]) -> str:
    words = [token for token in tokens if token not in template.stop_ids]
    text = template.decode(words, special=False).strip()
    if len(words) == len(tokens) and (sentences := re.match(r".*[.?!](?=\s)", text, re.DOTALL)):
        return sentences.group()  # it ran out of tokens in mid-sentence
    return text
