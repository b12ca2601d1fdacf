"""Paths, identities and mixes."""

import gzip
import json
from itertools import islice

import pytest

from specflow.base.errors import UserError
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


@pytest.mark.parametrize("name", ["legal_notice.txt", "LICENSES/MIT.txt"])
def test_a_file_that_is_left_out_for_its_name_is_reported(tmp_path, caplog, name):
    write(tmp_path / "data/a.txt", "a")
    left_out = write(tmp_path / "data" / name, "b")
    assert prompts(read(tmp_path / "data")) == ["a"]
    assert caplog.text.count(str(left_out)) == 1
    assert prompts(read(left_out)) == ["b"]


def test_a_file_that_is_named_is_read_whatever_its_name(tmp_path):
    for name in ("README.txt", "a[1].txt"):
        assert prompts(read(write(tmp_path / name, "a"))) == ["a"]


@pytest.mark.parametrize("path", ["org/name", "org/Name-2.5", "hf://datasets/data/wiki.en"])
def test_hub_names(folder, path):
    assert Source(path=path).is_hub


@pytest.mark.parametrize(
    "path", ["chats", "org/a.jsonl", "org/a.JSNL", "./org/a", "/org/a", "~/a", "a/b/c", "data/a"]
)
def test_what_looks_like_a_path_is_not_tried_on_the_hub(folder, path):
    source = Source(path=path)
    assert not source.is_hub
    with pytest.raises(UserError, match="does not exist"):
        source.identity()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"path": "blank.jsonl"}, "blank.jsonl is empty"),
        ({"path": "blank.gz"}, "blank.gz is empty"),
        ({"path": "org/*.json"}, "No data files found"),
        ({"path": "notes"}, "No data files found"),
        ({"path": ""}, "path is empty"),
        ({"path": "a" * 300}, "Cannot read|does not exist"),
        ({"path": "http://127.0.0.1/a.jsonl"}, "Download the file"),
        ({"path": "notes", "columns": {"promt": "q"}}, "Did you mean 'prompt'"),
    ],
)
def test_identity_refuses_early(tmp_path, settings, message):
    write(tmp_path / "blank.jsonl", "\ufeff\n")
    write(tmp_path / "blank.gz", gzip.compress(b""))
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


def test_rows_come_before_the_file_is_read_to_its_end(tmp_path):
    path = write(tmp_path / "a.json", '[{"prompt": "a"}, {"prompt": "b"}, {"pro')
    assert prompts(islice(read_chats([Source(path=str(path))], 0), 2)) == ["a", "b"]
