"""Builds a `Chat` from a row's fields, be they messages, user turns, or a prompt and a response."""

from contextlib import suppress
from typing import Any

from specflow.data.chat import Chat, Message
from specflow.data.readers.grammars import read_row_grammar
from specflow.data.readers.media import holds_media
from specflow.data.readers.messages import (
    assistant_message,
    content_text,
    is_message,
    read_messages,
)
from specflow.data.readers.tools import pair_results, read_tools
from specflow.data.readers.values import RowError, as_list, as_text, is_blank


def chat_from_fields(fields: dict[str, Any], origin: str) -> Chat:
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
        return messages

    # Some data sets use `turns` for a count, which is a number or, in a CSV file, a string.
    turns = fields.get("turns")
    if isinstance(turns, list) or (isinstance(turns, str) and turns.lstrip().startswith("[")):
        return _read_turns(as_list(turns, "turns"))
    if isinstance(turns, str) and "prompt" not in fields:
        return _read_turns([turns])

    messages = _read_history(fields.get("history")) + _read_prompt(fields)
    response = fields.get("response")
    if is_message_list(response):
        replies = read_messages(response)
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
    if is_message_list(prompt):
        return read_messages(prompt)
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
    messages = []
    for turn in turns:
        messages += [{"role": "user", "content": content_text(turn)}, assistant_message(None)]
    return messages[:-1]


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
