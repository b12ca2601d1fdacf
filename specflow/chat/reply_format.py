"""Turns an assistant's message into the text that the target writes for it, and back."""

import json
from contextlib import suppress
from difflib import SequenceMatcher
from functools import cached_property
from typing import Any

from specflow.chat.messages import ChatRejected, Message, Tools
from specflow.chat.rendering import (
    ANSWER,
    ASKED,
    FUNCTION,
    QUESTION,
    THOUGHT,
    Renderer,
    between,
    reply_message,
    result_message,
    shared_start,
    tool_call,
    units,
)
from specflow.chat.thoughts import ThoughtMarkers, find_thought_markers
from specflow.chat.tool_calls import Calls, CallSyntax, learn_call_syntax

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "thought")


class ReplyFormat:
    """The form of a target's replies, as its chat template shows it."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        # A config may name a stop token that the tokenizer lacks, and which has no text.
        stop_texts = (renderer.decode([token]) for token in renderer.stop_ids)
        self._stop_texts = [text for text in stop_texts if text]

    @cached_property
    def thoughts(self) -> ThoughtMarkers | None:
        return find_thought_markers(self._renderer)

    def write(
        self, message: Message, context: list[Message], tools: Tools, prompt: str
    ) -> tuple[str, bool]:
        """Return the text that follows `prompt`, which is `context` as an engine renders it.

        The text ends with its stop token. The flag says whether reasoning had to be left out.
        """
        thoughts = self.thoughts
        inline_thought = None
        if thoughts and not message.get("reasoning_content"):
            message, inline_thought = _with_thought_apart(message, thoughts)
        reasoning = message.get("reasoning_content", "")
        is_closed = bool(thoughts and thoughts.is_closed_after(prompt))
        is_shown = bool(reasoning) and not is_closed and self._shows_reasoning(message, tools)
        if not is_shown:
            message = {key: value for key, value in message.items() if key != "reasoning_content"}

        whole = self._renderer.render([*context, message], tools)
        follows_prompt = whole.startswith(prompt)
        text = whole.removeprefix(prompt) if follows_prompt else self._alone(message, tools)
        if thoughts and is_closed:
            text = self._without_empty_thought(text)
        elif thoughts and is_shown:
            if not follows_prompt:
                text = thoughts.after(prompt, text.removeprefix(thoughts.opener))
        elif thoughts:
            # The target writes a thought that the template does not, if only to close the prompt's.
            is_left_open = thoughts.is_open_after(prompt) and thoughts.split(text)[0] is None
            if reasoning or is_left_open:
                thought = inline_thought or reasoning + thoughts.closer
                text = thoughts.after(prompt, thought) + self._without_empty_thought(text)
        is_lost = bool(reasoning) and not is_shown and (is_closed or not thoughts)
        return self._up_to_stop(text) or text + self.ending(message), is_lost

    def read(self, text: str, prompt: str, tools: Tools, is_finished: bool) -> list[Message]:
        """Return the messages that a reply may stand for, the likeliest first.

        `text` has special tokens, but not the stop token. A reply that is not finished was cut off.
        """
        reasoning, rest = self._split_reasoning(text, prompt, is_finished)
        content = rest
        calls: Calls = []
        if self._call_syntax and is_finished:
            content, calls = self._call_syntax.split(rest, tools)
        message = reply_message(self._plain(content), self._plain(reasoning), calls)
        if getattr(self._renderer.tokenizer, "response_template", None):
            with suppress(ValueError, KeyError, TypeError, AttributeError):  # it does not fit
                parsed = self._parse_response(text, prompt, tools)
                # A reading that finds less would pass any check, as plain text renders as it is.
                return [
                    reading
                    for reading, other in ((parsed, message), (message, parsed))
                    if not reading.keys() < other.keys()
                ]
        return [message]

    def ending(self, message: Message) -> str:
        """Return what ends such a reply, up to its stop token. That may open the next turn."""
        return self._endings[bool(message.get("tool_calls"))]

    def without_stop(self, text: str) -> str:
        """Return the text before the first stop token."""
        for stop in self._stop_texts:
            text = text.partition(stop)[0]
        return text

    def _up_to_stop(self, text: str) -> str:
        """Return the text with its first stop token, at which an engine stops, or else ""."""
        end = len(self.without_stop(text))
        stops = [stop for stop in self._stop_texts if text.startswith(stop, end)]
        return text[:end] + max(stops, key=len) if stops else ""

    @cached_property
    def _endings(self) -> dict[bool, str]:
        """`ending`, by whether the reply has calls."""
        call = tool_call(FUNCTION, {})
        result = result_message(call, QUESTION)
        after_calls = self._ending_of(reply_message(calls=[call]), FUNCTION, result)
        if not after_calls:  # DeepSeek-R1's template ends a list of calls only if it has several
            one, two = (
                self._renderer.probe([ASKED, reply_message(calls=calls)]).rpartition(FUNCTION)[2]
                for calls in ([call], [call, call])
            )
            after_calls = self._up_to_stop(two.removeprefix(one))
        return {False: self._ending_of(reply_message(ANSWER), ANSWER, ASKED), True: after_calls}

    def _ending_of(self, reply: Message, word: str, next_message: Message) -> str:
        """`word` is a placeholder in the reply, and the next message holds `QUESTION`."""
        as_last = self._renderer.probe([ASKED, reply]).partition(word)[2]
        ended = self._up_to_stop(as_last)
        if ended:
            return ended.removeprefix(self.without_stop(as_last))
        followed = self._renderer.probe([ASKED, reply, next_message], prompt=True)
        gap = between(followed, word, QUESTION)
        return self._up_to_stop(gap[shared_start(as_last, gap) :])

    def _shows_reasoning(self, message: Message, tools: Tools) -> bool:
        marked = message | {"reasoning_content": THOUGHT}
        return THOUGHT in self._renderer.probe([ASKED, marked], tools)

    @cached_property
    def header(self) -> str:
        """The text from the end of a user's words to the start of the reply, once answered."""
        prompt = units(self._renderer.probe([ASKED], prompt=True).partition(QUESTION)[2])
        lead = units(
            between(self._renderer.probe([ASKED, reply_message(ANSWER)]), QUESTION, ANSWER)
        )
        blocks = SequenceMatcher(None, lead, prompt, autojunk=False).get_matching_blocks()
        ends = [at + size for at, _, size in blocks if "".join(lead[at : at + size]).strip()]
        return "".join(lead[: max(ends, default=0)])

    def _alone(self, message: Message, tools: Tools) -> str:
        """Render a reply to a single question, for templates that rewrite an answered prompt."""
        text = self._renderer.render([ASKED, message], tools).partition(QUESTION)[2]
        return text[shared_start(self.header, text) :]

    def _without_empty_thought(self, text: str) -> str:
        thought, rest = self.thoughts.split(text) if self.thoughts else (None, text)
        return rest.lstrip() if thought is not None and not thought.strip() else text

    def _split_reasoning(self, text: str, prompt: str, is_finished: bool) -> tuple[str, str]:
        thoughts = self.thoughts
        if not thoughts:
            return "", text
        opener = thoughts.opener.strip()
        is_open = thoughts.is_open_after(prompt)
        thought, rest = thoughts.split(opener + text if is_open else text)
        if thought is not None:
            return thought.strip().removeprefix(opener).strip(), rest.lstrip()
        if text.lstrip().startswith(opener) or (is_open and not is_finished):  # it never ends
            return text.strip().removeprefix(opener).strip(), ""
        return "", text

    @cached_property
    def _answer_frame(self) -> tuple[str, str]:
        """The text that the template puts before and after a reply's content."""
        before, _, after = self._body(reply_message(ANSWER)).partition(ANSWER)
        return before, after

    @cached_property
    def _call_syntax(self) -> CallSyntax | None:
        return learn_call_syntax(lambda calls: self._body(reply_message(calls=calls)))

    def _body(self, message: Message) -> str:
        """The text of a reply without its stop token, or "" if the template rejects it."""
        with suppress(ChatRejected):
            return self.without_stop(self._without_empty_thought(self._alone(message, None)))
        return ""

    def _plain(self, text: str) -> str:
        """Remove the template's frame, and special tokens, which an engine does not return."""
        before, after = self._answer_frame
        if before.strip() and before.strip() in text:
            text = text.rpartition(before if before in text else before.strip())[2]
        text = text.removeprefix(before).removesuffix(after)
        for token in self._renderer.special_tokens:
            text = text.replace(token, "")
        return text

    def _parse_response(self, text: str, prompt: str, tools: Tools) -> Message:
        """Parse a reply with the response template that the target's tokenizer ships."""
        parsed: dict[str, Any] = self._renderer.tokenizer.parse_response(
            text, prefix=prompt, tools=tools
        )
        reasoning = next(filter(None, map(parsed.get, _REASONING_FIELDS)), "")
        calls = []
        for call in parsed.get("tool_calls") or []:
            function = call.get("function", call)
            arguments = function.get("arguments") or function.get("parameters") or {}
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
            calls.append(tool_call(function["name"], dict(arguments), str(call.get("id") or "")))
        content = parsed.get("content") or ""
        if not isinstance(content, str):  # a field that the response template parses as JSON
            content = json.dumps(content, ensure_ascii=False)
        return reply_message(content, reasoning, calls)


def _with_thought_apart(message: Message, thoughts: ThoughtMarkers) -> tuple[Message, str | None]:
    """Move a thought from a message's content to its reasoning.

    Also returns the thought as the content had it, from after its opener up to the answer.
    """
    content = message["content"]
    thought, rest = thoughts.split(content)
    if thought is None:
        return message, None
    answer = rest.lstrip()
    written = thought + thoughts.closer.strip() + rest.removesuffix(answer)
    opener_space = thoughts.opener.removeprefix(thoughts.opener.rstrip())
    message = message | {"content": answer, "reasoning_content": thought.strip()}
    return message, written.removeprefix(opener_space)
