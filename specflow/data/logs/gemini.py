"""Reads Gemini's generateContent, as its REST API and its Python SDK write it."""

from typing import Any, Literal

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
from specflow.data.readers.columns import bare_cells, bare_keys, unpacked
from specflow.data.readers.values import RowError, as_object, as_text


class FunctionResponse(Form):
    label = "a function's response"

    id: str | None = None
    name: str | None = None
    response: Any = None


class Part(Form):
    label = "a part"
    harmless = bare_keys("thought_signature video_metadata media_resolution")

    text: str | None = None
    thought: bool = False
    function_call: Object | None = None
    function_response: FunctionResponse | None = None
    inline_data: Any = None
    file_data: Any = None

    def parts(self) -> list[dict[str, Any]]:
        """Return the same as parts that have a `type`."""
        parts: list[dict[str, Any]] = []
        if self.text:
            parts.append({"type": "thinking" if self.thought else "text", "text": self.text})
        if self.function_call:
            parts.append(self.function_call | {"type": "tool_use"})
        if result := self.function_response:
            ids = {"id": result.id, "name": result.name}
            parts.append({"type": "tool_result", "content": as_text(result.response), **ids})
        if self.inline_data or self.file_data:
            parts.append({"type": "file"})
        return parts


class Declaration(Form):
    label = "a tool"
    harmless = bare_keys("behavior")

    name: str
    description: str | None = None
    parameters: Object | None = None
    parameters_json_schema: Object | None = None


class Tool(Form):
    label = "a tool"

    function_declarations: list[Declaration]


class ThinkingConfig(Form):
    label = "the request's thinking_config"
    harmless = bare_keys("include_thoughts")

    thinking_budget: int | None = None
    thinking_level: str | None = None


class Config(Sampling):
    harmless = bare_keys(
        "max_output_tokens stop_sequences candidate_count seed response_logprobs logprobs labels "
        "safety_settings http_options automatic_function_calling response_modalities "
        "media_resolution"
    )

    system_instruction: Any = None
    tools: Items = []
    tool_config: Object = {}
    response_mime_type: Literal["text/plain", "application/json"] = "text/plain"
    response_schema: Object | None = None
    response_json_schema: Object | None = None
    thinking_config: ThinkingConfig | None = None
    cached_content: None = None


class GeminiRequest(Config):
    """The REST API has some of a `Config`'s keys beside the contents. The SDK has all inside it."""

    model: str | None = None
    contents: Any
    generation_config: Config | None = None
    config: Config | None = None

    def request(self) -> Request:
        config = self.generation_config or self.config or self
        calling = bare_cells(self.tool_config or config.tool_config).get("functioncallingconfig")
        check_tool_choice(bare_cells(calling).get("mode"))
        contents = unpacked(self.contents)
        if isinstance(self.contents, str) and not isinstance(contents, list):
            contents = self.contents
        messages = list(map(_content, contents if isinstance(contents, list) else [contents]))
        request = Request("Gemini", messages, model=self.model, sampling=config.sampling())
        if system := self.system_instruction or config.system_instruction:
            messages.insert(0, _content(system) | {"role": "system"})
        request.tools = [
            {
                "name": function.name,
                "description": function.description,
                "parameters": function.parameters_json_schema or _schema(function.parameters),
            }
            for tool in self.tools or config.tools
            for function in Tool.read(tool).function_declarations
        ]
        request.grammar = config.response_json_schema or _schema(config.response_schema)
        if not request.grammar and config.response_mime_type == "application/json":
            request.grammar = {"type": "json_object"}
        if thinking := config.thinking_config:
            if thinking.thinking_level:
                request.template_options["reasoning_effort"] = thinking.thinking_level.lower()
            if thinking.thinking_level or thinking.thinking_budget is not None:
                request.template_options["enable_thinking"] = thinking.thinking_budget != 0
        return request


def _content(value: Any) -> dict[str, Any]:
    """Return a content as a message. It is the user's unless it names a role."""
    content = unpacked(value)
    if isinstance(content, dict) and "parts" in content:
        return {"role": "user"} | as_object(content, "a content")
    return {"role": "user", "parts": value if isinstance(value, list) else [value]}


def _schema(value: Any) -> Any:
    """Write Gemini's types, such as "OBJECT", as JSON Schema does."""
    if isinstance(value, list):
        return list(map(_schema, value))
    if not isinstance(value, dict):
        return value
    return {
        key: child.lower() if key == "type" and isinstance(child, str) else _schema(child)
        for key, child in value.items()
        if child is not None  # the SDK writes every key that a schema could have
    }


class Content(Form):
    label = "the response's content"
    harmless = bare_keys("role")

    parts: Items = []


class Candidate(Response):
    content: Object = {}
    finish_reason: str | None = None


class GeminiResponse(Response):
    candidates: Items = []

    def reply(self) -> list[Any]:
        return join_candidates([{"candidates": self.candidates}])


def join_candidates(chunks: list[dict[str, Any]]) -> list[Any]:
    """Put the first candidate together, of a stream or of one response."""
    firsts = [first for chunk in chunks for first in GeminiResponse.read(chunk).candidates[:1]]
    if not firsts:
        raise RowError("the request failed: its response has no candidates")
    parts: list[dict[str, Any]] = []
    for candidate in map(Candidate.read, firsts):
        check_finish(candidate.finish_reason)
        if not (candidate.content or candidate.finish_reason):
            raise RowError("the response's first candidate has no content")
        for raw_part in Content.read(candidate.content).parts:
            for part in Part.read(raw_part).parts():
                if "text" in part and parts and parts[-1]["type"] == part["type"]:
                    parts[-1]["text"] += part["text"]
                else:
                    parts.append(part)
    return [{"role": "assistant", "content": parts}]
