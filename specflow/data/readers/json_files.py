"""JSON Lines, and JSON documents of any size, a row at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from specflow.base.errors import UserError
from specflow.data.readers.encoding import numbered_lines
from specflow.data.readers.layout import Layout
from specflow.data.readers.values import (
    JSON,
    MAX_CHARACTERS,
    TOO_DEEP,
    TOO_LONG,
    RawRows,
    RowError,
    parse_json,
)

_CHUNK = 1 << 16
_SPACE = re.compile(r"[\s\ufeff\x1a]*")
REMARKS = ("//", "#", "```")  # comments, and the fence around a pasted block
WRAPPERS = ("data", "rows", "records", "items", "examples", "samples", "instances", "prompts")


def json_lines(text: TextIO, name: str) -> RawRows:
    for number, line in numbered_lines(text):
        row: Any = line
        if isinstance(line, str):
            if not (line := line.strip()) or line.startswith(REMARKS):
                continue
            try:
                row = parse_json(line.removesuffix(","))
            except RowError as error:
                row = error
        yield f"{name}:{number}", row


def json_document(text: TextIO, name: str, layout: Layout) -> RawRows:
    """The rows of an array, of an array under a key such as "data", or of a run of objects."""
    scanner = _Scanner(text, name)
    while start := scanner.peek():
        if start == "[":
            yield from _array(scanner)
        elif start == "{":
            yield from _object(scanner, layout)
        else:
            raise scanner.error("expected [ or {")
        scanner.take(",")


def _array(scanner: "_Scanner") -> RawRows:
    for _ in scanner.members("[", "]"):
        yield scanner.origin(), scanner.value()


def _object(scanner: "_Scanner", layout: Layout) -> RawRows:
    origin = scanner.origin()
    row: dict[str, Any] = {}
    is_wrapper = False
    for _ in scanner.members("{", "}"):
        key = scanner.value()
        if not (isinstance(key, str) and scanner.take(":")):
            raise scanner.error("expected a key and a colon")
        holds_rows = key.lower() in WRAPPERS and key not in layout.mapped.values()
        if holds_rows and scanner.peek() == "[" and not layout.places(row):
            is_wrapper = True
            yield from _array(scanner)
        else:
            row[key] = scanner.value()
    if not is_wrapper:
        yield origin, row


class _Scanner:
    """Hands `json` one value at a time.

    Streaming parsers give no line numbers, and stop at the NaN and the lone surrogates that
    Python writes.
    """

    def __init__(self, text: TextIO, name: str) -> None:
        self._text = text
        self._name = name
        self._buffer = ""
        self._position = 0
        self._line = 1
        self._rows = 0
        self._row_line = 0

    def origin(self) -> str:
        """Of the value that comes next: its line, or its number where rows share a line."""
        self.peek()
        self._rows += 1
        shared = self._line in (1, self._row_line)
        self._row_line = self._line
        return f"{self._name}:row {self._rows}" if shared else f"{self._name}:{self._line}"

    def peek(self) -> str:
        while True:
            space = _SPACE.match(self._buffer, self._position)
            assert space
            self._advance(space.end())
            ahead = self._buffer[self._position : self._position + 3]
            if len(ahead) < 3 and self._read_more():
                continue
            if not ahead.startswith(REMARKS):
                return ahead[:1]
            if (end := self._buffer.find("\n", self._position)) >= 0:
                self._advance(end)
            elif not self._read_more():
                self._advance(len(self._buffer))

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._position += found
        return found

    def members(self, opening: str, closing: str) -> Iterator[None]:
        """Stops before each member, which the caller reads. A trailing comma is allowed."""
        self.take(opening)
        while not self.take(closing):
            yield
            if not self.take(",") and self.peek() != closing:
                raise self.error(f"expected , or {closing}" if self.peek() else "it ends early")

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = JSON.raw_decode(self._buffer, self._position)
            except RecursionError:
                raise self.error(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                # A value that is merely cut by the buffer's end fails there, or in its last string.
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if cut and self._read_more():
                    continue
                self._advance(error.pos)
                raise self.error(f"{error.msg}; it may end early" if cut else error.msg) from None
            except ValueError:
                raise self.error("a number has too many digits") from None
            # A number at the buffer's end may go on.
            cut = isinstance(value, int | float) and end > len(self._buffer) - 16
            if not (cut and self._read_more()):
                self._advance(end)
                return value

    def error(self, reason: str) -> UserError:
        return UserError(
            f"{self._name}:{self._line} cannot be read as JSON: {reason}. Mend it or download it "
            "again; in JSON Lines, a broken row would only be skipped."
        )

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._position
        if held > MAX_CHARACTERS:
            raise self.error(TOO_LONG)
        # Doubling keeps the time linear in the size of a long value.
        more = self._text.read(min(max(_CHUNK, held), MAX_CHARACTERS + 1 - held))
        if more:
            self._buffer = self._buffer[self._position :] + more
            self._position = 0
        return bool(more)
