"""Bytes to text, whatever the encoding."""

import pytest

from specflow.base.errors import UserError
from specflow.base.text import open_text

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


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_encodings_and_line_ends(read, encoding):
    saved = f"{ENGLISH[:-1]}\r\n{FRENCH[:-1]}\r{ENGLISH}"
    assert read(saved.encode(encoding)) == ENGLISH + FRENCH + ENGLISH


def test_an_empty_file(read):
    assert read(b"") == ""


@pytest.mark.parametrize(
    "text", ["She left with €55 and paid €4 each.", "£5, €6, ¥7", "😀😀 lol", "OpenVINO™"]
)
def test_utf_8_with_symbols_is_not_taken_for_windows_1252(read, caplog, text):
    line = f'{{"prompt": "{text}"}}\n'
    assert read(line.encode()) == line
    assert not caplog.text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [(FRENCH, "cp1252"), (RUSSIAN, "cp1251"), ("今日は何曜日ですか。\n", "cp932")],
)
def test_an_older_encoding_is_read_and_named(read, caplog, text, encoding):
    assert read(text.encode(encoding) * 3) == text * 3
    assert "data.encoding" in caplog.text


def test_the_first_accent_may_come_late(read):
    assert read((OVER_A_MEBIBYTE + FRENCH).encode()) == OVER_A_MEBIBYTE + FRENCH


def test_a_coloured_log_is_text(read):
    line = "\x1b[1;36m(APIServer)\x1b[0;0m café\n"
    assert read(line.encode() * 50) == line * 50


def test_a_damaged_byte_does_not_turn_utf_8_into_another_encoding(read):
    with pytest.raises(UserError, match=r"a\.txt mixes UTF-8 with other bytes.*data\.encoding"):
        read(b"caf\xc3\n" + FRENCH.encode() * 2)
