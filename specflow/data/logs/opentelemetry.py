"""Reads a span or an event with the attributes of OpenTelemetry's conventions for GenAI."""

from typing import Any

from specflow.data.logs.form import Form, Items, Request, Sampling
from specflow.data.readers.columns import bare_cells, unpacked
from specflow.data.readers.values import RowError, to_json_data

MESSAGES = "gen_ai.input.messages"


class Parameters(Sampling):
    """The attributes that start with `gen_ai.request`."""

    ignores_other_keys = True

    model: str | None = None
    reasoning_effort: None = None


class Span(Form):
    """The attributes that start with `gen_ai`, with underscores for their dots."""

    label = "the span"
    ignores_other_keys = True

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

    def under(prefix: str) -> dict[str, Any]:
        names = [name for name in found if name.startswith(prefix)]
        return {name.removeprefix(prefix).replace(".", "_"): found[name] for name in names}

    span, parameters = Span.read(under("gen_ai.")), Parameters.read(under("gen_ai.request."))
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
        model=parameters.model,
        sampling=parameters.sampling(),
        response=span.output_messages[:1] or None,
        columns=[MESSAGES],
    )
