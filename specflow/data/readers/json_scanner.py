"""Walks through a JSON document of any size, and parses one value at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from specflow.base.errors import UserError
from specflow.data.readers.values import JSON_DECODER, MAX_CHARACTERS, TOO_DEEP, TOO_LONG

COMMENT_PREFIXES = ("//", "#", "```")  # the last is the fence around a pasted block

_CHUNK_CHARACTERS = 1 << 16
_END_MARGIN = 16  # a token that stops so close to the buffer's end may go on in the next chunk
_WHITESPACE = re.compile(r"[\s\ufeff\x1a]*")  # with byte-order marks, and DOS's end-of-file mark


class JsonScanner:
    """A cursor in a JSON document, which hands each value to the `json` module.

    A streaming parser such as ijson would give no line numbers, and would stop at the NaN and the
    lone surrogates that Python writes.
    """

    def __init__(self, text: TextIO, name: str) -> None:
        self._text = text
        self._name = name
        self._buffer = ""
        self._position = 0  # in the buffer
        self._line_number = 1
        self._row_count = 0
        self._last_row_line_number = 0

    def start_row(self) -> str:
        """Count the next value as a row, and return its origin.

        That is its line or, where rows share a line, its number.
        """
        self.peek()
        self._row_count += 1
        shares_line = self._line_number in (1, self._last_row_line_number)
        self._last_row_line_number = self._line_number
        place = f"row {self._row_count}" if shares_line else self._line_number
        return f"{self._name}:{place}"

    def peek(self) -> str:
        """Skip whitespace and comments, and return the next character, or "" at the end."""
        while True:
            whitespace = _WHITESPACE.match(self._buffer, self._position)
            assert whitespace
            self._advance_to(whitespace.end())
            ahead = self._buffer[self._position : self._position + 3]  # the longest comment prefix
            if len(ahead) < 3 and self._read_more():
                continue
            if not ahead.startswith(COMMENT_PREFIXES):
                return ahead[:1]
            line_end = self._buffer.find("\n", self._position)
            if line_end >= 0:
                self._advance_to(line_end)
            elif not self._read_more():
                self._advance_to(len(self._buffer))

    def skip(self, character: str) -> bool:
        """Step over `character` if it comes next, and tell whether it did."""
        if self.peek() != character:
            return False
        self._position += 1
        return True

    def members(self, opening: str, closing: str) -> Iterator[None]:
        """Pause before each member of an array or object, for the caller to read it.

        A trailing comma is allowed.
        """
        self.skip(opening)
        while not self.skip(closing):
            yield
            if not self.skip(",") and self.peek() != closing:
                raise self.error(f"expected , or {closing}" if self.peek() else "it ends early")

    def read_value(self) -> Any:
        self.peek()
        while True:
            near_end = len(self._buffer) - _END_MARGIN
            try:
                value, end = JSON_DECODER.raw_decode(self._buffer, self._position)
            except RecursionError:
                raise self.error(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                # A value that is merely cut by the buffer's end fails there, or in its last string.
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > near_end
                if may_be_cut and self._read_more():
                    continue
                self._advance_to(error.pos)
                reason = f"{error.msg}; it may end early" if may_be_cut else error.msg
                raise self.error(reason) from None
            except ValueError:
                raise self.error("a number has too many digits") from None
            # The first digits of a number parse as well.
            may_be_cut = isinstance(value, int | float) and end > near_end
            if not (may_be_cut and self._read_more()):
                self._advance_to(end)
                return value

    def error(self, reason: str) -> UserError:
        return UserError(
            f"{self._name}:{self._line_number} cannot be read as JSON: {reason}. Mend it or "
            "download it again; in JSON Lines, a broken row would only be skipped."
        )

    def _advance_to(self, position: int) -> None:
        self._line_number += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Extend the buffer and drop what is behind the cursor. Returns False at the file's end."""
        unread = len(self._buffer) - self._position
        if unread > MAX_CHARACTERS:
            raise self.error(TOO_LONG)
        # Doubling keeps the time linear in the size of a long value.
        size = min(max(_CHUNK_CHARACTERS, unread), MAX_CHARACTERS + 1 - unread)
        chunk = self._text.read(size)
        if chunk:
            self._buffer = self._buffer[self._position :] + chunk
            self._position = 0
        return bool(chunk)
