"""Turns chats into the requests that an engine is measured on. Imports no torch."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from specflow.base.decode_requests import Reply, Request
from specflow.base.errors import UserError
from specflow.base.files import digest
from specflow.base.intervals import Counts, PromptCounts, counts_by_prompt
from specflow.chat.messages import (
    Answerer,
    BadRow,
    Chat,
    ChatRejected,
    Message,
    Turns,
    fill_replies,
    measured_points,
    reply_points,
    request_at,
)
from specflow.chat.replies import Replier
from specflow.chat.row_warnings import warning_metrics
from specflow.chat.template import ChatTemplate
from specflow.data.same_prompt import TRAINED_PROMPTS, Prompts, measured_keys
from specflow.data.screening import RowFilter
from specflow.evaluation.harness import Harness
from specflow.evaluation.results import temperature_metrics
from specflow.grammars.source import read_grammar

DEFAULT_NEW_TOKENS = 256
MAX_SKIPPED = 0.2  # the share of rows that may be unusable


@dataclass
class PromptSet:
    """The requests to measure, each beside its chat, which ends where the reply would start."""

    chats: list[Chat]
    requests: list[Request]
    max_new_tokens: int  # a request near the end of the target's context has fewer
    skipped: int = 0  # rows and turns that could not be used
    # The fields of a result that say what else was left out, or lost from the rows.
    omissions: dict[str, Any] = field(default_factory=dict)
    # For each request, the `key` of its chat's first one. A chat's turns are alike, so error
    # bars count them as one prompt.
    chat_keys: list[str] = field(default_factory=list)

    @property
    def categories(self) -> list[str]:
        return [chat.category or "uncategorised" for chat in self.chats]

    @property
    def image_groups(self) -> list[str]:
        """Each request's group, by whether it has images. The list is empty if none has."""
        if not any(request.images for request in self.requests):
            return []
        return [
            "prompts with images" if request.images else "prompts without images"
            for request in self.requests
        ]

    def metrics(self) -> dict[str, Any]:
        """The fields of a `Measurement` that describe its prompts."""
        return self.omissions | {
            "prompts": len(self.requests),
            "skipped_prompts": self.skipped,
            "max_new_tokens": self.max_new_tokens,
            **temperature_metrics([request.temperature for request in self.requests]),
        }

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
    rows: Iterable[Chat | BadRow], harness: Harness, trained_rows: list[str]
) -> Iterator[Chat | BadRow]:
    """Yield the rows to measure. `trained_rows` gets the origins of those that a draft learned."""
    settings, inputs = harness.settings, harness.context.inputs
    drafts = [inputs[role] for role in ("convert", "baseline") if role in inputs]
    trained = Prompts.read(*(folder / TRAINED_PROMPTS for folder in drafts))
    has_new_row = False
    for row in rows:
        requests = measured_keys([row], settings.turns) if isinstance(row, Chat) else []
        if any(map(trained.has_same, requests)):
            trained_rows.append(row.origin)
            continue
        has_new_row = True
        error = settings.sampling_error(row) if isinstance(row, Chat) else None
        yield BadRow(row.origin, error) if error else row
    if trained_rows and not has_new_row:
        raise UserError(
            "A draft was trained on every prompt that is to be measured. Set eval.prompts to "
            "prompts that it has not seen."
        )


def make_prompt_set(harness: Harness, template: ChatTemplate) -> PromptSet:
    """Make a request of each measured turn of each row.

    If the rows lack replies that come before a measured turn, the engine writes them first.
    """
    settings, context, seed = harness.settings, harness.context, harness.seed
    limit = settings.max_new_tokens or harness.metadata.get("held_out_tokens") or DEFAULT_NEW_TOKENS
    max_prompt_tokens, report = template.context - 2, context.folder / "skipped.jsonl"
    row_filter = RowFilter(template, max_prompt_tokens, MAX_SKIPPED, report, settings.turns)
    trained_rows: list[str] = []
    request_filter = settings.request_filter()
    new_rows = _new_rows(settings.rows(context, seed, request_filter), harness, trained_rows)
    rows = list(row_filter.usable(new_rows, settings.max_prompts))
    if request_filter.left_out:
        context.note(request_filter.note())
    grammar = read_grammar(settings.grammar, "eval.grammar")
    if not settings.sources():  # held-out rows are measured as their replies were written
        grammar = grammar or harness.metadata.get("grammar")

    def answer(unanswered: list[Chat]) -> list[Message | None]:
        def write(requests: list[Request]) -> list[Reply]:
            if not requests:
                return []
            harness.check_images(unanswered)
            return harness.decode(requests, draft_tokens=0, concurrency=settings.concurrency)

        context.note(f"The target writes {len(unanswered)} earlier replies that the rows lack.")
        pattern = Request([], limit, template.stop_ids, grammar=grammar)
        return Replier(template, write, pattern).answer(unanswered)

    selection = select_requests(rows, settings.turns, settings.max_prompts, answer)
    prompt_set = PromptSet([], [], limit)
    key_by_row: dict[int, str] = {}
    for row, chat in zip(selection.rows, selection.requests, strict=True):
        try:
            own_template = template.for_chat(chat)
            prompt = own_template.prompt(chat.messages, chat.tools, max_prompt_tokens + 1)
            if len(prompt) > max_prompt_tokens:
                raise ChatRejected("a later turn exceeds the target's context")
        except ChatRejected as error:
            selection.skipped.append(BadRow(chat.origin, str(error)))
            continue
        max_new_tokens = min(limit, template.context - len(prompt))
        request_seed, request_grammar = seed + len(prompt_set.requests), chat.grammar or grammar
        request = settings.request(
            prompt, max_new_tokens, template.stop_ids, request_seed, request_grammar, chat
        )
        request = replace(request, images=template.images(prompt, chat.messages))
        prompt_set.chats.append(chat)
        prompt_set.requests.append(request)
        prompt_set.chat_keys.append(key_by_row.setdefault(row, request.key))
    if not prompt_set.requests:
        raise UserError(f"{selection.warnings()[-1]} None is left. Try eval.turns=first.")
    row_counts = warning_metrics(row_filter.warnings)
    warnings = row_counts.pop("warnings") + selection.warnings()
    if trained_rows:
        warnings.append(
            f"{len(trained_rows)} prompts are not measured, such as {trained_rows[0]}: a draft was "
            "trained on them."
        )
    prompt_set.omissions = {
        "ignored_turns": selection.ignored_turns,
        "trained_prompts": len(trained_rows),
        "warnings": warnings,
        "other": row_counts | request_filter.left_out,
    }
    prompt_set.skipped = row_filter.skipped + len(selection.skipped)
    return prompt_set


@dataclass
class Selection:
    """The requests to measure, each as a chat that ends where the reply would start."""

    requests: list[Chat] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)  # the chat that each request is a turn of
    ignored_turns: int = 0  # later ones, which only the default of `eval.turns` leaves out
    branched_chats: int = 0  # whose first turns are passed over
    skipped: list[BadRow] = field(default_factory=list)

    def warnings(self) -> list[str]:
        messages = []
        if self.ignored_turns:
            messages.append(
                f"Only the first turn of each chat is measured, and {self.ignored_turns} later "
                "turns are ignored. eval.turns=last or eval.turns=all measures them."
            )
        if self.branched_chats:
            messages.append(
                f"{self.branched_chats} held-out chats open as other chats do, which may have been "
                "trained on. They are measured from the first turn that is their own."
            )
        if self.skipped:
            messages.append(
                f"{len(self.skipped)} requests cannot be measured, such as {self.skipped[0]}."
            )
        return messages


def select_requests(
    chats: list[Chat], turns: Turns | None, limit: int | None, answer: Answerer
) -> Selection:
    """Select up to `limit` requests. `answer` writes the earlier replies that the chats lack."""
    selection = Selection()
    chosen: list[tuple[int, int]] = []  # of each request: the chat's index, and the reply's in it
    ends: list[int] = []  # the last measured point of each chat
    logged: set[str] = set()
    for index, chat in enumerate(chats):
        points = measured_points(chat, turns)
        if turns == "all" and chat.is_logged:  # a log has a conversation's earlier turns many times
            context = [chat.tools, chat.template_options, chat.sampling]
            keys = {digest([chat.messages[:point], context]): point for point in points}
            points = [point for key, point in keys.items() if key not in logged]
            logged.update(keys)
        points = points[: limit and limit - len(chosen)]
        chosen += [(index, point) for point in points]
        ends.append(max(points, default=0))
        if points and not turns:
            later = [point for point in reply_points(chat.messages) if point > points[-1]]
            selection.ignored_turns += len(later)
        wants_first = turns in ("first", "all") or not (turns or chat.is_logged)
        if points and wants_first and chat.shared_turns:
            selection.branched_chats += 1
    chats = fill_replies(chats, ends, answer)
    selection.requests = [request_at(chats[index], point) for index, point in chosen]
    selection.rows = [index for index, _ in chosen]
    return selection
