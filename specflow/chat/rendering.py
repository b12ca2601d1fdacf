"""Renders messages with the target's chat template, in the form that the template takes.

Templates differ in the form that they want, and most drop another form silently. So the form is
found once, by rendering small chats of placeholders and looking for the placeholders.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import product
from os.path import commonprefix
from typing import Any

from specflow.base.decode_requests import Images
from specflow.base.errors import UserError, first_line
from specflow.base.files import digest
from specflow.base.quotes import quote
from specflow.chat.messages import ChatRejected, Message, Tools, content_parts, image_urls
from specflow.target.config import Target
from specflow.target.images import ImageProcessor
from specflow.target.tokenizer import TargetTokenizer

SHORT_ID_LENGTH = 9  # Mistral's templates take no other length
_TOKENS_NEAR_A_CUT = 1024  # the last tokens of a cut text, which may differ from the whole text's
_USUAL_TOKEN_LENGTH = 6  # in characters, rounded up
# Such as <think>, <|im_end|>, <channel|>, ◁think▷ or [/INST].
TAG = re.compile(r"<[^<>\s]+>|◁[^◁▷\s]+▷|\[/?[A-Za-z_]+\]")
_UNIT = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)


def placeholder(label: object) -> str:
    """Return a word that no real text has. Rendered in a message, it shows where that goes."""
    return f"zq{label}xvj"


QUESTION, ANSWER, THOUGHT = map(placeholder, ("question", "answer", "thought"))
FUNCTION, KEY, VALUE, CALL_ID = map(placeholder, ("function", "key", "value", "call"))
ASKED: Message = {"role": "user", "content": QUESTION}


def units(text: str) -> list[str]:
    """Split text into tags, words and single characters."""
    return _UNIT.findall(text)


def shared_start(first: str, second: str) -> int:
    """Return the length of the whole units that both texts start with."""
    return sum(map(len, commonprefix([units(first), units(second)])))


def shared_end(first: str, second: str) -> int:
    """Return the length of the whole units that both texts end with."""
    return sum(map(len, commonprefix([units(first)[::-1], units(second)[::-1]])))


def between(text: str, start: str, end: str) -> str:
    """Return what stands after the first `start`, up to the next `end`."""
    return text.partition(start)[2].partition(end)[0]


def tool_call(name: str, arguments: dict[str, Any], call_id: str = CALL_ID) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def reply_message(content: str = "", reasoning: str = "", calls: Sequence[Any] = ()) -> Message:
    """Build an assistant's message, without the fields that would be empty."""
    optional = {"reasoning_content": reasoning, "tool_calls": list(calls)}
    filled = {name: value for name, value in optional.items() if value}
    return {"role": "assistant", "content": content, **filled}


def result_message(call: dict[str, Any], content: str) -> Message:
    name = call["function"]["name"]
    return {"role": "tool", "content": content, "tool_call_id": call["id"], "name": name}


@dataclass(frozen=True)
class MessageForm:
    """How a template wants its messages. The defaults are the form of `Chat`."""

    roles_with_parts: frozenset[str] = frozenset()  # whose content is a list of parts
    arguments_as_text: bool = False
    short_ids: bool = False
    reasoning_as_part: bool = False  # a part of type thinking before the text, as Mistral's take it

    def apply(self, messages: list[Message]) -> list[Message]:
        new_ids = short_ids(messages) if self.short_ids else {}
        return [self._message(message, new_ids) for message in messages]

    def _message(self, message: Message, new_ids: dict[str, str]) -> Message:
        message = dict(message)
        content = message.get("content")
        reasoning = message.get("reasoning_content")
        if message.get("images"):
            parts = content_parts(message)
            message["content"] = [part if "text" in part else {"type": "image"} for part in parts]
        elif message.get("role") in self.roles_with_parts and isinstance(content, str):
            message["content"] = [{"type": "text", "text": content}]
        if reasoning and self.reasoning_as_part and isinstance(content, str):
            del message["reasoning_content"]
            text_parts = [{"type": "text", "text": content}] if content else []
            message["content"] = [{"type": "thinking", "thinking": reasoning}, *text_parts]
        elif reasoning:
            message |= {"reasoning": reasoning, "thinking": reasoning}
        calls = message.get("tool_calls")
        if calls:
            message["tool_calls"] = [self._call(call, new_ids) for call in calls]
        if message.get("tool_call_id") in new_ids:
            message["tool_call_id"] = new_ids[message["tool_call_id"]]
        return message

    def _call(self, call: dict[str, Any], new_ids: dict[str, str]) -> dict[str, Any]:
        if call.get("id") in new_ids:
            call = call | {"id": new_ids[call["id"]]}
        function = call["function"]
        if self.arguments_as_text and not isinstance(function["arguments"], str):
            arguments = json.dumps(function["arguments"], ensure_ascii=False)
            call = call | {"function": function | {"arguments": arguments}}
        return call


def short_ids(messages: list[Message]) -> dict[str, str]:
    """Map each call id that is not nine letters and digits to one that is.

    As in vLLM, that is the id's end. A hash stands in where the end is unfit or taken.
    """
    new_ids: dict[str, str] = {}
    taken = set()
    for message in messages:
        call_ids = [call.get("id") for call in message.get("tool_calls") or []]
        for call_id in [*call_ids, message.get("tool_call_id")]:
            if call_id and call_id not in new_ids:
                end = call_id[-SHORT_ID_LENGTH:]
                fits = len(end) == SHORT_ID_LENGTH and end.isalnum() and end not in taken
                new_ids[call_id] = end if fits else digest(call_id)[:SHORT_ID_LENGTH]
                taken.add(new_ids[call_id])
    return {old: new for old, new in new_ids.items() if old != new}


class Renderer(TargetTokenizer):
    """The target's tokenizer, which also renders chats as text."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        if not self.tokenizer.chat_template:
            raise UserError(
                f"{target.path} has no chat template. Use its instruction-tuned variant, or add a "
                "chat_template.jinja to its folder."
            )
        self.target = target
        self.options = target.template_options  # what the template gets beside the messages
        self._image_processor = cache(partial(ImageProcessor, target))  # loaded for the first image

    def render(
        self,
        messages: list[Message],
        tools: Tools = None,
        prompt: bool = False,
        form: MessageForm | None = None,
    ) -> str:
        """Render messages as text. With `prompt`, the text ends where the assistant starts."""
        urls, messages = image_urls(messages), (form or self.form).apply(messages)
        options = {"tools": tools, "add_generation_prompt": prompt, **self.options}
        try:
            text = str(self.tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except Exception as error:  # a template can raise anything
            reason = first_line(error)
            if reason not in str(self.tokenizer.chat_template):  # so it may repeat a message
                reason = quote(reason)
            raise ChatRejected(f"the chat template rejects it: {reason}") from None
        return self._with_image_tokens(text, urls) if urls else text

    def _with_image_tokens(self, text: str, urls: list[str]) -> str:
        processor = self._image_processor()
        start, *after_images = text.split(processor.placeholder)
        if len(after_images) != len(urls):
            raise ChatRejected(
                f"it has {len(urls)} images, and its prompt has {len(after_images)} times "
                f"{processor.placeholder}: the chat template drops one, or its text has that token"
            )
        try:
            pairs = zip(map(processor.expanded, urls), after_images, strict=True)
            return start + "".join(image + after for image, after in pairs)
        except ValueError as error:  # as for an image that is one pixel wide
            raise ChatRejected(f"the image processor rejects it: {first_line(error)}") from None

    def images(self, tokens: list[int], messages: list[Message]) -> Images:
        """Return the images among `tokens`, which render `messages` or their beginning."""
        urls = image_urls(messages)
        return self._image_processor().locate(tokens, urls) if urls else ()

    def probe(self, messages: list[Message], tools: Tools = None, **options: Any) -> str:
        """Like `render`, but the text is empty if the template rejects the messages."""
        try:
            return self.render(messages, tools, **options)
        except ChatRejected:
            return ""

    def encode_start(self, text: str, count: int) -> list[int]:
        """Return the first `count` tokens of a text, without tokenizing all of a far longer one."""
        needed = count + _TOKENS_NEAR_A_CUT
        characters = _USUAL_TOKEN_LENGTH * needed
        while True:
            tokens = self.encode(text[:characters])
            if characters >= len(text) or len(tokens) >= needed:
                return tokens[:count]
            characters *= 4

    @cached_property
    def special_tokens(self) -> list[str]:
        """The texts that an engine leaves out of a reply, the longest first."""
        added = self.tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added if token.special}
        texts = special | set(self.tokenizer.all_special_tokens)
        return sorted(texts, key=lambda text: (-len(text), text))

    @cached_property
    def form(self) -> MessageForm:
        """The form that is nearest to `Chat`'s, among those of which the template shows most."""
        form = self._with_parts(MessageForm(), "user", [{"role": "user", "content": VALUE}])
        form = self._with_parts(form, "assistant", [ASKED, reply_message(VALUE)])
        form = self._with_parts(form, "system", [{"role": "system", "content": VALUE}, ASKED])
        form = self._with_reasoning_part(form)

        call = tool_call(FUNCTION, {KEY: ANSWER}, "call_0123456789abcdef")
        called = [ASKED, reply_message(calls=[call])]
        forms = [
            replace(form, short_ids=short, arguments_as_text=as_text)
            for short, as_text in product((False, True), repeat=2)
        ]

        def parts_shown(candidate: MessageForm) -> int:
            text = self.probe(called, form=candidate)
            return (FUNCTION in text) + (ANSWER in text)

        form = max(forms, key=parts_shown)
        return self._with_parts(form, "tool", [*called, result_message(call, VALUE)])

    def _with_reasoning_part(self, form: MessageForm) -> MessageForm:
        """Pass reasoning as a part of the content, if only then the template shows it."""
        for candidate in (form, replace(form, reasoning_as_part=True)):
            text = self.probe([ASKED, reply_message(ANSWER, THOUGHT)], form=candidate)
            # A template that takes no parts may print their list, with the thought in quotes.
            is_printed_list = repr(THOUGHT) in text or json.dumps(THOUGHT) in text
            if THOUGHT in text and ANSWER in text and not is_printed_list:
                return candidate
        return form

    def _with_parts(self, form: MessageForm, role: str, messages: list[Message]) -> MessageForm:
        """Pass the role's content as parts, if only then the template shows its `VALUE`."""
        for candidate in (form, replace(form, roles_with_parts=form.roles_with_parts | {role})):
            if VALUE in self.probe(messages, prompt=role != "assistant", form=candidate):
                return candidate
        return form
