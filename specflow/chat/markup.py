"""Compares pieces of a rendered chat, without cutting through the tags that templates write."""

import re
from os.path import commonprefix

# Such as <think>, <|im_end|>, <channel|>, ◁think▷ or [/INST].
TAG = re.compile(r"<[^<>\s]+>|◁[^◁▷\s]+▷|\[/?[A-Za-z_]+\]")
_UNIT = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)
_MARK = re.compile(r"zq\d+xvj")


def mark(label: object) -> str:
    """Return a word that no real text has. Rendered in a message, it shows where that goes."""
    return f"zq{label}xvj"


def numbered_marks(text: str) -> set[str]:
    """Return the marks in a text whose labels are numbers."""
    return set(_MARK.findall(text))


def units(text: str) -> list[str]:
    """Split text into tags, words and single characters."""
    return _UNIT.findall(text)


def shared_start(first: str, second: str) -> int:
    """Return the length of the whole units that both texts start with."""
    return sum(map(len, commonprefix([units(first), units(second)])))


def shared_end(first: str, second: str) -> int:
    """Return the length of the whole units that both texts end with."""
    return sum(map(len, commonprefix([units(first)[::-1], units(second)[::-1]])))


def between(text: str, start: str, end: str) -> str:
    """Return what stands after the first `start`, up to the next `end`."""
    return text.partition(start)[2].partition(end)[0]
