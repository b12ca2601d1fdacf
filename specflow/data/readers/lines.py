"""Splits text into numbered lines, without holding an overlong line in memory."""

from collections.abc import Iterator
from typing import TextIO

from specflow.data.readers.values import MAX_CHARACTERS, TOO_LONG, RowError

# A line's number, counted from 1, and its text with the line feed, or why it cannot be used.
NumberedLines = Iterator[tuple[int, str | RowError]]

_SKIP_CHARACTERS = 1 << 20  # how much of an overlong line is read at a time


def numbered_lines(text: TextIO) -> NumberedLines:
    number = 0
    while line := text.readline(MAX_CHARACTERS + 1):
        number += 1
        if len(line) <= MAX_CHARACTERS or line.endswith("\n"):
            # Joined files have byte-order marks in the middle, and DOS ends a file with Ctrl-Z.
            yield number, line.lstrip("\ufeff\x1a")
            continue
        yield number, RowError(TOO_LONG)
        while line and not line.endswith("\n"):
            line = text.readline(_SKIP_CHARACTERS)
