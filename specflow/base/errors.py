"""Errors that are shown as a few lines, without a traceback."""

import errno
import os
from collections.abc import Iterable
from difflib import get_close_matches

DEMO_HINT = "For a demo that runs on any CPU, use +experiment=smollm2_eagle3."


class UserError(Exception):
    """Something the user can mend. The message names the cause and the fix."""


class Interrupted(BaseException):
    """SIGTERM or Ctrl-C. Not an `Exception`, so that no library's handler swallows it."""


class StageCrash(Exception):
    """A process of a stage ended abnormally. The message has what is known of the cause."""


def is_full_disk(error: BaseException | None) -> bool:
    while error:
        # safetensors reports the operating system's error only as text.
        if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
            return True
        error = error.__cause__ or error.__context__
    return False


def is_user_error(error: BaseException) -> bool:
    return isinstance(error, UserError) or is_full_disk(error)


def describe(error: BaseException) -> str:
    """What to tell the user of any error."""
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


def suggest(word: str, choices: Iterable[str]) -> str:
    """Name the likeliest intended choice, or list them all."""
    known = sorted(choices)
    close = get_close_matches(word, known, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Choose from: {', '.join(known)}."


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
