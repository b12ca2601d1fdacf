"""Reads the runs that LangSmith exports."""

from typing import Any

from specflow.data.logs.apis import read_request
from specflow.data.logs.form import Form, Object, Request
from specflow.data.logs.langchain import only_item
from specflow.data.readers.values import RowError, as_list, as_object


class Run(Form):
    label = "LangSmith's run"
    ignores_other_keys = True

    run_type: str
    inputs: Object
    extra: Object = {}

    @staticmethod
    def fits(cells: dict[str, Any]) -> bool:
        return cells.keys() >= {"runtype", "inputs"}

    def request(self) -> Request:
        if self.run_type != "llm":
            raise RowError(f"it is not a chat request: run_type is {self.run_type!r:.40}")
        parameters = as_object(self.extra.get("invocation_params") or {}, "invocation_params")
        parameters.pop("_type", None)
        body = {"model": parameters.pop("model_name", None)} | parameters | self.inputs
        if "messages" in body:
            body["messages"] = only_item(as_list(body["messages"], "messages"))
        request = read_request(body)
        request.api, request.columns = "LangSmith", ["inputs"]
        return request
