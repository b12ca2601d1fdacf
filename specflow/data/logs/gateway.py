"""Reads a gateway's row: a request at one of the declared paths, or bare, and its response."""

from functools import lru_cache
from typing import Any

from specflow.data.columns import (
    bare_cells,
    bare_key,
    bare_keys,
    nested,
    starts_like_object,
    unpacked,
)
from specflow.data.logs.apis import (
    REQUEST_KEYS,
    are_output_items,
    is_response,
    prompt_key,
    read_request,
)
from specflow.data.logs.form import Request, Sampling
from specflow.data.values import RowError, as_text, first_filled

# Where logs keep a request and its response. Any step may be JSON text. The first that fits wins.
REQUEST_PATHS = (
    *("request", "request.body", "request.json", "request.data", "request.payload"),
    *("request.params", "request.kwargs", "request.body.json", "request_body", "request_json"),
    *("request_data", "request_payload", "req", "req.body", "req_body", "req_payload", "body"),
    *("body.request", "payload", "payload.body", "payload.request", "payload.request.body"),
    *("params", "kwargs", "proxy_server_request", "proxy_server_request.body", "model_input"),
    *("input", "input.inputBodyJson", "input.body", "input.request", "inputs", "prompt"),
)
RESPONSE_PATHS = (
    *("response", "response.body", "response.json", "response.data", "response.chunks"),
    *("response.events", "response.message", "response.body.json", "response.response"),
    *("response_body", "response_json", "response_data", "response_payload"),
    *("res", "res.body", "resp", "resp.body"),
    *("resp_payload", "result", "result.message", "result.response", "result.body", "model_output"),
    *("payload.response", "payload.response.body", "body.response", "output"),
    *("output.outputBodyJson", "output.body", "outputs", "completion"),
)
# Data sets have columns of these names too, so there only an unmistakable request counts as one.
SHARED_COLUMNS = bare_keys("input inputs prompt params kwargs body payload")
ENVELOPE_COLUMNS = frozenset(bare_key(path.partition(".")[0]) for path in REQUEST_PATHS)
RESPONSE_COLUMNS = frozenset(bare_key(path.partition(".")[0]) for path in RESPONSE_PATHS)
TIME_COLUMNS = (
    *("timestamp", "@timestamp", "starttime", "starttimeunixnano", "requesttime", "createdat"),
    *("created", "time", "ts", "asctime", "datetime", "date"),
)
# Keys that only a request has.
_SETTINGS = frozenset(Sampling.fields_by_key()) | bare_keys(
    "max_tokens max_completion_tokens max_output_tokens stream tool_choice extra_body "
    "chat_template_kwargs reasoning_effort continue_final_message add_generation_prompt "
    "structured_outputs previous_response_id output_config anthropic_version generation_config "
    "system_instruction inference_config tool_config additional_model_request_fields"
)
# What a log may have beside a bare request. A data set has other columns.
_LOG_COLUMNS = frozenset(TIME_COLUMNS) | bare_keys(
    "id trace_id user_id category response latency_ms"
)
_DATA_SET_COLUMNS = bare_keys(
    "instruction question query problem turns conversations system system_prompt history context"
)
_OTHER_ENDPOINTS = ("embeddings", "pooling", "classify", "tokenize", "count_tokens")
_NOTES = bare_keys("status status_code error id request_id model headers usage type")
_SUCCESSES = bare_keys(
    "ok success successful succeeded complete completed done finished incomplete true"
)


def failure(cells: dict[str, Any]) -> str | None:
    """Return the sign by which a log's row, or an object around its response, says it failed."""
    inner = [bare_cells(value) for _, value in _values_at(cells, RESPONSE_PATHS)]
    for fields in inner:
        if fields.get("type") in ("error", "errored", "expired", "canceled"):  # Anthropic's
            return f"type is {fields['type']}"
    for fields in (cells, *inner):
        for key in ("status", "status_code", "http_status", "response_status", "success"):
            value = fields.get(bare_key(key))
            if not isinstance(value, dict | None) and not _is_success(status := str(value).strip()):
                # More than a word, such as "expired", may be the user's text.
                return f"{key} is {status if status.isalnum() else repr(status):.40}"
        for key in ("error", "errorstr", "errormessage", "errorcode", "exception"):
            error = unpacked(fields.get(key))
            if isinstance(error, dict):  # of which a table may leave only the keys
                error = first_filled(error, "message", "code", *error)
            if str(error).lower() not in ("none", "false", "0", "nan"):
                return f"{error!r:.80}"
    return None


def _is_success(status: str) -> bool:
    code = status[:3]  # as in "200 OK"
    return int(code) < 400 if code.isdecimal() else bare_key(status) in _SUCCESSES


@lru_cache
def _paths_in(columns: tuple[str, ...], paths: tuple[str, ...]) -> list[str]:
    return [path for path in paths if bare_key(path.partition(".")[0]) in columns]


def _values_at(cells: dict[str, Any], paths: tuple[str, ...]) -> list[tuple[str, Any]]:
    """Return those of the paths that a row has, each with its value."""
    objects, found = {"": cells}, []
    for path in _paths_in(tuple(cells), paths):
        outer, _, key = path.rpartition(".")
        if outer not in objects and "." not in outer:
            objects[outer] = bare_cells(unpacked(cells[bare_key(outer)]))
        if bare_key(key) in objects.get(outer, ()):
            value = unpacked(objects[outer][bare_key(key)])
            objects[path] = bare_cells(value)
            found.append((path, nested(value) if isinstance(value, dict) else value))
    return found


def find_envelope(cells: dict[str, Any]) -> tuple[str, dict[str, Any]] | None:
    """Return the path and the body of a row's request. Raises a `RowError` for a damaged one."""
    found = _values_at(cells, REQUEST_PATHS)
    for path, value in found:
        body = bare_cells(value)
        key = prompt_key(body)
        is_unmistakable = key in ("messages", "contents") or "model" in body
        if key and (is_unmistakable or bare_key(path) not in SHARED_COLUMNS):
            return path, value
    for path, value in found:
        if bare_key(path) not in SHARED_COLUMNS and starts_like_object(value):
            raise RowError(f"the request in {path} is cut off, or is not JSON")
    return None


def is_bare_request(cells: dict[str, Any]) -> bool:
    """Tell a request from a data set's row, which may have a `model` and messages too."""
    key = prompt_key(cells)
    if key is None or (key in ("input", "prompt") and cells.keys() & _DATA_SET_COLUMNS):
        return False
    if key != "messages" and "prompt" in cells and not _is_only_prompt(cells):
        return False
    if key == "contents":
        items = unpacked(cells[key])
        has_parts = isinstance(items, list) and "parts" in bare_cells(items[0] if items else None)
        return has_parts or "model" in cells or not _SETTINGS.isdisjoint(cells)
    has_model = "model" in cells or "modelid" in cells
    has_settings = not _SETTINGS.isdisjoint(cells)
    if not (has_model or has_settings or cells.keys() & RESPONSE_COLUMNS):
        return False
    for _, value in _values_at(cells, RESPONSE_PATHS):
        if is_response(value) or are_output_items(value):
            return key == "messages" or has_model or has_settings
    has_only_request_keys = all(name in REQUEST_KEYS or name in _LOG_COLUMNS for name in cells)
    items = unpacked(cells[key])
    if not isinstance(items, list):
        is_in_log = has_settings or "statuscode" in cells or "instructions" in cells
        return has_model and is_in_log
    last_role = bare_cells(items[-1] if items else None).get("role")
    if last_role not in ("user", "tool", "function") and not (key == "input" and not last_role):
        return has_settings and has_only_request_keys
    return has_settings or "statuscode" in cells or (has_model and has_only_request_keys)


def _is_only_prompt(cells: dict[str, Any]) -> bool:
    """A data set's `prompt` may be messages, or have an input or tools. No request's does."""
    is_text = isinstance(unpacked(cells["prompt"]), str)
    return is_text and cells.keys().isdisjoint(("input", "inputs", "contents", "tools"))


def gateway_request(cells: dict[str, Any], path: str, body: dict[str, Any]) -> Request:
    """Read the request that is at this path, which is empty for a bare one, with its response."""
    check_succeeded(cells)
    request = read_request(body, is_whole_row=not path)
    envelope = cells.get("request") if path.startswith("request.") else None
    _check_endpoint(cells | bare_cells(unpacked(envelope)), request.columns[0])
    request.columns = [f"{path}.{request.columns[0]}".lstrip(".")]
    if "customid" in cells:
        request.api = "Anthropic Batch" if path == "params" else f"{request.api} Batch"
    add_response(request, cells)
    return request


def check_succeeded(cells: dict[str, Any]) -> None:
    if sign := failure(cells):
        raise RowError(f"the request failed: {sign}")


def _check_endpoint(cells: dict[str, Any], prompt_key: str) -> None:
    """Refuse a request that asks for no text, by the last step of its endpoint's path."""
    for key in ("url", "path", "endpoint", "route"):
        endpoint = as_text(cells.get(key))
        name = endpoint.partition("?")[0].rstrip("/").rpartition("/")[2]
        if prompt_key in ("input", "prompt"):  # as those for embeddings, speech and images have
            is_for_text = name in ("", "responses", "completions", "generate", "invoke")
        else:  # a gateway may call its endpoint for messages anything
            is_for_text = name not in _OTHER_ENDPOINTS
        if not is_for_text:
            raise RowError(f"it is not a chat request: {key} is {endpoint!r:.60}")


def add_response(request: Request, cells: dict[str, Any]) -> None:
    """Add the API's response, or else the innermost value that stands where one would."""
    found = _values_at(cells, RESPONSE_PATHS)
    responses = [(path, value) for path, value in found if is_response(value)]
    replies = [
        (path, value)
        for path, value in found
        if not _is_note(path, value) and not any(other.startswith(f"{path}.") for other, _ in found)
    ]
    for path, value in (responses or replies)[:1]:
        request.response = value
        request.columns.append(path)


def _is_note(path: str, value: Any) -> bool:
    """Tell what only says how a request went, such as {"status": 200} or `result`: "ok"."""
    if isinstance(value, dict):
        cells = bare_cells(value)
        return all(key in _NOTES or isinstance(cells[key], int | float) for key in cells)
    return not isinstance(value, list) and path in ("result", "res", "response.message")
