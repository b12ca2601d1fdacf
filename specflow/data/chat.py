"""Defines a conversation, in the one form that every reader produces."""

from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]


@dataclass
class Chat:
    """A conversation, with its messages as Transformers' chat templates take them.

    A message has a `role` (system, user, assistant or tool) and a `content` string. An assistant's
    may add `reasoning_content` and `tool_calls`, and a tool's `tool_call_id` and `name`. An
    assistant's message with nothing in it stands for a reply that the data does not have.
    """

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    category: str | None = None
    origin: str = field(default="", compare=False)  # such as "chats.jsonl:12"
    grammar: str | None = None  # GBNF or a JSON schema, which each reply has to follow


@dataclass
class BadRow:
    """A row that cannot be used: where it is, and why."""

    origin: str
    reason: str
