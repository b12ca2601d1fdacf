"""Has the target write documents, and turns each into a prompt that asks for work on it.

A reply to such a prompt repeats much of it. Without them, nothing teaches a draft to copy.
"""

import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle, islice

from specflow.base.requests import Reply, Request
from specflow.chat.messages import Chat
from specflow.chat.template import ChatTemplate

MAX_DOCUMENT_TOKENS = 176
_MIN_DOCUMENT_TOKENS = 64
_TEMPERATURE = 1.0
_TOP_K = 200
_MAX_ROUNDS = 4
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


def document_prompts(
    template: ChatTemplate, write: Callable[[list[Request]], list[Reply]], count: int, seed: int
) -> Iterator[Chat]:
    """Yield `count` prompts with a document, or fewer if the target keeps writing short ones."""
    chance, kinds = random.Random(seed), cycle(_KINDS)
    user_prefix, missing = template.user_prefix(), count
    for _ in range(_MAX_ROUNDS):
        if not missing:
            return
        round_kinds = list(islice(kinds, missing))
        requests = [
            Request(
                user_prefix + template.encode(kind.lead_in + kind.opening),
                max_new_tokens=MAX_DOCUMENT_TOKENS,
                stop_ids=template.stop_ids,
                temperature=_TEMPERATURE,
                top_k=_TOP_K,
                seed=chance.randrange(2**31),
            )
            for kind in round_kinds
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
