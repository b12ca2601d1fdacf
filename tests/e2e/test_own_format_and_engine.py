"""The examples of a user's own format and engine, each run from a copy of its folder."""

import json
import shutil
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support import ROOT, cli, read_lines

NPZ = "convert.formats=[npz_format.NpzFormat]"
LOOKUP = ["draft=ngram", "draft.min_size=1"]
TRANSFORMERS = ["--config-dir", "conf", "+experiment=debug", "engine=transformers", "logger=csv"]

PLUGINS = """
from specflow import Engine, Format
from specflow.engines.builtin import Torch

class Greedy(Format):
    name = "greedy"

    def write(self, folder, export):
        folder.mkdir()
        export.weights.clear()
        export.header.architecture.clear()

class Twin(Greedy):
    pass

class Nested(Greedy):
    name = "a/b"

class Taken(Greedy):
    name = "gguf"

class Unfinished(Format):
    name = "unfinished"

class Nameless(Engine):
    def version(self):
        return "1"

    def open(self, target, speculation, load):
        return Torch().open(target, speculation, load)

class Wrapped(Nameless):
    name = "wrapped"
    format = "specflow"
"""


@pytest.fixture
def plugins(tmp_path, monkeypatch):
    """Makes the classes above, and the example format, importable in this process."""
    (tmp_path / "plugins.py").write_text(PLUGINS)
    shutil.copy(ROOT / "examples/own_format/npz_format.py", tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for module in ("plugins", "npz_format"):
        sys.modules.pop(module, None)


@pytest.mark.full
def test_the_example_format_holds_the_draft_and_converts_again_when_edited(
    debug_run, store, tmp_path
):
    shutil.copytree(debug_run.store / "train", store / "train")
    folder = shutil.copytree(ROOT / "examples/own_format", tmp_path / "mine")
    options = ["+experiment=debug", NPZ, f"store={store}", "logger=csv", "until=convert"]
    first = cli(folder, *options).ok()
    assert first.ran == ["convert"]

    served = load_file(first.path("convert") / "speculators/model.safetensors")
    with np.load(first.path("convert") / "npz/draft.npz") as file:
        arrays = dict(file)
    assert arrays.pop("target_ids").tolist() == np.flatnonzero(served.pop("t2d")).tolist()
    served["embedding"] = served.pop("embed_tokens.weight")
    del served["d2t"]
    np.testing.assert_equal(arrays, served)
    config = json.loads((first.path("convert") / "npz/config.json").read_text())
    assert config["draft_vocab_size"] == 128

    assert cli(folder, *options).ok().ran == []
    source = folder / "npz_format.py"
    source.write_text(source.read_text().replace("draft.npz", "weights.npz"))
    edited = cli(folder, *options).ok()
    assert edited.ran == ["convert"]
    assert (edited.path("convert") / "npz/weights.npz").is_file()


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["convert.formats=[speculator]"], "there is no 'speculator'"),
        (["convert.formats=[npz_format.Npz]"], "Cannot import 'npz_format.Npz'"),
        (["convert.formats=[plugins.Wrapped]"], "must be a subclass of specflow.Format"),
        (["convert.formats=[plugins.Unfinished]"], "a `write` method"),
        (["convert.formats=[plugins.Nested]"], "has the name 'a/b'"),
        (["convert.formats=[plugins.Taken]"], "a built-in format's name"),
        (["convert.formats=[plugins.Greedy,plugins.Twin]"], "both have the name 'greedy'"),
        ([NPZ, "draft=dflash"], "cannot hold a draft with draft=dflash"),
        (["engine._target_=plugins.Nameless"], "Nameless has no `name`"),
    ],
)
def test_a_bad_format_or_engine_is_refused_before_any_stage(run, plugins, store, overrides, words):
    refused = run(*overrides).refused(words)
    assert refused.output.count("\n") < 3
    assert not list(store.glob("train/*"))


def test_a_users_engine_gets_its_format_and_no_advice_about_vllm(run, debug_run, plugins, store):
    shutil.copytree(debug_run.store / "train", store / "train")
    done = run("engine._target_=plugins.Wrapped", "convert.formats=[plugins.Greedy]").ok()
    assert done.metrics("convert") == {"formats": ["plugins.Greedy", "specflow"]}
    metrics = done.metrics("evaluate")
    assert metrics["engine"] == "wrapped"
    assert metrics["serve_command"] is None
    # The draft is whole, though the format that was written before it emptied its export.
    assert metrics["acceptance_length"] == debug_run.metrics("evaluate")["acceptance_length"]


def test_the_example_engine_decodes_as_the_built_in_one_does(debug_run, store, tmp_path):
    folder = shutil.copytree(ROOT / "examples/own_engine", tmp_path / "mine")
    done = cli(folder, *TRANSFORMERS, *LOOKUP, f"store={store}").ok()
    metrics = done.metrics("evaluate")
    assert metrics["engine"] == "transformers"
    assert metrics["identical_outputs"] == 1
    assert metrics["acceptance_length"] > 1
    assert metrics["serve_command"] is None
    assert "vllm" not in done.output.lower()

    replies = read_lines(done.path("evaluate") / "outputs.jsonl")
    expected = read_lines(debug_run.path("evaluate") / "outputs.jsonl")
    assert [reply["tokens"] for reply in replies] == [reply["tokens"] for reply in expected]
    for reply in replies:
        assert len(reply["tokens"]) == 1 + len(reply["accepted"]) + sum(reply["accepted"])
        assert max(reply["accepted"], default=0) <= 3

    cli(folder, *TRANSFORMERS, f"store={store}").refused("Use draft=ngram draft.min_size=1")
