"""Builds a `Chat` from a plain row's fields, or from a logged request and its response."""

import re
from typing import Any

from specflow.chat.messages import Chat, Message, image_urls
from specflow.data.columns import unpacked
from specflow.data.logs.apis import (
    are_output_items,
    is_response,
    is_unreadable_response,
    read_response,
)
from specflow.data.logs.form import USE_A_FUNCTION, Request, template_options
from specflow.data.logs.litellm import REDACTIONS
from specflow.data.readers.images import place_images
from specflow.data.readers.messages import Conversation, is_message_list, role_of
from specflow.data.readers.tools import pair_results, read_row_grammar, read_tools
from specflow.data.values import (
    RowError,
    as_list,
    as_text,
    first_filled,
    is_blank,
    parse_if_text,
    possible_times,
)

_MESSAGES_START = re.compile(
    r"""\s*(\{.{0,200}"messages":\s*)?\[\s*\{\s*["']role["']:\s*["'](system|user|assistant)"""
)


def chat_from_fields(
    fields: dict[str, Any], origin: str, conversation: Conversation | None = None
) -> Chat:
    """Build a chat, or raise a `RowError`. The keys of `fields` are those of `data.columns`."""
    conversation = conversation or Conversation()
    # Some data sets use `turns` for a count, which is a number or, in a CSV file, a string.
    turns = fields.get("turns")
    if "messages" in fields:
        conversation.add_all(fields["messages"])
    if conversation.messages:
        if conversation.messages[-1]["role"] != "assistant":
            _add_response(conversation, fields)
    elif isinstance(turns, list) or (isinstance(turns, str) and turns.lstrip().startswith("[")):
        _add_turns(conversation, as_list(turns, "turns"))
    elif isinstance(turns, str) and "prompt" not in fields:
        _add_turns(conversation, [turns])
    else:
        if "history" in fields:
            _add_history(conversation, as_list(fields["history"], "history"))
        _add_prompt(conversation, fields)
        _add_response(conversation, fields)

    system_prompt = conversation.text(fields.get("system"))
    messages = conversation.messages
    if not is_blank(system_prompt) and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, {"role": "system", "content": system_prompt})
    chat = _chat(conversation, fields.get("tools"), fields.get("grammar"), origin)
    chat.category = as_text(fields.get("category")).strip() or None
    chat.is_logged = "response" in fields and is_response(unpacked(fields["response"]))
    if options := parse_if_text(fields.get("chat_template_kwargs"), "chat_template_kwargs"):
        chat.template_options = template_options(options)
    return chat


def chat_from_request(
    request: Request, reply: list[Any], origin: str, conversation: Conversation
) -> Chat:
    """Build a chat, or raise a `RowError`. `reply` has the messages of the response."""
    if not is_blank(request.system):
        conversation.add({"role": "system", "content": request.system})
    conversation.add_all(request.messages)
    messages = conversation.messages
    if request.system and messages[:1] == messages[1:2]:  # LiteLLM logs it in both places
        del messages[:1]
    answer = Conversation()
    answer.add_all(reply)
    conversation.had_media |= answer.had_media
    if any(message["role"] != "assistant" for message in answer.messages):
        raise RowError("the response has messages that are not the assistant's")
    if answer.messages:
        message = _joined(answer.messages, "\n")
        if request.allows_prefill and messages and messages[-1]["role"] == "assistant":
            message = _joined([messages.pop(), message], "")
        messages.append(message)

    chat = _chat(conversation, request.tools, request.grammar, origin)
    if request.image_options and image_urls(chat.messages):
        raise RowError("the request sets mm_processor_kwargs, which specflow cannot reproduce")
    all_text = str((chat.messages, chat.tools, chat.grammar))
    if any(mark in all_text for mark in REDACTIONS):
        raise RowError("the log has redacted or shortened its text")
    chat.form = f"{request.api} requests ({', '.join(request.columns)})"
    chat.model, chat.recorded = request.model, request.recorded
    times = possible_times(request.time)
    chat.time = min(times) if len(times) == 1 else None
    chat.ambiguous_date = str(request.time) if len(times) > 1 else None
    chat.sampling, chat.template_options = request.sampling, request.template_options
    return chat


def _chat(conversation: Conversation, tools: Any, grammar: Any, origin: str) -> Chat:
    prompts = [message for message in conversation.messages if message["role"] == "user"]
    if not prompts:
        raise RowError("there is no user message")
    if conversation.had_media:  # the row is left out, so its images are never read
        for message in conversation.messages:
            message.pop("images", None)
    else:
        place_images(conversation.messages, conversation.column_images)
        if any(is_blank(prompt["content"]) and "images" not in prompt for prompt in prompts):
            raise RowError("a user message is empty")
    pair_results(conversation.messages)
    return Chat(
        conversation.messages,
        tools=read_tools(as_list(tools, "tools") + conversation.tools, conversation.is_logged),
        origin=origin,
        grammar=read_row_grammar(grammar),
        had_media=conversation.had_media,
        is_logged=conversation.is_logged,
    )


def _joined(replies: list[Message], separator: str) -> Message:
    """Make one message of the pieces of a reply."""
    joined: Message = {"role": "assistant", "content": ""}
    for key in ("content", "reasoning_content"):
        if texts := [reply[key] for reply in replies if reply.get(key)]:
            joined[key] = separator.join(texts)
    if calls := [call for reply in replies for call in reply.get("tool_calls", [])]:
        joined["tool_calls"] = calls
    return joined


def as_messages(value: Any) -> list[Any] | None:
    """Return a cell as a list if it has messages, one or several, even as JSON text."""
    parsed = unpacked(value)
    if isinstance(parsed, str):
        if _MESSAGES_START.match(parsed):
            raise RowError("a cell starts like JSON messages, but is cut off or damaged")
        return None
    if isinstance(parsed, dict) and is_message_list(parsed.get("messages")):
        parsed = parsed["messages"]
    items = parsed if isinstance(parsed, list) else [parsed]
    if is_message_list(value) or are_output_items(parsed):
        return items
    # Text or a lone object may be data with a `role` of its own, so more is asked of those.
    first = items[0] if is_message_list(items) else {}
    has_role = role_of(as_text(first_filled(first, "role", "from", "type"))) or "lc" in first
    has_content = first.keys() & {"content", "value", "parts", "tool_calls", "data", "kwargs"}
    return items if has_role and has_content else None


def _add_response(conversation: Conversation, fields: dict[str, Any]) -> None:
    response = fields.get("response")
    if response is None and "reasoning" not in fields:
        return
    items = read_response(response) if is_response(unpacked(response)) else as_messages(response)
    if not items and is_unreadable_response(unpacked(response)):
        raise RowError(f"the response is cut off, or has an unknown form. {USE_A_FUNCTION}")
    if items:
        start = len(conversation.messages)
        conversation.add_all(items)
        # Preference data often repeats the prompt at the start of `chosen`.
        if any(message["role"] == "user" for message in conversation.messages[start:]):
            del conversation.messages[:start]
    else:
        conversation.add_reply(response, fields.get("reasoning"))


def _add_prompt(conversation: Conversation, fields: dict[str, Any]) -> None:
    """Add the prompt, followed by Alpaca's `input`. Without a prompt, the input stands for it."""
    prompt, extra_input = fields.get("prompt"), fields.get("input")
    if prompt is None:
        prompt, extra_input = extra_input, None
    turns = unpacked(prompt)
    if items := as_messages(prompt):
        conversation.add_all(items)
    elif isinstance(turns, list) and turns and all(map(is_message_list, turns)):
        _add_turns(conversation, turns)
    elif isinstance(prompt, list) and all(isinstance(turn, str) for turn in prompt):
        _add_turns(conversation, prompt)
    else:
        read = as_text if isinstance(extra_input, dict) else conversation.text
        message = conversation.message("user", prompt)
        message["content"] = "\n\n".join(filter(None, (message["content"], read(extra_input))))
        conversation.messages.append(message)


def _add_turns(conversation: Conversation, turns: list[Any]) -> None:
    """Add a list of user turns. An empty reply between two of them marks where one belongs."""
    if is_message_list(turns):
        conversation.add_all(turns)
        return
    for turn in turns:
        if conversation.messages and conversation.messages[-1]["role"] == "user":
            conversation.add_reply(None)
        if is_message_list(turn):
            conversation.add_all(turn)
        else:
            is_object = isinstance(turn, dict) and "type" not in turn
            text = first_filled(turn, "content", "text", "value", "prompt") if is_object else None
            conversation.messages.append(conversation.message("user", text or turn))


def _add_history(conversation: Conversation, history: list[Any]) -> None:
    if is_message_list(history):
        conversation.add_all(history)
        return
    for pair in history:
        if not (isinstance(pair, list) and len(pair) == 2):
            raise RowError("history must be a list of [prompt, response] pairs")
        conversation.messages.append(conversation.message("user", pair[0]))
        conversation.add_reply(pair[1])
