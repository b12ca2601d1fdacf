"""Names the parts and columns that hold images and other media. `Chat.had_media` tells of them."""

MEDIA_PARTS = frozenset(
    f"{prefix}{kind}{suffix}"
    for kind in ("image", "audio", "video", "file", "document")
    for prefix, suffix in (("", ""), ("input_", ""), ("", "_url"), ("", "_embeds"), ("", "_pil"))
) | {"blob", "uri"}  # OpenTelemetry's
# Columns, or keys of a message, that hold media beside the text.
_MEDIA_KEYS = {
    f"{kind}{suffix}"
    for kind in ("image", "img", "audio", "video")
    for suffix in ("", "s", "_url", "_urls", "_path", "_paths", "_file", "_1")
}


def is_media_key(name: object) -> bool:
    return str(name).strip().lower() in _MEDIA_KEYS
