"""Judges a stored result of version 0.1's readers and split, from the first rows of its data.

That version misread logs, and took all rows with the same first question for one prompt.
"""

from itertools import islice
from typing import Any

from specflow.base.errors import UserError
from specflow.data.chat import Chat
from specflow.data.config import Data
from specflow.data.overlaps import chat_keys, first_question
from specflow.data.readers import Source, read_chats

_SAMPLE_ROWS = 2000
_MAX_SIZE_RATIO = 3  # between the mean length of the sampled rows and of the stored ones
_MISREAD = "it read other text from the data than is read today"
_MISGROUPED = "it took chats that open alike for duplicates, or trained on a conversation twice"


def _first_chats(sources: list[Source], seed: int, limit: int) -> list[Chat]:
    """Read the first chats of the local sources. A hub data set is not fetched for this."""
    rows = read_chats([source for source in sources if not source.is_hub], seed)
    return list(islice((row for row in rows if isinstance(row, Chat)), limit))


def has_logged_requests(sources: list[Source]) -> bool:
    """Tell whether the sources start with logged requests, or with something that is refused."""
    try:
        return any(chat.is_logged for chat in _first_chats(sources, 0, _SAMPLE_ROWS))
    except UserError:
        return True


def doubt_about_prepared(data: Data, metrics: dict[str, Any]) -> str | None:
    """Return why a `prepare` artifact with these metrics may be wrong, if it may."""
    sources = data.sources()
    limit = min(data.max_samples or _SAMPLE_ROWS, _SAMPLE_ROWS)
    try:
        chats = _first_chats(sources, data.seed, limit)
    except UserError:
        return "its data is refused today, and may have been misread"
    if any(chat.is_logged for chat in chats):
        return "it may have misread the logged requests, and holds out only their first turns"

    is_local = bool(sources) and not any(source.is_hub for source in sources)
    is_whole = is_local and (len(chats) < limit or limit == data.max_samples)
    if is_local and _is_other_text(chats, metrics, is_whole):
        return _MISREAD
    questions = {tuple(first_question(chat)) for chat in chats}
    if len({chat_keys(chat).requests[-1] for chat in chats}) > len(questions):
        return _MISGROUPED
    # Beyond the sample, only the stored counts can tell.
    if sources and not is_whole and metrics["duplicate_rows"]:
        return "the rows that it dropped as duplicates may only have opened alike"
    return None


def _is_other_text(chats: list[Chat], metrics: dict[str, Any], is_whole: bool) -> bool:
    """Compare the chats' size with the stored rows'. `is_whole` says that they are all the data."""
    characters = sum(len(message["content"]) for chat in chats for message in chat.messages)
    if is_whole and not metrics["skipped_rows"]:
        return (len(chats), characters) != (metrics["rows"], metrics["characters"])
    ratio = characters * metrics["rows"] / max(metrics["characters"] * len(chats), 1)
    return not 1 / _MAX_SIZE_RATIO < ratio < _MAX_SIZE_RATIO
