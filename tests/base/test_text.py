"""Bytes to text, whatever the encoding and wherever in the file it shows."""

import gzip

import pytest

from specflow.base.errors import UserError
from specflow.base.text import BLOCK_BYTES, open_text

ENGLISH = "How do I sort a list of numbers in place?\n"
FRENCH = "Un café, “noir”; 2 €?\n"
RUSSIAN = "Привет, как дела?\n"
OVER_A_MEBIBYTE = ENGLISH * 30_000


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "a.txt").write_bytes(content)
        with open_text(tmp_path / "a.txt") as text:
            return text.read()

    return read


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_encodings_and_line_ends(read, encoding, pack):
    saved = f"{ENGLISH[:-1]}\r\n{FRENCH[:-1]}\r{ENGLISH}"
    assert read(pack(saved.encode(encoding))) == ENGLISH + FRENCH + ENGLISH


def test_an_empty_file(read):
    assert read(b"") == ""


@pytest.mark.parametrize(
    "text", ["She left with €55 and paid €4 each.", "£5, €6, ¥7", "😀😀 lol", "OpenVINO™"]
)
def test_utf_8_with_symbols_is_not_taken_for_windows_1252(read, caplog, text):
    line = f'{{"prompt": "{text}"}}\n'
    assert read(line.encode()) == line
    assert not caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("boundary", [400, 4096, BLOCK_BYTES, 2 * BLOCK_BYTES])
def test_a_character_across_a_boundary(read, boundary, encoding):
    # The emoji starts two bytes before the boundary, and takes four.
    length = boundary - 2 if encoding == "utf-8" else boundary // 2 - 2
    text = ("word " * length)[:length] + "😀 and a café\n"
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late(read, caplog, encoding):
    text = OVER_A_MEBIBYTE + FRENCH + ENGLISH
    assert read(text.encode(encoding)) == text
    assert ("Windows-1252" in caplog.text) == (encoding == "cp1252")


@pytest.mark.parametrize("before", ["", OVER_A_MEBIBYTE], ids=["first", "late"])
@pytest.mark.parametrize("after", ["", ENGLISH * 500], ids=["last", "among English"])
def test_windows_1251_is_refused(read, before, after):
    with pytest.raises(UserError, match=r"a\.txt.*Save it as UTF-8"):
        read((before + RUSSIAN + after).encode("cp1251"))


def test_one_damaged_line_does_not_decide_the_encoding(read):
    assert read(b"caf\xc3\n" + FRENCH.encode() * 2) == "caf\udcc3\n" + FRENCH * 2
