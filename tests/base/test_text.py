"""Bytes to text, whatever the encoding."""

import pytest

from specflow.base.errors import UserError
from specflow.base.text import open_text

ENGLISH = "How do I sort a list of numbers in place?\n"
FRENCH = "Un café, “noir”; 2 €?\n"
POLISH = (
    "Proszę wyjaśnić, dlaczego niebo jest niebieskie, a słońce świeci na żółto.\n"
    "Które książki są najlepsze dla początkujących programistów?\n"
    "Napisz krótką wiadomość do przyjaciela, który właśnie zmienił pracę.\n"
    "Nie można otworzyć pliku, ponieważ wystąpił błąd podczas połączenia.\n"
)
OVER_A_MEBIBYTE = ENGLISH * 30_000


@pytest.fixture
def read(tmp_path):
    def read(content, encoding=None):
        (tmp_path / "a.txt").write_bytes(content)
        with open_text(tmp_path / "a.txt", encoding) as text:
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
def test_utf_8_with_symbols_is_not_taken_for_windows_1252(read, text):
    line = f'{{"prompt": "{text}"}}\n'
    assert read(line.encode()) == line


@pytest.mark.parametrize("english", ["", ENGLISH * 50], ids=["alone", "after English"])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (FRENCH, "cp1252"),
        ("Mañana\n", "cp1252"),
        ("Perché il cielo è blu?\n", "cp1252"),
        ("Il gatto non mangia quando il cane è in casa.\n", "cp1252"),
        ("Qual è la città più grande?\n", "cp1252"),
        ("Wie groß ist die Bevölkerung von München?\n", "cp1252"),
        ("It costs £5 at 20°C.\n", "cp1252"),
        ("Напиши стихотворение о лете.\n", "cp1251"),
        ("今日は何曜日ですか。\n", "cp932"),
        (POLISH, "cp1250"),
    ],
)
def test_a_clear_code_page_is_read(read, caplog, english, text, encoding):
    assert read((english + text).encode(encoding)) == english + text
    assert not caplog.text


@pytest.mark.parametrize("english", ["", ENGLISH * 50], ids=["alone", "after English"])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Dziękuję\n", "cp1250"),
        ("Hvala, čovjek\n", "cp1250"),
        (POLISH, "iso8859-2"),
        ("Translate мир\n", "cp1251"),
        ("Bana bir şiir yaz, lütfen.\n", "cp1254"),
        ("Modelio stulpelis iš kurio gaunamas piktogramos\n", "cp1257"),
        ("東京\n", "cp932"),
        ("Ouvre la boîte de dialogue.\n", "mac-roman"),
        ("Où est la gare la plus proche ?\n", "mac-roman"),
        ("Wie groß ist die Bevölkerung von München?\n", "cp850"),
    ],
)
def test_an_ambiguous_code_page_is_read_only_once_it_is_named(read, english, text, encoding):
    content = (english + text).encode(encoding)
    with pytest.raises(UserError, match=r"a\.txt .* is ambiguous.*data\.encoding"):
        read(content)
    assert read(content, encoding) == english + text


def test_the_first_accent_may_come_late(read):
    assert read((OVER_A_MEBIBYTE + FRENCH).encode()) == OVER_A_MEBIBYTE + FRENCH


def test_a_coloured_log_is_text(read):
    line = "\x1b[1;36m(APIServer)\x1b[0;0m café\n"
    assert read(line.encode() * 50) == line * 50


def test_a_damaged_byte_does_not_turn_utf_8_into_another_encoding(read):
    with pytest.raises(UserError, match=r"a\.txt mixes UTF-8 with other bytes.*data\.encoding"):
        read(b"caf\xc3\n" + FRENCH.encode() * 2)
