"""What an engine is measured on. Imports no torch."""

from dataclasses import dataclass
from typing import Any

from specflow.base.requests import Request
from specflow.data.chat import Chat
from specflow.data.screening import RowFilter
from specflow.data.template import ChatTemplate, first_request
from specflow.evaluation.config import Evaluation
from specflow.flow.stage import Context
from specflow.grammars.source import read_grammar

DEFAULT_NEW_TOKENS = 256
MAX_SKIPPED = 0.2


@dataclass
class PromptSet:
    chats: list[Chat]
    requests: list[Request]
    max_new_tokens: int
    skipped: int

    @property
    def constrained(self) -> int:
        return sum(bool(request.grammar) for request in self.requests)

    @property
    def max_length(self) -> int:
        return max(len(request.prompt) + request.max_new_tokens for request in self.requests)


def make_prompt_set(
    settings: Evaluation, template: ChatTemplate, about: dict[str, Any], context: Context, seed: int
) -> PromptSet:
    """The first turn of each row, as a request. `about` is what the draft says of itself."""
    limit = settings.max_new_tokens or about.get("held_out_tokens") or DEFAULT_NEW_TOKENS
    screen = RowFilter(
        template, template.context - 2, MAX_SKIPPED, context.folder / "skipped.jsonl"
    )
    chats = list(screen.usable(settings.rows(context, seed), settings.max_prompts))
    grammar = read_grammar(settings.grammar, "eval.grammar")
    if not settings.sources():  # held-out rows are measured as their replies were written
        grammar = grammar or about.get("grammar")
    requests = []
    for index, chat in enumerate(chats):
        prompt = template.prompt(first_request(chat), chat.tools)
        room = min(limit, template.context - len(prompt))
        own = chat.grammar or grammar
        requests.append(settings.request(prompt, room, template.stop_ids, seed + index, own))
    return PromptSet(chats, requests, limit, screen.skipped)
