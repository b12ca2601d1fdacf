"""Reads Gemini's generateContent, as its REST API and its Python SDK write it."""

from typing import Any, Literal

from specflow.data.columns import bare_cells, check_keys, starts_like_object, unpacked
from specflow.data.logs.form import (
    Form,
    Items,
    Object,
    Request,
    Sampling,
    check_finish,
    check_tool_choice,
)
from specflow.data.values import RowError, as_list, as_object, as_text


class Part(Form):
    label = "a part"
    harmless = "thought_signature video_metadata media_resolution"

    text: str | None = None
    thought: bool = False
    function_call: Object | None = None
    function_response: Object | None = None
    inline_data: Any = None
    file_data: Any = None

    def parts(self) -> list[dict[str, Any]]:
        """Return the same as parts that have a `type`, whose keys are checked as any part's are."""
        parts: list[dict[str, Any]] = []
        if self.text:
            parts.append({"type": "thinking" if self.thought else "text", "text": self.text})
        if self.function_call:
            parts.append(self.function_call | {"type": "tool_use"})
        if self.function_response:
            text = as_text(self.function_response.get("response") or None)
            parts.append(self.function_response | {"type": "tool_result", "response": text})
        for media in filter(None, (self.inline_data, self.file_data)):
            parts.append(bare_cells(media) | {"type": "file"})
        return parts


class Declaration(Form):
    label = "a tool"
    harmless = "behavior"

    name: str
    description: str | None = None
    parameters: Object | None = None
    parameters_json_schema: Object | None = None

    def function(self) -> dict[str, Any]:
        parameters = self.parameters_json_schema or _schema(self.parameters)
        return {"name": self.name, "description": self.description, "parameters": parameters}


class Tool(Form):
    label = "a tool"

    function_declarations: list[Declaration]


class GeminiRequest(Sampling):
    """The REST API has most settings in `generationConfig`, and the SDK all in `config`."""

    harmless = (
        "max_output_tokens stop_sequences candidate_count seed response_logprobs logprobs labels "
        "safety_settings http_options automatic_function_calling response_modalities "
        "media_resolution include_thoughts"
    )
    groups = "thinking_config tool_config tool_config_function_calling_config"
    wrappers = "generation_config config"

    model: str | None = None
    contents: Any
    system_instruction: Any = None
    tools: Items = []
    tool_config_function_calling_config_mode: str | None = None
    response_mime_type: Literal["text/plain", "application/json"] = "text/plain"
    response_schema: Object | None = None
    response_json_schema: Object | None = None
    thinking_config_thinking_budget: int | None = None
    thinking_config_thinking_level: str | None = None
    cached_content: None = None

    def request(self) -> Request:
        check_tool_choice(self.tool_config_function_calling_config_mode)
        messages = _messages(self.contents)
        if system := self.system_instruction:
            messages[:0] = [message | {"role": "system"} for message in _messages(system)]
        request = Request("Gemini", messages, model=self.model, sampling=self.sampling())
        tools = map(Tool.read, self.tools)
        request.tools = [one.function() for tool in tools for one in tool.function_declarations]
        request.grammar = self.response_json_schema or _schema(self.response_schema)
        if not request.grammar and self.response_mime_type == "application/json":
            request.grammar = {"type": "json_object"}
        effort, budget = self.thinking_config_thinking_level, self.thinking_config_thinking_budget
        if effort:
            request.template_options["reasoning_effort"] = effort.lower()
        if effort or budget is not None:
            request.template_options["enable_thinking"] = budget != 0
        return request


def _messages(value: Any) -> list[dict[str, Any]]:
    """Read contents, or the texts and parts of one. One without a role is the user's."""
    items = unpacked(value)
    if starts_like_object(items):
        raise RowError("the request's contents are cut off, or are not JSON")
    items = items if isinstance(items, list) else [items]
    if not all(isinstance(item, dict) and "parts" in item for item in items):
        items = [{"parts": items}]
    return [{"role": "user"} | as_object(item, "a content") for item in items]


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


def read_candidates(cells: dict[str, Any]) -> list[Any]:
    return join_candidates([cells])


def join_candidates(chunks: list[dict[str, Any]]) -> list[Any]:
    """Put the first candidate together, of a stream or of one response."""
    firsts = [one for chunk in chunks for one in as_list(chunk.get("candidates"), "candidates")[:1]]
    parts: list[dict[str, Any]] = []
    for candidate in map(bare_cells, firsts or [None]):
        if not candidate.keys() & {"content", "finishreason"}:
            raise RowError("the request failed: its response has no candidate")
        check_finish(candidate.get("finishreason"))
        content = as_object(candidate.get("content", {}), "the response's content")
        check_keys(content, {"role", "parts"}, "the response's content")
        for raw_part in as_list(content.get("parts"), "parts"):
            for part in Part.read(raw_part).parts():
                if parts and parts[-1]["type"] == part["type"] in ("text", "thinking"):
                    parts[-1]["text"] += part["text"]
                else:
                    parts.append(part)
    return [{"role": "assistant", "content": parts}]
