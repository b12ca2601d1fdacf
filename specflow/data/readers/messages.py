"""Brings messages in any of the known forms to that of `Chat`.

A message's content is a string, or a list of "parts" such as {"type": "text", "text": "Hi"}. Each
role, part and key is read, is listed here as harmless, or refuses the row.
"""

from itertools import groupby, pairwise
from typing import Any

from specflow.chat.messages import Message, content_parts
from specflow.data.columns import bare_keys, check_keys, is_image_key, is_media_key
from specflow.data.logs import bedrock, gemini
from specflow.data.logs.harmony import HARMONY_KEYS, HarmonyMessage
from specflow.data.logs.langchain import is_langchain_message, langchain_message
from specflow.data.readers import images
from specflow.data.readers.tools import read_calls
from specflow.data.values import RowError, as_list, as_object, as_text, first_filled, is_blank

_CALL_ROLE = "function_call"  # ShareGPT gives a tool call a turn of its own
_SPELLINGS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter", "customer"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "bard", "bing", "agent"),
    "tool": ("tool", "function", "observation", "ipython", "function_response", "tool_response"),
    _CALL_ROLE: (_CALL_ROLE, "tool_call"),
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
_CALL_ID_KEYS = ("tool_call_id", "tool_use_id", "call_id")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")

# What APIs and data sets note about a message or a part. No chat template shows it.
_HARMLESS = bare_keys(
    "type id name status phase finish_reason stop_reason stop_sequence model usage annotations "
    "citations logprobs cache_control prompt_cache_breakpoint signature thought_signature "
    "encrypted_content provider_specific_fields metadata timestamp time created created_at "
    "message_id parent_id turn_identifier language lang country state hashed_ip header markdown "
    "weight loss_mask label source openai_id system_fingerprint"
)
_MESSAGE_KEYS = _HARMLESS | bare_keys(" ".join(_ROLE_KEYS + _CONTENT_KEYS))
_KEYS_BY_ROLE = {
    "assistant": _MESSAGE_KEYS
    | bare_keys(" ".join(REASONING_KEYS))
    | bare_keys("tool_calls function_call parsed thinking_blocks reasoning_details"),
    "tool": _MESSAGE_KEYS | bare_keys(" ".join(_CALL_ID_KEYS)),
}

_MEDIA_PARTS = frozenset(
    f"{prefix}{kind}{suffix}"
    for kind in ("image", "audio", "video", "file", "document")
    for prefix, suffix in (("", ""), ("input_", ""), ("", "_url"), ("", "_embeds"), ("", "_pil"))
) | {"blob", "uri"}  # OpenTelemetry's
_IMAGE_KEYS = _HARMLESS.union(
    images.CONTENT_KEYS,
    images.PLACE_KEYS,
    images.STORED_KEYS,
    bare_keys("detail uuid format mime_type media_type modality source_type display_name"),
)
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "reasoning_text", "summary_text")
_THOUGHT_PARTS = ("thinking", "reasoning")
_CALL_PARTS = ("tool_use", "tool_call")
_RESULT_PARTS = ("tool_result", "tool_call_response")
_PARTS = _MEDIA_PARTS.union(
    _TEXT_PARTS, _THOUGHT_PARTS, _CALL_PARTS, _RESULT_PARTS, ["redacted_thinking"]
)


def is_message_list(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    if not isinstance(first, dict):
        return False
    return any(str(key).strip().lower() in _ROLE_KEYS for key in first) or (
        is_langchain_message(first) and bool(first.keys() & {"content", "data", "kwargs"})
    )


def role_of(spelling: str) -> str | None:
    return _ROLES.get(spelling.strip().lower())


def is_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    if value.get("type") is None:
        return [key for key, child in value.items() if child is not None] == ["text"]
    return as_text(value["type"]) in _PARTS


class Conversation:
    """Collects the messages of one row. `media` has its columns of images, sound and video."""

    def __init__(
        self,
        uses_images: bool = False,
        media: dict[str, Any] | None = None,
        is_logged: bool = False,
    ) -> None:
        self.messages: list[Message] = []
        self.tools: list[Any] = []  # those that stood among the messages
        self.had_media = False  # that no message holds
        self._uses_images = uses_images
        self.is_logged = is_logged
        self.column_images = self._images_among(media or {})
        self._thinker: Message | None = None  # the last message, if it has only reasoning so far

    def add_all(self, value: Any) -> None:
        if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
            value = _columns_to_messages(value)
        for item in as_list(value, "messages"):
            self.add(item)

    def add(self, item: Any) -> None:
        """Add a message, or an item of the Responses API."""
        fields = as_object(item, "a message")
        if len(fields) != 2 or "role" not in fields:
            if is_langchain_message(fields):
                fields = as_object(langchain_message(fields), "a message")
            elif not HARMONY_KEYS.isdisjoint(fields) or isinstance(fields.get("author"), dict):
                fields = as_object(HarmonyMessage.read(fields).item(), "a message")
        if "type" in fields and fields.keys().isdisjoint(_ROLE_KEYS):
            self._add_item(fields)
        else:
            self._add_message(fields)

    def _add_item(self, item: dict[str, Any]) -> None:
        kind = item["type"]
        if kind == "reasoning":
            check_keys(item, _HARMLESS | {"content", "summary"}, "the reasoning")
            self._add_reply("", self.text(first_filled(item, "content", "summary")), [])
            self._thinker = self.messages[-1]
        elif kind == "function_call":
            self._add_calls(item)
        elif kind == "harmony_call":
            self._add_calls({"name": item["name"], "arguments": self.text(item.get("content"))})
        elif kind == "function_call_output":
            self._add_result(item, _payload(item, ("output",), ("call_id",)))
        else:
            raise RowError(f"unknown kind of item {kind!r:.40}")

    def _add_message(self, fields: dict[str, Any]) -> None:
        role = _read_role(fields)
        media = {key: fields.pop(key) for key in list(fields) if is_media_key(key)}
        listed = self._images_among(media, is_allowed=role in ("user", "tool"))
        if listed and all(isinstance(image, dict) and "offset" in image for image in listed):
            fields["content"], listed = _stored_parts(fields.get("content", ""), listed), []
        check_keys(fields, _KEYS_BY_ROLE.get(role, _MESSAGE_KEYS), "a message")
        content = _only(fields, _CONTENT_KEYS, "a message")
        if isinstance(content, list) and (role not in ("tool", _CALL_ROLE) or "parts" in fields):
            content = _typed_parts(content, gemini.Part if "parts" in fields else bedrock.Block)

        if role == _CALL_ROLE:
            self._add_calls(content)
        elif role == "assistant":
            calls = read_calls(_only(fields, ("tool_calls", "function_call"), "a message"))
            self.add_reply(content, _reasoning(fields), calls)
        elif role == "tool" and not listed and _is_tool_definition(content, fields):
            self.tools.append(content)
        else:
            self._add_turn(role, content, fields)
        if listed:
            images.place_images(self.messages[-1:], listed)

    def _images_among(self, media: dict[str, Any], is_allowed: bool = True) -> list[Any]:
        """Return the images in a row's or a message's cells for media. The rest is left out."""
        filled = {key: cell for key, cell in media.items() if not is_blank(cell)}
        if self._uses_images and is_allowed and all(map(is_image_key, filled)):
            return images.listed_images(filled)
        self.had_media |= bool(filled)
        return []

    def _add_turn(self, role: str, content: Any, fields: dict[str, Any]) -> None:
        """Add what the user, the system or a tool says. Tools' results may be among its parts."""
        results, content = _split_parts(content, _RESULT_PARTS)
        for part in results:
            result = _payload(part, ("content", "response", "result"), _CALL_ID_KEYS)
            call_id = first_filled(part, *_CALL_ID_KEYS, "id")
            self._add_result(part | {"tool_call_id": call_id}, result)
        if results and not content:
            return
        if role == "tool":
            self._add_result(fields, content)
            return
        message = self.message(role, content)
        has_content = not is_blank(message["content"]) or "images" in message
        # An empty user message is kept, so that the row is refused for it.
        if has_content or (role == "user" and not results):
            self.messages.append(message)
            if self.is_logged and not is_blank(fields.get("name")):  # a server renders it
                message["name"] = as_text(fields["name"])

    def add_reply(
        self, content: Any, reasoning: Any = None, calls: list[dict[str, Any]] | None = None
    ) -> None:
        """Add an assistant's message. Reasoning and calls may also be among the content's parts."""
        thought_parts, content = _split_parts(content, _THOUGHT_PARTS)
        call_parts, content = _split_parts(content, _CALL_PARTS)
        _, content = _split_parts(content, ("redacted_thinking",))
        keys = ("text", *REASONING_KEYS, "value", "content")
        thought = self.text(_data_as_json(reasoning))
        if thought_parts:
            in_parts = self.text([self.text(_payload(part, keys)) for part in thought_parts])
            thought = in_parts if thought in ("", in_parts) else f"{thought}\n{in_parts}"
        all_calls = (calls or []) + read_calls(list(map(_call_in_part, call_parts)))
        self._add_reply(self.text(_data_as_json(content)), thought, all_calls)

    def _add_reply(self, text: str, thought: str, calls: list[dict[str, Any]]) -> None:
        if self.messages and self.messages[-1] is self._thinker:
            thought = self.text([self.messages.pop().get("reasoning_content"), thought])
        message: Message = {"role": "assistant", "content": text}
        if thought:
            message["reasoning_content"] = thought
        if calls:
            message["tool_calls"] = calls
        self.messages.append(message)

    def _add_calls(self, value: Any) -> None:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.add_reply(None)
        self._thinker = None
        if calls := read_calls(value):
            self.messages[-1].setdefault("tool_calls", []).extend(calls)

    def _add_result(self, fields: dict[str, Any], content: Any) -> None:
        message = self.message("tool", _data_as_json(content))
        if call_id := as_text(first_filled(fields, *_CALL_ID_KEYS)):
            message["tool_call_id"] = call_id
        if name := as_text(first_filled(fields, "name")):
            message["name"] = name
        self.messages.append(message)

    def message(self, role: str, content: Any) -> Message:
        """Make a message of a string or a list of parts. Nothing is put beside an image."""
        parts = content if isinstance(content, list) else [content]
        if not (self._uses_images and role != "system" and any(map(images.is_image_part, parts))):
            return {"role": role, "content": self.text(content)}
        text, entries = "", []
        for are_images, run in groupby(parts, images.is_image_part):
            if are_images:
                entries += [{"offset": len(text), "url": _reference(part)} for part in run]
            else:
                others = list(run)
                text += self.text(others) or "".join(map(_spacing, others))
        return {"role": role, "content": text, "images": entries}

    def text(self, content: Any) -> str:
        """Return the text of a string or a list of parts, one part per line. Media are left out."""
        if not isinstance(content, list | dict):
            return as_text(content)
        texts = []
        for part in content if isinstance(content, list) else [content]:
            if not isinstance(part, list | dict):
                texts.append(as_text(part))
                continue
            if isinstance(part, list) or not part.keys() & {"type", "text"}:
                raise RowError(f"expected text, not {content!r:.40}")
            kind, source = as_text(part.get("type")) or "text", part.get("source") or {}
            has_text = isinstance(source, dict) and source.get("type") in ("text", "content")
            if kind in _TEXT_PARTS:
                texts.append(self.text(_payload(part, ("text", "content", "value", "refusal"))))
            elif kind == "document" and has_text:  # Anthropic's
                check_keys(part, _HARMLESS | {"title", "context"}, "a document")
                body = self.text(_payload(source, ("data", "content"), ("media_type",)))
                texts += [as_text(part.get("title")), as_text(part.get("context")), body]
            elif kind in _MEDIA_PARTS:
                self.had_media = True
            else:
                raise _unknown_part(part)
        return "\n".join(text for text in texts if text)


def _data_as_json(content: Any) -> Any:
    """A model's or a tool's reply may be data, and not text or parts."""
    parts = content if isinstance(content, list) else [content]
    has_text_parts = bool(_split_parts(content, _TEXT_PARTS)[0])
    if has_text_parts or all(isinstance(part, str | None) or is_part(part) for part in parts):
        return content
    return as_text(content)


def _reference(part: dict[str, Any]) -> Any:
    """A part that only marks a place may have the image's `index` in its column."""
    check_keys(part, _IMAGE_KEYS, "an image")
    index = part.get("index")
    return images.image_reference(part) or (index if isinstance(index, int) else None)


def _spacing(part: Any) -> str:
    """A blank text part counts only where it is all that stands beside an image."""
    return as_text(part.get("text")) if isinstance(part, dict) else ""


def _stored_parts(content: Any, entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the parts of a message that is in the form of `Chat` already."""
    offsets = [entry["offset"] for entry in entries]
    is_typed = isinstance(content, str) and all(isinstance(offset, int) for offset in offsets)
    if not (is_typed and all(a <= b for a, b in pairwise([0, *offsets, len(content)]))):
        raise RowError("the offsets of a message's images do not fit its text")
    return content_parts({"content": content, "images": [{"url": None} | x for x in entries]})


def _payload(part: dict[str, Any], keys: tuple[str, ...], other_keys: tuple[str, ...] = ()) -> Any:
    """Return what a part holds under any of `keys`, once all its keys are known."""
    check_keys(part, _HARMLESS | bare_keys(" ".join(keys + other_keys)), "a part")
    return _only(part, keys, "a part")


def _only(fields: dict[str, Any], keys: tuple[str, ...], label: str) -> Any:
    """Return the value under any of these keys. Two that differ would lose one of them."""
    filled = [key for key in keys if key in fields and not is_blank(fields[key])]
    for key in filled[1:]:
        if fields[key] != fields[filled[0]]:
            raise RowError(f"{label} has both {filled[0]} and {key}")
    return fields[filled[0]] if filled else None


def _reasoning(fields: dict[str, Any]) -> Any:
    """LiteLLM and OpenRouter also keep it in blocks, for the provider that wrote it."""
    reasoning = _only(fields, REASONING_KEYS, "a message")
    if reasoning is not None:
        return reasoning
    blocks = as_list(first_filled(fields, "thinking_blocks", "reasoning_details"), "the reasoning")
    objects = [as_object(block, "the reasoning") for block in blocks]
    return [first_filled(block, "thinking", "text", "summary") for block in objects]


def _typed_parts(parts: list[Any], form: type[gemini.Part | bedrock.Block]) -> list[Any]:
    """Give a `type` to Gemini's or Bedrock's parts, and refuse those of an unknown type."""
    typed: list[Any] = []
    for part in parts:
        if isinstance(part, dict) and part.get("type") is None:
            typed += form.read(part).parts()
        elif isinstance(part, dict) and not is_part(part):
            raise _unknown_part(part)
        else:
            typed.append(part)
    return typed


def _split_parts(content: Any, types: tuple[str, ...]) -> tuple[list[Any], Any]:
    """Return the parts of these types, and the rest of the content."""
    if not isinstance(content, list):
        return [], content
    chosen: list[Any] = []
    rest: list[Any] = []
    for part in content:
        (chosen if isinstance(part, dict) and part.get("type") in types else rest).append(part)
    return chosen, rest


def _call_in_part(part: dict[str, Any]) -> Any:
    """A part is a call itself, or has one under one of these keys."""
    keys = ("value", "tool_call", "content", "text")
    return _payload(part, keys) if _only(part, keys, "a tool call") else part


def _is_tool_definition(content: Any, fields: dict[str, Any]) -> bool:
    """Langfuse lists the tools of a LangChain call as messages, which answer no call."""
    is_function = isinstance(content, dict) and content.get("type") == "function"
    return is_function and "function" in content and not first_filled(fields, *_CALL_ID_KEYS)


def _unknown_part(part: dict[str, Any]) -> RowError:
    return RowError(f"unknown kind of part {part.get('type') or ', '.join(part)!r:.40}")


def _columns_to_messages(columns: dict[str, list[Any]]) -> list[dict[str, Any]]:
    """Undo how older releases of `datasets` store a list of messages: as one list per key."""
    try:
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    except ValueError:
        raise RowError("messages must be a list of objects") from None


def _read_role(fields: dict[str, Any]) -> str:
    spelling = as_text(first_filled(fields, *_ROLE_KEYS)).strip().lower()
    if not spelling:
        raise RowError("a message has no role")
    if spelling not in _ROLES:
        raise RowError(f"unknown role {spelling!r:.40}")
    return _ROLES[spelling]
