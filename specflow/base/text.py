"""Opens a user's file as bytes or as text, whatever its compression and encoding."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from pathlib import Path
from typing import BinaryIO, TextIO

from specflow.base.errors import UserError, first_line

_HEAD_BYTES = 1 << 20  # the encoding is detected from so much of a file
_NAME_THE_ENCODING = "Save it as UTF-8; for data, you can also set data.encoding"

# In a long English text, one foreign sentence would not count. So chardet gets only these passages.
_NON_ASCII_PASSAGE = re.compile(rb"[ -~]{0,12}[\x80-\xff](?:[ -~]{0,12}[\x80-\xff])*[ -~]{0,12}")
_SURE_CONFIDENCE = 0.2  # chardet's own threshold
_SURE_LEAD = 1.5  # times the confidence of any other reading
_SURE_BYTES = 8  # outside ASCII; with fewer, the confidence comes from the words around them
_CLOSE_SECOND = 0.9  # times the confidence of the best reading in Latin letters
_OTHER_LATIN_CODE_PAGES = ("cp1250", "cp1254", "cp1257", "cp1258")
# chardet's modern encodings lack these, which differ from Windows' in a few letters only.
_ISO_TWINS = {"cp1250": "iso8859-2", "cp1253": "iso8859-7", "cp1257": "iso8859-13"}
# What gives away the text of another code page, when it is read as Windows-1252.
_NOT_WESTERN = re.compile(
    r"[\ufffdðþýÐÞÝŠšŽžŸƒˆ˜¤¦¨¬¯¸]"  # characters that Western languages hardly use
    r"|[À-ÿ]{3}|\b[À-ÿ]{2}\b|[¡-ÿ]{4}"  # a word of another script
    r"|[a-z][À-Þ]|[A-Za-zÀ-ÿ][¡-¥§©«±¶¹»-¿†‡‰‹›‚„“”•™]+[a-zÀ-ÿ]"  # a capital or a sign in a word
    r"|[³¹¾€][a-z]{2}"  # a sign at its start
)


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
    is_wide = b"\0" in head  # as UTF-16 and UTF-32 are
    sample = head if is_wide or head.isascii() else b"\n".join(_NON_ASCII_PASSAGE.findall(head))
    candidates = chardet.detect_all(
        sample.replace(b"\x1b[", b""),  # a log's colours would make it look binary
        ignore_threshold=True,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        max_bytes=2 * _HEAD_BYTES,
        prefer_superset=True,
        compat_names=False,
    )
    encoding = candidates[0]["encoding"]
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
    confidences = {str(found["encoding"]): found["confidence"] for found in reversed(candidates)}
    if code_page := _sure_code_page(sample, encoding, confidences):
        return code_page
    raise UserError(
        f"{name} is not UTF-8, and its code page is ambiguous. {_NAME_THE_ENCODING}, such as "
        "cp1252 (Western), cp1250 (Central European) or cp1251 (Cyrillic)."
    )


def _sure_code_page(sample: bytes, best: str, confidences: dict[str, float]) -> str | None:
    """Return Windows-1252 if nothing speaks against it, or else a code page that is far ahead."""
    readings = {encoding: sample.decode(encoding, "replace") for encoding in confidences}

    def best_rival(reading: str, among: Iterable[str]) -> float:
        rivals = [other for other in among if readings.get(other, reading) != reading]
        return max((confidences[other] for other in rivals), default=0)

    western = sample.decode("cp1252", "replace")
    latin_rival = best_rival(western, _OTHER_LATIN_CODE_PAGES)
    is_likely = confidences.get("cp1252", 0) >= _CLOSE_SECOND * latin_rival
    if is_likely and not _NOT_WESTERN.search(western):
        return "cp1252"

    twin = sample.decode(_ISO_TWINS.get(best, best), "replace")
    if twin != readings[best] and not re.search("[\x80-\x9f\ufffd]", twin):  # it fits as well
        return None
    needed = max(_SURE_CONFIDENCE, _SURE_LEAD * best_rival(readings[best], readings))
    has_enough_bytes = sum(byte > 127 for byte in sample) >= _SURE_BYTES
    return best if has_enough_bytes and confidences[best] >= needed else None
