"""Reads the records of specflow's own vLLM plug-in, which server/recorder.py writes."""

from typing import Any, Literal

from pydantic import NonNegativeInt

from specflow.data.logs.form import Form, Object, Request
from specflow.data.logs.openai_chat import ChatRequest


class Record(Form):
    label = "specflow's record"
    harmless = "timestamp accepted steps"

    specflow_record: Literal[1]  # the version of this form
    request: Object
    prompt_key: str
    reply_tokens: list[NonNegativeInt] = []

    @staticmethod
    def fits(cells: dict[str, Any]) -> bool:
        return "specflowrecord" in cells

    def served_request(self) -> Request:
        request = ChatRequest.read(self.request).request()
        request.api, request.columns = "recorded", ["request.messages", "reply_tokens"]
        request.recorded = {"prompt_key": self.prompt_key, "tokens": self.reply_tokens}
        return request
