"""Reads OpenAI's Responses API. Its items are read with all other messages, in `messages.py`."""

from typing import Any

from specflow.data.columns import unpacked
from specflow.data.logs.form import Items, Object, Request, ServedRequest
from specflow.data.values import RowError, as_list, as_object


class ResponsesRequest(ServedRequest):
    harmless = (
        "background background_options include max_tool_calls truncation access_programs "
        "storage_routing image enable_response_messages summary generate_summary verbosity"
    )
    groups = "text reasoning"

    input: Any
    instructions: str | None = None
    tools: Items = []
    text_format: Object | None = None
    reasoning_effort: str | None = None
    previous_response_id: str | None = None
    # These stand for text that is kept on the server, and not in the log.
    conversation: None = None
    context_management: None = None
    prompt: None = None
    previous_input_messages: None = None

    def request(self) -> Request:
        items = unpacked(self.input)
        are_items = isinstance(items, list) and all(
            isinstance(item, dict) and item.keys() & {"role", "type"} for item in items
        )
        if not are_items:
            if not isinstance(self.input, str):
                raise RowError("it is not a chat request: its input is neither text nor messages")
            items = [{"role": "user", "content": self.input}]
        return self.served(
            "OpenAI Responses",
            items,
            self.reasoning_effort,
            system=self.instructions,
            tools=self.tools,
            grammar=self.text_format,
            previous_response_id=self.previous_response_id,
        )


def read_items(cells: dict[str, Any]) -> list[Any]:
    return as_list(cells.get("output"), "the response's output")


def last_response(events: list[dict[str, Any]]) -> list[Any]:
    """Return the output of a stream, whose last event repeats the whole response."""
    for event in events:
        if event.get("type") in ("response.completed", "response.incomplete"):
            return read_items(as_object(event.get("response"), "the response"))
    raise RowError("the response's stream is cut off")
