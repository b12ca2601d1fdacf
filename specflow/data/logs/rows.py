"""Says which log's form a row has, if any, and reads its request."""

from collections.abc import Iterable
from typing import Any

from specflow.data.columns import bare_cells, bare_key, bare_keys, cell_at, path_parts, unpacked
from specflow.data.logs import gateway, opentelemetry
from specflow.data.logs.apis import prompt_key
from specflow.data.logs.form import USE_A_FUNCTION, Request
from specflow.data.logs.langfuse import Observation
from specflow.data.logs.litellm import LiteLLMRow
from specflow.data.logs.record import Record
from specflow.data.values import RowError, as_text, first_filled, to_json_data

_PROMPT_COLUMNS = gateway.ENVELOPE_COLUMNS | bare_keys("contents attributes gen_ai custom_id")


def has_log_columns(columns: Iterable[str]) -> bool:
    """Tell whether a log could have its prompts in one of these columns."""
    return any(bare_key(column.partition(".")[0]) in _PROMPT_COLUMNS for column in columns)


def logged_request(row: dict[str, Any], has_own_prompt: bool) -> Request | None:
    """Return the request that a row logs, or None for a plain row.

    A column such as `question`, which is `has_own_prompt`, wins over a request kept beside it.
    """
    cells = bare_cells(row)
    if Record.fits(cells):
        return _with_columns(Record.read(cells).served_request(), cells)
    if cells.keys() & {"attributes", "genai"} and _is_span(row):
        return _with_columns(opentelemetry.span_request(row), cells)
    if cells.keys() >= {"runtype", "inputs"}:  # whose tools and settings lie elsewhere
        raise RowError(f"it is a run of LangSmith. {USE_A_FUNCTION}")
    for form in (LiteLLMRow, Observation):
        if form.fits(cells):
            gateway.check_succeeded(cells)
            request = form.read(cells).request()
            gateway.add_response(request, cells)
            return _with_columns(request, cells)
    envelope = None
    if not (has_own_prompt or "messages" in cells or gateway.ENVELOPE_COLUMNS.isdisjoint(cells)):
        envelope = gateway.find_envelope(cells)
    if envelope:
        return _with_columns(gateway.gateway_request(cells, *envelope), cells)
    if gateway.is_bare_request(cells):
        return _with_columns(gateway.gateway_request(cells, "", cells), cells)
    return None


def request_around(row: dict[str, Any], path: str) -> Request | None:
    """Return the request whose messages the user has named by their path, if they are in one."""
    if path.endswith(opentelemetry.MESSAGES) and _is_span(row):
        return logged_request(row, has_own_prompt=False)
    *outer_keys, key = path_parts(path)
    if not outer_keys:
        return logged_request(row, has_own_prompt=True) if key == "messages" else None
    outer_path = ".".join(outer_keys)
    body = unpacked(cell_at(row, outer_path))
    if body is None:  # a table has flattened it
        body = bare_cells(row).get(outer_path.replace("_", ""))
    is_declared = outer_path in map(str.lower, gateway.REQUEST_PATHS)
    inner = bare_cells(body)
    if prompt_key(inner) != key or not (is_declared or gateway.is_bare_request(inner)):
        return None
    cells = bare_cells(row)
    return _with_columns(gateway.gateway_request(cells, outer_path, body), cells)


def _is_span(row: dict[str, Any]) -> bool:
    return bool(opentelemetry.attributes(row).get(opentelemetry.MESSAGES))


def _with_columns(request: Request, cells: dict[str, Any]) -> Request:
    """Add the model and the time, which a log may keep beside the request or in the response."""
    response = bare_cells(request.response)
    model = first_filled(cells, "model", "modelid") or response.get("model")
    request.model = request.model or as_text(to_json_data(model)) or None
    request.time = first_filled(cells, *gateway.TIME_COLUMNS) or first_filled(
        response, "created", "createdat"
    )
    return request
