"""Paths, identities and mixes."""

import bz2
import gzip
import json
import lzma

import pytest
from backports import zstd

from specflow.base.errors import UserError
from specflow.data.config import Data
from specflow.data.readers import Source, read_chats
from tests.data.support import jsonl, prompts, read, write


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def folder(tmp_path):
    files = {
        "b.JSONL": jsonl([{"prompt": "b"}]),
        "a.txt": "a",
        "sub/c.csv.gz": gzip.compress(b"prompt\nc"),
        "empty.jsonl": "",
    }
    others = "README.md readme.txt LICENSE LICENCE.txt manifest.json .x.txt .git/x.txt make.py"
    others += " LICENSE-MIT README_zh.md LICENSES/MIT.txt cat.png 0123456789abcdef0123.forced"
    for name, content in (files | dict.fromkeys(others.split(), "not data")).items():
        write(tmp_path / "data" / name, content)
    (tmp_path / "data/sub/up").symlink_to(tmp_path / "data")
    return tmp_path / "data"


def test_a_folder_gives_its_data_files_in_order(folder):
    assert prompts(read(folder)) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("pattern", "expected"), [("data/*.txt", "a"), ("data/[ab].*", "ab"), ("d*", "abc")]
)
def test_globs(folder, pattern, expected):
    assert prompts(read(pattern)) == list(expected)


@pytest.mark.parametrize("path", ["data", "data/*"])
@pytest.mark.parametrize("name", ["software-licenses", "legal_notice", "authors", "licenses"])
def test_a_subfolder_is_read_whatever_its_name(tmp_path, path, name):
    write(tmp_path / "data/a.txt", "a")
    write(tmp_path / "data" / name / "b.jsonl", jsonl([{"prompt": "b"}]))
    assert prompts(read(path)) == ["a", "b"]


@pytest.mark.parametrize("path", ["data", "data/*"])
@pytest.mark.parametrize("name", ["legal_notice.txt", "b.yaml", "b.md", "b.jsonl.old", "sub/b"])
def test_a_file_that_may_hold_data_and_cannot_be_read_stops_the_run(tmp_path, path, name):
    write(tmp_path / "data/a.txt", "a")
    write(tmp_path / "data" / name, "b")
    with pytest.raises(UserError, match=f"{name} .*(may be data|does not end in)"):
        Source(path=path).identity()


@pytest.mark.parametrize("path", ["logs", "logs/r.jsonl*"])
def test_rotated_and_compressed_logs_are_read_from_old_to_new(tmp_path, path):
    packers = {
        "r.jsonl-20261229.xz": lzma.compress,
        "r.jsonl-20261230": bytes,
        "r.jsonl.10.bz2": bz2.compress,
        "r.jsonl.2.GZ": gzip.compress,
        "r.jsonl.1": bytes,
        "r.jsonl": bytes,
        "r.jsonl.zst": zstd.compress,
    }
    for name, pack in packers.items():
        write(tmp_path / "logs" / name, pack(jsonl([{"prompt": f"From {name}"}]).encode()))
    write(tmp_path / "logs/r.jsonl.3.gz", gzip.compress(b""))
    assert prompts(read(path)) == [f"From {name}" for name in packers]
    assert len(Source(path=path).files()) == len(packers) + 1


def test_a_file_that_is_named_is_read_whatever_its_name(tmp_path):
    for name in ("README.txt", "a[1].txt", "a::b.txt"):
        assert prompts(read(write(tmp_path / name, "a"))) == ["a"]


@pytest.mark.parametrize("path", ["org/name", "org/Name-2.5", "hf://datasets/data/wiki.en"])
def test_hub_names(folder, path):
    assert Source(path=path).is_hub


@pytest.mark.parametrize(
    "path",
    [
        "chats",
        "org/a.jsonl",
        "org/a.JSNL",
        "./org/a",
        "/org/a",
        "~/a",
        "a/b/c",
        "data/a",
        "b/a.log.1",
    ],
)
def test_what_looks_like_a_path_is_not_tried_on_the_hub(folder, path):
    source = Source(path=path)
    assert not source.is_hub
    with pytest.raises(UserError, match="does not exist"):
        source.identity()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"path": "org/*.json"}, "No data files found"),
        ({"path": "notes"}, "No data files found"),
        ({"path": ""}, "path is empty"),
        ({"path": "a" * 300}, "Cannot read|does not exist"),
        ({"path": "http://127.0.0.1/a.jsonl"}, "Download the file"),
        ({"path": "notes", "columns": {"promt": "q"}}, "Did you mean 'prompt'"),
        ({"path": "notes", "format": "alpaka"}, "data.format=alpaka is unknown"),
    ],
)
def test_identity_refuses_early(tmp_path, settings, message):
    write(tmp_path / "notes/README.md", "text")
    with pytest.raises(UserError, match=message):
        Source(**settings).identity()


def test_identity_follows_content_and_settings_but_not_place(tmp_path):
    def identity(name, content="a", **settings):
        source = Source(path=str(write(tmp_path / name, content)), **settings)
        return json.dumps(source.identity())

    hub_settings = {"config": "x", "split": "y", "revision": "z", "streaming": False}
    assert identity("a.txt") == identity("moved/b.txt", **hub_settings)
    changed = [
        identity("a.txt"),
        identity("a.txt", "b"),
        identity("a.csv"),
        identity("a.txt", format="text"),
        identity("a.txt", columns={"prompt": "q"}),
        identity("a.txt", weight=2),
        identity("a.txt", encoding="cp1251"),
    ]
    assert len(set(changed)) == len(changed)


def test_a_mix_follows_weights_and_seed_and_gives_every_row_once(tmp_path):
    lines = {name: [f"{name}{index}" for index in range(1000)] for name in "ab"}
    sources = [
        Source(path=str(write(tmp_path / f"{name}.txt", "\n".join(lines[name]))), weight=weight)
        for name, weight in (("a", 3), ("b", 1))
    ]
    mixed = prompts(read_chats(sources, seed=1))
    assert 700 < sum(prompt[0] == "a" for prompt in mixed[:1000]) < 800
    assert {name: [prompt for prompt in mixed if prompt[0] == name] for name in "ab"} == lines
    assert mixed == prompts(read_chats(sources, seed=1)) != prompts(read_chats(sources, seed=2))


def test_an_unknown_encoding_is_refused():
    with pytest.raises(UserError, match=r"data\.encoding=ansi-8 is unknown"):
        Data(path="a.txt", encoding="ansi-8").sources()
