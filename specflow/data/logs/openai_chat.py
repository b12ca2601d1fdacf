"""Reads OpenAI's Chat Completions API, and the chunks of its streams."""

from typing import Any, Literal

from specflow.data.logs.form import Form, Items, Object, Request, ServedRequest, check_finish
from specflow.data.values import RowError, as_list, as_object, as_text


class ChatRequest(ServedRequest):
    harmless = "verbosity"

    messages: Items
    tools: Items = []
    functions: Items = []
    system_prompt: str | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: Literal[True] = True
    continue_final_message: Literal[False] = False
    add_special_tokens: Literal[False] = False
    chat_template: None = None
    documents: None = None
    web_search_options: None = None
    audio: None = None
    # Other servers' ways to set thinking and sampling, which vLLM does not take.
    enable_thinking: None = None
    reasoning: None = None
    think: None = None
    options: None = None

    def request(self) -> Request:
        more = {"system": self.system_prompt, "tools": self.tools or self.functions}
        return self.served("OpenAI", self.messages, self.reasoning_effort, **more)


class Choice(Form):
    label = "a choice"
    ignores_other_keys = True

    index: int = 0
    message: Object | None = None
    delta: Object | None = None
    text: str | None = None  # of the Completions API
    finish_reason: str | None = None


def read_choices(cells: dict[str, Any]) -> list[Any]:
    choices = as_list(cells.get("choices"), "choices")
    if not choices:
        raise RowError("the request failed: its response has no choices")
    choice = Choice.read(choices[0])
    check_finish(choice.finish_reason)
    if choice.message is None and choice.delta is not None:
        raise RowError("the response is only one chunk of a stream")
    if not (choice.message or choice.text or choice.finish_reason):
        raise RowError("the response's first choice has no message")
    return [{"role": "assistant"} | (choice.message or {"content": choice.text})]


def join_chunks(chunks: list[dict[str, Any]]) -> list[Any]:
    """Put the first choice of a stream together."""
    message: dict[str, Any] = {}
    calls: dict[str, dict[str, Any]] = {}
    finishes = []  # of the chunks that have a place for one
    for chunk in chunks:
        for raw_choice in as_list(chunk.get("choices"), "choices"):
            choice = Choice.read(raw_choice)
            if choice.index:
                continue
            check_finish(choice.finish_reason)
            if "finish_reason" in raw_choice:
                finishes.append(choice.finish_reason)
            delta = as_object(choice.delta or choice.message or {"content": choice.text}, "a delta")
            pieces = as_list(delta.pop("tool_calls", None), "tool calls")
            for piece in pieces + as_list(delta.pop("function_call", None), "a tool call"):
                piece = as_object(piece, "a tool call")
                call = calls.setdefault(as_text(piece.pop("index", piece.get("id"))), {})
                function = as_object(piece.pop("function", {}), "a tool call")
                for key, value in (piece | function).items():
                    is_piece = key == "arguments"
                    call[key] = (
                        call.get(key, "") + as_text(value) if is_piece else (call.get(key) or value)
                    )
            for key, value in delta.items():
                is_piece = isinstance(value, str) and isinstance(message.get(key), str)
                message[key] = message[key] + value if is_piece else value or message.get(key)
    if finishes and not any(finishes):
        raise RowError("the response's stream is cut off")
    return [message | {"role": "assistant", "tool_calls": list(calls.values())}]
