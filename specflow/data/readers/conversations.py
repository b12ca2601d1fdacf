"""Builds a `Chat` from a row's fields, be they messages, user turns, or a prompt and a response."""

import re
from contextlib import suppress
from typing import Any

from specflow.chat.messages import Chat, Message
from specflow.data.readers.columns import unpacked
from specflow.data.readers.grammars import read_row_grammar
from specflow.data.readers.media import holds_media
from specflow.data.readers.messages import (
    assistant_message,
    content_text,
    is_message,
    is_role,
    read_messages,
)
from specflow.data.readers.responses import are_output_items
from specflow.data.readers.tools import pair_results, read_tools
from specflow.data.readers.values import RowError, as_list, as_text, first_filled, is_blank

_MESSAGES_START = re.compile(
    r"""\s*(\{.{0,200}"messages":\s*)?\[\s*\{\s*["']role["']:\s*["'](system|user|assistant)"""
)


def chat_from_fields(fields: dict[str, Any], origin: str, is_logged: bool = False) -> Chat:
    """Build a chat, or raise a `RowError`. The keys of `fields` are those of `data.columns`."""
    messages = _read_conversation(fields)
    system_prompt = content_text(fields.get("system"))
    starts_with_system = bool(messages) and messages[0]["role"] == "system"
    if not is_blank(system_prompt) and not starts_with_system:
        messages.insert(0, {"role": "system", "content": system_prompt})

    prompts = [message["content"] for message in messages if message["role"] == "user"]
    if not prompts:
        raise RowError("there is no user message")
    had_media = _has_media(fields)
    if any(map(is_blank, prompts)):
        raise RowError("a user message is empty" + " without its images or other media" * had_media)
    pair_results(messages)
    return Chat(
        messages,
        tools=read_tools(fields.get("tools")),
        category=as_text(fields.get("category")).strip() or None,
        origin=origin,
        grammar=read_row_grammar(fields.get("grammar")),
        had_media=had_media,
        is_logged=is_logged,
    )


def _has_media(fields: dict[str, Any]) -> bool:
    values = [fields.get(name) for name in ("system", "prompt", "input", "response")]
    for name in ("messages", "turns", "history"):
        value = fields.get(name)
        if isinstance(value, str):  # a cell with JSON in it
            with suppress(RowError):
                value = as_list(value, name)
        values.append(value)
    return holds_media(values)


def is_message_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and is_message(value[0])


def _read_conversation(fields: dict[str, Any]) -> list[Message]:
    """Use the first form that the row has: messages, turns, or a prompt and a response."""
    if "messages" in fields and (messages := read_messages(fields["messages"])):
        awaits_reply = messages[-1]["role"] != "assistant"
        return _with_response(messages, fields) if awaits_reply else messages

    # Some data sets use `turns` for a count, which is a number or, in a CSV file, a string.
    turns = fields.get("turns")
    if isinstance(turns, list) or (isinstance(turns, str) and turns.lstrip().startswith("[")):
        return _read_turns(as_list(turns, "turns"))
    if isinstance(turns, str) and "prompt" not in fields:
        return _read_turns([turns])

    return _with_response(_read_history(fields.get("history")) + _read_prompt(fields), fields)


def _as_messages(value: Any) -> list[Any] | None:
    """Return a cell as a list if it has messages, one or several, even as JSON text."""
    parsed = unpacked(value)
    if isinstance(parsed, str) and _MESSAGES_START.match(parsed):
        raise RowError("a cell starts like JSON messages, but is cut off or damaged")
    if isinstance(parsed, dict) and is_message_list(parsed.get("messages")):
        parsed = parsed["messages"]
    items = parsed if isinstance(parsed, list) else [parsed]
    if is_message_list(value) or are_output_items(value):
        return items
    # Text or a lone object may be data with a `role` of its own, so more is asked of those.
    first = items[0] if items and isinstance(items[0], dict) else {}
    has_role = is_role(as_text(first_filled(first, "role", "from")))
    return items if has_role and first.keys() & {"content", "value", "tool_calls"} else None


def _with_response(messages: list[Message], fields: dict[str, Any]) -> list[Message]:
    response = fields.get("response")
    if items := _as_messages(response):
        replies = read_messages(items)
        # Preference data often repeats the prompt at the start of `chosen`.
        repeats_prompt = any(message["role"] == "user" for message in replies)
        return replies if repeats_prompt else messages + replies
    if response is not None or "reasoning" in fields:
        messages.append(assistant_message(response, fields.get("reasoning")))
    return messages


def _read_prompt(fields: dict[str, Any]) -> list[Message]:
    """Read the prompt, followed by Alpaca's `input`. Without a prompt, the input stands for it."""
    prompt, extra_input = fields.get("prompt"), fields.get("input")
    if prompt is None:
        prompt, extra_input = extra_input, None
    if items := _as_messages(prompt):
        return read_messages(items)
    turns = unpacked(prompt)
    if isinstance(turns, list) and turns and all(map(is_message_list, turns)):
        return _read_turns(turns)
    if isinstance(prompt, list) and all(isinstance(turn, str) for turn in prompt):
        return _read_turns(prompt)
    extra_text = (
        as_text(extra_input) if isinstance(extra_input, dict) else content_text(extra_input)
    )
    paragraphs = [text for text in (content_text(prompt), extra_text) if text]
    return [{"role": "user", "content": "\n\n".join(paragraphs)}]


def _read_turns(turns: list[Any]) -> list[Message]:
    """Read a list of user turns. An empty reply between two of them marks where one belongs."""
    if is_message_list(turns):
        return read_messages(turns)
    messages: list[Message] = []
    for turn in turns:
        if messages and messages[-1]["role"] == "user":
            messages.append(assistant_message(None))
        if is_message_list(turn):
            messages += read_messages(turn)
        else:
            is_object = isinstance(turn, dict) and "type" not in turn
            text = first_filled(turn, "content", "text", "value", "prompt") if is_object else None
            messages.append({"role": "user", "content": content_text(text or turn)})
    return messages


def _read_history(value: Any) -> list[Message]:
    history = as_list(value, "history")
    if is_message_list(history):
        return read_messages(history)
    messages = []
    for pair in history:
        if not (isinstance(pair, list) and len(pair) == 2):
            raise RowError("history must be a list of [prompt, response] pairs")
        prompt, response = pair
        messages += [{"role": "user", "content": content_text(prompt)}, assistant_message(response)]
    return messages
