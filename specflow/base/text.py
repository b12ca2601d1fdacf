"""Opens a user's file as bytes or as text, whatever its compression and encoding.

Valid UTF-8 is read as UTF-8. For anything else, charset_normalizer names the encoding.
"""

import codecs
import gzip
import io
import logging
import math
import re
import statistics
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import islice
from pathlib import Path
from typing import IO, Any, TextIO, cast

import charset_normalizer

from specflow.base.errors import UserError, first_line

log = logging.getLogger(__name__)

BLOCK_BYTES = 1 << 18
_GZIP_SIGNATURE = b"\x1f\x8b"

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_OPTIONS_FOR_LINES: dict[str, Any] = {"cp_isolation": _ENCODINGS}
# Almost any bytes decode as UTF-16 without a byte-order mark, so that is a candidate only where
# there are zero bytes. There, no candidate is dropped for looking untidy, as emoji do.
_OPTIONS_FOR_ZERO_BYTES: dict[str, Any] = {
    "cp_isolation": [*_ENCODINGS, "utf_16_le", "utf_16_be"],
    "threshold": math.inf,
}

_HEAD_BYTES = 4096
_MAX_SAMPLES = 25
# A sample that ends in half a character would rule out the right encoding. Neither of these does.
_SHORT_LINE = re.compile(rb"[^\r\n]{1,400}[\x80-\xbf]{0,3}")
_WHOLE_WIDE_CHARACTERS = re.compile(rb"(?:.{4})*..[^\xd8-\xdb][\0-\x7f]", re.DOTALL)


@contextmanager
def open_bytes(file: Path) -> Iterator[IO[bytes]]:
    """Open a file, unpacking it if it is gzipped. An error while reading becomes a `UserError`."""
    try:
        with file.open("rb") as stream:
            if stream.peek(2).startswith(_GZIP_SIGNATURE):
                with gzip.open(stream) as unpacked:
                    yield cast(IO[bytes], unpacked)
            else:
                yield stream
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(
            f"{file} is a damaged or cut-off gzip file ({first_line(error)}). "
            "Download or compress it again."
        ) from error
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror or first_line(error)}.") from error


@contextmanager
def open_text(file: Path) -> Iterator[TextIO]:
    """Open a file as a stream of text, in which every kind of line end is a line feed.

    Bytes that do not fit the file's encoding become lone surrogates, so that a reader can refuse
    the one row that holds them. A file in an unsupported encoding raises a `UserError`.
    """
    with open_bytes(file) as stream:
        utf8 = io.BufferedReader(_Utf8Stream(_decode_blocks(stream, printable_name(file))))
        with io.TextIOWrapper(utf8, encoding="utf-8", errors="surrogatepass") as text:
            yield text


def printable_name(file: Path) -> str:
    """Return the path as text that can be printed and stored, even if its bytes are not UTF-8."""
    return str(file).encode("utf-8", "replace").decode()


def _decode_blocks(stream: IO[bytes], name: str) -> Iterator[str]:
    """Decode a stream. Its encoding is chosen where it first matters, however far in that is."""
    block = stream.read(BLOCK_BYTES)
    if b"\0" in block[:_HEAD_BYTES]:
        # UTF-16 and UTF-32 cannot be split into lines before they are decoded.
        samples, options = [_uncut_head(block)], _OPTIONS_FOR_ZERO_BYTES
    else:
        while block.isascii():
            if not block:
                return
            yield block.decode("ascii")
            block = stream.read(BLOCK_BYTES)
        block += stream.read(BLOCK_BYTES)  # the first accent may lie across the block's end
        samples, options = _non_ascii_lines(block), _OPTIONS_FOR_LINES

    # Each line is judged alone, so that one damaged line does not decide for the whole file.
    encoding = statistics.mode(_encoding_of(sample, options) for sample in samples)
    decoder = _decoder(encoding, name)
    while block:
        yield decoder.decode(block)
        block = stream.read(BLOCK_BYTES)
    yield decoder.decode(b"", final=True)


def _encoding_of(sample: bytes, options: dict[str, Any]) -> str | None:
    # The library takes some valid UTF-8, such as a line whose only symbol is "™", for Windows-1252.
    is_valid_utf_8 = sample.decode("utf-8", "ignore").encode() == sample
    if is_valid_utf_8 and b"\0" not in sample:  # zero bytes are valid too, but suggest UTF-16
        return "utf_8"
    match = charset_normalizer.from_bytes(sample, **options).best()
    return match.encoding if match else None


def _non_ascii_lines(block: bytes) -> list[bytes]:
    """Pick the lines that tell encodings apart. Among much ASCII, the library overlooks them."""
    lines = (match.group() for match in _SHORT_LINE.finditer(block))
    return list(islice((line for line in lines if not line.isascii()), _MAX_SAMPLES))


def _uncut_head(block: bytes) -> bytes:
    if len(block) <= _HEAD_BYTES:
        return block
    head = block[:_HEAD_BYTES]
    match = _WHOLE_WIDE_CHARACTERS.match(head)
    return match.group() if match else head


def _decoder(encoding: str | None, name: str) -> codecs.IncrementalDecoder:
    if encoding is None:
        raise UserError(
            f"{name} is a binary file, or text that is not in UTF-8, UTF-16 or Windows-1252. "
            "Save it as UTF-8."
        )
    if encoding == "utf_8":
        return codecs.getincrementaldecoder("utf_8_sig")("surrogateescape")
    if encoding == "cp1252":
        _warn_once(name, "Windows-1252")
        return codecs.getincrementaldecoder(encoding)("surrogateescape")
    if encoding in ("utf_16_le", "utf_16_be"):
        _warn_once(name, "UTF-16")
    return codecs.getincrementaldecoder(encoding)("replace")


@cache  # a run opens each file several times
def _warn_once(name: str, encoding: str) -> None:
    log.warning("%s does not look like UTF-8; reading it as %s.", name, encoding)


class _Utf8Stream(io.RawIOBase):
    """Serves blocks of text as UTF-8 bytes, for `io.TextIOWrapper` to split into lines."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self._blocks = blocks
        self._current = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self._current.readinto(buffer)):
            block = next(self._blocks, None)
            if block is None:
                return 0
            self._current = io.BytesIO(block.encode("utf-8", "surrogatepass"))
        return count
