"""Reads Anthropic's Messages API as vLLM serves it, and the events of its streams."""

from typing import Any, Literal

from specflow.data.columns import unpacked
from specflow.data.logs.form import Form, Object, Request
from specflow.data.logs.openai_chat import ChatRequest
from specflow.data.values import RowError, as_object, as_text

ThinkingType = Literal["enabled", "adaptive", "disabled", "between_tools"]


class SystemBlock(Form):
    label = "a part of the system prompt"
    harmless = "cache_control citations"

    type: Literal["text"] = "text"
    text: str = ""


class MessagesRequest(ChatRequest):
    """It has the keys of OpenAI's request too, since gateways let clients mix the two."""

    harmless = (
        "anthropic_version anthropic_beta betas inference_geo speed diagnostics "
        "user_profile_id workspace_id budget_tokens display"
    )
    groups = "thinking output_config"

    system: Any = None
    thinking_type: ThinkingType | None = None
    output_config_effort: str | None = None
    output_config_format: Object | None = None
    output_format: Object | None = None
    container: None = None
    mcp_servers: None = None
    context_management: None = None

    def request(self) -> Request:
        effort = self.output_config_effort or self.reasoning_effort
        return self.served(
            "Anthropic",
            self.messages,
            "none" if self.thinking_type in ("disabled", "between_tools") else effort,
            system=_system_prompt(self.system) or self.system_prompt,
            tools=self.tools or self.functions,
            grammar=self.output_config_format or self.output_format,
            allows_prefill=True,
        )


def _system_prompt(system: Any) -> Any:
    blocks = unpacked(system)
    if not isinstance(blocks, list):
        return system
    texts = [block if isinstance(block, str) else SystemBlock.read(block).text for block in blocks]
    # vLLM joins them with nothing between, and leaves out the line that Claude Code is billed by.
    return "".join(text for text in texts if not text.startswith("x-anthropic-billing-header"))


def read_blocks(cells: dict[str, Any]) -> list[Any]:
    return [{"role": "assistant", "content": unpacked(cells["content"])}]


def join_blocks(events: list[dict[str, Any]]) -> list[Any]:
    """Put a stream together."""
    if not any(event.get("type") == "message_stop" for event in events):
        raise RowError("the response's stream is cut off")
    blocks: list[dict[str, Any]] = []
    for event in events:
        if event.get("type") == "content_block_start":
            blocks.append(as_object(event.get("content_block"), "a content block"))
        elif event.get("type") == "content_block_delta":
            if not blocks:
                raise RowError("the response's stream lacks its start")
            for key, piece in as_object(event.get("delta"), "a delta").items():
                if key not in ("type", "citation"):
                    blocks[-1][key] = as_text(blocks[-1].get(key)) + as_text(piece)
    for block in blocks:
        if arguments := block.pop("partial_json", None):
            block["input"] = arguments
    return [{"role": "assistant", "content": blocks}]
