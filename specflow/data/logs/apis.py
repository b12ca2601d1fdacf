"""Says which API's form a request's body or a response has, by the keys that only that API has."""

import re
from typing import Any

from specflow.data.columns import (
    bare_cells,
    bare_key,
    bare_keys,
    nested,
    starts_like_object,
    unpacked,
)
from specflow.data.logs import anthropic, bedrock, gemini, openai_chat, openai_responses
from specflow.data.logs.form import USE_A_FUNCTION, Request
from specflow.data.logs.openai_completions import CompletionRequest
from specflow.data.values import RowError, as_object, as_text, parse_json, to_json_data

_BEDROCK_KEYS = "model_id tool_config inference_config additional_model_request_fields"
_ANTHROPIC_KEYS = "system thinking output_config output_format anthropic_version mcp_servers"
# Each form of request, the key of its prompt, and the keys of which it must have one, if any.
_REQUESTS: list[tuple[Any, str, str]] = [
    (bedrock.ConverseRequest, "messages", _BEDROCK_KEYS),
    (anthropic.MessagesRequest, "messages", _ANTHROPIC_KEYS),
    (openai_chat.ChatRequest, "messages", ""),
    (gemini.GeminiRequest, "contents", ""),
    (openai_responses.ResponsesRequest, "input", ""),
    (CompletionRequest, "prompt", ""),
]
PROMPT_KEYS = ("messages", "contents", "input", "prompt")
REQUEST_KEYS = bare_keys("extra_body").union(
    *(form.listed("harmless") | form.read_keys() for form, _, _ in _REQUESTS)
)

_EVENT_STREAM = re.compile(r"\s*(data: ?\{|event: ?[\w.]+\s+data:)")
_PRINTED_OBJECT = re.compile(r"\s*[A-Z]\w+\(\w+=")  # as in "ModelResponse(id='chatcmpl-1', ..."
_RESPONSE_START = re.compile(
    r"""\s*(\{\s*["'](id["']:\s*["'](chatcmpl-|cmpl-|resp_|msg_)"""
    r"""|(choices|candidates)["']:\s*\[\s*\{)"""
    r"""|[A-Z]\w+\(id=['"])"""
)
_RESPONSE_ID = re.compile(r"(chatcmpl-|cmpl-|resp_|msg_)[\w-]+")


def prompt_key(cells: dict[str, Any]) -> str | None:
    """Return the key of a request's `bare_cells` that has the user's words."""
    return next((key for key in PROMPT_KEYS if key in cells), None)


def read_request(body: dict[str, Any], is_whole_row: bool = False) -> Request:
    """Read a request's body. In a whole row, the keys that its API lacks are the log's columns."""
    # OpenAI's and Anthropic's clients send what is in `extra_body` beside the other keys.
    body = nested(body)
    extra_body = as_object(bare_cells(body).get("extrabody", {}), "extra_body")
    body = {key: cell for key, cell in body.items() if bare_key(key) != "extrabody"} | extra_body
    cells = bare_cells(body)
    key = prompt_key(cells)
    if key is None:
        raise RowError(f"the request has no prompt, only {list(body)!r:.80}. {USE_A_FUNCTION}")
    form = next(
        form
        for form, prompt, marks in _REQUESTS
        if prompt == key and (not marks or not bare_keys(marks).isdisjoint(cells))
    )
    keys = cells.keys() & form.read_keys() if is_whole_row else cells.keys()
    body = {name: cell for name, cell in body.items() if bare_key(name) in keys}
    request: Request = form.read(to_json_data(body)).request()
    request.columns = [key]
    return request


def _response_reader(value: Any) -> Any:
    """Return the function that reads a response's `bare_cells`, or None for other data."""
    cells = bare_cells(value)
    if not cells:
        return None
    if "choices" in cells and _has_any(cells["choices"], "message delta finish_reason"):
        return openai_chat.read_choices
    if "usage" in cells and "choices" in value:
        return openai_chat.read_choices
    if cells.get("object") == "response" or are_output_items(unpacked(cells.get("output"))):
        return openai_responses.read_items
    if "role" in cells and ("stopreason" in cells or "usage" in cells) and "content" in cells:
        is_blocks = isinstance(unpacked(cells["content"]), list)
        return anthropic.read_blocks if is_blocks else None
    if _has_any(cells.get("candidates"), "content finish_reason") or "promptfeedback" in cells:
        return gemini.read_candidates
    if "stopreason" in cells and cells.keys() & {"output", "generation"}:
        return bedrock.read_output
    return None


def _has_any(items: Any, keys: str) -> bool:
    items = unpacked(items)
    return isinstance(items, list) and any(bare_keys(keys) & set(bare_cells(x)) for x in items)


def are_output_items(value: Any) -> bool:
    """Tell whether this is the `output` of the Responses API."""
    return isinstance(value, list) and any(
        isinstance(item, dict)
        and item.get("type") in ("message", "function_call", "reasoning")
        and item.keys() & {"role", "call_id", "summary"}
        for item in value
    )


def _stream_reader(event: Any) -> Any:
    """Return the function that puts a stream together, if this is one of its events."""
    kind = as_text(event.get("type")) if isinstance(event, dict) else ""
    if kind.startswith("response."):
        return openai_responses.last_response
    if kind in ("message_start", "content_block_start"):
        return anthropic.join_blocks
    joiners = {
        openai_chat.read_choices: openai_chat.join_chunks,
        gemini.read_candidates: gemini.join_candidates,
    }
    return joiners.get(_response_reader(event))


def is_response(value: Any) -> bool:
    """Tell an API's response, whole or as a stream, from a reply."""
    if isinstance(value, str):
        return bool(_EVENT_STREAM.match(value))
    if isinstance(value, list):
        return any(map(_stream_reader, value[:2]))  # Azure's first chunk has no choices
    is_message = isinstance(value, dict) and value.get("type") == "message" and "role" in value
    return is_message or _response_reader(value) is not None


def is_unreadable_response(value: Any) -> bool:
    """Tell a response that is cut off, or of an unknown API, from a reply that is data."""
    if isinstance(value, str):
        return bool(_RESPONSE_START.match(value))
    cells = bare_cells(value)
    has_usage = isinstance(cells.get("usage", cells.get("usagemetadata")), dict)
    generations = cells.get("generations")
    is_langchains = isinstance(generations, list) and isinstance(generations[0], list)
    return has_usage or is_langchains or "role" in bare_cells(cells.get("message"))


def read_response(response: Any) -> list[Any]:
    """Return the messages or items of a logged response, or of the reply that stands for one."""
    response = to_json_data(unpacked(response))
    if isinstance(response, str | list) and is_response(response):
        return _read_stream(_events(response))
    if reader := _response_reader(response):
        return list(reader(bare_cells(response)))
    if isinstance(response, dict):
        if response.keys() & {"role", "type", "lc"}:
            return [response]
        if response.keys() & {"content", "text", "tool_calls"}:
            return [response | {"role": "assistant"}]
        keys = f"{list(response)!r:.80}"
        raise RowError(f"the response has an unknown form. {USE_A_FUNCTION}. Its keys are {keys}")
    if isinstance(response, list):
        if _has_any(response, "role lc") or are_output_items(response):
            # Each of OpenTelemetry's output messages is a choice.
            return response[:1] if _has_any(response, "finish_reason") else response
    elif starts_like_object(response) or _PRINTED_OBJECT.match(as_text(response)):
        raise RowError("the response is cut off, or is not JSON")
    elif _RESPONSE_ID.fullmatch(as_text(response)):
        raise RowError("the response is only an id")
    return [{"role": "assistant", "content": response}]


def response_id(response: Any) -> str:
    """Return the id by which a later request may continue a response of the Responses API."""
    response = unpacked(response)
    if is_response(response) and not isinstance(response, dict):
        events = _events(response)
        response = next((event["response"] for event in events if "response" in event), None)
    cells = bare_cells(response)
    return as_text(cells.get("id")) if "output" in cells else ""


def _events(stream: str | list[Any]) -> list[dict[str, Any]]:
    if isinstance(stream, str):
        payloads = (line[5:].strip() for line in stream.split("\n") if line.startswith("data:"))
        stream = [to_json_data(parse_json(data)) for data in payloads if data != "[DONE]"]
    return [as_object(event, "an event") for event in stream]


def _read_stream(events: list[dict[str, Any]]) -> list[Any]:
    if any(e.get("error") or e.get("type") in ("error", "response.failed") for e in events):
        raise RowError("the request failed: its stream has an error")
    for reader in filter(None, map(_stream_reader, events)):
        return list(reader(events))
    raise RowError(f"the response's stream has an unknown form. {USE_A_FUNCTION}")
