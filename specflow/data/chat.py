"""Defines a conversation, in the one form that every reader produces."""

from dataclasses import dataclass, field
from typing import Any

from specflow.base.quotes import quote_values

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None


class ChatRejected(Exception):
    """A chat cannot be turned into tokens. The message says why."""


@dataclass
class Chat:
    """A conversation, with its messages as Transformers' chat templates take them.

    A message has a `role` (system, user, assistant or tool) and a `content` string. An assistant's
    may add `reasoning_content` and `tool_calls`, and a tool's `tool_call_id` and `name`. An
    assistant's message with nothing in it stands for a reply that the data does not have.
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


def first_request(chat: Chat) -> list[Message]:
    """Return the messages before the first reply."""
    return chat.messages[: reply_points(chat.messages)[0]]
