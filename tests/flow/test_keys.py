"""What enters a cache key, and what stays out of it."""

import importlib
import shutil

import pytest

from specflow.base.files import content_digest
from specflow.base.sources import source_digests
from specflow.data.readers.paths import data_files
from tests.flow.planning import keys_of
from tests.support import chat, in_process, questions, read_lines, write_lines


@pytest.fixture
def rows(tmp_path):
    return write_lines(tmp_path / "rows.jsonl", questions(12))


@pytest.fixture
def target(tiny, tmp_path):
    return shutil.copytree(tiny.path, tmp_path / "target")


def test_sampled_replies_do_not_depend_on_how_the_path_is_typed(tmp_path, rows, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = ["+experiment=debug", "generate.temperature=1", "until=generate"]
    first, second = (
        in_process(tmp_path / name, *options, f"data.path={path}").ok().path("generate")
        for name, path in [("a", rows), ("b", shutil.copy(rows, "moved.jsonl"))]
    )
    assert first.name == second.name
    chats = [read_lines(folder / "chats/train-000000.jsonl") for folder in (first, second)]
    assert [row["messages"] for row in chats[0]] == [row["messages"] for row in chats[1]]


@pytest.mark.parametrize("argument", ["quantization=fp8", "kv-cache-dtype=fp8", "dtype=half"])
def test_vllm_arguments_that_change_states_are_keyed(tmp_path, rows, argument):
    def key(*overrides):
        return keys_of(tmp_path, f"data.path={rows}", *overrides)["generate"]

    vllm, changed = "generate.backend=vllm", f"+target.vllm_args.{argument}"
    assert key(vllm, changed) != key(vllm) == key(vllm, "+target.vllm_args.tensor_parallel_size=2")
    assert key(changed) == key()  # Transformers does not read them


def test_named_templates_are_keyed_and_a_licence_is_not(tmp_path, target):
    before = keys_of(tmp_path, f"target.path={target}")
    (target / "LICENSE.txt").write_text("Use it well.")
    assert keys_of(tmp_path, f"target.path={target}") == before
    (target / "additional_chat_templates").mkdir()
    (target / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools }}")
    assert keys_of(tmp_path, f"target.path={target}")["prepare"] != before["prepare"]


def test_files_in_a_linked_subfolder_are_keyed(tmp_path):
    for name in ("folder", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "folder" / "link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere" / "loop").symlink_to(tmp_path / "folder")
    before = content_digest(tmp_path / "folder")
    (tmp_path / "elsewhere" / "notes").write_text("new")
    assert content_digest(tmp_path / "folder") != before


def test_a_file_that_a_plugin_imports_is_keyed(tmp_path, monkeypatch):
    (tmp_path / "lazy_plugin.py").write_text("def build():\n    import json, lazy_model\n")
    (tmp_path / "lazy_model.py").write_text("from lazy_layers import WIDTH\n")
    (tmp_path / "lazy_layers.py").write_text("WIDTH = 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    build = importlib.import_module("lazy_plugin").build
    before = source_digests(build)
    (tmp_path / "lazy_layers.py").write_text("WIDTH = 2\n")
    assert len(before) == 3 and source_digests(build) != before


def test_settings_that_change_no_row_change_no_key(tmp_path, rows):
    unused = ["data.own_prompts=7", "data.own_documents=0.5", "data.max_skipped=0.9"]
    assert keys_of(tmp_path, f"data.path={rows}", *unused) == keys_of(tmp_path, f"data.path={rows}")
    assert keys_of(tmp_path, "data.own_prompts=7")["prepare"] != keys_of(tmp_path)["prepare"]


def test_a_folder_of_data_leaves_out_what_specflow_wrote_there(tmp_path, rows, target, debug_run):
    shutil.copytree(debug_run.store, tmp_path / "outputs" / "store")
    shutil.copytree(debug_run.folder, tmp_path / "outputs" / "runs" / "today")
    assert data_files(str(tmp_path)) == data_files(f"{tmp_path}/**/*.jsonl") == [rows]
    assert len(data_files(f"{tmp_path}/outputs/store/generate/*/chats/train-*.jsonl")) >= 1


@pytest.mark.pipeline
def test_too_many_skipped_rows_stop_early_and_a_higher_limit_keeps_the_work(tmp_path):
    lines = [chat(f"Question {i}?", *["Answer."] * (i % 2)) for i in range(40)]  # half lack replies
    options = [f"data.path={write_lines(tmp_path / 'rows.jsonl', lines)}", "until=generate"]
    options += ["+experiment=debug", "generate.replies=data", "generate.shard_rows=4"]
    stopped = in_process(tmp_path, *options).refused("data.max_skipped")
    assert not list(tmp_path.glob("store/generate/*/states/train-*"))
    replies = {path: path.stat().st_mtime_ns for path in tmp_path.glob("store/replies/*/tokens/*")}

    finished = in_process(tmp_path, *options, "data.max_skipped=0.6").ok()
    assert finished.ran == ["generate"] and finished.path("prepare") == stopped.path("prepare")
    assert 0 < len(replies) < len(list(tmp_path.glob("store/replies/*/tokens/*")))
    assert all(path.stat().st_mtime_ns == time for path, time in replies.items())
    in_process(tmp_path, *options).refused("data.max_skipped")  # the limit holds for cached rows


@pytest.mark.pipeline
def test_nothing_that_other_weights_wrote_is_kept(tmp_path, rows, target, monkeypatch):
    from specflow.generation.shards import ShardMaker

    answer, weights = ShardMaker._answer, target / "model.safetensors"

    def answer_as_the_weights_change(*arguments):
        replies = answer(*arguments)
        with weights.open("ab") as file:
            file.write(b" ")
        return replies

    monkeypatch.setattr(ShardMaker, "_answer", answer_as_the_weights_change)
    options = [f"data.path={rows}", f"target.path={target}", "until=generate"]
    in_process(tmp_path, "+experiment=debug", *options).refused("changed while it ran")
    assert not list(tmp_path.glob("store/*/*/tokens"))
