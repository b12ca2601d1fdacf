"""Brings a row's tools, calls and grammar to one form, and ties each result to its call."""

from typing import Any

from specflow.base.files import digest
from specflow.chat.messages import Message
from specflow.data.columns import bare_key, bare_keys, check_keys
from specflow.data.values import RowError, as_list, as_object, as_text, first_filled, parse_if_text

_ID_LENGTH = 9  # Mistral's template takes no other length
_MAX_CALLS_PER_TURN = 1000  # pairing by name takes time quadratic in this
_MAY_BE_NULL = ("const", "default")  # the JSON schema keywords for which null is a real value
_FUNCTION_KEYS = ("name", "description", "parameters", "strict", "defer_loading")
_DROPPED_KEYS = bare_keys("type cache_control input_examples eager_input_streaming allowed_callers")
_CALL_KEYS = bare_keys(
    "id call_id type function index status caller name arguments parameters args input "
    "parsed_arguments cache_control thought_signature extra_content provider_specific_fields"
)


def read_tools(value: Any, is_logged: bool = False) -> list[dict[str, Any]] | None:
    return [_read_tool(tool, is_logged) for tool in as_list(value, "tools")] or None


def _read_tool(value: Any, is_logged: bool) -> dict[str, Any]:
    tool = as_object(value, "a tool")
    function = as_object(tool.get("function", tool), "a tool")
    if "input_schema" in function:  # Anthropic's name for it
        function["parameters"] = function.pop("input_schema")
    if tool.get("type", "function") != "function" and "parameters" not in function:
        raise RowError(f"it uses the built-in tool {tool['type']!r:.40}")
    if not isinstance(function.get("name"), str):
        raise RowError("a tool has no name")
    if "parameters" in function:
        function["parameters"] = parse_if_text(function["parameters"], "a tool's parameters")
    function = {key: cell for key, cell in function.items() if bare_key(key) not in _DROPPED_KEYS}
    if "function" in tool:
        check_keys(tool, _DROPPED_KEYS | {"function", "id"}, "a tool")
    if not is_logged:
        return {"type": "function", "function": _without_null_padding(function)}

    # vLLM gives the template these keys in this order, with None for the two that may be missing.
    check_keys(function, set(map(bare_key, _FUNCTION_KEYS)), "a tool")
    deferral = {key: tool[key] for key in ["defer_loading"] if "function" in tool and key in tool}
    function = {"description": None, "parameters": None} | deferral | function
    function = {key: function[key] for key in _FUNCTION_KEYS if key in function}
    return {"type": "function", "function": function} | deferral


def read_row_grammar(value: Any) -> str | None:
    """Return GBNF, a JSON schema or OpenAI's `response_format` as text, or None for free text."""
    is_gbnf = isinstance(value, str) and not value.lstrip().startswith("{")
    if is_gbnf:
        return value.strip()
    schema = _without_null_padding(parse_if_text(value, "the grammar"))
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
        schema = first_filled(wrapper, *keys) if isinstance(wrapper, dict) else None
        if not isinstance(schema, dict):
            raise RowError("response_format has no json_schema.schema")
    return as_text(schema)


def _without_null_padding(schema: Any) -> Any:
    """Drop the nulls that a table adds to a JSON schema for the keys of other rows' schemas."""
    if isinstance(schema, list):
        return [_without_null_padding(child) for child in schema]
    if isinstance(schema, dict):
        return {
            key: _without_null_padding(child)
            for key, child in schema.items()
            if child is not None or key in _MAY_BE_NULL
        }
    return schema


def read_calls(value: Any) -> list[dict[str, Any]]:
    return [_read_call(call) for call in as_list(value, "tool calls")]


def _read_call(value: Any) -> dict[str, Any]:
    call = as_object(value, "a tool call")
    function = as_object(call.get("function", call), "a tool call")
    check_keys(call | function, _CALL_KEYS, "a tool call")
    name = first_filled(function, "name")
    if not isinstance(name, str):
        raise RowError("a tool call has no name")
    label = f"the arguments of {name!r:.40}"
    arguments = first_filled(function, "arguments", "parameters", "args", "input")
    # Twice, because exporters often encode arguments that were a JSON string already.
    arguments = parse_if_text(parse_if_text(arguments, label), label)
    if not isinstance(arguments, dict | None):
        raise RowError(f"{label} must be an object, not {arguments!r:.40}")
    return {
        "id": as_text(first_filled(call, "call_id", "id")),
        "type": "function",
        "function": {"name": name, "arguments": arguments or {}},
    }


def drop_padded_arguments(fields: dict[str, Any]) -> None:
    """Drop from a row the null arguments that a table adds for those of other rows' calls.

    Arguments that are a JSON string are exact. So is a null that the tool's schema allows.
    """
    functions = [
        function
        for name in ("messages", "turns", "history", "prompt", "response")
        for message in _objects(fields.get(name))
        for call in _objects([message.get("function_call"), *_objects(message.get("tool_calls"))])
        for function in _objects([call, call.get("function")])
        if isinstance(function.get("arguments"), dict)
    ]
    if not functions:
        return
    tools = [tool["function"] for tool in read_tools(fields.get("tools")) or []]
    schemas = {tool["name"]: tool.get("parameters") for tool in tools}
    for function in functions:
        schema = schemas.get(str(function.get("name")))
        function["arguments"] = _without_nulls(function["arguments"], schema)


def _objects(values: Any) -> list[dict[str, Any]]:
    return [item for item in values if isinstance(item, dict)] if isinstance(values, list) else []


def _without_nulls(value: Any, schema: Any) -> Any:
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(value, list):
        return [_without_nulls(item, schema.get("items")) for item in value]
    if not isinstance(value, dict):
        return value
    properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    return {
        key: _without_nulls(child, properties.get(key))
        for key, child in value.items()
        if child is not None or _allows_null(properties.get(key))
    }


def _allows_null(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    options = _objects(schema.get("anyOf")) + _objects(schema.get("oneOf"))
    is_nullable = schema.get("nullable") is True or "null" in as_text(schema.get("type"))
    return is_nullable or any(map(_allows_null, options))


def pair_results(messages: list[Message]) -> None:
    """Give every call an id, and every result the id and name of the call that it answers."""
    unanswered: dict[str, str] = {}  # the latest turn's calls: id -> function name
    has_generated_ids = False
    for position, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            if len(calls) > _MAX_CALLS_PER_TURN:
                raise RowError(f"a turn has more than {_MAX_CALLS_PER_TURN} tool calls")
            has_generated_ids = not all(call["id"] for call in calls)
            for index, call in enumerate(calls):
                if not call["id"]:
                    call["id"] = digest([position, index, call["function"]])[:_ID_LENGTH]
            unanswered = {call["id"]: call["function"]["name"] for call in calls}
        elif message["role"] == "tool" and unanswered:
            call_id = message.get("tool_call_id")
            if call_id is None or (has_generated_ids and call_id not in unanswered):
                named = (id_ for id_, name in unanswered.items() if name == message.get("name"))
                call_id = next(named, next(iter(unanswered)))
            if call_id in unanswered:
                message["tool_call_id"] = call_id
                message.setdefault("name", unanswered.pop(call_id))
