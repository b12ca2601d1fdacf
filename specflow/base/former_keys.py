"""Compute identities as version 0.1 did, so that what it stored is still found.

An `identity` method that has changed since asks here which rule to follow. There are two kinds of
change. Where 0.1 keyed something that does not matter, whatever is stored under its key is right.
Where it overlooked something that does, its result may be for other settings, and the run says so.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_overlooked: ContextVar[list[str] | None] = ContextVar("overlooked", default=None)


@contextmanager
def former_rules() -> Iterator[list[str]]:
    """Inside, identities follow version 0.1. Yields the list of what they have overlooked."""
    overlooked: list[str] = []
    token = _overlooked.set(overlooked)
    try:
        yield overlooked
    finally:
        _overlooked.reset(token)


def under_former_rules() -> bool:
    return _overlooked.get() is not None


def overlooks(what: str) -> bool:
    """Return whether `what`, which the caller has found and which matters, stays out of the key."""
    overlooked = _overlooked.get()
    if overlooked is not None:
        overlooked.append(what)
    return overlooked is not None
