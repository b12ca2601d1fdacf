"""The errors that a user sees as a few lines without a traceback, and help in wording them."""

import errno
import os
from collections.abc import Iterable
from difflib import SequenceMatcher, get_close_matches
from os.path import commonprefix

DEMO_HINT = "For a demo that runs on any CPU, use +experiment=smollm2_eagle3."


class UserError(Exception):
    """Something the user can mend. The message names the cause and the fix."""


class Interrupted(BaseException):
    """The run got SIGTERM or Ctrl-C. It is no `Exception`, so that no library swallows it."""


class StageCrash(Exception):
    """A process of a stage ended abnormally. The message has what is known of the cause.

    It has no message where that process has already reported its own error.
    """


def is_full_disk(error: BaseException | None) -> bool:
    """Return whether an error, or any that led to it, means that a disk or a quota is full."""
    while error:
        # safetensors reports the operating system's error only as text.
        if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
            return True
        error = error.__cause__ or error.__context__
    return False


def is_user_error(error: BaseException) -> bool:
    """Return whether the user can mend the cause, so that a traceback would not help."""
    return isinstance(error, UserError) or is_full_disk(error)


def describe(error: BaseException) -> str:
    """Return what to tell the user of any error."""
    if isinstance(error, UserError | StageCrash):
        return str(error)
    if isinstance(error, Interrupted):
        return "Interrupted. Run the same command again to go on from here."
    if is_full_disk(error):
        return (
            "The disk is full. Free some space and run the same command again: finished shards "
            "and checkpoints are kept."
        )
    return f"{type(error).__name__}: {str(error).strip()[:1500]}"


def closest(word: str, choices: Iterable[str]) -> str | None:
    """Return the choice that is spelt most like `word`, or None if none is near.

    A tie goes to the one that starts like `word`: for "eagle", to "eagle3" and not "peagle".
    """

    def likeness(choice: str) -> tuple[float, int]:
        return SequenceMatcher(a=choice, b=word).ratio(), len(commonprefix([choice, word]))

    return max(get_close_matches(word, list(choices), n=10), key=likeness, default=None)


def suggest(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """Return a sentence that names the likeliest intended choice, or else lists them all.

    `prefix` is shown before each choice. It is not compared, as it would make them all look near.
    """
    sorted_choices = sorted(choices)
    choice = closest(word, sorted_choices)
    if choice:
        return f"Did you mean '{prefix}{choice}'?"
    return f"Choose from: {', '.join(prefix + name for name in sorted_choices)}."


def first_line(error: BaseException) -> str:
    """Return a library's error, cut short enough to quote."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
