"""Lets usable chats through, reports the others, and stops the run if there are too many."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.base.files import json_line, read_jsonl
from specflow.base.quotes import quote
from specflow.chat.messages import (
    BadRow,
    Chat,
    ChatRejected,
    Turns,
    is_reply,
    measured_points,
    missing_replies,
    reply_points,
)
from specflow.chat.row_warnings import RowWarning
from specflow.chat.template import ChatTemplate
from specflow.data.readers import Source, is_batch_output, read_chats
from specflow.grammars.source import grammar_error

_ALWAYS_TOLERATED = 5  # so that a few bad rows in a small file do not stop the run
_MAX_LEADING_BAD_ROWS = 2000  # a file with no usable row among so many is given up
_MAX_EXAMPLES = 3  # bad rows that an error message shows
_MAX_LENGTH = "data.max_length"


@dataclass
class RowFilter:
    """Skips the rows that the target cannot take, and counts what it lets through."""

    template: ChatTemplate
    max_prompt_tokens: int
    max_skipped: float  # the share of bad rows that stops the run
    report: Path  # a JSONL file of the skipped rows
    measured_turns: Turns | None = None  # the first of these requests has to fit

    rows: int = 0  # usable ones
    skipped: int = 0
    # These four are sums over the usable rows.
    prompt_tokens: int = 0  # of the first request that would be measured
    turns: int = 0
    characters: int = 0
    rows_with_replies: int = 0
    warnings: Counter[str] = field(default_factory=Counter)  # usable rows, by `RowWarning`
    examples: list[BadRow] = field(default_factory=list)  # the first skipped rows

    def usable(self, rows: Iterable[Chat | BadRow], limit: int | None = None) -> Iterator[Chat]:
        """Yield up to `limit` usable chats. At the end, raise if too many rows were skipped."""
        with self.report.open("w", encoding="utf-8") as report:
            for row in rows:
                checked = self._check_and_count(row) if isinstance(row, Chat) else row
                if isinstance(checked, Chat):
                    self.rows += 1
                    yield checked
                else:
                    self.skipped += 1
                    if len(self.examples) < _MAX_EXAMPLES:
                        self.examples.append(checked)
                    report.write(json_line({"origin": checked.origin, "reason": checked.reason}))
                is_hopeless = not self.rows and self.skipped >= _MAX_LEADING_BAD_ROWS
                if self.rows == limit or is_hopeless:
                    break
        check_skipped(self.rows, self.skipped, self.max_skipped, self.examples, self.report)

    def _check_and_count(self, chat: Chat) -> Chat | BadRow:
        """Add a usable chat to the sums and return it, or return why it cannot be used."""
        if chat.grammar and (reason := grammar_error(chat.grammar)):
            return BadRow(chat.origin, f"its grammar cannot be used: {quote(reason, 600)}")
        points = reply_points(chat.messages)
        later_messages = chat.messages[points[0] :]
        try:
            prompt_length = self._prompt_length(chat)
            warnings = self.template.check(chat)
        except ChatRejected as error:
            return BadRow(chat.origin, str(error))

        self.warnings.update(warnings)
        self.warnings[RowWarning.IMAGES] += chat.had_media
        self.prompt_tokens += prompt_length
        self.characters += sum(len(message["content"]) for message in chat.messages)
        self.turns += len(points)
        if later_messages and is_reply(later_messages[0]):
            self.rows_with_replies += 1
        return chat

    def fits(self, chat: Chat) -> bool:
        """Tell whether the first request that would be measured leaves room for a reply."""
        try:
            self._prompt_length(chat)
        except ChatRejected:
            return False
        return True

    def _prompt_length(self, chat: Chat) -> int:
        """Count that request's tokens, as far as the data has its replies. Raises if too many."""
        point = measured_points(chat, self.measured_turns)[0]
        request = chat.messages[: min([point, *missing_replies(chat, point)])]
        limit = self.max_prompt_tokens
        length = len(self.template.for_chat(chat).prompt(request, chat.tools, limit + 1))
        if length > limit:
            fills_context = limit + 2 >= self.template.context
            bound = "the target's context, which caps max_length" if fills_context else _MAX_LENGTH
            raise ChatRejected(f"its prompt has more than the {limit} tokens that fit in {bound}")
        return length


def check_first_rows(sources: list[Source], setting: str) -> None:
    """Refuse, before any work, a local source that is unreadable or starts with no usable row."""
    for source in sources:
        if source.is_hub or (len(sources) > 1 and is_batch_output(source)):  # it needs its input
            continue
        bad_rows = []
        for row in islice(read_chats([source], seed=0), _MAX_LEADING_BAD_ROWS):
            if isinstance(row, Chat):
                break
            bad_rows.append(row)
        else:
            example = f" {bad_rows[0]}." if bad_rows else ""
            raise UserError(
                f"{setting}: '{source.path}' has no usable rows.{example} Check the file."
            )


def check_skipped(
    rows: int, skipped: int, max_share: float, examples: list[BadRow], report: Path
) -> None:
    """Raise a `UserError` if no row is usable, or more than `max_share` of them were skipped.

    A small file may have up to five bad rows, if it has as many good ones. With a `max_share` of
    0, any bad row stops the run.
    """
    total = rows + skipped
    if total == 0:
        raise UserError("The data set is empty. Point the path at one that has rows.")
    if is_over_limit(rows, skipped, max_share):
        are_too_long = any(_MAX_LENGTH in example.reason for example in examples)
        fix = f"Raise {_MAX_LENGTH}" if are_too_long else "Mend them"
        lines = [
            f"{skipped} of {total} rows cannot be used, such as:",
            *(f"  {example}" for example in examples[:_MAX_EXAMPLES]),
            f"All are in {report}. {fix}, or raise data.max_skipped ({max_share:g}).",
        ]
        raise UserError("\n".join(lines))


def is_over_limit(rows: int, skipped: int, max_share: float) -> bool:
    tolerated = max_share * (rows + skipped)
    if max_share:
        tolerated = max(tolerated, min(_ALWAYS_TOLERATED, rows))
    return skipped > tolerated or rows == 0


def check_stored_skipped(folder: Path, metrics: dict[str, Any], max_share: float) -> None:
    """Apply `check_skipped` to a finished stage, which may have run with a higher limit."""
    rows, skipped, report = metrics["rows"], metrics["skipped_rows"], folder / "skipped.jsonl"
    if is_over_limit(rows, skipped, max_share):
        examples = [BadRow(**row) for row in islice(read_jsonl(report), _MAX_EXAMPLES)]
        check_skipped(rows, skipped, max_share, examples, report)
