"""Turns chats into the requests that an engine is measured on. Imports no torch."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from specflow.base.acceptance import prompt_key
from specflow.base.errors import UserError
from specflow.base.intervals import Counts, PromptCounts, counts_by_prompt
from specflow.base.requests import Reply, Request
from specflow.chat.messages import BadRow, Chat, ChatRejected, Message
from specflow.chat.replies import answerer
from specflow.chat.row_warnings import warning_metrics
from specflow.chat.template import ChatTemplate
from specflow.data.same_prompt import TRAINED_PROMPTS, Prompts, measured_keys
from specflow.data.screening import RowFilter
from specflow.engines.engine import EngineLoad, Session
from specflow.evaluation.config import Evaluation
from specflow.evaluation.selection import select_requests
from specflow.flow.stage import Context
from specflow.grammars.source import read_grammar

DEFAULT_NEW_TOKENS = 256
MAX_SKIPPED = 0.2  # the share of rows that may be unusable


@dataclass
class PromptSet:
    """The requests to measure, each beside its chat, which ends where the reply would start."""

    chats: list[Chat]
    requests: list[Request]
    max_new_tokens: int  # a request near the end of the target's context has fewer
    skipped: int  # rows and turns that could not be used
    notices: dict[str, Any]  # metrics and warnings on what the other rows lost
    # For each request, the `prompt_key` of its chat's first one. A chat's turns are alike, so error
    # bars count them as one prompt.
    chat_keys: list[str] = field(default_factory=list)

    @property
    def categories(self) -> list[str]:
        return [chat.category or "uncategorised" for chat in self.chats]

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

    def prompt_counts(self, counts: Sequence[Counts]) -> PromptCounts:
        """Add up, chat by chat, what was counted for each request."""
        return counts_by_prompt(self.chat_keys, counts)

    def counts_by_group(
        self, counts: Sequence[Counts], groups: Sequence[Any]
    ) -> dict[Any, PromptCounts]:
        """The same within each group. `groups` has one label for each request."""
        members = defaultdict(list)
        for key, count, group in zip(self.chat_keys, counts, groups, strict=True):
            members[group].append((key, count))
        return {
            group: counts_by_prompt(*zip(*members[group], strict=True)) for group in sorted(members)
        }


def _new_rows(
    settings: Evaluation, context: Context, seed: int, trained_rows: list[str]
) -> Iterator[Chat | BadRow]:
    """Yield the rows to measure. `trained_rows` gets the origins of those that a draft learned."""
    drafts = [context.inputs[role] for role in ("convert", "baseline") if role in context.inputs]
    trained = Prompts.read(*(folder / TRAINED_PROMPTS for folder in drafts))
    has_new_row = False
    for row in settings.rows(context, seed):
        requests = measured_keys([row], settings.turns) if isinstance(row, Chat) else []
        if any(map(trained.has_same, requests)):
            trained_rows.append(row.origin)
        else:
            has_new_row = True
            yield row
    if trained_rows and not has_new_row:
        raise UserError(
            "A draft was trained on every prompt that is to be measured. Set eval.prompts to "
            "prompts that it has not seen."
        )


def make_prompt_set(
    settings: Evaluation,
    template: ChatTemplate,
    about: dict[str, Any],
    context: Context,
    seed: int,
    open_target: Callable[[EngineLoad], AbstractContextManager[Session]],
) -> PromptSet:
    """Make a request of each measured turn of each row. `about` is the draft's metadata.

    `open_target` starts the engine without a draft. It is called only if the rows lack replies that
    come before a measured turn.
    """
    limit = settings.max_new_tokens or about.get("held_out_tokens") or DEFAULT_NEW_TOKENS
    max_prompt_tokens, report = template.context - 2, context.folder / "skipped.jsonl"
    row_filter = RowFilter(template, max_prompt_tokens, MAX_SKIPPED, report, settings.turns)
    trained_rows: list[str] = []
    new_rows = _new_rows(settings, context, seed, trained_rows)
    rows = list(row_filter.usable(new_rows, settings.max_prompts))
    grammar = read_grammar(settings.grammar, "eval.grammar")
    if not settings.sources():  # held-out rows are measured as their replies were written
        grammar = grammar or about.get("grammar")

    def answer(unanswered: list[Chat]) -> list[Message | None]:
        def write(requests: list[Request]) -> list[Reply]:
            if not requests:
                return []
            batch = PromptSet([], requests, limit, skipped=0, notices={})
            with open_target(batch.load(settings.concurrency, context.store)) as session:
                replies = session.generate(requests, concurrency=settings.concurrency)
                return session.complete_replies(requests, replies)

        context.note(f"The target writes {len(unanswered)} earlier replies that the rows lack.")
        greedy = Request([], limit, template.stop_ids, grammar=grammar)
        return answerer(template, write, greedy)(unanswered)

    selection = select_requests(rows, settings.turns, settings.max_prompts, answer)
    chats: list[Chat] = []
    requests: list[Request] = []
    chat_keys: list[str] = []
    key_by_row: dict[int, str] = {}
    for row, chat in zip(selection.rows, selection.requests, strict=True):
        try:
            prompt = template.prompt(chat.messages, chat.tools, max_prompt_tokens + 1)
        except ChatRejected as error:
            selection.skip(chat, str(error))
            continue
        if len(prompt) > max_prompt_tokens:
            selection.skip(chat, "a later turn exceeds the target's context")
            continue
        room = min(limit, template.context - len(prompt))
        request = settings.request(
            prompt, room, template.stop_ids, seed + len(requests), chat.grammar or grammar
        )
        chats.append(chat)
        requests.append(request)
        chat_keys.append(key_by_row.setdefault(row, prompt_key(prompt, request.grammar)))
    if not requests:
        raise UserError(f"{selection.warnings()[-1]} None is left. Try eval.turns=first.")
    notices = warning_metrics(row_filter.warnings)
    notices["warnings"] += selection.warnings()
    if trained_rows:
        notices["warnings"].append(
            f"{len(trained_rows)} prompts are not measured, such as {trained_rows[0]}: a draft was "
            "trained on them."
        )
    return PromptSet(
        chats,
        requests,
        max_new_tokens=limit,
        skipped=row_filter.skipped + len(selection.skipped),
        notices=notices
        | {"ignored_turns": selection.ignored_turns, "trained_prompts": len(trained_rows)},
        chat_keys=chat_keys,
    )
