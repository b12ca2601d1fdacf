"""Defines when two requests are the same prompt, and keeps sets of prompts as hashes.

They are the same if they have the same questions, images, tool calls and tool results, unless both
have a system prompt or tools, and those differ. Letter case and spacing do not count. Nor does the
text of earlier replies, which training replaces. An image counts by the bytes of its file.

So "Why?" is the same prompt as "why?" under any system prompt. But "Sum it up" under two system
prompts, each with a document of its own, is two prompts.
"""

import hashlib
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

import numpy

from specflow.base.errors import UserError
from specflow.base.files import digest
from specflow.chat.messages import (
    Chat,
    Message,
    Turns,
    content_parts,
    is_reply,
    measured_points,
    reply_points,
)

# In a folder of rows, of hidden states or of a draft: the prompts that the draft has learned.
TRAINED_PROMPTS = "trained_prompts.bin"
_HASH_TYPE = numpy.dtype("<u8")


def _words(message: Message) -> list[str]:
    """An image is a word in capitals, which no text has once its letter case is gone."""
    words = []
    for part in content_parts(message):
        if "text" in part:
            words += unicodedata.normalize("NFKC", part["text"]).casefold().split()
        else:
            words.append(f"IMAGE{hashlib.sha256(part['image_url']['url'].encode()).hexdigest()}")
    return words


def _tool_calls_digest(message: Message) -> str:
    functions = [call["function"] for call in message.get("tool_calls", [])]
    return digest(functions) if functions else ""


def message_text(message: Message) -> str:
    return " ".join([message["role"], _tool_calls_digest(message), *_words(message)])


def _extend_key(key: bytes, text: str) -> bytes:
    return hashlib.blake2b(key + text.encode(errors="replace"), digest_size=16).digest()


class RequestKey(NamedTuple):
    """Two hashes of a request. They are equal if it has no system prompt and no tools."""

    whole: bytes
    bare: bytes  # without the system prompts and the tools

    def own_hashes(self) -> list[int]:
        """What stands for this request in a `Prompts`."""
        if self.whole == self.bare:
            return _shortened(self.bare)
        return _shortened(self.whole, self._under_any_system_prompt())

    def matching_hashes(self) -> list[int]:
        """Any request that is the same prompt has one of these among its `own_hashes`."""
        if self.whole == self.bare:
            return _shortened(self.bare, self._under_any_system_prompt())
        return _shortened(self.whole, self.bare)

    def _under_any_system_prompt(self) -> bytes:
        return _extend_key(self.bare, "any system prompt")


def _shortened(*keys: bytes) -> list[int]:
    return [int.from_bytes(key[: _HASH_TYPE.itemsize], "little") for key in keys]


def request_keys(chat: Chat) -> dict[int, RequestKey]:
    """Hash each of the chat's requests, by its reply point, in time linear in the chat's length."""
    whole = _extend_key(b"request", digest(chat.tools or None))
    bare = _extend_key(b"request", digest(None))
    keys = [RequestKey(whole, bare)]  # after each number of messages
    for message in chat.messages:
        calls = _tool_calls_digest(message)
        if message["role"] != "assistant" or calls:
            text = calls or message_text(message)
            whole = _extend_key(whole, text)
            bare = bare if message["role"] == "system" else _extend_key(bare, text)
        keys.append(RequestKey(whole, bare))
    return {point: keys[point] for point in reply_points(chat.messages)}


def dialogue_keys(chat: Chat) -> tuple[bytes | None, list[bytes]]:
    """Hash every message but the system's, replies included. A chat without a reply has no key.

    That finds the rows of a conversation whose system prompt changes, as with a clock or retrieved
    passages. Returns the whole chat's key, and those of its beginnings up to the last question.
    """
    dialogue = b"dialogue"
    keys: list[bytes] = []  # after each message since a reply
    earlier_count = 0
    for message in chat.messages:
        role = message["role"]
        if role in ("user", "tool"):
            earlier_count = len(keys)
        if role in ("user", "tool") or is_reply(message):
            dialogue = _extend_key(dialogue, message_text(message))
            if keys or role == "assistant":
                keys.append(dialogue)
    return dialogue if keys else None, keys[:earlier_count]


def first_question(chat: Chat) -> list[str]:
    """Return the words of a chat's first question, whatever their letter case and spacing."""
    questions = (message for message in chat.messages if message["role"] == "user")
    return next(filter(None, map(_words, questions)), [])


def measured_keys(chats: Iterable[Chat], turns: Turns | None) -> Iterator[RequestKey]:
    """The requests that `eval.turns` measures."""
    for chat in chats:
        keys = request_keys(chat)
        yield from (keys[point] for point in measured_points(chat, turns))


class Prompts:
    """A set of prompts, as 64-bit hashes. Its file has them in rising order, little-endian."""

    def __init__(self, hashes: Iterable[int] = ()) -> None:
        self.hashes = numpy.unique(numpy.fromiter(hashes, _HASH_TYPE))

    @classmethod
    def of(cls, chats: Iterable[Chat]) -> Self:
        """Every request of these chats."""
        keys = (key for chat in chats for key in request_keys(chat).values())
        return cls(value for key in keys for value in key.own_hashes())

    @classmethod
    def matching(cls, requests: Iterable[RequestKey]) -> Self:
        """Every request that would be the same prompt as one of these."""
        return cls(value for key in requests for value in key.matching_hashes())

    @classmethod
    def read(cls, *files: Path | None) -> Self:
        """Join the files. One that is absent adds nothing, as for a draft of another tool."""
        contents = {file: file.read_bytes() for file in files if file and file.exists()}
        for file, content in contents.items():
            if len(content) % _HASH_TYPE.itemsize:
                raise UserError(f"{file} is cut off. Copy it again.")
        return cls(numpy.frombuffer(b"".join(contents.values()), _HASH_TYPE))

    def write(self, folder: Path) -> None:
        """Write `TRAINED_PROMPTS`, unless no prompt is known."""
        if len(self):
            (folder / TRAINED_PROMPTS).write_bytes(self.hashes.tobytes())

    def __len__(self) -> int:
        return len(self.hashes)

    def __or__(self, other: "Prompts") -> "Prompts":
        return Prompts(numpy.union1d(self.hashes, other.hashes))

    def __and__(self, other: "Prompts") -> "Prompts":
        return Prompts(numpy.intersect1d(self.hashes, other.hashes))

    def has_same(self, request: RequestKey) -> bool:
        """Whether the set has a request that is the same prompt as this one."""
        return any(map(self._has, request.matching_hashes()))

    def has_part_of(self, chat: Chat) -> bool:
        """Whether one of the chat's own requests is in a set that `matching` made."""
        keys = request_keys(chat).values()
        return any(self._has(value) for key in keys for value in key.own_hashes())

    def _has(self, value: int) -> bool:
        index = self.hashes.searchsorted(_HASH_TYPE.type(value))
        return bool(index < len(self) and self.hashes[index] == value)
