"""Takes the reply out of a logged API response, be it whole or the events of a stream."""

import re
from typing import Any

from specflow.data.readers.columns import starts_like_object, unpacked
from specflow.data.readers.messages import REASONING_KEYS, is_message
from specflow.data.readers.values import RowError, as_list, as_object, as_text, parse_json

_EVENT_STREAM = re.compile(r"\s*(data: ?\{|event: ?[\w.]+\s+data:)")
# A response that a log has cut off, or printed as a Python object.
_UNPARSED_RESPONSE = re.compile(
    r"""
    \s* ( \{ .{0,400} ["'] ( choices["']:\s*\[\s*\{ | chat\.completion | chatcmpl- | msg_ | resp_ )
        | \w+ \( id=['"] )
    """,
    re.DOTALL | re.VERBOSE,
)
_RESPONSE_ID = re.compile(r"(chatcmpl-|cmpl-|resp_|msg_)[\w-]+")
_FAILED_FINISHES = ("error", "abort", "content_filter")
_OUTPUT_ITEMS = ("message", "function_call", "reasoning")


def is_api_response(value: Any) -> bool:
    """Tell an API's response from a reply that merely is JSON."""
    if isinstance(value, str):
        return bool(_EVENT_STREAM.match(value) or _UNPARSED_RESPONSE.match(value))
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], dict) and _is_event(value[0])
    if not isinstance(value, dict):
        return False
    if isinstance(choices := unpacked(value.get("choices")), list):
        return "usage" in value or any(
            isinstance(choice, dict) and choice.keys() & {"message", "delta", "finish_reason"}
            for choice in choices
        )
    return (
        value.get("object") == "response"
        or are_output_items(unpacked(value.get("output")))
        or (is_message(value) and ("stop_reason" in value or value.get("type") == "message"))
    )


def are_output_items(value: Any) -> bool:
    """Tell whether this is the `output` of the Responses API."""
    return isinstance(value, list) and any(
        isinstance(item, dict)
        and item.get("type") in _OUTPUT_ITEMS
        and item.keys() & {"role", "call_id", "summary"}
        for item in value
    )


def _is_event(value: dict[str, Any]) -> bool:
    is_typed = as_text(value.get("type")).startswith(("message_start", "response."))
    return is_typed or ("choices" in value and is_api_response(value))


def reply_messages(response: Any) -> list[Any]:
    """Return the messages or output items of a response, or raise a `RowError`."""
    if isinstance(response, str):
        if _EVENT_STREAM.match(response):
            return _streamed_reply(_parse_events(response))
        if _UNPARSED_RESPONSE.match(response):
            raise RowError("the response is cut off, or is not JSON")
        if _RESPONSE_ID.fullmatch(response):
            raise RowError("the response is only an id")
        if starts_like_object(response) and response.rstrip()[-1] not in "}]":
            raise RowError("the response is cut off")
        return [{"role": "assistant", "content": response}]
    if isinstance(response, list):
        if is_api_response(response):
            return _streamed_reply([as_object(event, "an event") for event in response])
        if are_output_items(response) or any(map(is_message, response)):
            return response
        return [{"role": "assistant", "content": response}]

    fields = as_object(response, "the response")
    if "choices" in fields:
        return _first_choice(as_list(fields["choices"], "choices"))
    if isinstance(output := unpacked(fields.get("output")), list):
        return output
    if is_message(fields):
        return [fields]
    if fields.keys() & {"content", "text", "tool_calls"}:
        return [fields | {"role": "assistant"}]
    raise RowError(f"the response has an unknown form, with the keys {list(fields)!r:.80}")


def _first_choice(choices: list[Any]) -> list[Any]:
    if not choices:
        raise RowError("the request failed: its response has no choices")
    choice = as_object(choices[0], "a choice")
    _check_finish(choice)
    if "message" in choice:
        return [{"role": "assistant"} | as_object(choice["message"], "a message")]
    if "text" in choice:
        return [{"role": "assistant", "content": choice["text"]}]
    raise RowError("the response is only one chunk of a stream")


def _check_finish(choice: dict[str, Any]) -> None:
    if choice.get("finish_reason") in _FAILED_FINISHES:
        raise RowError(f"the request failed: finish_reason is {choice['finish_reason']}")


def _parse_events(text: str) -> list[dict[str, Any]]:
    payloads = (line[5:].strip() for line in text.split("\n") if line.startswith("data:"))
    return [as_object(parse_json(data), "an event") for data in payloads if data != "[DONE]"]


def _streamed_reply(events: list[dict[str, Any]]) -> list[Any]:
    for event in events:
        if event.get("error") or event.get("type") in ("error", "response.failed"):
            raise RowError("the request failed: its stream has an error")
        if event.get("type") in ("response.completed", "response.incomplete"):
            return reply_messages(as_object(event.get("response"), "the response"))
    if any("choices" in event for event in events):
        return [_join_chunks(events)]
    if any(event.get("type") == "message_stop" for event in events):
        return [_join_blocks(events)]
    raise RowError("the response's stream is cut off")


def _append_texts(whole: dict[str, Any], delta: dict[str, Any], *keys: str) -> None:
    for key in keys:
        if key in delta:
            whole[key] = as_text(whole.get(key)) + as_text(delta[key])


def _join_chunks(chunks: list[dict[str, Any]]) -> dict[str, Any]:
    """Put the first choice of OpenAI's stream together."""
    message: dict[str, Any] = {"role": "assistant"}
    calls: dict[str, dict[str, Any]] = {}
    for chunk in chunks:
        for raw_choice in as_list(chunk.get("choices"), "choices"):
            choice = as_object(raw_choice, "a choice")
            if choice.get("index"):
                continue
            _check_finish(choice)
            whole = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
            delta = as_object(whole, "a delta")
            _append_texts(message, delta, "content", "refusal", *REASONING_KEYS)
            for position, raw_call in enumerate(as_list(delta.get("tool_calls"), "tool calls")):
                piece = as_object(raw_call, "a tool call")
                call = calls.setdefault(as_text(piece.get("index", position)), {})
                call["id"] = call.get("id") or piece.get("id")
                function = as_object(piece.get("function", {}), "a tool call")
                call["name"] = call.get("name") or function.get("name")
                _append_texts(call, function, "arguments")
    return message | {"tool_calls": list(calls.values())}


def _join_blocks(events: list[dict[str, Any]]) -> dict[str, Any]:
    """Put Anthropic's stream together."""
    blocks: list[dict[str, Any]] = []
    for event in events:
        if event.get("type") == "content_block_start":
            blocks.append(as_object(event.get("content_block"), "a content block"))
        elif event.get("type") == "content_block_delta" and blocks:
            delta = as_object(event.get("delta"), "a delta")
            _append_texts(blocks[-1], delta, "text", "thinking", "partial_json")
    for block in blocks:
        if arguments := block.pop("partial_json", None):
            block["input"] = arguments
    return {"role": "assistant", "content": blocks}
