"""Reads a span or an event with the attributes of OpenTelemetry's conventions for GenAI."""

from typing import Any

from specflow.data.columns import bare_cells, unpacked
from specflow.data.logs.form import Items, Request, Sampling
from specflow.data.values import RowError, to_json_data

MESSAGES = "gen_ai.input.messages"


class Span(Sampling):
    """The attributes after `gen_ai.` or `gen_ai.request.`, with underscores for their dots."""

    label = "the span"
    ignores_other_keys = True

    model: str | None = None
    reasoning_effort: None = None
    operation_name: str = "chat"
    input_messages: Items
    output_messages: Items = []
    system_instructions: Any = None
    tool_definitions: Items = []


def attributes(row: dict[str, Any]) -> dict[str, Any]:
    """Return a span's attributes, be they an object, OTLP's list or a table's own columns."""
    inner = unpacked(row.get("attributes"))
    if isinstance(inner, list):  # of {"key": ..., "value": {"stringValue": ...}}
        pairs = [bare_cells(pair) for pair in inner]
        values = [next(iter(bare_cells(pair.get("value")).values()), None) for pair in pairs]
        return {str(pair.get("key")): value for pair, value in zip(pairs, values, strict=True)}
    if isinstance(inner, dict):
        return inner
    return {name.removeprefix("attributes."): cell for name, cell in row.items()}


def span_request(row: dict[str, Any]) -> Request:
    found = to_json_data(attributes(row))
    cells = {
        name.removeprefix("gen_ai.").removeprefix("request.").replace(".", "_"): value
        for name, value in found.items()
        if name.startswith("gen_ai.")
    }
    span = Span.read(cells)
    if span.operation_name not in ("chat", "text_completion", "generate_content"):
        raise RowError(f"it is not a chat request: its operation is {span.operation_name!r:.40}")
    status = bare_cells(unpacked(row.get("status")))
    code = status.get("statuscode", status.get("code", row.get("status")))
    if found.get("error.type") or code in ("ERROR", "STATUS_CODE_ERROR", 2):
        raise RowError("the request failed: its span has an error")
    parts = unpacked(span.system_instructions)
    return Request(
        "OpenTelemetry",
        span.input_messages,
        system=parts if isinstance(parts, list) else span.system_instructions,
        tools=span.tool_definitions,
        model=span.model,
        sampling=span.sampling(),
        response=span.output_messages[:1] or None,
        columns=[MESSAGES],
    )
