"""Reads Bedrock's Converse API, and the responses of Llama through its InvokeModel."""

from typing import Any

from pydantic import Field

from specflow.data.columns import bare_cells
from specflow.data.logs.anthropic import ThinkingType
from specflow.data.logs.form import (
    Form,
    Items,
    Object,
    Request,
    Sampling,
    check_finish,
    check_tool_choice,
    template_options,
)
from specflow.data.values import as_list, as_object, as_text


class Block(Form):
    label = "a part"
    harmless = "cache_point redacted_content"
    groups = "reasoning_content"

    text: str | None = None
    json_: Any = None
    tool_use: Object = {}
    tool_result: Object = {}
    reasoning_content_reasoning_text: Object = {}
    image: Any = None
    video: Any = None
    audio: Any = None
    document: Any = None

    def parts(self) -> list[dict[str, Any]]:
        """Return the same as parts that have a `type`, whose keys are checked as any part's are."""
        texts = filter(None, (self.text, as_text(self.json_)))
        parts: list[dict[str, Any]] = [{"type": "text", "text": text} for text in texts]
        if self.reasoning_content_reasoning_text:
            parts.append(self.reasoning_content_reasoning_text | {"type": "thinking"})
        for kind, value in (("tool_use", self.tool_use), ("tool_result", self.tool_result)):
            if part := bare_cells(value):
                part["id"] = part.pop("tooluseid", None)
                blocks = map(Block.read, as_list(part.get("content"), "a tool's result"))
                content = [inner for block in blocks for inner in block.parts()]
                parts.append(part | {"type": kind, "content": content})
        if self.image:
            parts.append({"type": "image", "image": self.image})
        if self.video or self.audio or self.document:
            parts.append({"type": "file"})
        return parts


class Tool(Form):
    label = "a tool"
    harmless = "cache_point"
    groups = "input_schema"
    wrappers = "tool_spec"

    name: str | None = None
    description: str | None = None
    input_schema_json: Object | None = Field(None, serialization_alias="parameters")
    strict: bool | None = None


class ConverseRequest(Sampling):
    harmless = (
        "request_metadata performance_config service_tier additional_model_response_field_paths "
        "guardrail_config max_tokens stop_sequences anthropic_beta budget_tokens display"
    )
    groups = "tool_config thinking"
    wrappers = "inference_config additional_model_request_fields"

    model_id: str | None = None
    messages: Items
    system: Items = []
    tool_config_tools: list[Tool] = []
    tool_config_tool_choice: Object = {}  # such as {"auto": {}}
    thinking_type: ThinkingType | None = None
    output_config: None = None
    prompt_variables: None = None

    def request(self) -> Request:
        for kind in as_object(self.tool_config_tool_choice, "toolChoice"):
            check_tool_choice(kind)
        specs = [tool for tool in self.tool_config_tools if tool.model_fields_set]
        tools = [tool.model_dump(by_alias=True) for tool in specs]
        request = Request("Bedrock", self.messages, self.system, tools, model=self.model_id)
        request.sampling, request.allows_prefill = self.sampling(), True
        if self.thinking_type == "disabled":
            request.template_options = template_options({}, "none")
        return request


def read_output(cells: dict[str, Any]) -> list[Any]:
    check_finish(cells["stopreason"])
    if "output" not in cells:
        return [{"role": "assistant", "content": as_text(cells["generation"])}]
    message = as_object(cells["output"], "the output").get("message")
    return [{"role": "assistant"} | as_object(message, "the output's message")]
