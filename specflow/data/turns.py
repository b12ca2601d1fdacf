"""Chooses which of a chat's requests are measured, in the one way that training and engines share.

A request is all that precedes a reply, so a chat with three replies has three.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from specflow.data.chat import Chat, Message, is_reply, reply_points

Turns = Literal["first", "last", "all"]
# Gives the target's reply to each request, or None where it has none.
Answerer = Callable[[list[Chat]], list[Message | None]]


@dataclass
class BranchedChat(Chat):
    """A held-out or validation chat that opens as other chats do, which may be trained on."""

    shared_turns: int = 0  # how many of its first requests they have too


def shared_turns(chat: Chat) -> int:
    return chat.shared_turns if isinstance(chat, BranchedChat) else 0


def measured_points(chat: Chat, turns: Turns | None = None) -> list[int]:
    """Return those of the chat's `reply_points` that are measured, which no shared turn is.

    By default, that is the last for a logged request, and the first for any other chat.
    """
    points = reply_points(chat.messages)[shared_turns(chat) :]
    turns = turns or ("last" if chat.is_logged else "first")
    return {"first": points[:1], "last": points[-1:], "all": points}[turns]


def request_at(chat: Chat, point: int) -> Chat:
    """Return the chat as it was before the reply at index `point`."""
    return replace(chat, messages=chat.messages[:point])


def missing_replies(chat: Chat, end: int) -> list[int]:
    """Return the indices before `end` of replies that the data lacks, as in a list of questions."""
    points = reply_points(chat.messages)
    return [point for point in points if point < end and not is_reply(chat.messages[point])]


def fill_replies(chats: Sequence[Chat], ends: Sequence[int], answer: Answerer) -> list[Chat]:
    """Return the chats with the target's replies for those that are missing before each end."""
    filled = [replace(chat, messages=list(chat.messages)) for chat in chats]
    gaps = [missing_replies(chat, end) for chat, end in zip(chats, ends, strict=True)]
    for number in range(max(map(len, gaps), default=0)):
        places = [
            (chat, points[number])
            for chat, points in zip(filled, gaps, strict=True)
            if number < len(points)
        ]
        replies = answer([request_at(chat, point) for chat, point in places])
        for (chat, point), reply in zip(places, replies, strict=True):
            chat.messages[point] = reply or chat.messages[point]
    return filled
