"""Finds what a chat template leaves out of a chat.

Each piece of the chat gets a mark of its own, and the chat is rendered with the marks. A piece
therefore cannot pass because the same words stand elsewhere in the chat.
"""

from dataclasses import dataclass, field
from typing import Any

from specflow.data.chat import ChatRejected, Message, Tools, reply_points
from specflow.data.markup import mark
from specflow.data.notices import Notice
from specflow.data.rendering import Renderer

# A row without one of these is another chat, so it is skipped. Other pieces have a `Notice`.
_USER_WORDS, _REPLY, _CALLS, _RESULTS = "the user's words", "a reply", "tool calls", "tool results"
_PIECE_BY_ROLE = {"user": _USER_WORDS, "tool": _RESULTS, "system": Notice.SYSTEM_LEFT_OUT}


@dataclass
class _MarkedChat:
    """A copy of a chat with marks in it."""

    mark_names: bool  # whether functions are renamed, which a template that looks them up rejects
    messages: list[Message] = field(default_factory=list)
    pieces: dict[str, tuple[int, str]] = field(default_factory=dict)  # mark -> (message, piece)

    def new_mark(self, piece: str) -> str:
        word = mark(len(self.pieces))
        self.pieces[word] = (len(self.messages), piece)
        return word

    def add(self, message: Message) -> None:
        marked = dict(message)
        text, calls = message["content"], message.get("tool_calls")
        if message["role"] != "assistant":
            piece = _PIECE_BY_ROLE[message["role"]]
            marked["content"] = self.new_mark(piece) + text + self.new_mark(piece)
        elif text.strip():  # only its end, since it may start with a thought
            marked["content"] += self.new_mark(Notice.CALL_TEXT_LEFT_OUT if calls else _REPLY)
        if calls:
            marked["tool_calls"] = [self._call(call) for call in calls]
        self.messages.append(marked)

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = dict(call["function"])
        if self.mark_names:
            function["name"] += self.new_mark(_CALLS)
        if function["arguments"] or not self.mark_names:
            argument = {mark("key"): self.new_mark(Notice.ARGUMENTS_LEFT_OUT)}
            function["arguments"] = function["arguments"] | argument
        return call | {"function": function}

    def tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        function = tool["function"]
        description = f"{function.get('description') or ''}{self.new_mark(Notice.TOOLS_LEFT_OUT)}"
        return tool | {"function": function | {"description": description}}


def check_omissions(renderer: Renderer, messages: list[Message], tools: Tools) -> set[Notice]:
    """Return what the template leaves out, or raise `ChatRejected` if the chat needs it."""
    missing = _missing_pieces(renderer, messages, tools, mark_names=False)
    if Notice.ARGUMENTS_LEFT_OUT in missing:  # and perhaps the whole call
        missing = _missing_pieces(renderer, messages, tools, mark_names=True)
    for piece in (_USER_WORDS, _REPLY, _CALLS, _RESULTS):
        if piece in missing:
            raise ChatRejected(f"the chat template rejects it: it leaves {piece} out")
    return {Notice(piece) for piece in missing}


def _missing_pieces(
    renderer: Renderer, messages: list[Message], tools: Tools, mark_names: bool
) -> set[str]:
    """Name the pieces that do not show even in their own turn. Later turns may drop them."""
    chat = _MarkedChat(mark_names)
    marked_tools = [chat.tool(tool) for tool in tools] if tools else tools
    for message in messages:
        chat.add(message)
    points = reply_points(messages)
    texts: dict[int, str] = {}  # by the number of messages rendered

    def text_up_to(end: int) -> str:
        if end not in texts:
            is_request = messages[end - 1]["role"] != "assistant"
            texts[end] = renderer.render(chat.messages[:end], marked_tools, prompt=is_request)
        return texts[end]

    def end_of_turn(index: int) -> int:
        if messages[index]["role"] == "assistant" and index >= points[0]:
            return index + 1
        return next((point for point in points if point > index), len(messages))

    return {
        piece
        for word, (index, piece) in chat.pieces.items()
        if word not in text_up_to(len(messages)) and word not in text_up_to(end_of_turn(index))
    }
