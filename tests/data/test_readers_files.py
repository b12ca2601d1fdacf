"""Each kind of file, as programs and people save it."""

import csv
import datetime
import decimal
import gzip
import io
import json
import random
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from specflow.base.errors import UserError
from specflow.chat.messages import Chat
from specflow.data.readers import Source, local, read_chats
from specflow.data.values import MAX_CHARACTERS
from tests.data.support import assistant, jsonl, prompts, read, user, write

PAIRS = [("Un café, “noir”; 2 €?", 'Say "yes"\nor no'), ("007", "NA"), ("null", "1.50")]
ROWS = [{"prompt": prompt, "response": response} for prompt, response in PAIRS]
CHATS = [Chat([user(prompt), assistant(response)]) for prompt, response in PAIRS]
PROPERTY = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def table(delimiter=",", header=("prompt", "response"), rows=PAIRS):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return buffer.getvalue()


def parquet(rows):
    pq.write_table(
        pa.Table.from_pylist(rows) if isinstance(rows, list) else rows, b := io.BytesIO()
    )
    return b.getvalue()


def dumps(value, **options):
    return json.dumps(value, ensure_ascii=False, **options)


TEXTS = {
    "a.jsonl": "\n\n".join(map(dumps, ROWS)),
    "a.json": dumps(ROWS, indent=2),
    "compact.json": dumps(ROWS),
    "row-per-line.json": "[" + ",\n".join(map(dumps, ROWS)) + "]",
    "wrapped.json": dumps({"version": 1, "data": ROWS, "more": [1]}, indent=1),
    "any-key.json": dumps({"tags": ["x"], "faq": ROWS}),
    "lines.JSON": "\n".join(map(dumps, ROWS)),
    "array.jsonl": dumps(ROWS, indent=2),
    "indented.jsonl": "\n".join(dumps(row, indent=2) for row in ROWS),
    "a.csv": table(),
    "semicolons.csv": table(";", ("Prompt", " RESPONSE")),
    "a.tsv": table("\t"),
}
SAVES = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "blank lines": lambda text: f"\n\n{text}\n \n".encode(),
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("save", SAVES)
def test_however_it_is_saved(tmp_path, name, save):
    assert read(write(tmp_path / name, SAVES[save](TEXTS[name]))) == CHATS


@pytest.mark.parametrize("name", ["a.json", "a.csv", "a.parquet"])
def test_compressed_files(tmp_path, name):
    content = TEXTS[name].encode() if name in TEXTS else parquet(ROWS)
    assert read(write(tmp_path / f"{name}.gz", gzip.compress(content))) == CHATS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "sep=;\n" + table(";")),
        ("a.csv", "Prompts,\nExported today,\n,\n" + table() + ",\n"),
        ("a.csv", table(rows=PAIRS[:1]) + "\ufeff" + table(rows=PAIRS[1:])),
        ("a.csv", "Prompts\n" + table(header=("prompt", "answer"))),
        ("a.csv", f"```csv\n{table()}```\n"),
        ("a.json", f"```json\n{TEXTS['a.json']}\n```"),
        ("a.json", "// made by hand\n" + TEXTS["a.json"].replace("},\n", "},\n  # next\n")),
        ("a.jsonl", f"# made by hand\n{TEXTS['a.jsonl']}\n"),
    ],
)
def test_lines_that_are_not_rows(tmp_path, name, content):
    assert read(write(tmp_path / name, content)) == CHATS


@pytest.mark.parametrize("first", ["Question, please", "[INST] hi", "{name} is?", "# Title", "007"])
def test_text_has_a_prompt_per_line(tmp_path, first):
    assert prompts(read(write(tmp_path / "a.txt", f"{first}\r\n\n b \n"))) == [first, "b"]


@pytest.mark.parametrize("name", ["a.csv", "a.txt", "prompts"])
def test_text_can_be_forced(tmp_path, name):
    path = write(tmp_path / name, 'prompt\n{"a": 1}\n')
    assert prompts(read(path, format="text")) == ["prompt", '{"a": 1}']


@pytest.mark.parametrize(
    ("name", "content", "places"),
    [
        ("a.jsonl", TEXTS["a.jsonl"], ["1", "3", "5"]),
        ("a.json", TEXTS["compact.json"], ["row 1", "row 2", "row 3"]),
        ("a.csv", table(), ["2", "4", "5"]),
        ("a.txt", "a\n\nb", ["1", "3"]),
        ("a.parquet", parquet(ROWS), ["row 1", "row 2", "row 3"]),
    ],
    ids=range(5),
)
def test_origins(tmp_path, name, content, places):
    path = write(tmp_path / name, content)
    assert [row.origin for row in read(path)] == [f"{path}:{place}" for place in places]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", '{"prompt": "a\n{"prompt": "b"}\n{"pro', [None, "b", None]),
        ("a.jsonl", '{"messages": [\n{"prompt": "b"}\n', [None, "b"]),
        ("a.jsonl", 'junk\n{"prompt": "b"}\n', [None, "b"]),
        ("a.jsonl", "[" * 100_000 + '\n{"prompt": "b"}\n', [None, "b"]),
        ("a.jsonl", '{"prompt": "b"}\n{"prompt": ' + "9" * 5000 + "}", ["b", None]),
        ("a.json", '[{"prompt": "a"}, 3, "b"]', ["a", None, "b"]),
        ("a.csv", "prompt,response\na, b,x\nc\n", [None, "c"]),
        ("a.csv", 'prompt, response\n"a, b", "x, y"\n', ["a, b"]),
        ("a.csv", "prompt\nQuestion, please\n", ["Question, please"]),
        ("a.csv", "Prompts\nid,prompt\n1,a\n", ["a"]),
    ],
    ids=range(10),
)
def test_damage_costs_only_its_own_row(tmp_path, name, content, expected):
    assert prompts(read(write(tmp_path / name, content))) == expected


def test_bytes_that_detection_cannot_settle_need_the_encoding(tmp_path):
    late = write(tmp_path / "a.txt", b"a" * 2**21 + "\ncafé\n".encode("cp1252"))
    assert "not UTF-8" in read(late)[1].reason
    assert prompts(read(late, encoding="Windows-1252"))[1] == "café"
    damaged = write(tmp_path / "a.jsonl", b'{"prompt": "\xc3\xa9"}\n{"prompt": "\xff"}\n')
    assert prompts(read(damaged, encoding="utf-8")) == ["é", None]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"examples": ["x", "y"], "prompt": "real"}, ["real"]),
        ({"prompt": "real", "examples": ["x", "y"]}, ["real"]),
        ({"examples": [{"input": "x", "output": "y"}], "prompt": "real"}, ["real"]),
        ({"items": [], "data": [1, 2], "messages": [user("real")]}, ["real"]),
        ({"examples": ["x", "y"], "version": 1}, ["x", "y"]),
        ({"questions": ["x", "y"]}, ["x", "y"]),
        ({"messages": [user("real")]}, ["real"]),
    ],
    ids=range(7),
)
def test_a_list_in_a_row_is_not_taken_for_the_rows(tmp_path, indent, value, expected):
    assert prompts(read(write(tmp_path / "a.json", dumps(value, indent=indent)))) == expected


NOISE = random.Random(0).randbytes(4000)
UNREADABLE = {
    "cut.jsonl.gz": (gzip.compress(jsonl(ROWS * 50).encode())[:-20], "cut-off .gz file"),
    "plain.jsonl.zst": (TEXTS["a.jsonl"], "damaged or cut-off .zst file"),
    "packed.jsonl": (gzip.compress(NOISE), "end its name in .gz"),
    "cut.json": (TEXTS["a.json"][:-10], "cannot be read as JSON: line 12"),
    "deep.json": ("[" * 100_000, "more than 64 levels"),
    "splits.json": (dumps({"train": ROWS, "test": ROWS}), "both 'train' and 'test'"),
    "query.json": (dumps({"rows": ROWS, "query": "SELECT 1"}), "a prompt of its own and rows"),
    "cut.parquet": (parquet(ROWS)[:-20], "not a whole Parquet file"),
    "noise.txt": (NOISE, "is not text"),
    "prompts.yaml": ("- prompt: Hi\n", "does not end in .jsonl"),
    "rows.jsonl.zip": (b"PK", "does not end in .jsonl"),
    "lines.txt": (TEXTS["a.jsonl"], "is JSON"),
    "array.txt": (TEXTS["a.json"], "is JSON"),
    "sheet.txt": (table("\t").encode("utf-16"), "a table's header"),
    "server.txt": ("Starting\n(APIServer pid=1) INFO 12-30 10:00:00 [a.py:1] Hi", "format=vllm"),
    "prose.jsonl": ("Hello\nthere\n", "data.format=text"),
    "quote.csv": ('prompt,response\na,x\n"b,x\nc,x\n', "quote.csv:3 has a quote"),
    "roles.csv": ("who,said\nuser,Hi\nassistant,Hello\n", "'who', 'said'"),
    "header.csv": ("prompt,response\n", "has no rows"),
    "nothing.json": ("[]", "has no rows"),
    "twice.csv": ("prompt,Prompt\na,b\n", "two columns named 'prompt'"),
    "strange.csv": ("frage;antwort\na;b\n", "'frage', 'antwort'"),
    "strange.parquet": (parquet([{"frage": "a"}]), "'frage'"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_unreadable_files_are_named_with_the_cause(tmp_path, name):
    content, cause = UNREADABLE[name]
    with pytest.raises(UserError, match=cause) as caught:
        read(write(tmp_path / name, content))
    assert name in str(caught.value)


def test_rows_past_the_size_limit(tmp_path):
    huge = "a" * (MAX_CHARACTERS + 1)
    rows = [{"prompt": huge}, {"prompt": "b"}]
    files = {"a.jsonl": jsonl(rows), "a.csv": f"prompt\n{huge}\nb", "a.parquet": parquet(rows)}
    for name, content in files.items():
        bad, good = read(write(tmp_path / name, content))
        assert "more than 16,000,000 characters" in bad.reason
        assert good == Chat([user("b")])
    with pytest.raises(UserError, match="more than 16,000,000 characters"):
        read(write(tmp_path / "a.json", json.dumps([huge + "a" * 200_000])))


@pytest.mark.parametrize("shape", ["many rows", "one row", "no dictionary"])
def test_a_small_parquet_file_that_expands_is_refused_in_little_memory(tmp_path, shape):
    texts = pa.DictionaryArray.from_arrays(pa.array([0] * 300, pa.int32()), ["a " * 500_000])
    messages = pa.ListArray.from_arrays([0, 300], pa.StructArray.from_arrays([texts], ["content"]))
    columns = {
        "many rows": {"prompt": texts},
        "one row": {"messages": messages},
        "no dictionary": {"prompt": pa.chunked_array([texts.dictionary] * 300)},
    }
    options = {"store_schema": False, "write_statistics": False, "compression": "zstd"}
    path = tmp_path / "a.parquet"
    pq.write_table(
        pa.table(columns[shape]), path, use_dictionary=shape != "no dictionary", **options
    )
    before = pa.total_allocated_bytes()
    with pytest.raises(UserError, match="expands to over 256 MiB") as caught:
        read(path)
    # The traceback keeps alive whatever the reader held.
    assert caught.traceback and pa.total_allocated_bytes() - before < 20e6


def calling(name, **arguments):
    call = {"function": {"name": name, "arguments": arguments}}
    schema = {"properties": {key: {"type": "string"} for key in arguments}}
    return {
        "messages": [user("q"), assistant("", tool_calls=[call]), {"role": "tool", "content": "r"}],
        "tools": [{"name": name, "parameters": schema}],
    }


def test_nested_rows_are_the_same_in_every_kind_of_file(tmp_path):
    rows = [calling("f", city="Oslo"), calling("g", unit="m")]
    expected = read(write(tmp_path / "a.jsonl", jsonl(rows)))
    cells = [[dumps(row["messages"]), dumps(row["tools"])] for row in rows]
    assert prompts(expected) == ["q", "q"]
    assert read(write(tmp_path / "a.parquet", parquet(rows))) == expected
    assert read(write(tmp_path / "a.csv", table(",", ("messages", "tools"), cells))) == expected


def test_parquet_types_become_json(tmp_path):
    day = datetime.datetime(2024, 1, 2)
    row = calling("f", day=day, price=decimal.Decimal("1.5"), odd=float("nan"), raw=b"x")
    (chat,) = read(write(tmp_path / "a.parquet", parquet([row])))
    arguments = chat.messages[1]["tool_calls"][0]["function"]["arguments"]
    assert arguments == {"day": "2024-01-02T00:00:00", "price": 1.5, "raw": "x"}


def test_parquet_maps_and_json_cells(tmp_path):
    columns = {
        "messages": pa.array([dumps([user("q")])], pa.json_()),
        "labels": pa.array([[("a", "b")]], pa.map_(pa.string(), pa.string())),
        "notes": pa.array([None], pa.list_(pa.string())),
    }
    assert prompts(read(write(tmp_path / "a.parquet", parquet(pa.table(columns))))) == ["q"]


def test_a_broken_parquet_cell_costs_one_row(tmp_path):
    column = pa.array([b"a", b"\xff", b"c"]).view(pa.string())
    path = write(tmp_path / "a.parquet", parquet(pa.table({"prompt": column})))
    assert prompts(read(path)) == ["a", None, "c"]


@pytest.fixture
def streamed(monkeypatch):
    """Read any JSON document of over 300 characters as a large one is read."""
    monkeypatch.setattr(local, "MAX_CHARACTERS", 300)
    monkeypatch.setattr(local, "_CHUNK_CHARACTERS", 7)


@pytest.mark.parametrize("wrap", [list, lambda rows: {"v": {"a": [1]}, "faq": rows, "tags": ["x"]}])
def test_a_large_json_document_gives_the_same_rows(tmp_path, wrap, request):
    rows = [*ROWS * 3, {"prompt": "half \ud83d\u00e9"}, "bare", [user("a")], calling("f", n=1.5)]
    path = write(tmp_path / "a.json", json.dumps(wrap(rows)).encode("utf-8-sig"))
    expected = read(path)
    request.getfixturevalue("streamed")
    assert read(path) == expected and expected[:3] == CHATS


def test_a_large_json_document_keeps_the_characters_at_a_chunks_edge(tmp_path, streamed):
    texts = ["a" + "\ufeff" * 20, 'a\\"b"\\', '""'] * 20
    assert prompts(read(write(tmp_path / "a.json", dumps(texts)), encoding="utf-8")) == texts


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (dumps(ROWS * 5)[:-1], "cannot be read as JSON"),
        (dumps({"train": ROWS * 3, "test": ROWS}), "both 'train' and 'test'"),
        (dumps({"tags": ["x"] * 100}), "no array of rows"),
        ("[" * 1000, "more than 64 levels"),
    ],
    ids=range(4),
)
def test_a_large_json_document_that_cannot_be_read(tmp_path, streamed, content, cause):
    with pytest.raises(UserError, match=cause):
        read(write(tmp_path / "a.json", content))


def test_a_json_array_is_not_held_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "MAX_CHARACTERS", 100_000)
    path = write(tmp_path / "a.json", json.dumps([{"prompt": "word " * 2000}] * 2000, indent=1))
    tracemalloc.start()
    try:
        rows = sum(1 for _ in read_chats([Source(path=str(path), encoding="utf-8")], 0))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert rows == 2000
    assert peak < path.stat().st_size / 2


CELLS = st.text(",;\t\n\"'\\[]{}#/ a0é😀", min_size=1, max_size=8).filter(str.strip)


@PROPERTY
@given(pairs=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), style=st.integers(0, 2))
def test_any_text_survives_any_file(tmp_path, pairs, style):
    rows = [{"id": -1.5e-7, "prompt": prompt, "response": reply} for prompt, reply in pairs]
    expected = [Chat([user(prompt), assistant(reply)]) for prompt, reply in pairs]
    files = {
        "a.jsonl": jsonl(rows),
        "a.json": json.dumps({"version": 12345.678, "data": rows}, indent=style or None),
        "a.csv": table(",;\t"[style], rows=pairs),
    }
    for name, content in files.items():
        assert read(write(tmp_path / name, content)) == expected


@PROPERTY
@given(name=st.sampled_from(list(TEXTS)), at=st.integers(0, 200), junk=st.binary(max_size=4))
def test_damage_gives_rows_or_a_message_and_never_a_crash(tmp_path, name, at, junk):
    content = TEXTS[name].encode()
    path = write(tmp_path / name, content[:at] + junk + content[at + 3 :])
    try:
        rows = read(path)
    except UserError as error:
        assert name in str(error)
    else:
        assert json.dumps([vars(row) for row in rows], ensure_ascii=False).encode()
        assert all(row.origin.startswith(str(path)) for row in rows)
