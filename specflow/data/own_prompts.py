"""Has the target write its own prompts, for runs without a data set.

The target is given its chat template up to where a user starts to speak, and continues from there.
"""

import re
from collections.abc import Callable, Iterator

from specflow.base.requests import Reply, Request
from specflow.chat.messages import Chat
from specflow.chat.template import ChatTemplate

MAX_PROMPT_TOKENS = 48
_TEMPERATURE = 1.0
_TOP_K = 100
_MAX_ROUNDS = 8
_WHOLE_SENTENCES = re.compile(r".*[.?!](?=\s)", re.DOTALL)


def own_prompts(
    template: ChatTemplate, write: Callable[[list[Request]], list[Reply]], count: int, seed: int
) -> Iterator[Chat]:
    """Yield `count` distinct prompts, or fewer if the target keeps repeating itself.

    `write` runs the target on a batch of requests.
    """
    prefix = template.user_prefix()
    seen: set[str] = set()
    for round_index in range(_MAX_ROUNDS):
        missing = count - len(seen)
        if not missing:
            return
        request_count = missing + missing // 20 + 1  # some will be duplicates
        # Each round of each seed has a range of 2 * count sampling seeds to itself.
        first_seed = ((seed * _MAX_ROUNDS + round_index) * 2 * count) % 2**31
        requests = [
            Request(
                prefix,
                max_new_tokens=MAX_PROMPT_TOKENS,
                stop_ids=template.stop_ids,
                temperature=_TEMPERATURE,
                top_k=_TOP_K,
                seed=first_seed + index,
            )
            for index in range(request_count)
        ]
        for reply in write(requests):
            text = "" if reply.refusal else _prompt_text(template, reply.tokens)
            normalized = " ".join(text.casefold().split())
            if normalized and normalized not in seen and len(seen) < count:
                seen.add(normalized)
                yield Chat([{"role": "user", "content": text}], origin=f"own prompt {len(seen)}")


def _prompt_text(template: ChatTemplate, tokens: list[int]) -> str:
    """Decode a prompt. One that ran out of tokens is cut back to its last whole sentence."""
    text_tokens = [token for token in tokens if token not in template.stop_ids]
    text = template.decode(text_tokens, special=False).strip()
    ran_out_of_tokens = len(text_tokens) == len(tokens)
    if ran_out_of_tokens and (sentences := _WHOLE_SENTENCES.match(text)):
        return sentences.group()
    return text
