"""Finds the request and the response in a log's row, and tells whether the request failed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from specflow.data.readers.columns import (
    cell_at,
    nested_cells,
    path_parts,
    starts_like_object,
    unpacked,
)
from specflow.data.readers.messages import is_message
from specflow.data.readers.responses import are_output_items, is_api_response
from specflow.data.readers.values import RowError, as_text, first_filled, to_json_data

# The keys under which logs keep a request or a response, alone or inside one another.
REQUEST_KEYS = (
    *("request", "body", "params", "request_body", "requestbody", "request_json", "request_data"),
    *("req", "req_body", "reqpayload", "request_payload", "proxy_server_request", "modelinput"),
    *("inputbodyjson", "kwargs", "payload", "input", "inputs", "prompt"),
)
RESPONSE_KEYS = (
    *("response", "result", "response_body", "responsebody", "response_json", "response_data"),
    *("res", "resp", "resppayload", "response_payload", "modeloutput", "outputbodyjson"),
    *("output", "outputs", "completion"),
)
_INNER_RESPONSE_KEYS = (*RESPONSE_KEYS, "body", "message", "data", "json", "chunks", "events")
_ERROR_KEYS = ("error", "error_str", "error_message", "errormessage", "exception")
_STATUS_KEYS = ("status", "status_code", "statuscode", "http_status", "response_status")
_ENDPOINT_KEYS = ("url", "path", "endpoint", "route", "call_type")
# All that is looked at in a log's row.
LOG_KEYS = frozenset(
    (*REQUEST_KEYS, *RESPONSE_KEYS, *_ERROR_KEYS, *_STATUS_KEYS, *_ENDPOINT_KEYS)
) | {"custom_id", "model", "model_parameters", "instructions", "previous_response_id", "success"}

_FAILURES = ("fail", "error", "cancel", "expired", "timeout", "timed", "abort", "rejected")
_NOTHING = ("", "null", "none", "nan", "false", "0", "{}", "[]")  # as tables write no error
_OTHER_ENDPOINTS = ("embedding", "moderation", "rerank", "transcription", "speech", "image")
_MAX_DEPTH = 3


@dataclass
class Found:
    """A part of a row, and the objects that lead to it."""

    path: str  # dotted; empty for the row itself
    value: Any
    parents: list[dict[str, Any]]


def _walk(
    cells: dict[str, Any], keys: tuple[str, ...], inner_keys: tuple[str, ...], depth: int
) -> Iterator[Found]:
    """Yield what is under these keys, each before what is inside it."""
    for key in keys:
        if key not in cells:
            continue
        value = unpacked(cells[key])
        if isinstance(value, dict):
            value = nested_cells(value)
        yield Found(key, value, [cells])
        if isinstance(value, dict) and depth > 1:
            for inner in _walk(value, inner_keys, inner_keys, depth - 1):
                yield Found(f"{key}.{inner.path}", inner.value, [cells, *inner.parents])


def prompt_key(body: dict[str, Any]) -> str | None:
    """Return the key of a request's body that has the user's words."""
    # LiteLLM's table of spend logs has "{}" under `messages`.
    keys = (key for key in ("messages", "input", "prompt") if body.get(key) not in (None, {}, "{}"))
    return next(keys, None)


def find_wrapped_request(cells: dict[str, Any]) -> Found | None:
    """Find a request's body inside a row. Raises a `RowError` for one that is cut off."""
    for found in _walk(cells, REQUEST_KEYS, (*REQUEST_KEYS, "json", "data"), _MAX_DEPTH):
        body = found.value
        if isinstance(body, dict):
            key = prompt_key(body)
            # A data set's `input` may be an object with a `prompt` of its own.
            is_in_envelope = found.path not in ("input", "inputs", "prompt", "params", "kwargs")
            if key == "messages" or (key and (is_in_envelope or "model" in body)):
                return found
        elif starts_like_object(body) and '"messages"' in body[:1000]:
            raise RowError(f"the request in {found.path} is cut off, or is not JSON")
    return None


def find_request_around(cells: dict[str, Any], path: str) -> Found | None:
    """Find the request's body that the messages at this path belong to, if they are in one."""
    *outer_keys, key = path_parts(path)
    body = unpacked(cell_at(cells, ".".join(outer_keys))) if outer_keys else cells
    if not isinstance(body, dict) or prompt_key(body := nested_cells(body)) != key:
        return None
    is_in_envelope = bool(outer_keys) and outer_keys[-1] in REQUEST_KEYS
    if is_in_envelope or is_request_itself(body):
        return Found(".".join(outer_keys), body, [cells])
    return None


def is_request_itself(cells: dict[str, Any]) -> bool:
    """Tell a log's row that has its request at the top from a data set's row."""
    key = prompt_key(cells)
    if key is None or (key == "input" and cells.keys() & {"instruction", "prompt", "question"}):
        return False
    if "call_type" in cells or find_api_response(cells):
        return True
    if key == "prompt":
        return "model" in cells and "status_code" in cells
    turns = unpacked(cells[key])
    if not isinstance(turns, list):
        return key == "input" and "model" in cells and "instructions" in cells
    awaits_reply = bool(turns) and isinstance(turns[-1], dict) and not _is_assistants(turns[-1])
    has_log_keys = cells.keys() & {"model", "status_code"} or _has_error_response(cells)
    return awaits_reply and is_message(turns[0]) and bool(has_log_keys)


def _is_assistants(message: dict[str, Any]) -> bool:
    role = as_text(first_filled(message, "role", "from")).lower()
    return role not in ("user", "human", "tool", "function", "")


def _has_error_response(cells: dict[str, Any]) -> bool:
    return any(
        isinstance(found.value, dict) and "error" in found.value for found in _responses(cells)
    )


def _responses(cells: dict[str, Any]) -> Iterator[Found]:
    return _walk(cells, RESPONSE_KEYS, _INNER_RESPONSE_KEYS, _MAX_DEPTH)


def find_api_response(cells: dict[str, Any]) -> Found | None:
    for found in _responses(cells):
        if is_api_response(found.value) or are_output_items(found.value):
            return found
    return None


def find_response(cells: dict[str, Any]) -> Found | None:
    """Find the API's response, or else the innermost value that stands where one would."""
    if found := find_api_response(cells):
        return found
    innermost = None
    for found in _responses(cells):
        if innermost and (is_message(innermost.value) or len(found.parents) == 1):
            break
        if _may_be_reply(found):
            innermost = found
    return innermost


def _may_be_reply(found: Found) -> bool:
    """Rule out what only tells how a request went, such as {"status": 200} or `result`: "ok"."""
    if isinstance(found.value, dict):
        notes = (*_STATUS_KEYS, *_ERROR_KEYS, "id", "request_id", "model", "headers", "usage")
        return any(
            key not in notes and not isinstance(value, int | float)
            for key, value in found.value.items()
        )
    if isinstance(found.value, str):
        is_note = found.path.endswith(("result", "res", "message"))
        return not is_note and found.value.lower() not in ("null", "[]")
    return isinstance(found.value, list) and bool(found.value)


def failure(cells: dict[str, Any]) -> str | None:
    """Return the sign by which a log's row says that its request failed."""
    responses = (found.value for found in _responses(cells) if isinstance(found.value, dict))
    for fields in (cells, *responses):
        for key in (*_STATUS_KEYS, "type"):
            status = str(fields.get(key, "")).strip().lower()
            if status.startswith(_FAILURES) or (status[:3].isdecimal() and int(status[:3]) >= 400):
                # More than a word, such as "expired", may be the user's text.
                return f"{key} is {status if status.isalnum() else repr(status):.40}"
        for key in _ERROR_KEYS:
            error = fields.get(key, "")
            if isinstance(error, dict):  # of which a table may leave only the keys
                error = first_filled(error, "message", "code", *error) or ""
            if str(error).strip().lower() not in _NOTHING:
                return f"{error!r:.80}"
        if str(fields.get("success")).lower() == "false":
            return "success is false"
    return None


def check_succeeded(cells: dict[str, Any]) -> None:
    if sign := failure(cells):
        raise RowError(f"the request failed: {to_json_data(sign)}")


def check_endpoint(request: Found) -> None:
    """Raise a `RowError` for a request that asks for no text, such as one for embeddings."""
    for fields in (*request.parents, request.value):
        for key in _ENDPOINT_KEYS:
            endpoint = str(fields.get(key, "")).lower()
            is_for_text = "completion" in endpoint or endpoint.endswith(("responses", "messages"))
            if not is_for_text and any(word in endpoint for word in _OTHER_ENDPOINTS):
                raise RowError(f"it is not a chat request: {key} is {endpoint!r:.60}")
    body = request.value
    if "encoding_format" in body or "embed" in str(body.get("model")).lower():
        raise RowError("it is not a chat request: it asks for embeddings")
