"""Reads OpenAI's Responses API. Its items are read with all other messages, in `messages.py`."""

from typing import Any

from specflow.data.logs.form import (
    Form,
    Items,
    Object,
    Request,
    Response,
    ServedRequest,
    checked_format,
)
from specflow.data.readers.columns import bare_keys, unpacked
from specflow.data.readers.values import RowError


class Reasoning(Form):
    label = "the request's reasoning"
    harmless = bare_keys("summary generate_summary")

    effort: str | None = None


class Text(Form):
    label = "the request's text"
    harmless = bare_keys("verbosity")

    format: Object | None = None


class ResponsesRequest(ServedRequest):
    harmless = ServedRequest.harmless | bare_keys(
        "background background_options include max_tool_calls truncation access_programs "
        "storage_routing image enable_response_messages"
    )

    input: Any
    instructions: str | None = None
    tools: Items = []
    text: Text | None = None
    reasoning: Reasoning | None = None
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
        effort = self.reasoning.effort if self.reasoning else None
        request = self.served("OpenAI Responses", items, effort)
        request.system = self.instructions
        request.tools = self.tools
        request.grammar = request.grammar or checked_format(self.text.format if self.text else None)
        request.previous_response_id = self.previous_response_id
        return request


class ResponsesResponse(Response):
    output: Items = []

    def reply(self) -> list[Any]:
        return self.output


def last_response(events: list[dict[str, Any]]) -> list[Any]:
    """Return the output of a stream, whose last event repeats the whole response."""
    for event in events:
        if event.get("type") in ("response.completed", "response.incomplete"):
            return ResponsesResponse.read(event.get("response")).reply()
    raise RowError("the response's stream is cut off")
