"""Has the target write its own prompts, for runs without a data set.

The target is given its chat template up to where a user starts to speak, and continues from there.
It writes questions, and also documents that a prompt then asks for work on. A reply to such a
prompt repeats much of it, and nothing else teaches a draft to copy.
"""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

from specflow.base.decode_requests import Request
from specflow.chat.messages import Chat
from specflow.chat.replies import Write
from specflow.chat.template import ChatTemplate

MAX_PROMPT_TOKENS, MAX_DOCUMENT_TOKENS = 48, 176
_MIN_DOCUMENT_TOKENS = 64
_PROMPT_TOP_K, _DOCUMENT_TOP_K = 100, 200
_PROMPT_ROUNDS, _DOCUMENT_ROUNDS = 8, 4  # each writes again what is still missing
_WHOLE_SENTENCES = re.compile(r".*[.?!](?=\s)", re.DOTALL)
_NAME = re.compile(r"[^\W\d]\w{4,}")

# `name` is a word of the document.
_PROSE_TASKS = (
    "Summarize this text.\n\n{document}",
    "{document}\n\nGive a short summary of this passage.",
    "List the main facts in the following text.\n\n{document}",
    "{document}\n\nWhat does the passage say about {name}?",
    "Answer from the passage.\n\nPassage: {document}\n\nQuestion: Why is {name} mentioned?",
    "{document}\n\nUsing only the text above, explain {name}.",
    "Rewrite this in clearer words:\n\n{document}",
    "{document}\n\nCorrect any mistakes in this text, and give it back in full.",
)
_CODE_TASKS = (
    "Add comments to this code.\n\n{document}",
    "{document}\n\nRename {name} in this code, and show the result.",
    "Fix any bugs in the following code.\n\n{document}",
    "{document}\n\nExplain what this code does.",
)


@dataclass(frozen=True)
class _Kind:
    """A kind of document."""

    lead_in: str  # what the user is made to say first; it is left out of the prompt
    opening: str = ""  # how the document starts
    closing: str = ""
    tasks: tuple[str, ...] = _PROSE_TASKS


_KINDS = (
    _Kind("Here is a news article that I read today.\n\n"),
    _Kind("Here is an encyclopedia article about a person.\n\n"),
    _Kind("Here is an encyclopedia article about a place and its history.\n\n"),
    _Kind("Here is a section of a scientific report.\n\n"),
    _Kind("Here is a page of a product's manual.\n\n"),
    _Kind("Here is a chapter of a novel.\n\n"),
    _Kind("Here is an email that I received at work.\n\n", opening="Subject:"),
    _Kind("Here is my program.\n\n", opening="```python\n", closing="\n```", tasks=_CODE_TASKS),
)


def _request(
    template: ChatTemplate, prompt: list[int], tokens: int, top_k: int, seed: int
) -> Request:
    return Request(prompt, tokens, template.stop_ids, temperature=1.0, top_k=top_k, seed=seed)


def own_prompts(
    template: ChatTemplate, write: Write, count: int, seed: int, openings: Sequence[str] | None
) -> Iterator[Chat]:
    """Yield `count` distinct prompts, or fewer if the target keeps repeating itself.

    They start with each of the `openings` in turn.
    """
    prefix, starts = template.user_prefix(), cycle(map(template.encode, openings or [""]))
    seen: set[str] = set()
    for round_index in range(_PROMPT_ROUNDS):
        missing = count - len(seen)
        if not missing:
            return
        request_count = missing + missing // 20 + 1  # some will be duplicates
        # Each round of each seed has a range of 2 * count sampling seeds to itself.
        first_seed = ((seed * _PROMPT_ROUNDS + round_index) * 2 * count) % 2**31
        round_starts = list(islice(starts, request_count))
        requests = [
            _request(template, prefix + start, MAX_PROMPT_TOKENS, _PROMPT_TOP_K, first_seed + index)
            for index, start in enumerate(round_starts)
        ]
        for start, reply in zip(round_starts, write(requests), strict=True):
            text = "" if reply.refusal else _prompt_text(template, start + reply.tokens)
            normalized = " ".join(text.casefold().split())
            if normalized and normalized not in seen and len(seen) < count:
                seen.add(normalized)
                yield Chat([{"role": "user", "content": text}], origin=f"own prompt {len(seen)}")


def _prompt_text(template: ChatTemplate, tokens: list[int]) -> str:
    """Decode a prompt. One that ran out of tokens is cut back to its last whole sentence."""
    text_tokens = [token for token in tokens if token not in template.stop_ids]
    text = template.decode(text_tokens, special=False).strip()
    ran_out_of_tokens = len(text_tokens) == len(tokens)
    sentences = _WHOLE_SENTENCES.match(text)
    return sentences.group() if ran_out_of_tokens and sentences else text


def document_prompts(template: ChatTemplate, write: Write, count: int, seed: int) -> Iterator[Chat]:
    """Yield `count` prompts with a document, or fewer if the target keeps writing short ones."""
    chance, kinds = random.Random(seed), cycle(_KINDS)
    prefix, missing = template.user_prefix(), count
    for _ in range(_DOCUMENT_ROUNDS):
        if not missing:
            return
        round_kinds = list(islice(kinds, missing))
        starts = [prefix + template.encode(kind.lead_in + kind.opening) for kind in round_kinds]
        requests = [
            _request(template, start, MAX_DOCUMENT_TOKENS, _DOCUMENT_TOP_K, chance.randrange(2**31))
            for start in starts
        ]
        for kind, reply in zip(round_kinds, write(requests), strict=True):
            if not reply.refusal and len(reply.tokens) >= _MIN_DOCUMENT_TOKENS:
                missing -= 1
                text = template.decode(reply.tokens, special=False)
                message = {"role": "user", "content": _with_task(kind, text, chance)}
                yield Chat([message], origin=f"own document {count - missing}")


def _with_task(kind: _Kind, text: str, chance: random.Random) -> str:
    if kind.closing:
        text = text.partition(kind.closing)[0]
    document = (kind.opening + text).strip() + kind.closing
    name = chance.choice(_NAME.findall(text) or ["this"])
    return chance.choice(kind.tasks).format(document=document, name=name)
