"""Tool definitions, tool calls, and the ids that tie a result to its call."""

from typing import Any

from specflow.base.files import digest
from specflow.data.chat import Message
from specflow.data.readers.values import RowError, as_text, first, items, record, structured

_ID_LENGTH = 9  # Mistral's template takes no other
_MAX_CALLS = 1000  # in one turn; pairing by name is quadratic in them
_MAY_BE_NULL = ("default", "const")


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    return [_tool(tool) for tool in items(value, "tools")] or None


def _tool(value: Any) -> dict[str, Any]:
    outer = record(value, "a tool")
    function = record(outer.get("function", outer), "a tool")
    if not isinstance(function.get("name"), str):
        raise RowError("a tool has no name")
    function.pop("type", None)
    if "input_schema" in function:
        function["parameters"] = function.pop("input_schema")
    if "parameters" in function:
        function["parameters"] = structured(function["parameters"], "a tool's parameters")
    return {"type": "function", "function": _without_padding(function)}


def _without_padding(value: Any) -> Any:
    """A schema that has passed through a table has a null for every other schema's keys."""
    if isinstance(value, list):
        return [_without_padding(part) for part in value]
    if isinstance(value, dict):
        kept = (key for key in value if value[key] is not None or key in _MAY_BE_NULL)
        return {key: _without_padding(value[key]) for key in kept}
    return value


def read_calls(value: Any) -> list[dict[str, Any]]:
    return [_call(call) for call in items(value, "tool calls")]


def _call(value: Any) -> dict[str, Any]:
    outer = record(value, "a tool call")
    function = record(outer.get("function", outer), "a tool call")
    name = first(function, "name")
    if not isinstance(name, str):
        raise RowError("a tool call has no name")
    what = f"the arguments of {name!r:.40}"
    arguments = first(function, "arguments", "parameters", "args", "input")
    # Twice, because exporters often encode arguments that were a JSON string already.
    arguments = structured(structured(arguments, what), what)
    if not isinstance(arguments, dict | None):
        raise RowError(f"{what} must be an object, not {arguments!r:.40}")
    return {
        "id": as_text(first(outer, "id", "call_id")),
        "type": "function",
        "function": {"name": name, "arguments": arguments or {}},
    }


def pair_results(messages: list[Message]) -> None:
    """Give every call an id, and every result the id and name of the call that it answers."""
    waiting: dict[str, str] = {}  # id -> name, of the latest turn's unanswered calls
    made_up = False
    for position, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            if len(calls) > _MAX_CALLS:
                raise RowError(f"a turn has more than {_MAX_CALLS} tool calls")
            made_up = not all(call["id"] for call in calls)
            for index, call in enumerate(calls):
                call["id"] = call["id"] or digest([position, index, call["function"]])[:_ID_LENGTH]
            waiting = {call["id"]: call["function"]["name"] for call in calls}
        elif message["role"] == "tool" and waiting:
            answered = message.get("tool_call_id")
            if answered is None or (made_up and answered not in waiting):
                name = message.get("name")
                namesakes = (key for key in waiting if name in (None, waiting[key]))
                answered = next(namesakes, next(iter(waiting)))
            if answered in waiting:
                message["tool_call_id"] = answered
                message.setdefault("name", waiting.pop(answered))
