"""Finds a row's images, puts them in their places, and loads them. No URL is ever fetched.

While a row is read, an image's `url` is only a reference: a data URL, a path, or a mark that an
image of a column has still to fill. `load_images` makes checked data URLs of them.
"""

import base64
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from specflow.base.images import MAX_IMAGE_BYTES, TOO_LARGE, data_url
from specflow.chat.messages import BadRow, Chat, Message
from specflow.data.columns import bare_cells, column_key
from specflow.data.values import RowError, as_text, first_filled, is_blank, parse_if_text

# The `bare_key`s under which the APIs and data sets have an image's bytes, and its place.
CONTENT_KEYS = ("bytes", "base64", "data", "content")
PLACE_KEYS = ("image", "imageurl", "source", "url", "uri", "fileuri", "path")
STORED_KEYS = ("fileid", "s3location")  # the provider has the image, and the log has not
_BASE64_IMAGE = ("iVBORw0K", "/9j/", "R0lGOD", "UklGR")  # how PNG, JPEG, GIF and WebP start
# LLaVA's tag has a line to itself, and that line's end is no part of the question.
_TAG = re.compile(r"\n<image>\Z|<image>\n?")
_MAX_ROW_BYTES = 3 * MAX_IMAGE_BYTES


def is_image_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    if part.get("type") in ("blob", "uri", "file"):  # OpenTelemetry's, and Gemini's once typed
        kind = first_filled(bare_cells(part), "modality", "mimetype")
        return as_text(kind).startswith("image")
    return part.get("type") in ("image", "image_url", "input_image")


def image_reference(value: Any) -> str | None:
    """Return the data URL, other URL or path in a part or a cell, or None if it has none."""
    if isinstance(value, str):
        return f"data:;base64,{value}" if value.startswith(_BASE64_IMAGE) else value.strip()
    cells = bare_cells(value)
    if content := as_text(first_filled(cells, *CONTENT_KEYS)):
        return content if content.startswith("data:") else f"data:;base64,{content}"
    if first_filled(cells, *STORED_KEYS):
        raise RowError("an image is kept by the provider, and is not in the row")
    place = first_filled(cells, *PLACE_KEYS)
    return None if place is None else image_reference(place)


def listed_images(cells: dict[str, Any]) -> list[Any]:
    """Return the images in a row's filled image columns, or in such fields of a message."""
    # Beside `image`, a column such as `image_url` says where that came from.
    names = [name for name in cells if "_" not in column_key(name)] or list(cells)
    if len(names) > 1:
        raise RowError(f"it has images under both {names[0]} and {names[1]}")
    value = cells[names[0]] if names else []
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = parse_if_text(value, names[0])
    images = value if isinstance(value, list) else [value]
    return [image for image in images if not is_blank(image) and image != {}]


def place_images(messages: list[Message], images: list[Any]) -> None:
    """Give listed images to the marks: parts that name no image, or else `<image>` tags.

    If there are neither, the images go before the first question.
    """
    questions = [message for message in messages if message["role"] == "user"] or messages
    if images and not _entries(messages):
        for message in questions:
            _mark_tags(message)
        if not _entries(messages):
            questions[0]["images"] = [{"offset": 0, "url": None} for _ in images]
    marks = [entry for entry in _entries(messages) if not isinstance(entry["url"], str)]
    if len(marks) != len(images):
        raise RowError(
            f"its messages have places for {len(marks)} images, and {len(images)} are beside them"
        )
    for index, (mark, image) in enumerate(zip(marks, images, strict=True)):
        if mark["url"] not in (None, index):
            raise RowError("the indexes of its image parts are not in order")
        mark["url"] = image_reference(image)
        if mark["url"] is None:
            raise RowError("an image has neither bytes nor a path")


def _entries(messages: list[Message]) -> list[dict[str, Any]]:
    return [entry for message in messages for entry in message.get("images", [])]


def _mark_tags(message: Message) -> None:
    message["content"], *later_texts = _TAG.split(message["content"])
    for text in later_texts:
        message.setdefault("images", []).append({"offset": len(message["content"]), "url": None})
        message["content"] += text


@dataclass(frozen=True)
class ImageFile:
    """A file that a row names, and the folder that it has to be in. A hub data set has none."""

    folder: str | None
    name: str

    def path(self) -> Path:
        """Return where it is, without links. A `ValueError` says why it must not be read."""
        name = self.name.replace("\\", "/")
        if name.startswith("file:///"):
            name = unquote(name.removeprefix("file://"))
        if "://" in name:
            raise ValueError("is a URL, and none is ever fetched")
        if self.folder is None:
            raise ValueError("is a path, which in a hub data set needs data.image_folder")
        try:
            folder = Path(self.folder).resolve()
            path = (folder / name).resolve()
            if not (path.is_relative_to(folder) or path.parent in _hub_blobs(folder)):
                raise ValueError("is outside the folder of its data file, or of data.image_folder")
            if not path.is_file():
                raise ValueError("is missing, or is no regular file")
            if path.stat().st_size > MAX_IMAGE_BYTES:
                raise ValueError(TOO_LARGE)
            path.open("rb").close()
        except (OSError, RuntimeError):  # the second is for a loop of links
            raise ValueError("cannot be read") from None
        return path


def _hub_blobs(folder: Path) -> list[Path]:
    """In the hub's cache, each file of a data set is a link to one in that set's `blobs`."""
    return [parent / "blobs" for parent in folder.parents if parent.name.startswith("datasets--")]


def locate_images(messages: list[Message], folder: Path | None) -> None:
    """Make an `ImageFile` of each reference that is no data URL."""
    for entry in _entries(messages):
        if not entry["url"].startswith("data:"):
            entry["url"] = ImageFile(str(folder) if folder else None, entry["url"])


def load_images(row: Chat | BadRow) -> Chat | BadRow:
    """Return the row with each image as a checked data URL, or else why it cannot be used."""
    if isinstance(row, BadRow):
        return row
    size = 0
    for number, entry in enumerate(_entries(row.messages), 1):
        image = entry["url"]
        try:
            content = image.path().read_bytes() if isinstance(image, ImageFile) else _decoded(image)
            entry["url"] = data_url(content)
        except ValueError as error:
            is_name = isinstance(image, ImageFile) and len(image.name) <= 200
            return BadRow(row.origin, f"its image {image.name if is_name else number!r} {error}")
        size += len(content)
        if size > _MAX_ROW_BYTES:
            return BadRow(row.origin, f"its images have more than {_MAX_ROW_BYTES // 10**6} MB")
    return row


def _decoded(url: str) -> bytes:
    """Google's SDK writes base64 with the letters of URLs, and some writers omit the padding."""
    try:
        return base64.urlsafe_b64decode(url.partition(",")[2] + "==")
    except ValueError:
        raise ValueError("is not valid base64") from None
