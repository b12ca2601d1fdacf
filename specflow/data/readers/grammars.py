"""Reads the grammar that a row carries: GBNF, a JSON schema, or OpenAI's `response_format`."""

from typing import Any

from specflow.data.values import (
    RowError,
    as_text,
    first_filled,
    parse_if_text,
    without_null_padding,
)


def read_row_grammar(value: Any) -> str | None:
    """Return the grammar as text, or None if the row's reply is unconstrained."""
    is_gbnf = isinstance(value, str) and not value.lstrip().startswith("{")
    if is_gbnf:
        return value.strip()
    schema = without_null_padding(parse_if_text(value, "the grammar"))
    if schema is None:
        return None
    if not isinstance(schema, dict):
        raise RowError(f"a grammar must be GBNF or a JSON schema, not {value!r:.40}")

    # These three types belong to `response_format`. Any other is a JSON schema's.
    if schema.get("type") == "text":
        return None
    if schema.get("type") == "json_object":
        schema = {"type": "object"}
    elif schema.get("type") == "json_schema":
        wrapper = schema.get("json_schema", schema)
        # vLLM's log has it under the names of vLLM's own fields.
        keys = ("schema", "json_schema", "schema_")
        wrapper = wrapper if isinstance(wrapper, dict) else {}
        schema = first_filled(wrapper, *keys)
        if not isinstance(schema, dict):
            raise RowError("response_format has no json_schema.schema")
    return as_text(schema)
