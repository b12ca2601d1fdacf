"""Notices that the column which would be the prompt holds ids, names or a log's lines."""

import re
from dataclasses import dataclass, field
from typing import Any

from specflow.base.errors import UserError
from specflow.base.quotes import quote, quote_key
from specflow.data.readers.columns import column_key, column_paths
from specflow.data.readers.server_logs import is_log_line

SPEAKER_COLUMNS = ("user", "human")  # as likely to say who spoke as what was said
_MAX_ID_LENGTH = 128
_SAMPLE_ROWS = 20
_ID_SHARE = 0.8  # of the sample
_CERTAIN_ID = re.compile(
    r"[\w.+-]+@[\w-]+(\.[\w-]+)+"  # an e-mail address
    r"|([a-z]+[-_:|])?[\da-f]{8}(-?[\da-f]{4}){3}-?[\da-f]{12,}"  # a UUID or a hash
    r"|[a-z]+[-_|](?=[a-z]*\d)[a-z\d]{8,}",  # such as cus_9f3KxQ2a
    re.ASCII | re.IGNORECASE,
)
_ID = re.compile(r"(?=.*[\d_])[\w.:|#-]{1,128}", re.ASCII)
_NAME = re.compile(r"[!-~]{1,128}(?<![?!.])|[A-Z][\w.'-]*( [A-Z][\w.'-]*){1,2}")


def is_id(column: str, value: Any) -> bool:
    """Tell whether a cell is an id, whatever else its row and its file hold."""
    is_speaker = column_key(column) in SPEAKER_COLUMNS
    if not isinstance(value, str | int | float):
        return is_speaker and isinstance(value, dict) and "id" in value
    text = str(value).strip()
    if len(text) > _MAX_ID_LENGTH:
        return False
    return bool(_CERTAIN_ID.fullmatch(text) or (is_speaker and _ID.fullmatch(text)))


def may_be_id(column: str, value: Any) -> bool:
    """Tell whether a cell is as likely an id or a name as a very short prompt."""
    pattern = _NAME if column_key(column) in SPEAKER_COLUMNS else _ID
    return isinstance(value, str | int | float) and bool(pattern.fullmatch(str(value).strip()))


def _is_prose(value: Any) -> bool:
    if isinstance(value, list):
        return any(isinstance(item, dict) and "role" in item for item in value)
    if not isinstance(value, str) or is_log_line(value) or value.lstrip().startswith("{"):
        return False
    has_words = len(re.findall(r"[^\W\d]+", value[:200])) > 1 and " " in value.strip()
    return has_words or not value.isascii()


@dataclass
class Guess:
    """A cell that is taken for the prompt by its column's name alone."""

    column: str
    cell: Any
    other_cells: dict[str, Any]  # which might be the prompt instead


@dataclass
class IdCheck:
    """Looks at a file's first rows, for as long as their prompts are in doubt."""

    name: str
    is_settled: bool = False
    rows: int = 0
    suspects: list[tuple[str, Any]] = field(default_factory=list)  # a column and its cell
    candidates: dict[str, None] = field(default_factory=dict)  # an ordered set

    def add(self, guess: Guess | None) -> None:
        """Count a row. It has no guess if its prompt is beyond doubt."""
        self.rows += 1
        if guess:
            column, cell = guess.column, guess.cell
            paths = column_paths(guess.other_cells)
            self.candidates |= {path: None for path, value in paths.items() if _is_prose(value)}
            is_log = isinstance(cell, str) and "\n" not in cell.strip() and is_log_line(cell)
            if is_log or is_id(column, cell) or (self.candidates and may_be_id(column, cell)):
                self.suspects.append((column, cell))
        self.is_settled = not self.suspects and not self.candidates
        if self.rows >= _SAMPLE_ROWS:
            self.finish()

    def finish(self) -> None:
        """Raise a `UserError` if nearly all the prompts seen are ids."""
        if not self.is_settled and self.suspects and len(self.suspects) >= _ID_SHARE * self.rows:
            column, cell = self.suspects[0]
            kind = "a log's lines" if is_log_line(str(cell)) else "ids or names"
            candidates = list(self.candidates)[:10]
            fix = "No other column has text."
            if candidates:
                names = ", ".join(map(quote_key, candidates))
                fix = (
                    f"Columns with text: {names}. Name the right one, "
                    f"as in +data.columns.prompt={column_key(candidates[0])}."
                )
            raise UserError(
                f"The column '{column}' of {self.name} would be the prompt, but it holds {kind}, "
                f"such as {quote(repr(cell), 60)}.\n{fix} If these are the prompts, say so with "
                f"+data.columns.prompt={column_key(column)}."
            )
        self.is_settled = True
