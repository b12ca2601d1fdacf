"""Opens a file as bytes or as text, whatever its compression and encoding."""

import codecs
import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TextIO, cast

from specflow.base.errors import UserError, first_line
from specflow.data.readers.values import MAX_CHARACTERS, TOO_LONG, RowError

log = logging.getLogger(__name__)

HEAD = 1 << 20  # how much of a file its encoding and its kind are judged by
_MARKS = (  # UTF-32's little-endian mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_WINDOWS = "specflow-windows-1252"


def _as_windows(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "surrogateescape"), error.end


codecs.register_error(_WINDOWS, _as_windows)


@contextmanager
def open_bytes(file: Path) -> Iterator[IO[bytes]]:
    try:
        with file.open("rb") as raw:
            if raw.peek(2)[:2] != b"\x1f\x8b":
                yield raw
                return
            with gzip.open(raw) as unpacked:
                yield cast(IO[bytes], unpacked)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(
            f"{file} is a damaged or cut-off gzip file ({first_line(error)}). "
            "Download or compress it again."
        ) from error
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror or first_line(error)}.") from error


def refuse_empty(file: Path) -> None:
    with open_bytes(file) as stream:
        head = stream.read(4096)
    if len(head) < 4096 and not head.strip(b" \t\r\n\0\xef\xbb\xbf\xff\xfe"):
        raise UserError(f"{file} is empty. Give a file with at least one row.")


def as_text_stream(stream: IO[bytes], head: bytes, name: str) -> TextIO:
    """Every kind of line end reads as a line feed. Undecodable bytes become lone surrogates."""
    encoding, errors = _encoding(head, name)
    return io.TextIOWrapper(stream, encoding, errors)


def _encoding(head: bytes, name: str) -> tuple[str, str]:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding, "replace"
    even, odd = head[:4096:2].count(0), head[1:4096:2].count(0)
    if max(even, odd) > len(head[:4096]) / 8 and min(even, odd) < max(even, odd) / 8:
        return "utf-16-be" if even > odd else "utf-16-le", "replace"
    if head.isascii():  # the first accent, further on, may be in either encoding
        return "utf-8", _WINDOWS
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(head, len(head) < HEAD)
    invalid = len(text) - len(text.encode("utf-8", "ignore").decode())
    valid = len(text) - len(text.encode("ascii", "ignore")) - invalid
    if not invalid or head.startswith(codecs.BOM_UTF8) or is_binary(text):
        return "utf-8-sig", "surrogateescape"
    # Western text has its accents one or two at a time; other scripts fill whole words.
    runs = re.findall(rb"[\x80-\xff]+", head)
    western = sum(len(run) for run in runs if len(run) < 4) > sum(map(len, runs)) / 2
    if valid >= invalid or (valid and western):
        return "utf-8", "surrogateescape"
    if not western and invalid > len(text) / 50:
        raise UserError(f"{name} is not in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    if not western:
        return "utf-8", "surrogateescape"
    log.warning("%s is not UTF-8; reading it as Windows-1252.", name)
    return "cp1252", "surrogateescape"


def is_binary(text: str) -> bool:
    sample = text[:8192]
    return len(re.findall("[\0-\x08\x0e-\x19]", sample)) > max(1, len(sample) / 100)


def numbered_lines(text: TextIO) -> Iterator[tuple[int, str | RowError]]:
    """Lines with their ends. One that is too long is passed over without being held in memory."""
    number = 0
    while line := text.readline(MAX_CHARACTERS + 1):
        number += 1
        if len(line) <= MAX_CHARACTERS or line.endswith("\n"):
            # Joined files have byte-order marks in the middle, and DOS ends a file with Ctrl-Z.
            yield number, line.lstrip("\ufeff\x1a")
            continue
        yield number, RowError(TOO_LONG)
        while line and not line.endswith("\n"):
            line = text.readline(HEAD)
