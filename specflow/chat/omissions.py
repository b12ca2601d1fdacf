"""Finds what a chat template leaves out of a chat.

The chat is rendered with a placeholder of its own added to each piece. A piece therefore cannot
pass because the same words stand elsewhere in the chat.
"""

import re
from bisect import bisect_right
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from specflow.chat.messages import ChatRejected, Message, Tools, reply_points
from specflow.chat.rendering import Renderer, placeholder
from specflow.chat.row_warnings import RowWarning

# A row without one of these is another chat, so it is skipped. Other pieces have a `RowWarning`.
_USER_WORDS, _REPLY, _CALLS, _RESULTS = "the user's words", "a reply", "tool calls", "tool results"
_PIECE_BY_ROLE = {"user": _USER_WORDS, "tool": _RESULTS, "system": RowWarning.SYSTEM_LEFT_OUT}
_NUMBERED = re.compile(placeholder(r"\d+"))
_EXCERPT_TURNS = 4  # the turns before its own that a piece of a long chat is rendered with


@dataclass
class _MarkedChat:
    """A copy of a chat with placeholders in it."""

    renames_functions: bool  # which a template that looks functions up by name rejects
    messages: list[Message] = field(default_factory=list)
    # By placeholder: the index of its message, and the piece that it stands in.
    pieces: dict[str, tuple[int, str]] = field(default_factory=dict)

    def new_placeholder(self, piece: str) -> str:
        word = placeholder(len(self.pieces))
        self.pieces[word] = (len(self.messages), piece)
        return word

    def add(self, message: Message) -> None:
        marked = dict(message)
        text, calls = message["content"], message.get("tool_calls")
        if message["role"] != "assistant":
            piece = _PIECE_BY_ROLE[message["role"]]
            opening = self.new_placeholder(piece)
            marked["content"] = opening + text + self.new_placeholder(piece)
            if "images" in message:
                marked["images"] = [
                    image | {"offset": len(opening) + image["offset"]}
                    for image in message["images"]
                ]
        elif text.strip():  # only its end, since it may start with a thought
            piece = RowWarning.CALL_TEXT_LEFT_OUT if calls else _REPLY
            marked["content"] += self.new_placeholder(piece)
        if calls:
            marked["tool_calls"] = [self._call(call) for call in calls]
        self.messages.append(marked)

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = dict(call["function"])
        if self.renames_functions:
            function["name"] += self.new_placeholder(_CALLS)
        if function["arguments"] or not self.renames_functions:
            argument = {placeholder("key"): self.new_placeholder(RowWarning.ARGUMENTS_LEFT_OUT)}
            function["arguments"] = function["arguments"] | argument
        return call | {"function": function}

    def tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        function = tool["function"]
        word = self.new_placeholder(RowWarning.TOOLS_LEFT_OUT)
        description = f"{function.get('description') or ''}{word}"
        return tool | {"function": function | {"description": description}}


def check_omissions(renderer: Renderer, messages: list[Message], tools: Tools) -> set[RowWarning]:
    """Return what the template leaves out, or raise `ChatRejected` if the chat needs it."""
    missing = _missing_pieces(renderer, messages, tools, renames_functions=False)
    if RowWarning.ARGUMENTS_LEFT_OUT in missing:  # and perhaps the whole call
        missing = _missing_pieces(renderer, messages, tools, renames_functions=True)
    for piece in (_USER_WORDS, _REPLY, _CALLS, _RESULTS):
        if piece in missing:
            raise ChatRejected(f"the chat template rejects it: it leaves {piece} out")
    return {RowWarning(piece) for piece in missing}


def _missing_pieces(
    renderer: Renderer, messages: list[Message], tools: Tools, renames_functions: bool
) -> set[str]:
    """Name the pieces that do not show even in their own turn. Later turns may drop them."""
    chat = _MarkedChat(renames_functions)
    marked_tools = [chat.tool(tool) for tool in tools] if tools else tools
    for message in messages:
        chat.add(message)
    points = reply_points(messages)

    @cache
    def words_shown(start: int, end: int) -> set[str]:
        """Render the first request, followed by the messages from `start` to `end`."""
        excerpt = chat.messages[: points[0]] + chat.messages[start:end]
        is_request = excerpt[-1]["role"] != "assistant"
        return set(_NUMBERED.findall(renderer.render(excerpt, marked_tools, prompt=is_request)))

    def shows_in_its_turn(word: str, index: int) -> bool:
        turn = bisect_right(points, index)
        end = points[turn] if turn < len(points) else len(messages)
        if turn and messages[index]["role"] == "assistant":
            end = index + 1
        # Rendering a long chat up to each of its turns would take quadratic time.
        with suppress(ChatRejected):
            if word in words_shown(points[max(turn - 1 - _EXCERPT_TURNS, 0)], end):
                return True
        return word in words_shown(points[0], end)

    missing: set[str] = set()
    for word, (index, piece) in chat.pieces.items():
        if piece in missing or word in words_shown(points[0], len(messages)):
            continue
        if not shows_in_its_turn(word, index):
            missing.add(piece)
    return missing
