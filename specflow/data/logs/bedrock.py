"""Reads Bedrock's Converse API, and the responses of Llama through its InvokeModel."""

from typing import Any

from specflow.data.logs.anthropic import Thinking
from specflow.data.logs.form import (
    Form,
    Items,
    Object,
    Request,
    Response,
    Sampling,
    check_finish,
    check_tool_choice,
)
from specflow.data.readers.columns import bare_keys
from specflow.data.readers.values import as_text


class ToolUse(Form):
    label = "a tool call"
    harmless = bare_keys("type")

    tool_use_id: str | None = None
    name: str
    input: Any = None


class ToolResult(Form):
    label = "a tool's result"
    harmless = bare_keys("status type")

    tool_use_id: str | None = None
    content: Items = []


class ReasoningText(Form):
    label = "the reasoning"
    harmless = bare_keys("signature")

    text: str = ""


class ReasoningContent(Form):
    label = "the reasoning"
    harmless = bare_keys("redacted_content")

    reasoning_text: ReasoningText | None = None


class Block(Form):
    label = "a part"
    harmless = bare_keys("cache_point")

    text: str | None = None
    json_: Any = None
    tool_use: ToolUse | None = None
    tool_result: ToolResult | None = None
    reasoning_content: ReasoningContent | None = None
    image: Any = None
    video: Any = None
    audio: Any = None
    document: Any = None

    def parts(self) -> list[dict[str, Any]]:
        """Return the same as parts that have a `type`."""
        texts = filter(None, (self.text, as_text(self.json_)))
        parts: list[dict[str, Any]] = [{"type": "text", "text": text} for text in texts]
        if self.reasoning_content and self.reasoning_content.reasoning_text:
            parts.append({"type": "thinking", "text": self.reasoning_content.reasoning_text.text})
        if call := self.tool_use:
            arguments = {"name": call.name, "input": call.input}
            parts.append({"type": "tool_use", "id": call.tool_use_id, **arguments})
        if result := self.tool_result:
            content = [part for block in result.content for part in Block.read(block).parts()]
            parts.append({"type": "tool_result", "id": result.tool_use_id, "content": content})
        if self.image or self.video or self.audio or self.document:
            parts.append({"type": "file"})
        return parts


class InputSchema(Form):
    label = "a tool's inputSchema"

    json_: Object | None = None


class ToolSpec(Form):
    label = "a tool"

    name: str
    description: str | None = None
    input_schema: InputSchema | None = None
    strict: bool | None = None


class Tool(Form):
    label = "a tool"
    harmless = bare_keys("cache_point")

    tool_spec: ToolSpec | None = None


class ToolConfig(Form):
    tools: list[Tool] = []
    tool_choice: Object = {}  # such as {"auto": {}}


class ModelFields(Sampling):
    harmless = bare_keys("max_tokens stop_sequences anthropic_beta")

    thinking: Thinking | None = None


class ConverseRequest(Form):
    harmless = bare_keys(
        "request_metadata performance_config service_tier additional_model_response_field_paths "
        "guardrail_config"
    )

    model_id: str | None = None
    messages: Items
    system: Items = []
    tool_config: ToolConfig | None = None
    inference_config: ModelFields | None = None
    additional_model_request_fields: ModelFields | None = None
    output_config: None = None
    prompt_variables: None = None

    def request(self) -> Request:
        request = Request("Bedrock", self.messages, self.system, model=self.model_id)
        request.allows_prefill = True
        config = self.tool_config or ToolConfig()
        for kind, options in config.tool_choice.items():
            check_tool_choice(None if options is None else kind)
        request.tools = [
            spec.model_dump(exclude={"input_schema"})
            | {"parameters": spec.input_schema.json_ if spec.input_schema else None}
            for spec in filter(None, (tool.tool_spec for tool in config.tools))
        ]
        for fields in filter(None, (self.inference_config, self.additional_model_request_fields)):
            request.sampling |= fields.sampling()
            if fields.thinking and fields.thinking.type == "disabled":
                request.template_options = {"reasoning_effort": "none", "enable_thinking": False}
        return request


class Output(Response):
    message: Object


class BedrockResponse(Response):
    output: Output | None = None
    generation: str | None = None
    stop_reason: str | None = None

    def reply(self) -> list[Any]:
        check_finish(self.stop_reason)
        message = self.output.message if self.output else {"content": self.generation}
        return [{"role": "assistant"} | message]
