"""The real `datasets` and `huggingface_hub` against a stand-in hub.

Both read their endpoint on import, so the sources are read in a child process, many at a time.
"""

import io
import json
import os
import subprocess
import sys
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from specflow.base.images import data_url
from tests.data.support import assistant, jsonl, user
from tests.hub_server import Hub

CHILD = """
import json, sys
from specflow.data.readers import Source, read_chats
from specflow.base.errors import UserError

def attempt(action):
    try:
        return action()
    except UserError as error:
        return str(error)

sources = {case: Source(**settings) for case, settings in json.loads(sys.argv[1]).items()}
identity = {case: attempt(source.identity) for case, source in sources.items()}
heavy = sorted({"torch", "transformers", "datasets", "pyarrow"} & set(sys.modules))
rows = {
    case: attempt(lambda: [vars(row) for row in read_chats([source], 0)])
    for case, source in sources.items()
}
print(json.dumps({"identity": identity, "heavy": heavy, "rows": rows}))
"""
IMAGES_CHILD = """
import json, sys
from specflow.data.config import Data

results = {}
for case, settings in json.loads(sys.argv[1]).items():
    data = Data(images="use", **settings).resolve()
    rows = [vars(row) for row in data.request_filter().read(data.sources(), 0)]
    results[case] = {"has_images": data.has_images(), "key": data.identity(), "rows": rows}
print(json.dumps(results))
"""
CARD = b"""---
configs:
- config_name: en
  data_files:
  - {split: train_sft, path: en/train.parquet}
  - {split: test_sft, path: en/test.parquet}
- config_name: fr
  data_files:
  - {split: only, path: fr/only.parquet}
---
"""
FILTERING_CARD = b"""---
configs:
- {config_name: default, data_files: train.parquet, filters: [[prompt, "==", b]]}
---
"""
CHATS = {"path": "org/chats", "config": "en", "split": "train_sft"}
CASES = {
    "streamed": CHATS,
    "downloaded": {**CHATS, "streaming": False},
    "only split": {"path": "hf://datasets/org/chats", "config": "fr"},
    "wrong split": {**CHATS, "split": "train"},
    "no split": {**CHATS, "split": None},
    "wrong config": {**CHATS, "config": "de"},
    "no config": {"path": "org/chats"},
    "wrong revision": {**CHATS, "revision": "v9"},
    "unknown": {"path": "org/nothing"},
    "gated": {"path": "org/gated"},
    "file": {"path": "org/chats.jsonl"},
    "old": {"path": "org/lines", "revision": "old", "streaming": False},
    "lines": {"path": "org/lines"},
    "lines downloaded": {"path": "org/lines", "streaming": False},
    "table": {"path": "org/table"},
    "table downloaded": {"path": "org/table", "streaming": False},
    "pictures": {"path": "org/pictures"},
    "pictures downloaded": {"path": "org/pictures", "streaming": False},
    "strange": {"path": "org/strange"},
    "parts": {"path": "org/parts"},
    "filtered": {"path": "org/filtered"},
    "expanding": {"path": "org/expanding"},
    "expanding downloaded": {"path": "org/expanding", "streaming": False},
}


def png():
    Image.new("RGB", (4, 4), "red").save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def parquet(rows, features=None):
    table = pa.Table.from_pylist(rows)
    if features:
        info = json.dumps({"info": {"features": features}})
        table = table.replace_schema_metadata({"huggingface": info})
    pq.write_table(table, buffer := io.BytesIO())
    return buffer.getvalue()


def chats(*texts):
    return parquet([{"prompt": "x", "messages": [user(text), assistant("ok")]} for text in texts])


def expanding():
    """Return a file of a few kilobytes whose rows take 300 MB."""
    texts = pa.DictionaryArray.from_arrays(pa.array([0] * 300, pa.int32()), ["a " * 500_000])
    options = {"store_schema": False, "write_statistics": False, "compression": "zstd"}
    pq.write_table(pa.table({"prompt": texts}), buffer := io.BytesIO(), **options)
    return buffer.getvalue()


@pytest.fixture(scope="module")
def hub():
    server = Hub()
    picture = {"bytes": None, "path": f"{server.url}/cat.png"}
    pictured = {"prompt": {"dtype": "string", "_type": "Value"}, "image": {"_type": "Image"}}
    pictures = [picture, {"bytes": png(), "path": "a.png"}, {"bytes": None, "path": "a.png"}]
    album = [{"prompt": "What is it?", "image": image} for image in pictures]
    varied = [{"messages": [user("a")]}, {"messages": [user([{"type": "text", "text": "b"}])]}]
    files = {
        "org/chats": {
            "README.md": CARD,
            "en/train.parquet": chats("one", "two"),
            "en/test.parquet": chats("three"),
            "fr/only.parquet": chats("un"),
        },
        "org/lines": {"train.jsonl": jsonl(varied).encode()},
        "org/table": {"train.csv": b"prompt,response\n007,NA\n1.50,null\n"},
        "org/pictures": {
            "train.parquet": parquet([{"prompt": "What is it?", "image": picture}], pictured)
        },
        "org/album": {"train.parquet": parquet(album, pictured)},
        "org/strange": {"train.parquet": parquet([{"frage": "a"}])},
        "org/parts": {"train-0.parquet": chats("one"), "train-1.parquet": chats("two")},
        "org/filtered": {
            "README.md": FILTERING_CARD,
            "train.parquet": parquet([{"prompt": "a"}, {"prompt": "b"}]),
        },
        "org/expanding": {"train.parquet": expanding()},
        "org/gated": {},
    }
    server.sets = {name: {"main": content} for name, content in files.items()}
    server.sets["org/lines"]["old"] = {"train.jsonl": b'{"prompt": "before"}\n'}
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(scope="module")
def run(hub, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")

    def run(cases, child=CHILD, **variables):
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment |= {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(home / "hub"),
            "XDG_CACHE_HOME": str(home / "cache"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "TRANSFORMERS_OFFLINE": "0",
            "USE_TORCH": "0",
            "no_proxy": "127.0.0.1",
            **variables,
        }
        command = [sys.executable, "-c", child, json.dumps(cases)]
        done = subprocess.run(
            command, env=environment, cwd=home, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


@pytest.fixture(scope="module")
def online(run):
    return run(CASES)


@pytest.fixture(scope="module")
def offline(run, online):
    cases = {case: CASES[case] for case in ("downloaded", "old", "lines downloaded")}
    return run({**cases, "never seen": {"path": "org/other"}}, HF_HUB_OFFLINE="1")


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("streamed", [["one", "ok"], ["two", "ok"]]),
        ("downloaded", [["one", "ok"], ["two", "ok"]]),
        ("only split", [["un", "ok"]]),
        ("parts", [["one", "ok"], ["two", "ok"]]),
        ("filtered", [["b"]]),
        ("lines", [["a"], ["b"]]),
        ("lines downloaded", [["a"], ["b"]]),
        ("old", [["before"]]),
        ("table", [["007", "NA"], ["1.50", "null"]]),
        ("table downloaded", [["007", "NA"], ["1.50", "null"]]),
        ("pictures", [["What is it?"]]),
        ("pictures downloaded", [["What is it?"]]),
    ],
)
def test_rows(online, case, expected):
    rows = online["rows"][case]
    assert isinstance(rows, list), rows
    assert [[message["content"] for message in row["messages"]] for row in rows] == expected
    name = CASES[case]["path"].removeprefix("hf://datasets/")
    assert rows[-1]["origin"] == f"{name}:row {len(rows)}"


@pytest.mark.parametrize(
    ("step", "case", "message"),
    [
        ("identity", "unknown", "neither a local path nor a data set"),
        ("identity", "gated", "is gated. Ask for access"),
        ("identity", "wrong revision", "no revision 'v9'"),
        ("identity", "file", "does not exist"),
        ("rows", "wrong split", "no split 'train'. Set data.split to one of: train_sft, test_sft"),
        ("rows", "no split", "several splits. Set data.split to one of: train_sft, test_sft"),
        ("rows", "wrong config", "no config 'de'. Set data.config to one of: en, fr"),
        ("rows", "no config", "several configs. Set data.config to one of: en, fr"),
        ("rows", "strange", "Its columns are: 'frage'"),
        ("rows", "expanding", "expands to over 256 MiB"),
        ("rows", "expanding downloaded", "expands to over 256 MiB"),
    ],
)
def test_mistakes_name_the_fix(online, step, case, message):
    assert message in online[step][case]


def test_identity_follows_the_files_and_ignores_streaming(online, hub):
    identity = online["identity"]
    assert identity["streamed"] == identity["downloaded"] != identity["wrong split"]
    assert identity["old"] != identity["lines"] == identity["lines downloaded"]


def test_planning_imports_nothing_heavy(online):
    assert online["heavy"] == []


def test_images_come_from_a_rows_bytes_or_from_a_named_folder(run, hub, tmp_path):
    (tmp_path / "a.png").write_bytes(png())
    album = {"path": "org/album"}
    cases = {"streamed": album, "downloaded": album | {"streaming": False}, "text": CHATS}
    results = run(cases | {"folder": album | {"image_folder": str(tmp_path)}}, IMAGES_CHILD)
    assert [result["has_images"] for result in results.values()] == [True, True, False, True]
    messages = [user("What is it?") | {"images": [{"offset": 0, "url": data_url(png())}]}]
    for case in ("streamed", "downloaded"):
        remote, inline, named = results[case]["rows"]
        assert "ever fetched" in remote["reason"] and "data.image_folder" in named["reason"]
        assert inline["messages"] == messages
    assert results["folder"]["rows"][2]["messages"] == messages
    assert results["folder"]["key"] != results["streamed"]["key"]
    assert not [path for path in hub.requests if path.endswith(".png")]


def test_neither_a_file_name_nor_an_address_in_a_row_is_requested(online, hub):
    assert any("pictures" in path for path in hub.requests)
    assert not [path for path in hub.requests if "cat.png" in path or "chats.jsonl" in path]


@pytest.mark.parametrize("case", ["downloaded", "lines downloaded"])
def test_offline_reads_what_was_downloaded(online, offline, case):
    assert offline["identity"][case] == online["identity"][case]
    assert offline["rows"][case] == online["rows"][case]


def test_offline_does_not_pass_off_another_revision(offline):
    assert "another revision" in offline["rows"]["old"]


def test_offline_with_nothing_cached(offline):
    assert "the hub cannot be reached" in offline["identity"]["never seen"]
