"""Turns chats into tokens and loss masks, through the target's own chat template.

Nothing here knows a model's markers. Each reply follows the prompt that an engine would be given,
so it is trained in the context in which it is served.
"""

from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from functools import cached_property
from inspect import signature
from typing import Any

from specflow.base.files import digest
from specflow.chat.messages import Chat, ChatRejected, Message, Tools, is_reply
from specflow.chat.omissions import check_omissions
from specflow.chat.rendering import (
    ANSWER,
    ASKED,
    QUESTION,
    SHORT_ID_LENGTH,
    TAG,
    Renderer,
    reply_message,
    short_ids,
)
from specflow.chat.reply_format import ReplyFormat
from specflow.chat.row_warnings import RowWarning
from specflow.chat.transcript import Transcriber, Transcript
from specflow.target.config import Target

_MAX_VARIANTS = 64  # sets of options whose probes are kept


class ChatTemplate(Renderer):
    """The target's tokenizer, with the methods that go through its chat template.

    Methods that take a `Chat` use its template options. For those that take messages, call
    `for_chat` first.
    """

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._variants: dict[str, ChatTemplate] = {}  # by their options; all of them share it

    def for_chat(self, chat: Chat) -> "ChatTemplate":
        """Return this template with the chat's own options, but for those that the user forces."""
        options = self.target.template_options | self._own_options(chat)
        options |= self.target.forced_options()
        key = repr(sorted(options.items()))
        if key == repr(sorted(self.options.items())):
            return self
        if key not in self._variants:
            if len(self._variants) == _MAX_VARIANTS:
                del self._variants[next(iter(self._variants))]
            variant = copy(self)  # with the same tokenizer
            variant.options = options
            variant._tokens_past_embedding = self._tokens_past_embedding  # which is slow to find
            for probe in ("form", "_replies", "_turn_markers"):  # these depend on the options
                vars(variant).pop(probe, None)
            self._variants[key] = variant
        return self._variants[key]

    def _own_options(self, chat: Chat) -> dict[str, Any]:
        """Return those of the chat's options that the template names."""
        if not chat.template_options:
            return {}
        # These would be arguments of Transformers' function, such as another template.
        arguments = signature(self.tokenizer.apply_chat_template).parameters.keys() - {"documents"}
        reserved = sorted(arguments & chat.template_options.keys())
        if reserved:
            raise ChatRejected(f"its template options set {reserved[0]}, which a row cannot set")
        source = str(self.tokenizer.chat_template)
        return {name: value for name, value in chat.template_options.items() if name in source}

    @cached_property
    def _replies(self) -> ReplyFormat:
        return ReplyFormat(self)

    def prompt(
        self, messages: list[Message], tools: Tools = None, limit: int | None = None
    ) -> list[int]:
        """Return the tokens that an engine is given to answer `messages`, or the first `limit`."""
        text = self.render(messages, tools, prompt=True)
        return self.encode(text) if limit is None else self.encode_start(text, limit)

    def user_prefix(self) -> list[int]:
        """Return the tokens up to where a user starts to speak."""
        return self.encode(self.render([ASKED], prompt=True).partition(QUESTION)[0])

    def check(self, chat: Chat) -> set[RowWarning]:
        """Return what is lost or changed in rendering a chat. Raises if it cannot be used."""
        return self.for_chat(chat)._check(chat)

    def _check(self, chat: Chat) -> set[RowWarning]:
        # An empty reply stands for one that the target will write.
        messages = [
            reply_message(ANSWER)
            if message["role"] == "assistant" and not is_reply(message)
            else message
            for message in chat.messages
        ]
        warnings = self._check_turn_markers(messages) | check_omissions(self, messages, chat.tools)
        if self._tokens_past_embedding:
            self.check_tokens(self.render(messages, chat.tools))
            for message in messages:  # a later turn may drop what its own turn shows
                self.check_tokens(message["content"] + message.get("reasoning_content", ""))
        if self.form.short_ids and short_ids(messages):
            warnings.add(RowWarning.CALL_IDS_CHANGED)
        return warnings

    def check_tokens(self, text: str) -> None:
        """Reject text with a token that the tokenizer knows and the model does not."""
        if not any(spelling in text for spelling in self._tokens_past_embedding.values()):
            return
        unknown = self._tokens_past_embedding.keys() & self.encode(text)
        if unknown:
            token = min(unknown)
            raise ChatRejected(
                f"its token {self.decode([token])!r} has id {token}, which is past the target's "
                f"embedding (vocab_size {self.target.shape().vocab_size})"
            )

    @cached_property
    def _tokens_past_embedding(self) -> dict[int, str]:
        """Each such token, with text that it cannot occur without, which is "" if none is known."""
        vocab_size = self.target.shape().vocab_size
        added = self.tokenizer.added_tokens_decoder
        return {
            token: added[token].content if token in added and not added[token].normalized else ""
            for token in self.tokenizer.get_vocab().values()
            if token >= vocab_size
        }

    def _check_turn_markers(self, messages: list[Message]) -> set[RowWarning]:
        """Reject a prompt that is a formatted chat. One that only mentions a marker is noted."""
        warnings = set()
        for message in messages:
            text = message["content"].lstrip()
            markers = [marker for marker in self._turn_markers if marker in text]
            if not markers:
                continue
            header = self._replies.header.strip()
            has_turn = len(TAG.findall(header)) > 1 and header in text
            if message["role"] == "user" and (has_turn or text.startswith(tuple(markers))):
                raise ChatRejected(
                    f"its prompt already holds the target's turn markers, such as {markers[0]}. "
                    "Give the chat as a list of messages"
                )
            warnings.add(RowWarning.TURN_MARKERS)
        return warnings

    @cached_property
    def _turn_markers(self) -> list[str]:
        """The tags that the template puts around turns, and the stop tokens."""
        text = self.probe([ASKED, reply_message(ANSWER), ASKED], prompt=True)
        thoughts = self._replies.thoughts
        if thoughts:
            text = text.replace(thoughts.opener.strip(), "")
            if TAG.fullmatch(thoughts.closer.strip()):
                text = text.replace(thoughts.closer.strip(), "")
        # Before the first question, a default system prompt may use tags in its prose.
        opening, _, turns = text.partition(QUESTION)
        tokens = [tag for tag in TAG.findall(opening) if len(self.encode(tag)) == 1]
        stops = [self.decode([token]) for token in self.stop_ids]
        markers = [*tokens, *TAG.findall(turns), *filter(TAG.fullmatch, stops)]
        header = self._replies.header.strip()
        if not TAG.search(header) and any(map(str.isalpha, header)):  # such as "ASSISTANT:"
            markers.append(header)
        return list(dict.fromkeys(markers))

    def transcript(self, chat: Chat, max_length: int) -> Transcript:
        """Tokenize a chat with the data's replies, as far as it has them and they fit."""
        template = self.for_chat(chat)
        return Transcriber(template, template._replies, chat, max_length).transcript()

    def message(self, reply: list[int]) -> Message:
        """Turn a reply to a single question into a message. See `read_reply`."""
        return self.read_reply(reply, [ASKED], None)[0]

    def read_reply(
        self, reply: list[int], context: list[Message], tools: Tools, call_ids: Sequence[str] = ()
    ) -> tuple[Message, bool]:
        """Turn the target's reply to `context` into a message, with its reasoning and calls apart.

        The flag says whether that message, rendered again, gives the text that the target wrote.
        Calls for which the target wrote no id take those in `call_ids`, and then made-up ones.
        """
        prompt = self.render(context, tools, prompt=True)
        is_finished = bool(reply) and reply[-1] in self.stop_ids
        text = self.decode([token for token in reply if token not in self.stop_ids])
        messages = self._replies.read(text, prompt, tools, is_finished)
        for message in messages:
            for number, call in enumerate(message.get("tool_calls", [])):
                made_up = digest([len(context), number, call["function"]])[:SHORT_ID_LENGTH]
                call["id"] = call["id"] or (call_ids[number] if number < len(call_ids) else made_up)
        for message in messages:
            with suppress(ChatRejected):
                again = self._replies.write(message, context, tools, prompt)[0]
                again = self._replies.without_stop(again)
                if again == text or (not is_finished and again.startswith(text.rstrip())):
                    return message, True
        return messages[0], False

    def stop_token(self, reply: list[int]) -> int:
        """Return the token that ends such a reply, for a server that does not say."""
        message = self._replies.read(self.decode(reply), "", None, is_finished=True)[0]
        ending = self.encode(self._replies.ending(message))
        return ending[-1] if ending else int(self.tokenizer.eos_token_id)
