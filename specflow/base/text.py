"""Opens a user's file as bytes or as text, whatever its compression and encoding."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from io import TextIOWrapper
from pathlib import Path
from typing import BinaryIO, TextIO

from specflow.base.errors import UserError, first_line

log = logging.getLogger(__name__)

_HEAD_BYTES = 1 << 20  # the encoding is detected from so much of a file
_NAME_THE_ENCODING = "Save it as UTF-8; for data, you can also set data.encoding"


@contextmanager
def open_bytes(file: Path) -> Iterator[BinaryIO]:
    """Open a file, and unpack it as its suffix says. Errors while reading become `UserError`s."""
    from lzma import LZMAError
    from zlib import error as ZlibError

    import fsspec
    from backports.zstd import ZstdError

    # Unlike `fsspec.open`, this does not take a name with "::" in it for a chain of URLs.
    disk = fsspec.filesystem("file")
    try:
        with fsspec.core.OpenFile(disk, str(file.absolute()), compression="infer") as stream:
            yield stream
    except (OSError, EOFError, LZMAError, ZlibError, ZstdError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise UserError(f"Cannot read {printable_name(file)}: {error.strerror}.") from error
        raise UserError(
            f"{printable_name(file)} is a damaged or cut-off {file.suffix} file "
            f"({first_line(error)}). Download or compress it again."
        ) from error


@contextmanager
def open_text(file: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Open a file as text, in which every kind of line end is a line feed.

    Bytes that do not fit the encoding become lone surrogates, so that a reader can refuse the one
    row that holds them.
    """
    encoding = encoding or _detect_encoding(file)
    with open_bytes(file) as stream:
        try:
            yield TextIOWrapper(stream, encoding, errors="surrogateescape")
        except UnicodeError as error:  # in UTF-16 and UTF-32, bad bytes cannot be escaped
            raise UserError(
                f"{printable_name(file)} is not valid {encoding}. {_NAME_THE_ENCODING}."
            ) from error


def printable_name(file: Path) -> str:
    """Return the path as text that can be printed and stored, even if its bytes are not UTF-8."""
    return str(file).encode("utf-8", "replace").decode()


def _detect_encoding(file: Path) -> str:
    import chardet

    name = printable_name(file)
    with open_bytes(file) as stream:
        head = stream.read(_HEAD_BYTES) + stream.readline(4096)
    encoding = chardet.detect(
        head.replace(b"\x1b[", b""),  # a log's colours would make it look binary
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        max_bytes=2 * _HEAD_BYTES,
        prefer_superset=True,
        compat_names=False,
    )["encoding"]
    if encoding is None:
        raise UserError(
            f"{name} is not text. If it is compressed, end its name in .gz or the like. "
            "Save a spreadsheet as CSV, and unpack an archive."
        )
    if encoding.startswith("utf"):
        return encoding
    if head.isascii():  # what follows may not be
        return "utf-8"

    # One damaged byte makes chardet rule out UTF-8, and every other accent would be misread.
    as_utf_8 = head.decode("utf-8", "replace")
    if len(re.findall("[\x80-\ufffc\U00010000-\U0010ffff]", as_utf_8)) >= as_utf_8.count("\ufffd"):
        raise UserError(f"{name} mixes UTF-8 with other bytes. {_NAME_THE_ENCODING}.")
    _warn_once(name, encoding)
    return encoding


@cache  # a run opens each file several times
def _warn_once(name: str, encoding: str) -> None:
    log.warning("Reading %s as %s. If that is wrong: %s.", name, encoding, _NAME_THE_ENCODING)
