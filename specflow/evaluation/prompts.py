"""Turns chats into the requests that an engine is measured on. Imports no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specflow.base.requests import Request
from specflow.data.chat import Chat
from specflow.data.notices import notice_metrics
from specflow.data.screening import RowFilter
from specflow.data.template import ChatTemplate, first_request
from specflow.engines.engine import EngineLoad
from specflow.evaluation.config import Evaluation
from specflow.flow.stage import Context
from specflow.grammars.source import read_grammar

DEFAULT_NEW_TOKENS = 256
MAX_SKIPPED = 0.2  # the share of rows that may be unusable


@dataclass
class PromptSet:
    """The requests to measure, each beside the chat that it was made from."""

    chats: list[Chat]
    requests: list[Request]
    max_new_tokens: int  # a request near the end of the target's context has fewer
    skipped: int  # rows that could not be used
    notices: dict[str, Any]  # metrics and warnings on what the other rows lost

    @property
    def constrained(self) -> int:
        """How many requests have a grammar."""
        return sum(bool(request.grammar) for request in self.requests)

    @property
    def max_length(self) -> int:
        """The most tokens that a prompt and its reply can reach together."""
        return max(len(request.prompt) + request.max_new_tokens for request in self.requests)

    def load(self, concurrency: int, store: Path) -> EngineLoad:
        """What an engine has to be ready for, to decode these requests."""
        return EngineLoad(concurrency, self.max_length, grammars=self.constrained > 0, store=store)


def make_prompt_set(
    settings: Evaluation, template: ChatTemplate, about: dict[str, Any], context: Context, seed: int
) -> PromptSet:
    """Make a request of the first turn of each row. `about` is the draft's metadata."""
    limit = settings.max_new_tokens or about.get("held_out_tokens") or DEFAULT_NEW_TOKENS
    row_filter = RowFilter(
        template, template.context - 2, MAX_SKIPPED, context.folder / "skipped.jsonl"
    )
    chats = list(row_filter.usable(settings.rows(context, seed), settings.max_prompts))
    grammar = read_grammar(settings.grammar, "eval.grammar")
    if not settings.sources():  # held-out rows are measured as their replies were written
        grammar = grammar or about.get("grammar")
    requests = []
    for index, chat in enumerate(chats):
        prompt = template.prompt(first_request(chat), chat.tools)
        room = min(limit, template.context - len(prompt))
        request = settings.request(
            prompt, room, template.stop_ids, seed=seed + index, grammar=chat.grammar or grammar
        )
        requests.append(request)
    return PromptSet(
        chats,
        requests,
        max_new_tokens=limit,
        skipped=row_filter.skipped,
        notices=notice_metrics(row_filter.notices),
    )
