"""Chats to tokens and loss masks, through the target's own chat template.

Nothing here knows a model's markers. A reply is what the template adds to the prompt that an
engine would be given, so each reply is trained in the context in which it is served.
"""

import json
from dataclasses import dataclass, field
from functools import cached_property
from os.path import commonprefix
from typing import Any

from specflow.base.errors import UserError, first_line
from specflow.data.chat import Chat, Message
from specflow.target.config import Target
from specflow.target.tokenizer import TargetTokenizer

_PLACEHOLDER = "\ue000specflow\ue000"
Tools = list[dict[str, Any]] | None


class Rejected(Exception):
    """The template cannot render this chat."""


@dataclass
class Sample:
    tokens: list[int]
    mask: list[bool]  # true on the tokens of replies
    grammar: str | None = None  # that the target wrote them under


@dataclass
class Transcript:
    """A chat's samples. There is one, unless the template rewrites earlier turns."""

    samples: list[Sample] = field(default_factory=list)

    def add(self, prompt: list[int], reply: list[int], grammar: str | None = None) -> None:
        last = self.samples[-1] if self.samples else None
        if last is None or prompt[: len(last.tokens)] != last.tokens:
            last = Sample([], [], grammar)
            self.samples.append(last)
        last.mask += [False] * (len(prompt) - len(last.tokens)) + [True] * len(reply)
        last.tokens = prompt + reply


def is_reply(message: Message) -> bool:
    parts = ("content", "tool_calls", "reasoning_content")
    return message["role"] == "assistant" and any(message.get(part) for part in parts)


def reply_points(messages: list[Message]) -> list[int]:
    """The lengths of the beginnings of a chat after which the assistant speaks."""
    roles = [message["role"] for message in messages]
    asked = roles.index("user")
    return [
        index
        for index in range(asked + 1, len(roles) + 1)
        if roles[index - 1] != "assistant" and roles[index : index + 1] in ([], ["assistant"])
    ]


def first_request(chat: Chat) -> list[Message]:
    """The messages before the first reply."""
    return chat.messages[: reply_points(chat.messages)[0]]


class ChatTemplate(TargetTokenizer):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        if not self.tokenizer.chat_template:
            raise UserError(
                f"{target.path} has no chat template. Use its instruction-tuned variant, or add a "
                "chat_template.jinja to its folder."
            )
        self.options = target.template_options

    def render(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        """Templates differ in how they want tool calls, and some drop the other form silently."""
        calls = [call for message in messages for call in message.get("tool_calls", [])]
        reason = "it leaves tool calls out"
        for as_text in (False, True) if calls else (False,):
            shaped = [_shape(message, as_text) for message in messages]
            try:
                text: str = self.tokenizer.apply_chat_template(
                    shaped,
                    tools=tools,
                    add_generation_prompt=prompt,
                    tokenize=False,
                    **self.options,
                )
            except Exception as error:  # a template can raise anything
                reason = reason if as_text else first_line(error)
                continue
            if all(call["function"]["name"] in text for call in calls):
                return text
        raise Rejected(f"the chat template rejects it: {reason}")

    def prompt(self, messages: list[Message], tools: Tools = None) -> list[int]:
        """The tokens that an engine is given to answer `messages`."""
        return self.encode(self.render(messages, tools, prompt=True))

    def samples(self, chat: Chat, max_length: int) -> list[Sample]:
        """The chat with the data's own replies, as far as it has them and they fit."""
        transcript = Transcript()
        first = reply_points(chat.messages)[0]
        for index, message in enumerate(chat.messages[first:], first):
            if message["role"] != "assistant":
                continue
            if not is_reply(message):
                break
            prompt, reply = self._turn(chat.messages[:index], message, chat.tools)
            if len(prompt) >= max_length:
                break
            transcript.add(prompt, reply[: max_length - len(prompt)])
        return transcript.samples

    def _turn(
        self, before: list[Message], message: Message, tools: Tools
    ) -> tuple[list[int], list[int]]:
        prompt = self.render(before, tools, prompt=True)
        whole = self.render([*before, message], tools)
        start = len(prompt)
        if not whole.startswith(prompt):
            # The template writes the prompt otherwise once it is answered. Find the reply by
            # comparing with a placeholder, and keep the served prompt if the reply can follow it.
            answered = commonprefix([self._before_content(before, tools), whole])
            start = len(answered)
            if self.encode(answered)[-1:] != self.encode(prompt)[-1:]:
                prompt = answered
        reply = self.encode(whole[start:])
        # An engine stops at the end-of-turn token: what the template adds after it is not a reply.
        stops = [index for index, token in enumerate(reply) if token in self.stop_ids]
        return self.encode(prompt), reply[: stops[-1] + 1] if stops else reply

    def _before_content(self, before: list[Message], tools: Tools = None) -> str:
        text = self.render([*before, {"role": "assistant", "content": _PLACEHOLDER}], tools)
        if _PLACEHOLDER not in text:
            raise Rejected("the chat template rejects it: it leaves the reply out")
        return text.partition(_PLACEHOLDER)[0]

    @cached_property
    def _content_marker(self) -> str:
        """What the template itself writes between a prompt and a reply's content."""
        question = [{"role": "user", "content": "?"}]
        prompt, text = self.render(question, prompt=True), self._before_content(question)
        return text.removeprefix(prompt) if text.startswith(prompt) else ""

    def message(self, reply: list[int]) -> Message:
        """A reply that the target wrote, as a message that can be rendered again."""
        marker, text = self._content_marker, self.decode(reply)
        if marker and marker in text:
            reply = self.encode(text.rpartition(marker)[2])
        words = [token for token in reply if token not in self.stop_ids]
        return {"role": "assistant", "content": self.decode(words, special=False)}

    def user_prefix(self) -> list[int]:
        """The tokens up to where a user starts to speak."""
        text = self.render([{"role": "user", "content": _PLACEHOLDER}], prompt=True)
        return self.encode(text.partition(_PLACEHOLDER)[0])


def _shape(message: Message, calls_as_text: bool) -> Message:
    if reasoning := message.get("reasoning_content"):
        message = {**message, "reasoning": reasoning, "thinking": reasoning}
    if calls_as_text and message.get("tool_calls"):
        calls = [
            call | {"function": call["function"] | {"arguments": _text(call["function"])}}
            for call in message["tool_calls"]
        ]
        message = {**message, "content": message["content"] or None, "tool_calls": calls}
    return message


def _text(function: dict[str, Any]) -> str:
    return json.dumps(function["arguments"], ensure_ascii=False)
