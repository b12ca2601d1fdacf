"""Reads the observations that Langfuse exports."""

from typing import Any

from specflow.data.columns import starts_like_object, unpacked
from specflow.data.logs.apis import read_request
from specflow.data.logs.form import Form, Object, Request
from specflow.data.values import RowError


class Observation(Form):
    label = "Langfuse's observation"
    ignores_other_keys = True

    type: str
    trace_id: str
    level: str | None = None
    input: Any
    model_parameters: Object = {}

    @staticmethod
    def fits(cells: dict[str, Any]) -> bool:
        kind = cells.get("type")
        return cells.keys() >= {"traceid", "input"} and isinstance(kind, str) and kind.isupper()

    def request(self) -> Request:
        if self.type != "GENERATION":
            raise RowError(f"it is not a chat request: type is {self.type!r:.40}")
        if self.level == "ERROR":
            raise RowError("the request failed: level is ERROR")
        body = unpacked(self.input)
        if starts_like_object(body):
            raise RowError("the request in input is cut off, or is not JSON")
        if not isinstance(body, dict):
            messages = body if isinstance(body, list) else [{"role": "user", "content": body}]
            body = {"messages": messages}
        request = read_request(self.model_parameters | body)
        request.api, request.columns = "Langfuse", ["input"]
        return request
