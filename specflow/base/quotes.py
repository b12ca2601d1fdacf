"""Keep the text of users' data out of CI logs, results and reports, unless `show_text` asks for it.

A message marks what it takes from a row or a reply with `quote`, as in "unknown role ⟪'Bob'⟫". The
marks travel with it from process to process. Whatever prints a message, or saves it outside the
store, passes it through `shown`.
"""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

ShowText = bool | Literal["auto"]  # auto: only to a person at a terminal

_QUOTE = re.compile(r"⟪([^⟫\n]*)⟫?")  # a message that was cut short may lack the second mark
_VALUE = re.compile(
    r"""
    (?P<marked>⟪[^⟫\n]*⟫?)
    | (?<=,\ not\ ).+                     # anything, as in "expected text, not 5"
    | (?<!\w)(['"])(\\.|(?!\2).)*\2?     # a string, which may be cut short
    | [\[{].*                             # a list or an object, and all after it
    """,
    re.VERBOSE,
)
_NAME = re.compile(r"[\w.\-/\[\]]{1,40}", re.ASCII)
_HIDDEN = "(hidden without show_text=true)"
_show_text: ContextVar[ShowText] = ContextVar("show_text", default="auto")


def quote(text: str, limit: int = 300) -> str:
    """Mark text that comes from the data, or may repeat some of it. It is cut to one short line."""
    return "⟪" + re.sub(r"[⟪⟫\n]", " ", text[:limit]) + "⟫"


def quote_values(message: str) -> str:
    """Mark the values in a message, which are written as `repr` or JSON writes them."""
    return _VALUE.sub(lambda value: value["marked"] or quote(value[0]), message)


def quote_key(key: str) -> str:
    """Write a column's name. One that is not a plain name may be a row's text, and is marked."""
    return repr(key) if _NAME.fullmatch(key) else quote(repr(key), limit=40)


@contextmanager
def showing_text(setting: ShowText) -> Iterator[None]:
    """Apply the setting `show_text` until the block ends."""
    token = _show_text.set(setting)
    try:
        yield
    finally:
        _show_text.reset(token)


def may_show_text(printed: bool = False) -> bool:
    """Return whether the data's text may go into a file or a logger, or else be `printed`."""
    if _show_text.get() != "auto":
        return _show_text.get() is True
    # Some CI systems give a job a terminal, and record it.
    return printed and sys.stdout.isatty() and sys.stderr.isatty() and not os.environ.get("CI")


def shown(value: Any, printed: bool = False) -> Any:
    """Return a message, or JSON data that has messages, with each quote unmarked or else hidden."""
    if isinstance(value, dict):
        return {key: shown(item, printed) for key, item in value.items()}
    if isinstance(value, list):
        return [shown(item, printed) for item in value]
    if isinstance(value, str):
        return _QUOTE.sub(r"\1" if may_show_text(printed) else _HIDDEN, value)
    return value
