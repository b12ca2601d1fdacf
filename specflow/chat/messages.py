"""Defines a chat, in the one form that every reader produces, and the requests in it.

A request is all that precedes a reply, so a chat with three replies has three. Training and the
engines choose in the same way which of them are measured.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from specflow.base.quotes import quote_values

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None
Turns = Literal["first", "last", "all"]


class ChatRejected(Exception):
    """A chat cannot be turned into tokens. The message says why."""


@dataclass
class Chat:
    """A conversation, with its messages as Transformers' chat templates take them.

    A message has a `role` (system, user, assistant or tool) and a `content` string. An assistant's
    may add `reasoning_content` and `tool_calls`, and a tool's `tool_call_id` and `name`. An
    assistant's message with nothing in it stands for a reply that the data does not have.

    A user's or tool's message may add `images`, in their order. Each has a data URL as its `url`,
    and the number of characters of `content` that come before it as its `offset`.
    """

    messages: list[Message]
    tools: Tools = None
    category: str | None = None
    origin: str = field(default="", compare=False)  # such as "chats.jsonl:12"
    grammar: str | None = None  # GBNF or a JSON schema, which each reply has to follow
    had_media: bool = field(default=False, compare=False)  # images or the like were dropped
    # What the row was read as, such as "OpenAI requests (request.messages, response)". Not stored.
    form: str = field(default="", compare=False)
    # The row is one logged request. Its response, if the log has it, is the last message.
    is_logged: bool = field(default=False, compare=False)
    # Of a held-out or validation chat: how many of its first requests other chats have too.
    shared_turns: int = 0
    # The rest is what a request says beside its prompt. A plain row has none of it.
    model: str | None = field(default=None, compare=False)
    time: float | None = field(default=None, compare=False)  # in seconds since 1970, UTC
    ambiguous_date: str | None = field(default=None, compare=False)  # in its place. Not stored.
    # Only the settings that it names, by vLLM's names: temperature, top_k, top_p, min_p, and the
    # repetition_penalty, frequency_penalty, presence_penalty and logit_bias.
    sampling: dict[str, Any] = field(default_factory=dict)
    # What the chat template gets, as vLLM passes it on: enable_thinking, reasoning_effort, ...
    template_options: dict[str, Any] = field(default_factory=dict)
    # The "tokens" of a server's reply to the last request, and the "prompt_key" of what it read.
    recorded: dict[str, Any] | None = field(default=None, compare=False)


@dataclass
class BadRow:
    """A row that cannot be used: where it is, and why."""

    origin: str
    reason: str  # any value of the row is in it as `repr` writes it

    def __str__(self) -> str:
        """Word it for a message, with the row's values marked as quotes."""
        return f"{self.origin}: {quote_values(self.reason)}"


def is_reply(message: Message) -> bool:
    """Tell whether this is an assistant's message that has something in it."""
    keys = ("content", "tool_calls", "reasoning_content")
    return message["role"] == "assistant" and any(message.get(key) for key in keys)


def image_urls(messages: Iterable[Message]) -> list[str]:
    return [image["url"] for message in messages for image in message.get("images", [])]


def content_parts(message: Message) -> list[dict[str, Any]]:
    """Return a message's text and images in their order, as the parts of OpenAI's API."""
    parts: list[dict[str, Any]] = []
    text, start = message["content"], 0
    for image in message.get("images", []):
        parts.append({"type": "text", "text": text[start : image["offset"]]})
        parts.append({"type": "image_url", "image_url": {"url": image["url"]}})
        start = image["offset"]
    parts.append({"type": "text", "text": text[start:]})
    return [part for part in parts if part.get("text") != ""]


def openai_messages(messages: Iterable[Message]) -> list[Message]:
    """Return the messages with their images as parts, which is how a server takes them."""
    converted = []
    for message in map(dict, messages):
        if "images" in message:
            message["content"] = content_parts(message)
            del message["images"]
        converted.append(message)
    return converted


def reply_points(messages: list[Message]) -> list[int]:
    """Return each index at which the assistant starts to speak, or would at the chat's end.

    `messages[:index]` is then a request. For system, user, assistant, user, that gives [2, 4].
    """
    roles = [message["role"] for message in messages]
    points = []
    for index in range(roles.index("user") + 1, len(roles) + 1):
        assistant_is_next = index == len(roles) or roles[index] == "assistant"
        if assistant_is_next and roles[index - 1] != "assistant":
            points.append(index)
    return points


def measured_points(chat: Chat, turns: Turns | None = None) -> list[int]:
    """Return those of the chat's `reply_points` that are measured, which no shared turn is.

    By default, that is the last for a logged request, and the first for any other chat.
    """
    points = reply_points(chat.messages)[chat.shared_turns :]
    turns = turns or ("last" if chat.is_logged else "first")
    return {"first": points[:1], "last": points[-1:], "all": points}[turns]


def request_at(chat: Chat, point: int) -> Chat:
    """Return the chat as it was before the reply at index `point`."""
    return replace(chat, messages=chat.messages[:point])


def missing_replies(chat: Chat, end: int) -> list[int]:
    """Return the indices before `end` of replies that the data lacks, as in a list of questions."""
    points = reply_points(chat.messages)
    return [point for point in points if point < end and not is_reply(chat.messages[point])]


# Gives the target's reply to each request, or None where it has none.
Answerer = Callable[[list[Chat]], list[Message | None]]


def fill_replies(chats: Sequence[Chat], ends: Sequence[int], answer: Answerer) -> list[Chat]:
    """Return the chats with the target's replies for those that are missing before each end."""
    filled = [replace(chat, messages=list(chat.messages)) for chat in chats]
    gaps = [missing_replies(chat, end) for chat, end in zip(chats, ends, strict=True)]
    for number in range(max(map(len, gaps), default=0)):
        requests = [
            (chat, points[number])
            for chat, points in zip(filled, gaps, strict=True)
            if number < len(points)
        ]
        replies = answer([request_at(chat, point) for chat, point in requests])
        for (chat, point), reply in zip(requests, replies, strict=True):
            chat.messages[point] = reply or chat.messages[point]
    return filled
