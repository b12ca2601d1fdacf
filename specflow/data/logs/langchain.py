"""Reads LangChain's messages, however they were serialised, and the results of its chat models."""

from typing import Any, Literal

from specflow.data.logs.form import Form, Items, Object, Response
from specflow.data.readers.columns import bare_keys
from specflow.data.readers.values import RowError, as_list, as_object, as_text

# By a message's `type`, or by its class without "Message" and "Chunk".
_TYPES = ("system", "human", "ai", "tool", "function", "chat")


class AdditionalKwargs(Form):
    label = "additional_kwargs"
    harmless = bare_keys("parsed openai_role")

    tool_calls: Items = []
    function_call: Object | None = None
    tool_call_id: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None


class LangChainMessage(Form):
    label = "a message"
    harmless = bare_keys(
        "id response_metadata usage_metadata example status artifact tool_call_chunks "
        "chunk_position"
    )

    type: str = ""
    role: str | None = None
    content: Any = None
    name: str | None = None
    tool_calls: Items = []
    tool_call_id: str | None = None
    additional_kwargs: AdditionalKwargs | None = None
    invalid_tool_calls: None = None

    def message(self) -> dict[str, Any]:
        """Return the same in OpenAI's form."""
        more = self.additional_kwargs or AdditionalKwargs()
        return {
            "role": self.role or _short_type(self.type),
            "content": self.content,
            "refusal": more.refusal,
            "name": self.name or more.name,
            "tool_calls": self.tool_calls or more.tool_calls or more.function_call,
            "tool_call_id": self.tool_call_id or more.tool_call_id,
            "reasoning_content": more.reasoning_content,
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


def only_item(batch: list[Any]) -> list[Any]:
    """Return the messages or generations of a call, which LangChain keeps as a batch of one."""
    if not batch or not isinstance(batch[0], list):
        return batch
    if len(batch) > 1:
        raise RowError("it is a batch of several requests")
    return as_list(batch[0], "messages")


class Generation(Form):
    label = "a generation"
    harmless = bare_keys("generation_info")

    type: Literal["Generation", "GenerationChunk", "ChatGeneration", "ChatGenerationChunk"] = (
        "Generation"
    )
    text: str | None = None
    message: Object | None = None


class LangChainResult(Response):
    generations: Items = []

    def reply(self) -> list[Any]:
        firsts = map(Generation.read, only_item(self.generations)[:1])
        return [first.message or {"role": "assistant", "content": first.text} for first in firsts]
