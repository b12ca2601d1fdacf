"""Lets usable chats through, reports the others, and stops the run if there are too many."""

from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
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
    image_urls,
    is_reply,
    measured_points,
    reply_points,
)
from specflow.chat.row_warnings import RowWarning
from specflow.chat.template import ChatTemplate
from specflow.data.lengths import estimate_tokens, prompt_length, tokens_left_out
from specflow.data.readers import Source, is_batch_output, read_chats
from specflow.data.readers.images import load_images
from specflow.data.request_filter import RequestFilter
from specflow.data.workers import map_in_workers
from specflow.grammars.source import grammar_error

_ALWAYS_TOLERATED = 5  # so that a few bad rows in a small file do not stop the run
_MAX_LEADING_BAD_ROWS = 2000  # a file with no usable row among so many is given up
_MAX_EXAMPLES = 3  # bad rows that an error message shows
_MAX_LENGTH = "data.max_length"


@dataclass
class _Findings:
    """What the target's template makes of one row."""

    error: str | None = None  # why it cannot be used
    warnings: set[RowWarning] = field(default_factory=set)
    prompt_tokens: int = 0
    tokens: int = 0
    left_out_tokens: int = 0


@dataclass
class RowFilter:
    """Skips the rows that the target cannot take, and counts what it lets through."""

    template: ChatTemplate
    max_prompt_tokens: int
    max_skipped: float  # the share of bad rows that stops the run
    report: Path  # a JSONL file of the skipped rows
    measured_turns: Turns | None = None  # the first of these requests has to fit
    keeps_early_turns: bool = False  # then it is enough that a row's first request fits
    workers: int = 1

    rows: int = 0  # usable ones
    skipped: int = 0
    # These five are sums over the usable rows.
    prompt_tokens: int = 0  # of the first request that would be measured, or else of the first
    turns: int = 0
    characters: int = 0
    rows_with_replies: int = 0
    image_rows: int = 0
    # These two are estimates, over the usable rows and those that are too long.
    tokens: int = 0
    left_out_tokens: int = 0  # that do not fit
    warnings: Counter[str] = field(default_factory=Counter)  # usable rows, by `RowWarning`
    examples: list[BadRow] = field(default_factory=list)  # the first skipped rows

    def usable(self, rows: Iterable[Chat | BadRow], limit: int | None = None) -> Iterator[Chat]:
        """Yield up to `limit` usable chats. At the end, raise if too many rows were skipped."""
        with (
            self.report.open("w", encoding="utf-8") as report,
            closing(self._examined(iter(rows), limit)) as examined,
        ):
            for row, findings in examined:
                self.tokens += findings.tokens
                self.left_out_tokens += findings.left_out_tokens
                if findings.error is None:
                    assert isinstance(row, Chat)
                    self._count(row, findings)
                    yield row
                    continue
                self.skipped += 1
                if len(self.examples) < _MAX_EXAMPLES:
                    self.examples.append(BadRow(row.origin, findings.error))
                report.write(json_line({"origin": row.origin, "reason": findings.error}))
                if not self.rows and self.skipped >= _MAX_LEADING_BAD_ROWS:
                    break
        check_skipped(self.rows, self.skipped, self.max_skipped, self.examples, self.report)

    def _examined(
        self, rows: Iterator[Chat | BadRow], limit: int | None
    ) -> Generator[tuple[Chat | BadRow, _Findings], None, None]:
        """Yield rows with their findings, until `limit` have been counted as usable.

        No more are read ahead than are missing, so what is read does not depend on the workers.
        """
        while self.rows != limit:
            counted = self.rows + self.skipped
            missing = islice(rows, limit and limit - self.rows)
            yield from map_in_workers(self._examine, missing, _size, self.workers)
            if self.rows + self.skipped == counted:
                return

    def _examine(self, chat: Chat | BadRow) -> _Findings:
        """Put a row through the template. This may run in a worker, so it counts nothing."""
        if isinstance(chat, BadRow):
            return _Findings(chat.reason)
        if chat.grammar and (reason := grammar_error(chat.grammar)):
            return _Findings(f"its grammar cannot be used: {quote(reason, 600)}")
        template, limit = self.template, self.max_prompt_tokens
        point = measured_points(chat, self.measured_turns)[0]
        first_point = reply_points(chat.messages)[0]
        try:
            length = prompt_length(template, chat, point, limit)
            if length > limit and self.keeps_early_turns and point != first_point:
                point, length = first_point, prompt_length(template, chat, first_point, limit)
            tokens = max(estimate_tokens(template, chat, limit), length)
            if length > limit:
                return _Findings(self._too_long(), tokens=tokens, left_out_tokens=tokens)
            warnings = template.check(chat)
        except ChatRejected as error:
            return _Findings(str(error))
        left_out = tokens_left_out(chat, tokens, point, length, limit)
        return _Findings(None, warnings, length, tokens, left_out)

    def _too_long(self) -> str:
        limit = self.max_prompt_tokens
        fills_context = limit + 2 >= self.template.context
        bound = "the target's context, which caps max_length" if fills_context else _MAX_LENGTH
        return f"its prompt has more than the {limit} tokens that fit in {bound}"

    def _count(self, chat: Chat, findings: _Findings) -> None:
        points = reply_points(chat.messages)
        self.rows += 1
        self.warnings.update(findings.warnings)
        self.prompt_tokens += findings.prompt_tokens
        self.characters += _characters(chat)
        self.turns += len(points)
        self.image_rows += bool(image_urls(chat.messages))
        first_reply = chat.messages[points[0] : points[0] + 1]
        self.rows_with_replies += bool(chat.recorded) or any(map(is_reply, first_reply))


def _characters(chat: Chat) -> int:
    return sum(len(message["content"]) for message in chat.messages)


def _size(row: Chat | BadRow) -> int:
    if isinstance(row, BadRow):
        return 0
    return _characters(row) + sum(map(len, image_urls(row.messages)))


def check_first_rows(sources: list[Source], request_filter: RequestFilter) -> None:
    """Refuse, before any work, a local source that is unreadable or starts with no usable row.

    A log is read further than to its first request, to see whether it has several models.
    """
    for source in sources:
        if source.is_hub or (len(sources) > 1 and is_batch_output(source)):  # it needs its input
            continue
        rows = read_chats([source], seed=0, uses_images=request_filter.uses_images)
        has_chat, bad_rows = False, []
        for row in islice(rows, _MAX_LEADING_BAD_ROWS):
            if not has_chat:
                row = load_images(row)
            if isinstance(row, BadRow):
                bad_rows.append(row)
                continue
            has_chat = True
            request_filter.takes(row, rows)
            if not (row.model or row.is_logged):
                break
        if not has_chat:
            example = f" {bad_rows[0]}." if bad_rows else ""
            raise UserError(
                f"{request_filter.setting}: '{source.path}' has no usable rows.{example} Check "
                "the file."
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
