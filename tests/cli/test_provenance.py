"""What the store says about its artifacts, and the commands that it prints."""

import json
import shlex
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from specflow.base.errors import UserError
from specflow.cli import store_command
from specflow.cli.config import register_defaults
from specflow.cli.recording import command_for
from tests.support import ROOT, compose, in_process, questions, write_lines


@pytest.fixture
def command(capsys):
    def call(store, *arguments):
        register_defaults()
        capsys.readouterr()
        store_command.main([*map(str, arguments), f"store={store}"])
        return capsys.readouterr().out

    return call


@pytest.fixture
def numbers(tmp_path, monkeypatch):
    """Run two quick stages, of which the second reads the first."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "tests" / "flow" / "toy_stages.py", tmp_path)
    (tmp_path / "input.txt").write_text("one")
    (tmp_path / "two.yaml").write_text(
        "stages:\n"
        "  first:\n"
        "    _target_: toy_stages.Number\n"
        "    settings: {value: '${seed}', file: '${extra.file}'}\n"
        "  second: {_target_: toy_stages.NeedsLeft, needs: {left: first}}\n"
    )
    return lambda *overrides: in_process(
        tmp_path, "pipeline=two.yaml", "+extra.file=input.txt", *overrides
    ).ok()


def key_of(run, stage):
    return run.results["stages"][stage]["key"]


def keys_of(run):
    return {name: stage["key"] for name, stage in run.results["stages"].items()}


def row_of(listing, kind, key=""):
    header, *lines = listing.splitlines()
    (line,) = [line for line in lines if line.split()[0] == kind and key[:10] in line]
    starts = [f" {header} ".index(f" {name} ") for name in header.split()]
    cells = [
        line[start:end].strip() for start, end in zip(starts, [*starts[1:], None], strict=True)
    ]
    return dict(zip(header.split(), cells, strict=True))


def overrides_in(output):
    words = shlex.split(output.splitlines()[-1])
    return words[words.index("specflow") + 1 :]


def run_printed(output, folder, *more):
    return in_process(folder, *overrides_in(output), *more).ok()


def test_the_list_says_what_each_artifact_is(command, debug_run):
    listing = command(debug_run.store, "list")
    for stage, scored in [("train", "train"), ("convert", "train"), ("evaluate", "evaluate")]:
        row = row_of(listing, stage, key_of(debug_run, stage))
        assert (row["target"], row["data"], row["draft"]) == (
            "builtin:tiny",
            "own prompts",
            "eagle3",
        )
        assert row["score"] == f"{debug_run.metrics(scored)['acceptance_length']:.3f}"
        assert row["age"].endswith("min") and row["size"].endswith("B")
    states = row_of(listing, "generate", key_of(debug_run, "generate"))
    assert (states["data"], states["draft"]) == ("own prompts", "-")  # other drafts share them


@pytest.mark.parametrize("stage", ["train", pytest.param("evaluate", marks=pytest.mark.full)])
def test_the_shown_command_plans_the_same_key(command, debug_run, stage, tmp_path):
    shown = command(debug_run.store, "show", key_of(debug_run, stage)[:8])
    assert 'target.path: "builtin:tiny"' in shown and "+experiment" not in shown
    assert f"prepare/{key_of(debug_run, 'prepare')}" in shown
    planned = run_printed(shown, tmp_path, f"store={tmp_path / 'empty'}", "dry_run=true")
    assert key_of(planned, stage) == key_of(debug_run, stage)


def test_the_shown_command_makes_a_pruned_artifact_again(command, numbers, tmp_path, monkeypatch):
    monkeypatch.setenv("SEED", "7")
    first = numbers("seed=${oc.env:SEED}", "force=[first]")
    monkeypatch.delenv("SEED")
    shown = command(tmp_path / "store", "show", first.path("first"))
    assert shown.splitlines()[-1].startswith(f"cd {tmp_path} && python -m specflow ")
    assert f"Used by:\n  needsleft/{key_of(first, 'second')}" in shown
    command(tmp_path / "store", "prune", key_of(first, "first"), "--yes")
    again = run_printed(shown, tmp_path)
    assert again.ran == ["first"] and again.path("first") == first.path("first")
    assert again.metrics("first")["total"] == 7


@pytest.mark.parametrize("has_recipe", [True, False], ids=["today", "first release"])
def test_a_colleagues_run_is_repeated_from_its_folder(command, debug_run, tmp_path, has_recipe):
    folder = shutil.copytree(debug_run.folder, tmp_path / "theirs")
    if not has_recipe:
        (folder / "recipe.json").unlink()
    planned = run_printed(command("none", "show", folder), tmp_path, "dry_run=true")
    assert keys_of(planned) == keys_of(debug_run)


@pytest.mark.full
def test_a_repeated_run_gives_the_same_draft(command, debug_run, tmp_path):
    repeated = run_printed(command("none", "show", debug_run.folder), tmp_path, "logger=csv")
    assert len(repeated.ran) == 5 and repeated.weights() == debug_run.weights()


def resolved(*overrides):
    return OmegaConf.to_container(compose(*overrides), resolve=True)


def assert_command_gives(config):
    again = resolved(*overrides_in(command_for(config)))
    assert json.dumps(again, sort_keys=True) == json.dumps(config, sort_keys=True)


@pytest.mark.parametrize(
    "overrides",
    [
        ["+experiment=qwen3_dflash", "data.path=[a.jsonl,{path:'b c',weight:2}]"],
        ["draft=eagle3_1", "convert.openvino_weights=int4", "compare.openvino.weights=int8"],
        ["+target.device_map={model.layers.0:0}", "+target.vllm_args.a-b={c:[1e-7,null]}"],
        ["~draft", "+draft={_target_:mine.Draft,heads:2}", "target.revision='1234'"],
    ],
    ids=" ".join,
)
def test_a_command_gives_back_its_config(overrides):
    assert_command_gives(resolved(*overrides))


TEXTS = st.lists(st.sampled_from([*"\\'\" ,:=[]{}é1a", "${", "null"]), max_size=6).map("".join)


@pytest.mark.full
@settings(max_examples=2)  # each composes the config three times, so each has many texts
@given(st.lists(TEXTS, min_size=100, max_size=100))
def test_any_text_survives_the_shell_and_hydra(texts):
    assert_command_gives(resolved() | {"extra": {"texts": texts}})


def test_a_hub_models_commit_is_part_of_the_command(command, tmp_path, monkeypatch, tiny):
    commit, cache = "1" * 40, tmp_path / "hub"
    shutil.copytree(tiny.path, cache / "models--org--model" / "snapshots" / commit)
    (cache / "models--org--model" / "refs").mkdir()
    (cache / "models--org--model" / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    overrides = ["+experiment=debug", "target.path=org/model", "until=prepare", "dry_run=true"]
    run = in_process(tmp_path, *overrides).ok()
    assert f'target.revision="{commit}"' in overrides_in(command("none", "show", run.folder))


def test_a_pin_outlasts_pruning_and_forcing(command, numbers, tmp_path):
    store, run = tmp_path / "store", numbers()
    command(store, "pin", key_of(run, "first")[:6])
    numbers("force=[first]")
    listed = row_of(command(store, "list"), "number", key_of(run, "first"))
    assert listed["state"] == "finished, pinned"
    assert "Left out 1 pinned" in command(store, "prune", "--unused-days=0", "--yes")
    assert run.path("first").exists() and not run.path("second").exists()
    command(store, "unpin", f"number/{key_of(run, 'first')}")
    command(store, "prune", "--unused-days=0", "--yes")
    assert not run.path("first").exists()


def test_a_key_must_name_one_entry(command, tmp_path):
    for key in ("ab" + "0" * 18, "ab" + "1" * 18):
        (tmp_path / "train" / f"{key}.removed").mkdir(parents=True)
    mistakes = [(["ab"], "Several keys"), (["cd"], "no key"), ([""], "no key"), ([], "Name a key")]
    for action in ("show", "pin"):
        for keys, message in mistakes:
            with pytest.raises(UserError, match=message):
                command(tmp_path, action, *keys)
    with pytest.raises(UserError, match="not a run's folder"):
        command(tmp_path, "show", tmp_path)


@pytest.mark.parametrize("content", [b'{"format": 1, "ki', b"", b"[]", b"\xff\x00", None])
def test_a_damaged_manifest_is_listed_and_can_be_pruned(command, numbers, tmp_path, content):
    store, run = tmp_path / "store", numbers()
    for manifest in run.path("first").glob("*manifest.json"):  # with its spare copy
        manifest.unlink() if content is None else manifest.write_bytes(content)
    assert row_of(command(store, "list"), "number")["state"] == "damaged"
    assert "(damaged)" in command(store, "show", key_of(run, "second"))
    assert "Removed 1," in command(store, "prune", "--damaged", "--yes")
    assert not run.path("first").exists() and run.path("second").exists()


def reasons(capsys):
    lines = capsys.readouterr().out.splitlines()
    return [line for line in lines if " runs again: " in line]


def test_a_run_says_what_changed_since_the_nearest_artifact(numbers, tmp_path, capsys):
    first = numbers("seed=1")
    assert reasons(capsys) == []
    (tmp_path / "other.txt").write_text("two")
    numbers("seed=2", "++extra.file=other.txt")
    (tmp_path / "input.txt").write_text("three")
    capsys.readouterr()
    numbers("seed=1")
    own, downstream = reasons(capsys)
    assert f"since number/{key_of(first, 'first')}, what file holds" in own and "value" not in own
    assert downstream.endswith("its input left changed.")
    numbers("seed=1", "force=[first]")
    own, downstream = reasons(capsys)
    assert own == "first runs again: it is forced." and "its input left changed" in downstream


@pytest.mark.parametrize(
    ("overrides", "stage", "change"),
    [
        (
            ["train.lr=0.0271", "trainer.log_every=3"],
            "train",
            "train.lr changed from 0.01 to 0.0271",
        ),
        (["draft=peagle"], "train", "draft changed from eagle3 to peagle"),
        (
            ["+target.template_options.style=short"],
            "prepare",
            "target.template_options.style changed from null to short",
        ),
    ],
)
def test_a_dry_run_names_the_setting(debug_run, run, store, capsys, overrides, stage, change):
    shutil.copytree(debug_run.path("train"), store / "train" / key_of(debug_run, "train"))
    run(*overrides, "dry_run=true", f"until={stage}").ok()
    assert reasons(capsys)[-1].endswith(f", {change}.")


def test_an_edited_data_file_is_named(tmp_path, capsys):
    rows = write_lines(tmp_path / "rows.jsonl", questions(30))
    overrides = ["+experiment=debug", f"data.path={rows}", "until=prepare"]
    in_process(tmp_path, *overrides).ok()
    write_lines(rows, questions(31))
    in_process(tmp_path, *overrides, "dry_run=true").ok()
    assert reasons(capsys)[-1].endswith(", what data.path holds, or how it is read, changed.")
