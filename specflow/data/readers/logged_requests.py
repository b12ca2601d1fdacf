"""Builds a `Chat` from one logged request and its response, whichever API they belong to."""

from typing import Any

from specflow.chat.messages import Chat
from specflow.data.readers.columns import filled_cells, unpacked
from specflow.data.readers.conversations import chat_from_fields
from specflow.data.readers.envelopes import Found, check_endpoint, check_succeeded, prompt_key
from specflow.data.readers.formatted_prompts import prompt_messages
from specflow.data.readers.messages import is_message
from specflow.data.readers.responses import reply_messages
from specflow.data.readers.scratch import ScratchTable
from specflow.data.readers.values import RowError, as_list, as_text, first_filled, to_json_data

# What LiteLLM writes in place of text that it does not log.
_REDACTIONS = ("redacted-by-litellm", "litellm_truncated")


class LoggedRequests:
    """Reads the requests of one source in order, since one may continue an earlier response."""

    def __init__(self) -> None:
        self._items_by_response_id = ScratchTable()

    def close(self) -> None:
        self._items_by_response_id.close()

    def chat(
        self,
        cells: dict[str, Any],
        request: Found,
        response: Found | None,
        mapped_fields: dict[str, Any],
        origin: str,
    ) -> Chat:
        """Build the chat of a row's request and response, or raise a `RowError`."""
        check_succeeded(cells)
        check_endpoint(request)
        # LiteLLM keeps a request's tools and options apart from its messages.
        body = filled_cells(unpacked(cells.get("model_parameters"))) | request.value
        key = prompt_key(body) or "messages"
        items = self._earlier_items(body) + _request_items(key, to_json_data(body.get(key)))
        if response:
            items += reply_messages(to_json_data(response.value))

        fields = {
            "messages": items,
            "system": _system_prompt(body),
            "tools": first_filled(body, "tools", "functions"),
            "grammar": _grammar(body),
            "category": cells.get("category"),
        }
        chat = chat_from_fields(to_json_data(fields | mapped_fields), origin, is_logged=True)
        if any(mark in message["content"] for message in chat.messages for mark in _REDACTIONS):
            raise RowError("the log has redacted or shortened its text")
        if response:
            _join_prefill(chat)
            if key == "input" and isinstance(response.value, dict):
                self._items_by_response_id.add(as_text(response.value.get("id")), items)

        columns = [f"{request.path}.{key}".lstrip("."), *([response.path] if response else [])]
        chat.form = f"{_api_name(cells, body, response)} requests ({', '.join(columns)})"
        return chat

    def _earlier_items(self, body: dict[str, Any]) -> list[Any]:
        """Return the turns that the Responses API keeps on the server for this request."""
        if "conversation" in body and "input" in body:
            raise RowError("its earlier turns are in a stored conversation, and not in the log")
        if "previous_response_id" not in body:
            return []
        for items in self._items_by_response_id.get(as_text(body["previous_response_id"]), 1):
            return list(items)
        raise RowError("its previous_response_id is that of no earlier response in the log")


def _request_items(key: str, value: Any) -> list[Any]:
    if key == "prompt":
        if isinstance(value, list) and len(value) == 1:
            (value,) = value
        if not isinstance(value, str):
            raise RowError(f"a request's prompt must be one text, not {value!r:.40}")
        return prompt_messages(value)
    items = unpacked(value)
    is_conversation = isinstance(items, list) and any(
        is_message(item) or (isinstance(item, dict) and "call_id" in item) for item in items
    )
    if key == "input" and isinstance(value, str) and not is_conversation:
        return [{"role": "user", "content": value}]
    return list(as_list(items, key))


def _system_prompt(body: dict[str, Any]) -> Any:
    system = first_filled(body, "system", "instructions", "system_prompt")
    parts = unpacked(system)  # a table keeps Anthropic's list of parts as text
    return parts if isinstance(parts, list) else system


def _grammar(body: dict[str, Any]) -> Any:
    """Find the reply's format where OpenAI's two APIs, Anthropic and vLLM have it."""
    for key in ("text", "output_config"):
        if text_format := filled_cells(unpacked(body.get(key))).get("format"):
            return text_format
    structured = filled_cells(unpacked(body.get("structured_outputs")))
    keys = ("response_format", "output_format", "json_schema", "grammar", "guided_json")
    return first_filled(body, *keys, "guided_grammar") or first_filled(
        structured, "json", "grammar"
    )


def _join_prefill(chat: Chat) -> None:
    """Make one message of a reply that the request has begun and the response continues."""
    while [message["role"] for message in chat.messages[-2:]] == ["assistant"] * 2:
        rest, start = chat.messages.pop(), chat.messages.pop()
        joined = start | rest | {"content": start["content"] + rest["content"]}
        if calls := start.get("tool_calls", []) + rest.get("tool_calls", []):
            joined["tool_calls"] = calls
        chat.messages.append(joined)


def _api_name(cells: dict[str, Any], body: dict[str, Any], response: Found | None) -> str:
    if "call_type" in cells:
        return "LiteLLM"
    has_stop_reason = (
        response and isinstance(response.value, dict) and "stop_reason" in response.value
    )
    if has_stop_reason or "system" in body or "params" in cells:
        api = "Anthropic"
    else:
        api = "OpenAI Responses" if prompt_key(body) == "input" else "OpenAI"
    return f"{api} Batch" if "custom_id" in cells else api
