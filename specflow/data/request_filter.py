"""Chooses the rows that a run takes: those of one model and one period, without unused media.

Whatever reads `data.path` or `eval.prompts` goes through a `RequestFilter`, so the planner,
`prepare` and the measurements all see the same rows. A row that it leaves out is no bad row.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import islice

from specflow.base.errors import UserError
from specflow.base.quotes import quote
from specflow.chat.messages import BadRow, Chat
from specflow.data.readers import Source, read_chats
from specflow.data.readers.images import load_images
from specflow.data.values import utc_seconds

Models = str | list[str]  # a model's name in a log, or all the names that it has there

_OTHER_MODEL, _OTHER_PERIOD = "rows_of_other_models", "rows_outside_period"
_IMAGES = "rows_with_images"
# By the metric that counts the rows: why they are left out.
_REASONS = {
    _OTHER_MODEL: "of other models",
    _OTHER_PERIOD: "outside the period",
    _IMAGES: "with images or other media",
}
_MODEL_NAME = re.compile(r"[\w.:/@+-]{1,200}", re.ASCII)
_MAX_LISTED_MODELS = 12
_MAX_COUNTED_ROWS = 50_000  # that are read after a second model has shown up, to list them all


def parse_time(text: str, setting: str) -> float:
    """Return an ISO date or time in seconds since 1970. Without a zone, it is in UTC."""
    try:
        return utc_seconds(datetime.fromisoformat(text))
    except ValueError:
        raise ValueError(
            f"{setting}={text!r:.80} is not an ISO date or time. Write it as 2026-03-01, "
            "2026-03-01T08:30 or 2026-03-01T08:30+02:00."
        ) from None


@dataclass
class RequestFilter:
    """Lets the chosen rows through, and counts the others."""

    setting: str  # that names the rows, such as "data.path"
    model_setting: str  # that chooses their model
    model: Models | None = None  # None: the rows must not name several
    since: float = -math.inf  # the period's first moment
    until: float = math.inf  # the first moment after it
    uses_images: bool = False

    left_out: Counter[str] = field(default_factory=Counter)  # by the name of the metric
    models: Counter[str] = field(default_factory=Counter)  # the rows of each, within the period
    _first_time: float = math.inf
    _last_time: float = -math.inf

    def read(self, sources: list[Source], seed: int) -> Iterator[Chat | BadRow]:
        """Yield the `chosen` rows of the sources. A mix's weights apply to those."""
        return (load_images(row) for row in self.skim(sources, seed))

    def skim(self, sources: list[Source], seed: int) -> Iterator[Chat | BadRow]:
        """Yield the same rows before `load_images`, which takes far longer than reading them."""
        return self.chosen(read_chats(sources, seed, self.is_wanted, self.uses_images))

    def is_wanted(self, chat: Chat) -> bool:
        return not self._reason_to_leave_out(chat)

    def chosen(self, rows: Iterable[Chat | BadRow]) -> Iterator[Chat | BadRow]:
        """Yield the chosen chats and the bad rows. At the end, raise if the choice leaves none."""
        rows, has_chat = iter(rows), False
        for row in rows:
            if isinstance(row, BadRow):
                yield row
            elif self.takes(row, rows):
                has_chat = True
                yield row
        if self.model and self.models and not any(map(self._is_chosen, self.models)):
            period = " in that period" if self._has_period else ""
            raise UserError(
                f"No request{period} names the model {self.model!r}. Set {self.model_setting} to "
                f"one of these:\n{self._listing()}"
            )
        if self.left_out and not has_chat:
            raise self._nothing_left_error()

    def takes(self, chat: Chat, later_rows: Iterator[Chat | BadRow]) -> bool:
        """Count a chat, and tell whether it is chosen. `later_rows` are only read for an error."""
        is_taken = self._count(chat)
        if not self.model and len(self.models) > 1:
            raise self._several_models_error(later_rows)
        return is_taken

    def _count(self, chat: Chat) -> bool:
        reason = self._reason_to_leave_out(chat)
        if reason:
            self.left_out[reason] += 1
        if chat.model and reason != _OTHER_PERIOD:
            self.models[chat.model] += 1
        if chat.time is not None:
            self._first_time = min(self._first_time, chat.time)
            self._last_time = max(self._last_time, chat.time)
        return not reason

    def _reason_to_leave_out(self, chat: Chat) -> str | None:
        if chat.time is not None and not self.since <= chat.time < self.until:
            return _OTHER_PERIOD
        if chat.model and not self._is_chosen(chat.model):
            return _OTHER_MODEL
        if chat.ambiguous_date and self._has_period:
            raise UserError(
                f"{chat.origin}: the date {quote(repr(chat.ambiguous_date), 40)} is ambiguous: the "
                "day or the month may come first. Write dates as 2026-01-31 10:00, or remove "
                "data.since and data.until."
            )
        if chat.time is None and self._has_period:
            raise UserError(
                f"{chat.origin} has no time, so it may or may not be in the period. Remove "
                "data.since and data.until, or give only logs whose requests have times."
            )
        return _IMAGES if chat.had_media else None

    @property
    def _has_period(self) -> bool:
        return math.isfinite(self.since) or math.isfinite(self.until)

    def _is_chosen(self, model: str) -> bool:
        if not self.model:
            return True
        return model == self.model if isinstance(self.model, str) else model in self.model

    def _listing(self) -> str:
        commonest = self.models.most_common(_MAX_LISTED_MODELS)
        lines = [f"  {_shown_name(model)}: {rows}" for model, rows in commonest]
        if len(self.models) > len(commonest):
            lines.append(f"  and {len(self.models) - len(commonest)} more")
        return "\n".join(lines)

    def _several_models_error(self, later_rows: Iterator[Chat | BadRow]) -> UserError:
        for row in islice(later_rows, _MAX_COUNTED_ROWS):
            if isinstance(row, Chat):
                self._count(row)
        return UserError(
            f"{self.setting} has requests to several models, and a draft serves one. The "
            f"{self.models.total()} requests that were read are to:\n{self._listing()}\n"
            f"Choose the target's with {self.model_setting}=NAME, or with "
            f"'{self.model_setting}=[NAME,OTHER]' if it has several names."
        )

    def _nothing_left_error(self) -> UserError:
        if self.left_out[_IMAGES] and self.uses_images:
            advice = "Of all media, only the images in a user's or a tool's message are used."
        elif self.left_out[_IMAGES]:
            advice = "Give rows without media or, if the target takes images, set data.images=use."
        else:
            first, last = (
                datetime.fromtimestamp(time, UTC).isoformat(timespec="seconds")
                for time in (self._first_time, self._last_time)
            )
            advice = f"Its requests are from {first} to {last}. Change data.since or data.until."
        return UserError(f"No row of {self.setting} is left. {self.note()} {advice}")

    def note(self) -> str:
        """Say what was left out. The text is empty if nothing was."""
        counts = describe_left_out(self.left_out)
        return counts and f"Left out {counts}."


def _shown_name(model: str) -> str:
    """Write a model's name. One that does not look like a name may be a user's text."""
    return model if _MODEL_NAME.fullmatch(model) else quote(repr(model), limit=80)


def describe_left_out(metrics: dict[str, int]) -> str:
    """Word the counts of `RequestFilter.left_out`, as in "3 rows of other models"."""
    counts = {reason: metrics[name] for name, reason in _REASONS.items() if metrics.get(name)}
    return ", ".join(
        f"{rows} {'row' if rows == 1 else 'rows'} {reason}" for reason, rows in counts.items()
    )
