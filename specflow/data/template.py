"""Turns chats into tokens and loss masks, through the target's own chat template.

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

# Rendered as a message's content, to find where the template puts that. No real text has it.
_PLACEHOLDER = "\ue000specflow\ue000"
Tools = list[dict[str, Any]] | None


class ChatRejected(Exception):
    """A chat cannot be turned into tokens. The message says why."""


@dataclass
class Sample:
    """One training sequence: prompts and replies, and which of its tokens count for the loss."""

    tokens: list[int]
    mask: list[bool]  # true on the tokens of replies
    grammar: str | None = None  # the one that the target wrote the replies under


@dataclass
class Transcript:
    """The samples of one chat.

    There is one, unless the template rewrites earlier turns, as those that drop old reasoning do.
    """

    samples: list[Sample] = field(default_factory=list)

    def add(self, prompt: list[int], reply: list[int], grammar: str | None = None) -> None:
        """Add a turn to the last sample if its prompt continues that, and else start a new one."""
        sample = self.samples[-1] if self.samples else None
        if sample is None or prompt[: len(sample.tokens)] != sample.tokens:
            sample = Sample(tokens=[], mask=[], grammar=grammar)
            self.samples.append(sample)
        new_prompt_length = len(prompt) - len(sample.tokens)
        sample.mask += [False] * new_prompt_length + [True] * len(reply)
        sample.tokens = prompt + reply


def is_reply(message: Message) -> bool:
    """Tell whether this is an assistant's message that has something in it."""
    keys = ("content", "tool_calls", "reasoning_content")
    return message["role"] == "assistant" and any(message.get(key) for key in keys)


def reply_points(messages: list[Message]) -> list[int]:
    """Return each index at which the assistant starts to speak, or would at the chat's end.

    `messages[:index]` is then a request. For system, user, assistant, user, that gives [2, 4].
    """
    roles = [message["role"] for message in messages]
    points = []
    for index in range(roles.index("user") + 1, len(roles) + 1):
        assistant_is_next = index == len(roles) or roles[index] == "assistant"
        if assistant_is_next and roles[index - 1] != "assistant":
            points.append(index)
    return points


def first_request(chat: Chat) -> list[Message]:
    """Return the messages before the first reply."""
    return chat.messages[: reply_points(chat.messages)[0]]


class ChatTemplate(TargetTokenizer):
    """The target's tokenizer, with the methods that go through its chat template."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        if not self.tokenizer.chat_template:
            raise UserError(
                f"{target.path} has no chat template. Use its instruction-tuned variant, or add a "
                "chat_template.jinja to its folder."
            )
        self.options = target.template_options

    def render(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        """Render messages as text. With `prompt`, the text ends where the assistant starts.

        Some templates want a tool call's arguments as an object and others as JSON text, and some
        drop the other form silently. So both are tried, and the result is checked for the calls.
        """
        calls = [call for message in messages for call in message.get("tool_calls", [])]
        reason = "it leaves tool calls out"
        attempts = (False, True) if calls else (False,)
        for arguments_as_text in attempts:
            try:
                text: str = self.tokenizer.apply_chat_template(
                    [_for_template(message, arguments_as_text) for message in messages],
                    tools=tools,
                    add_generation_prompt=prompt,
                    tokenize=False,
                    **self.options,
                )
            except Exception as error:  # a template can raise anything
                if not arguments_as_text:
                    reason = first_line(error)
                continue
            if all(call["function"]["name"] in text for call in calls):
                return text
        raise ChatRejected(f"the chat template rejects it: {reason}")

    def prompt(self, messages: list[Message], tools: Tools = None) -> list[int]:
        """Return the tokens that an engine is given to answer `messages`."""
        return self.encode(self.render(messages, tools, prompt=True))

    def samples(self, chat: Chat, max_length: int) -> list[Sample]:
        """Tokenize a chat with the data's replies, as far as it has them and they fit."""
        transcript = Transcript()
        first_reply_index = reply_points(chat.messages)[0]
        for index, message in enumerate(chat.messages[first_reply_index:], first_reply_index):
            if message["role"] != "assistant":
                continue
            if not is_reply(message):
                break
            prompt, reply = self._tokenize_turn(chat.messages[:index], message, chat.tools)
            if len(prompt) >= max_length:
                break
            transcript.add(prompt, reply[: max_length - len(prompt)])
        return transcript.samples

    def _tokenize_turn(
        self, context: list[Message], message: Message, tools: Tools
    ) -> tuple[list[int], list[int]]:
        """Return the tokens of the prompt for `context`, and of `message` as the reply to it."""
        prompt_text = self.render(context, tools, prompt=True)
        full_text = self.render([*context, message], tools)
        reply_start = len(prompt_text)
        if not full_text.startswith(prompt_text):
            # The template writes the prompt differently once it is answered. Find the reply by
            # comparing with a placeholder, and keep the served prompt if the reply can follow it.
            answered_prompt = commonprefix([self._text_before_reply(context, tools), full_text])
            reply_start = len(answered_prompt)
            if self.encode(answered_prompt)[-1:] != self.encode(prompt_text)[-1:]:
                prompt_text = answered_prompt
        reply = self.encode(full_text[reply_start:])
        # An engine stops at the end-of-turn token: what the template adds after it is not a reply.
        stop_positions = [index for index, token in enumerate(reply) if token in self.stop_ids]
        if stop_positions:
            reply = reply[: stop_positions[-1] + 1]
        return self.encode(prompt_text), reply

    def _text_before_reply(self, context: list[Message], tools: Tools = None) -> str:
        """Render `context` with a reply, and return the text up to that reply's content."""
        text = self.render([*context, {"role": "assistant", "content": _PLACEHOLDER}], tools)
        if _PLACEHOLDER not in text:
            raise ChatRejected("the chat template rejects it: it leaves the reply out")
        return text.partition(_PLACEHOLDER)[0]

    @cached_property
    def _content_marker(self) -> str:
        """The text, often none, that the template puts between a prompt and a reply's content."""
        question = [{"role": "user", "content": "?"}]
        prompt_text = self.render(question, prompt=True)
        text = self._text_before_reply(question)
        return text.removeprefix(prompt_text) if text.startswith(prompt_text) else ""

    def message(self, reply: list[int]) -> Message:
        """Turn a reply that the target wrote into a message that can be rendered again."""
        marker = self._content_marker
        text = self.decode(reply)
        if marker and marker in text:  # the template will write the marker itself
            reply = self.encode(text.rpartition(marker)[2])
        content_tokens = [token for token in reply if token not in self.stop_ids]
        return {"role": "assistant", "content": self.decode(content_tokens, special=False)}

    def user_prefix(self) -> list[int]:
        """Return the tokens up to where a user starts to speak."""
        text = self.render([{"role": "user", "content": _PLACEHOLDER}], prompt=True)
        return self.encode(text.partition(_PLACEHOLDER)[0])


def _for_template(message: Message, arguments_as_text: bool) -> Message:
    """Return a message in the spellings that chat templates look for."""
    if reasoning := message.get("reasoning_content"):
        message = {**message, "reasoning": reasoning, "thinking": reasoning}
    if arguments_as_text and message.get("tool_calls"):
        calls = [_with_arguments_as_text(call) for call in message["tool_calls"]]
        message = {**message, "content": message["content"] or None, "tool_calls": calls}
    return message


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    arguments = json.dumps(function["arguments"], ensure_ascii=False)
    return call | {"function": function | {"arguments": arguments}}
