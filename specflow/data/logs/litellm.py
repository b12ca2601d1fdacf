"""Reads LiteLLM's standard logging payload, and the rows of its table of spend logs."""

from typing import Any

from specflow.data.columns import bare_cells, unpacked
from specflow.data.logs.apis import prompt_key, read_request
from specflow.data.logs.form import Form, Object, Request
from specflow.data.values import RowError, as_list, as_object

# The key that a call's prompt had in the request. LiteLLM logs each under `messages`.
_CALL_TYPES = {
    "completion": "messages",
    "acompletion": "messages",
    "anthropic_messages": "messages",
    "text_completion": "prompt",
    "atext_completion": "prompt",
    "responses": "input",
    "aresponses": "input",
    "pass_through_endpoint": "body",
}
# What LiteLLM writes in place of text that it does not log.
REDACTIONS = ("redacted-by-litellm", "litellm_truncated", "default-message-value")


class LiteLLMRow(Form):
    label = "LiteLLM's row"
    ignores_other_keys = True

    call_type: str
    messages: Any = None
    model_parameters: Object = {}
    proxy_server_request: Object = {}

    @staticmethod
    def fits(cells: dict[str, Any]) -> bool:
        return "calltype" in cells and bool(cells.keys() & {"messages", "proxyserverrequest"})

    def request(self) -> Request:
        if self.call_type not in _CALL_TYPES:
            raise RowError(f"it is not a chat request: call_type is {self.call_type!r:.40}")
        key = _CALL_TYPES[self.call_type]
        body = bare_cells(self.proxy_server_request).get("body", self.proxy_server_request)
        if prompt_key(bare_cells(unpacked(body))):
            request = read_request(_without_own_keys(unpacked(body)))
        elif key == "body":  # the whole request is the text of one message
            message, *others = as_list(self.messages, "messages") or [None]
            if others:
                raise RowError("a request that LiteLLM passed through must be one message")
            content = as_object(message, "a message").get("content")
            request = read_request(as_object(content, "the request that LiteLLM passed through"))
        else:
            is_chat = isinstance(unpacked(self.messages), list) and key != "input"
            prompt = {"messages" if is_chat else key: self.messages}
            request = read_request(_without_own_keys(self.model_parameters) | prompt)
        request.api = "LiteLLM"
        return request


def _without_own_keys(body: dict[str, Any]) -> dict[str, Any]:
    """Drop what LiteLLM's proxy adds to a request for itself."""
    own = ("proxy_server_request", "secret_fields", "api_version", "api_base", "headers")
    return {
        key: cell for key, cell in body.items() if key not in own and not key.startswith("litellm_")
    }
