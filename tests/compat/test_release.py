"""What release 081a037 stored still opens, and programs written against it still run.

`record.py` wrote the folder `081a037`, with that release's code.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

import pytest
import released

import specflow

RECORDED = json.loads((released.RELEASE / "recorded.json").read_text())
# The experiments whose recipe has changed since, with the overrides that find their old artifacts.
# docs/pipelines.md and CHANGELOG.md give the same.
_HYBRID = "generate.mode=hybrid train.batch_tokens=16384"
_SHORT_RUN = "data=ultrachat train.momentum=0.8 train.weight_decay=0.01"
OLD_RECIPES = {
    "+experiment=smollm2_eagle3": "data.own_documents=null draft=eagle3 draft.vocab_size=4096 "
    "train.join_tokens=null",
    "+experiment=llama3_eagle3": f"{_HYBRID} {_SHORT_RUN} draft=eagle3",
    "+experiment=llama3_70b_eagle3": f"train.batch_tokens=16384 {_SHORT_RUN} draft=eagle3",
    "+experiment=qwen3_eagle3": f"{_HYBRID} {_SHORT_RUN} draft=eagle3",
    "+experiment=qwen3_dflash": f"{_HYBRID} {_SHORT_RUN}",
}


@pytest.fixture
def old_store(tmp_path):
    return shutil.copytree(released.RELEASE / "store", tmp_path / "store")


@pytest.mark.parametrize("run", RECORDED["stage_keys"])
def test_what_is_stored_under_the_old_keys_is_found(tmp_path, run):
    store = tmp_path / "store"
    for kind, key in RECORDED["stage_keys"][run].items():
        (store / kind / f"{key}.partial").mkdir(parents=True)
    overrides = [*run.split(), *OLD_RECIPES.get(run, "").split(), f"store={store}"]
    keys = released.stage_keys(tmp_path, overrides)
    # Drafts with a mask token are trained again, on the same states. See CHANGELOG.md.
    retrained = ["train"] if "dflash" in run or "peagle" in run else []
    keys.pop("convert", None)  # which always runs again
    assert [name for name in keys if keys[name] != RECORDED["stage_keys"][run][name]] == retrained


@pytest.mark.parametrize("choices", RECORDED["config_keys"])
def test_no_config_key_is_gone(choices):
    keys, _ = released.config_keys(*choices.split())
    assert set(RECORDED["config_keys"][choices]) <= set(keys)


def test_no_option_of_a_config_group_is_gone():
    printed = subprocess.check_output([sys.executable, "-m", "specflow", "--help"], text=True)
    groups = dict(
        line.split(": ", 1)
        for line in printed.splitlines()[::-1]
        if line[:1].isalpha() and ": " in line
    )
    for option in RECORDED["options"]:
        group, name = option.split("/")
        assert name in groups[group].split(", "), option


def test_every_target_name_is_still_a_class():
    assert [name for name in RECORDED["targets"] if not isinstance(resolve_name(name), type)] == []


def test_every_public_call_is_still_accepted():
    # In a new process, as they were recorded: pydantic changes a class's signature on first use.
    code = "import json, released; print(json.dumps(released.public_signatures()))"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parent)
    signatures = json.loads(printed.splitlines()[-1])
    signatures["load"][2][2] = "3"  # num_draft_tokens, which is now the draft's own length
    for name, old in RECORDED["signatures"].items():
        new = signatures[name]
        positional = [parameter for parameter in old if parameter[1] == "POSITIONAL_OR_KEYWORD"]
        assert new[: len(positional)] == positional, name
        assert [parameter for parameter in old if parameter not in new] == [], name
        added = [parameter for parameter in new if parameter not in old]
        assert [parameter for parameter in added if parameter[2] is None] == [], name


@pytest.mark.parametrize("name", RECORDED["completions"])
def test_a_draft_decodes_as_it_did(name):
    draft = released.RELEASE / "drafts" / name
    target = draft if name == "mtp-stitched" else "builtin:tiny"
    speculator = specflow.load(target, draft, num_draft_tokens=3, device="cpu")
    completion = speculator.generate(released.PROMPT, max_new_tokens=200)
    assert completion.text == RECORDED["completions"][name]["text"]
    assert 1 < completion.acceptance_length == RECORDED["completions"][name]["acceptance_length"]


def test_a_stopped_run_resumes_on_its_states_and_the_example_stage_follows(old_store, tmp_path):
    example = shutil.copytree(released.RELEASE / "examples" / "own_stage", tmp_path / "example")
    overrides = [released.NARROW_DRAFT, f"pipeline={example / 'gated.yaml'}", "+extra.floor=1"]
    results = released.specflow(tmp_path, *released.SMALL_RUN, *overrides, f"store={old_store}")
    assert results["status"] == "ok", results["error"]
    stages, old_stages = results["stages"], RECORDED["results"]["stages"]
    assert [stage["status"] for stage in stages.values()] == ["cached"] * 2 + ["ran"] * 4
    assert 0 < stages["train"]["metrics"]["resumed_from_step"] == RECORDED["checkpoint_step"]
    history = (Path(stages["train"]["path"]) / "history.jsonl").read_text().splitlines()
    losses = [json.loads(line)["values"]["loss"] for line in history]
    assert losses == pytest.approx(RECORDED["losses"], rel=5e-3)
    assert (Path(stages["package"]["path"]) / "draft.zip").is_file()

    assert RECORDED["results"].keys() <= results.keys()
    for name, old in old_stages.items():
        assert old.keys() <= stages[name].keys()
        assert old["metrics"].keys() <= stages[name]["metrics"].keys()


def test_the_example_algorithm_trains_on_the_old_states(old_store, tmp_path):
    example = shutil.copytree(released.RELEASE / "examples" / "own_draft", tmp_path / "example")
    overrides = ["--config-dir", "conf", *released.SMALL_RUN, "draft=medusa", f"store={old_store}"]
    results = released.specflow(example, *overrides)
    assert results["status"] == "ok", results["error"]
    assert results["stages"]["generate"]["status"] == "cached"
    measured = results["stages"]["evaluate"]["metrics"]
    assert 1 < measured["acceptance_length"] == measured["predicted_acceptance_length"]
