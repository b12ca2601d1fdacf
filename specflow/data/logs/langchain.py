"""Reads LangChain's messages, however they were serialised."""

from typing import Any

from specflow.data.logs.form import Form, Items
from specflow.data.values import as_object, as_text

# By a message's `type`, or by its class without "Message" and "Chunk".
_TYPES = ("system", "human", "ai", "tool", "function", "chat")


class LangChainMessage(Form):
    label = "a message"
    harmless = (
        "id response_metadata usage_metadata example status artifact tool_call_chunks "
        "chunk_position parsed openai_role"
    )
    groups = "additional_kwargs"

    type: str = ""
    role: str | None = None
    content: Any = None
    name: str | None = None
    tool_calls: Items = []
    tool_call_id: str | None = None
    invalid_tool_calls: None = None
    additional_kwargs_name: str | None = None
    additional_kwargs_tool_calls: Items = []
    additional_kwargs_function_call: Items = []
    additional_kwargs_tool_call_id: str | None = None
    additional_kwargs_reasoning_content: str | None = None
    additional_kwargs_refusal: str | None = None

    def message(self) -> dict[str, Any]:
        """Return the same in OpenAI's form."""
        raw_calls = self.additional_kwargs_tool_calls or self.additional_kwargs_function_call
        return {
            "role": self.role or _short_type(self.type),
            "content": self.content,
            "refusal": self.additional_kwargs_refusal,
            "name": self.name or self.additional_kwargs_name,
            "tool_calls": self.tool_calls or raw_calls,
            "tool_call_id": self.tool_call_id or self.additional_kwargs_tool_call_id,
            "reasoning_content": self.additional_kwargs_reasoning_content,
        }


def _short_type(name: Any) -> str:
    return as_text(name).lower().removesuffix("chunk").removesuffix("message")


def is_langchain_message(fields: dict[str, Any]) -> bool:
    has_type = _short_type(fields.get("type")) in _TYPES and "role" not in fields
    return has_type or "additional_kwargs" in fields or "lc" in fields


def langchain_message(fields: dict[str, Any]) -> dict[str, Any]:
    """Read what `model_dump`, `dumpd` or `messages_to_dict` made of a message."""
    inner = "kwargs" if "lc" in fields else "data"
    if inner in fields:
        path = fields.get("id")
        kind = path[-1] if isinstance(path, list) and path else fields.get("type")
        others = {key: fields[key] for key in fields.keys() - {"lc", "id", "type", inner}}
        fields = others | {"type": kind} | as_object(fields[inner], "a message")
    return LangChainMessage.read(fields).message()
