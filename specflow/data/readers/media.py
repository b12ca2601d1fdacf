"""Notices images and other media in a row. They are dropped, and such rows are counted."""

from typing import Any

from specflow.data.readers.values import as_text, is_blank

_MEDIA_PART_TYPES = ("image", "audio", "video", "file", "document")
# Columns, or fields of a message, that hold media beside the text.
_MEDIA_KEYS = {
    f"{kind}{suffix}"
    for kind in ("image", "img", "audio", "video")
    for suffix in ("", "s", "_url", "_urls", "_path", "_paths", "_file", "_1")
}


def is_media_key(name: object) -> bool:
    return str(name).strip().lower() in _MEDIA_KEYS


def document_text(part: dict[str, Any]) -> Any:
    """Return the text or the parts of an Anthropic document, or None if it is a file."""
    source = part.get("source")
    if part.get("type") != "document" or not isinstance(source, dict):
        return None
    return source.get("data") if source.get("type") == "text" else source.get("content")


def is_media_part(part: dict[str, Any]) -> bool:
    part_type = as_text(part.get("type"))
    return (
        document_text(part) is None
        and part_type.removeprefix("input_").removesuffix("_url") in _MEDIA_PART_TYPES
    )


def has_media_field(fields: dict[str, Any]) -> bool:
    return any(is_media_key(name) and not is_blank(value) for name, value in fields.items())


def holds_media(value: Any) -> bool:
    """Tell whether messages, or a message's content, have media. Calls' arguments do not count."""
    if isinstance(value, list):
        return any(map(holds_media, value))
    if not isinstance(value, dict):
        return False
    if is_media_part(value) or has_media_field(value):
        return True
    return any(holds_media(value.get(key)) for key in ("content", "value", "parts"))
