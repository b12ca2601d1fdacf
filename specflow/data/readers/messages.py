"""Brings messages in OpenAI's, Anthropic's, ShareGPT's and similar forms to that of `Chat`.

A message's content is a string, or a list of "parts" such as {"type": "text", "text": "Hi"}.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from specflow.chat.messages import Message
from specflow.data.readers.media import document_text, is_media_part
from specflow.data.readers.tools import read_calls
from specflow.data.readers.values import (
    RowError,
    as_list,
    as_object,
    as_text,
    first_filled,
    is_blank,
)

_CALL_ROLE = "function_call"  # ShareGPT gives a tool call a turn of its own
_SPELLINGS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter", "customer"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "bard", "bing", "agent"),
    "tool": ("tool", "function", "observation", "ipython", "function_response", "tool_response"),
    _CALL_ROLE: (_CALL_ROLE, "tool_call"),
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "reasoning_text", "summary_text")
_REASONING_AND_TOOL_PARTS = (
    "thinking",
    "reasoning",
    "redacted_thinking",
    "tool_use",
    "tool_call",
    "tool_result",
)


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(str(key).strip().lower() in _ROLE_KEYS for key in value)


def is_role(word: str) -> bool:
    return word.lower() in _ROLES


def read_messages(value: Any) -> list[Message]:
    if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
        value = _columns_to_messages(value)
    messages: list[Message] = []
    items = (as_object(item, "a message") for item in as_list(value, "messages"))
    for fields in _items_as_messages(items):
        role = _read_role(fields)
        content = first_filled(fields, *_CONTENT_KEYS)
        if role == _CALL_ROLE:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append(assistant_message(None))
            if calls := read_calls(content):
                messages[-1].setdefault("tool_calls", []).extend(calls)
        elif role == "assistant":
            calls = read_calls(first_filled(fields, "tool_calls", "function_call"))
            reasoning = first_filled(fields, *REASONING_KEYS)
            if isinstance(content, list):
                _check_reply_parts(content)
            messages.append(assistant_message(content, reasoning, calls))
        elif role == "tool":
            messages.append(_tool_message(fields))
        else:
            # Anthropic's form puts the results of tools inside the user's message.
            results = [_tool_message(part) for part in _parts_of_type(content, "tool_result")]
            messages += results
            text = content_text(content)
            # An empty user message is kept, so that the row is refused for it.
            if not is_blank(text) or (role == "user" and not results):
                messages.append({"role": role, "content": text})
    return messages


def _items_as_messages(items: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Give roles to the Responses API's items. Its reasoning is an item before the reply."""
    reasoning: dict[str, Any] = {}
    for item in items:
        kind = None if is_message(item) else item.get("type")
        if kind == "reasoning":
            texts = [
                reasoning.get("reasoning"),
                *as_list(first_filled(item, "content", "summary"), kind),
            ]
            reasoning = {"reasoning": content_text(texts)}
            continue
        if kind == "function_call":
            if reasoning:
                yield {"role": "assistant", **reasoning}
            yield {"role": _CALL_ROLE, "content": item}
        elif kind == "function_call_output":
            yield item | {"role": "tool", "content": item.get("output")}
        elif kind is None or kind == "message":
            yield reasoning | item
        else:
            raise RowError(f"unknown kind of item {kind!r:.40}")
        reasoning = {}


def _check_reply_parts(parts: list[Any]) -> None:
    for part in parts:
        is_result = isinstance(part, dict) and part.get("type") == "tool_result"
        if is_result or (isinstance(part, dict) and not is_part(part)):
            raise _unknown_part(part)


def _unknown_part(part: dict[str, Any]) -> RowError:
    return RowError(f"unknown kind of part {part.get('type') or ', '.join(part)!r:.40}")


def _columns_to_messages(columns: dict[str, list[Any]]) -> list[dict[str, Any]]:
    """Undo how older releases of `datasets` store a list of messages: as one list per key."""
    try:
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    except ValueError:
        raise RowError("messages must be a list of objects") from None


def _read_role(fields: dict[str, Any]) -> str:
    spelling = as_text(first_filled(fields, *_ROLE_KEYS)).strip().lower()
    if not spelling:
        raise RowError("a message has no role")
    if spelling not in _ROLES:
        raise RowError(f"unknown role {spelling!r:.40}")
    return _ROLES[spelling]


def assistant_message(
    content: Any, reasoning: Any = None, calls: list[dict[str, Any]] | None = None
) -> Message:
    """Build an assistant's message. Reasoning and calls may also be among the content's parts."""
    message: Message = {"role": "assistant", "content": _reply_text(content)}
    if is_blank(reasoning):
        reasoning = [
            first_filled(part, "text", *REASONING_KEYS, "value", "content")
            for part in _parts_of_type(content, "thinking", "reasoning")
        ]
    if reasoning_text := _reply_text(reasoning):
        message["reasoning_content"] = reasoning_text
    call_parts = _parts_of_type(content, "tool_use", "tool_call")
    all_calls = (calls or []) + read_calls(
        [first_filled(part, "value", "tool_call", "content", "text") or part for part in call_parts]
    )
    if all_calls:
        message["tool_calls"] = all_calls
    return message


def _tool_message(fields: dict[str, Any]) -> Message:
    message = {"role": "tool", "content": _reply_text(first_filled(fields, *_CONTENT_KEYS))}
    if call_id := as_text(first_filled(fields, "tool_call_id", "tool_use_id", "call_id")):
        message["tool_call_id"] = call_id
    if name := as_text(first_filled(fields, "name")):
        message["name"] = name
    return message


def _parts_of_type(content: Any, *types: str) -> list[dict[str, Any]]:
    parts = content if isinstance(content, list) else []
    return [part for part in parts if isinstance(part, dict) and part.get("type") in types]


def _reply_text(content: Any) -> str:
    """Return the text of a model's or a tool's reply. One that is data is kept as JSON."""
    parts = content if isinstance(content, list) else [content]
    has_typed_parts = bool(_parts_of_type(content, *_TEXT_PARTS, *_REASONING_AND_TOOL_PARTS))
    if has_typed_parts or all(isinstance(part, str | None) or is_part(part) for part in parts):
        return content_text(content)
    return as_text(content)


def is_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    part_type = as_text(value.get("type"))
    if not part_type:
        return [key for key, child in value.items() if child is not None] == ["text"]
    known_types = (*_TEXT_PARTS, *_REASONING_AND_TOOL_PARTS, "document")
    return is_media_part(value) or part_type in known_types


def content_text(content: Any) -> str:
    """Return the text of a string or a list of parts. Images and other media are left out."""
    if not isinstance(content, list | dict):
        return as_text(content)
    parts = content if isinstance(content, list) else [content]
    texts = []
    for part in parts:
        if not isinstance(part, list | dict):
            texts.append(as_text(part))
        elif isinstance(part, list) or not ("type" in part or "text" in part):
            raise RowError(f"expected text, not {content!r:.40}")
        elif (part.get("type") or "text") in _TEXT_PARTS:
            texts.append(content_text(first_filled(part, "text", "content", "value", "refusal")))
        elif (document := document_text(part)) is not None:
            texts.append(content_text(document))
        elif not is_part(part):
            raise _unknown_part(part)
    return "\n".join(text for text in texts if text)
