"""Let usable chats through, and account for the others."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from specflow.base.errors import UserError
from specflow.base.files import json_line
from specflow.data.chat import BadRow, Chat
from specflow.data.readers import Source, read_chats
from specflow.data.template import ChatTemplate, Rejected, first_request, is_reply, reply_points
from specflow.grammars.source import fault

_ALWAYS_TOLERATED = 5  # so that a few bad rows in a small file do not stop the run
_EARLY_VERDICT = 2000  # rows after which a file with not one usable row is given up


@dataclass
class RowFilter:
    template: ChatTemplate
    max_prompt_tokens: int
    max_skipped: float
    report: Path  # a JSONL file of the skipped rows
    rows: int = 0
    skipped: int = 0
    prompt_tokens: int = 0
    turns: int = 0
    characters: int = 0
    rows_with_replies: int = 0
    examples: list[BadRow] = field(default_factory=list)

    def usable(self, rows: Iterable[Chat | BadRow], limit: int | None = None) -> Iterator[Chat]:
        with self.report.open("w", encoding="utf-8") as report:
            for row in rows:
                reason = row.reason if isinstance(row, BadRow) else self._fault(row)
                if isinstance(row, Chat) and reason is None:
                    self.rows += 1
                    yield row
                else:
                    self.skipped += 1
                    self.examples = [*self.examples, BadRow(row.origin, str(reason))][:3]
                    report.write(json_line({"origin": row.origin, "reason": reason}))
                if self.rows == limit or (not self.rows and self.skipped >= _EARLY_VERDICT):
                    break
        check_skipped(self.rows, self.skipped, self.max_skipped, self.examples, self.report)

    def _fault(self, chat: Chat) -> str | None:
        if chat.grammar and (reason := fault(chat.grammar)):
            return f"its grammar cannot be used: {reason}"
        points = reply_points(chat.messages)
        try:
            length = len(self.template.prompt(first_request(chat), chat.tools))
            if len(chat.messages) > points[0]:
                self.template.render(chat.messages, chat.tools)
        except Rejected as error:
            return str(error)
        if length > self.max_prompt_tokens:
            return f"its prompt has {length} tokens, and {self.max_prompt_tokens} fit (max_length)"
        self.prompt_tokens += length
        self.characters += sum(len(message["content"]) for message in chat.messages)
        self.turns += len(points)
        self.rows_with_replies += any(map(is_reply, chat.messages[points[0] : points[0] + 1]))
        return None


def check_first_rows(sources: list[Source], setting: str) -> None:
    """Refuse, before any work, a local source that is unreadable or starts with no usable row."""
    for source in sources:
        if source.is_hub:
            continue
        bad = []
        for row in islice(read_chats([source], 0), _EARLY_VERDICT):
            if isinstance(row, Chat):
                break
            bad.append(row)
        else:
            why = f" {bad[0].origin}: {bad[0].reason}." if bad else ""
            raise UserError(f"{setting}: '{source.path}' has no usable rows.{why} Check the file.")


def check_skipped(
    rows: int, skipped: int, max_share: float, examples: list[BadRow], report: Path
) -> None:
    if rows + skipped == 0:
        raise UserError("The data set is empty. Point the path at one that has rows.")
    tolerated = max(max_share * (rows + skipped), min(_ALWAYS_TOLERATED, rows) if max_share else 0)
    if skipped > tolerated or rows == 0:
        shown = [f"  {example.origin}: {example.reason}" for example in examples[:3]]
        raise UserError(
            "\n".join(
                [
                    f"{skipped} of {rows + skipped} rows cannot be used, such as:",
                    *shown,
                    f"All are in {report}. Mend them, or raise data.max_skipped ({max_share:g}).",
                ]
            )
        )
