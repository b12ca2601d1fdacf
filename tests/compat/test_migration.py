"""`specflow store migrate`, on stores that the earlier releases built."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import released

from specflow.base.errors import Interrupted
from specflow.cli import store_command
from specflow.data.same_prompt import TRAINED_PROMPTS, Prompts
from specflow.data.split import SPLITS, read_split
from specflow.migration import faults, moves
from specflow.stages import Prepare
from tests.support import ROOT, in_process, questions, write_lines

SMALL_RUN = [*released.SMALL_RUN, released.NARROW_DRAFT]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
# The overrides that give an experiment the recipe that it had in a release. See CHANGELOG.md.
_HYBRID = "generate.mode=hybrid train.batch_tokens=16384"
_SHORT_RUN = "data=ultrachat train.momentum=0.8 train.weight_decay=0.01"
_HOUR = (
    "data.max_samples=4192 draft.vocab_size=8192 "
    "train.epochs=3 train.batch_tokens=4096 train.text_share=null"
)
OLD_RECIPES = {
    "081a037": {
        "smollm2_eagle3": "+experiment=smollm2_chat",
        "smollm2_eagle3_hour": _HOUR,
        "llama3_eagle3": f"{_HYBRID} {_SHORT_RUN} draft=eagle3",
        "llama3_70b_eagle3": f"train.batch_tokens=16384 {_SHORT_RUN} draft=eagle3",
        "qwen3_eagle3": f"{_HYBRID} {_SHORT_RUN} draft=eagle3",
        "qwen3_dflash": f"{_HYBRID} {_SHORT_RUN}",
    },
    "66dadaf": {
        "smollm2_eagle3": "+experiment=smollm2_documents",
        "smollm2_eagle3_hour": _HOUR,
        "llama3_eagle3": f"{_SHORT_RUN} draft=eagle3",
        "llama3_70b_eagle3": f"{_SHORT_RUN} draft=eagle3",
        "qwen3_eagle3": f"{_SHORT_RUN} draft=eagle3",
        "qwen3_dflash": _SHORT_RUN,
    },
}


@pytest.fixture(params=released.RELEASES)
def release(request):
    return request.param


@pytest.fixture
def old_store(release, tmp_path):
    return shutil.copytree(released.FOLDER / release / "store", tmp_path / "store")


@pytest.fixture
def command(capsys, tmp_path):
    def call(*arguments):
        capsys.readouterr()
        store_command.main([*map(str, arguments), f"store={tmp_path / 'store'}"])
        return capsys.readouterr().out

    return call


@pytest.fixture
def refused(old_store, tmp_path):
    """A run that meets the store. 081a037 recorded no settings, so this run's folder gives them."""
    run = in_process(tmp_path, *SMALL_RUN)
    return run.refused(f"specflow store migrate {run.folder} store={old_store}")


def contents(store):
    return {file: file.read_bytes() for file in store.glob("*/*/**/*") if file.is_file()}


def test_it_links_all_and_changes_nothing(command, refused, old_store, tmp_path):
    before, (old,) = contents(old_store), old_store.glob("generate/*/")
    printed = command("migrate", refused.folder)
    assert printed.count("is now also") == 4 and "left behind" not in printed
    after = contents(old_store)
    assert before.items() <= after.items()
    assert command("migrate", refused.folder) == printed and contents(old_store) == after

    run = in_process(tmp_path, *SMALL_RUN, "until=generate").ok()
    assert run.ran == []
    for file in old.glob("states/*"):
        assert file.samefile(run.path("generate") / "states" / file.name)
    learned = Prompts.read(run.path("generate") / TRAINED_PROMPTS)
    assert len(learned & Prompts.of(read_split(run.path("prepare"), "train"))) == len(learned) == 9

    assert "Removed 4" in command("prune", "--migrated", "--yes")
    assert in_process(tmp_path, *SMALL_RUN, "until=generate").ok().ran == []


@pytest.mark.parametrize("links", [1, 12])
def test_an_interrupted_migration_is_repeated(command, refused, tmp_path, monkeypatch, links):
    link, count = Path.hardlink_to, iter(range(links, -1, -1))

    def link_until_interrupted(*paths):
        if not next(count):
            raise Interrupted
        link(*paths)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Path, "hardlink_to", link_until_interrupted)
        command("migrate", refused.folder)
    in_process(tmp_path, *SMALL_RUN).refused("store migrate")
    assert command("migrate", refused.folder).count("is now also") == 4
    assert in_process(tmp_path, *SMALL_RUN, "until=generate").ok().ran == []


def test_a_run_stops_for_states_that_no_given_run_explained(command, old_store, release, tmp_path):
    printed = command("migrate")
    run = in_process(tmp_path, *SMALL_RUN, "dry_run=true")
    if release == "081a037":
        assert printed.count("no run that was given has its settings") == 4
        run.refused("store migrate")
    else:  # whose manifests have the settings
        assert "left behind" not in printed and run.ok()
    in_process(tmp_path, *SMALL_RUN, "data.own_prompts=13", "dry_run=true").ok()


@pytest.mark.parametrize("release", ["081a037"])
def test_wrong_states_stay_behind_with_all_that_came_of_them(
    command, refused, tmp_path, monkeypatch
):
    monkeypatch.setattr("specflow.target.config.Target.quantisation", lambda self: "fp8")
    printed = command("migrate", refused.folder).splitlines()
    by_kind = {line.partition("/")[0]: line for line in printed}
    assert "is now also" in by_kind["prepare"]
    assert "without its scales" in by_kind["generate"] and "its scales" in by_kind["replies"]
    assert "the result of generate that is left behind" in by_kind["train"]
    assert len(moves.old_entries(tmp_path / "store")) == 4
    assert len(list(tmp_path.glob("store/generate/*/"))) == 1


@pytest.mark.parametrize(
    ("now", "fault"),
    [
        ({}, None),
        ({"temperature": 0, "top_p": 0.9}, None),
        ({"temperature": 0.7}, "own sampling"),
        ({"chat_template_kwargs": {"unread": False}}, None),
        ({"chat_template_kwargs": {"content": "which the template names"}}, "template options"),
        ({"messages": [{"role": "user", "content": "Why not?"}]}, "1 of its rows"),
        (
            {"messages": [{"role": "user", "content": [{"type": "text", "text": "Why?"}, IMAGE]}]},
            "1 of",
        ),
    ],
)
def test_stored_rows_are_kept_only_if_they_are_read_the_same(tiny, tmp_path, now, fault):
    stored = {"messages": [{"role": "user", "content": "Why?"}]}
    for split in SPLITS:
        write_lines(tmp_path / f"{split}.jsonl", [stored] if split == "train" else [])
    requests = [stored | now, {"messages": [{"role": "user", "content": "How?"}]}]
    log = write_lines(
        tmp_path / "log.jsonl", [{"request": one | {"model": "m"}} for one in requests]
    )
    found = faults._fault_of_rows(Prepare(target=tiny, data={"path": str(log)}), tmp_path)
    assert fault in found if fault else found is None


def test_rows_that_lost_their_images_are_left_behind(tiny, tmp_path):
    def fault(rows, images, metrics):
        data = {"path": str(write_lines(tmp_path / "rows.jsonl", rows)), "images": images}
        return faults._fault_of_images(Prepare(target=tiny, data=data), metrics)

    pictured = [{"messages": [{"role": "user", "content": [IMAGE]}]}]
    assert "dropped its rows' images" in fault(pictured, "use", {})
    assert "dropped its rows' images" in fault(pictured, "skip", {"rows_with_images": 1})
    assert fault(questions(2), "use", {"rows_with_images": 0}) is None


def test_a_stopped_run_resumes_and_the_example_stage_follows(command, refused, release, tmp_path):
    command("migrate", refused.folder)
    examples = shutil.copytree(released.FOLDER / release / "examples", tmp_path / "examples")
    pipeline = [f"pipeline={examples / 'own_stage/gated.yaml'}", "+extra.floor=1", "store=store"]
    results = released.specflow(tmp_path, *SMALL_RUN, *pipeline)
    assert results["status"] == "ok", results["error"]
    stages, recorded = results["stages"], released.recorded(release)
    assert [stage["status"] for stage in stages.values()] == ["cached"] * 2 + ["ran"] * 4
    assert 0 < stages["train"]["metrics"]["resumed_from_step"] == recorded["checkpoint_step"]
    history = (Path(stages["train"]["path"]) / "history.jsonl").read_text().splitlines()
    losses = [json.loads(line)["values"]["loss"] for line in history]
    assert losses == pytest.approx(recorded["losses"], rel=5e-3)
    assert (Path(stages["package"]["path"]) / "draft.zip").is_file()

    assert recorded["results"].keys() <= results.keys()
    for name, old in recorded["results"]["stages"].items():
        assert old.keys() <= stages[name].keys()
        assert old["metrics"].keys() <= stages[name]["metrics"].keys()


@pytest.mark.parametrize(
    ("release", "example", "options"),
    [
        ("081a037", "own_draft", "--config-dir conf draft=medusa"),
        *(
            pytest.param("66dadaf", example, options, marks=pytest.mark.full)
            for example, options in [
                ("own_draft", "--config-dir conf draft=medusa"),
                ("own_head", "--config-dir conf draft=markov"),
                ("own_format", "convert.formats=[npz_format.NpzFormat]"),
                (
                    "own_engine",
                    "--config-dir conf engine=transformers draft=ngram draft.min_size=1",
                ),
            ]
        ),
    ],
)
def test_an_example_runs_on_the_old_states(command, refused, release, tmp_path, example, options):
    command("migrate", refused.folder)
    folder = shutil.copytree(released.FOLDER / release / "examples" / example, tmp_path / example)
    overrides = [*options.split(), *released.SMALL_RUN, f"store={tmp_path / 'store'}"]
    results = released.specflow(folder, *overrides)
    assert results["status"] == "ok", results["error"]
    assert results["stages"]["generate"]["status"] != "ran"
    measured = results["stages"]["evaluate"]["metrics"]
    assert measured["acceptance_length"] > 1
    if example in ("own_draft", "own_format"):  # the head has a near tie in these bfloat16 states
        assert measured["acceptance_length"] == measured["predicted_acceptance_length"]


@pytest.mark.parametrize(
    ("release", "run"),
    [
        pytest.param(release, run, marks=[] if "llama3_eagle3" in run else pytest.mark.full)
        for release in released.RELEASES
        for run in released.recorded(release)["stage_keys"]
    ],
)
def test_each_experiments_old_keys_are_recognised(release, run, tmp_path):
    keys = released.recorded(release)["stage_keys"][run]
    for kind in ("prepare", "generate", "train"):
        (tmp_path / "store" / kind / f"{keys[kind]}.partial").mkdir(parents=True)
        (tmp_path / "store" / kind / f"{keys[kind]}.partial" / ".attempt").write_text('""')
    recipe = OLD_RECIPES[release].get(run.split()[0].removeprefix("+experiment="), "")
    command = recipe if recipe.startswith("+experiment=") else f"{run} {recipe}"
    released.stage_keys(tmp_path, [*command.split(), "store=store"])
    program = [sys.executable, "-m", "specflow", "store", "migrate", *tmp_path.glob("run-*")]
    env = os.environ | released.offline_hub(tmp_path)
    printed = subprocess.check_output([*program, "store=store"], cwd=tmp_path, env=env, text=True)
    assert printed.count(".partial is") == 3 and "no run that was given" not in printed


@pytest.mark.full
def test_a_store_that_the_release_builds_now(command, release, tmp_path):
    """It has a data file, a forced stage, a hybrid cache and the runs' folders beside it."""
    archive = subprocess.run(["git", "archive", release], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {release}")
    (tmp_path / "old").mkdir()
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=tmp_path / "old", check=True)
    rows, edited = (
        write_lines(tmp_path / name, questions(count))
        for name, count in [("a.jsonl", 20), ("b.jsonl", 9)]
    )
    options = [*SMALL_RUN, f"data.path={rows}", "generate.mode=hybrid", "data.max_skipped=0.5"]

    def run_then(name, *overrides):
        program = [sys.executable, "-m", "specflow", *options, "logger=csv", "store=store"]
        program += [*overrides, f"hydra.run.dir=runs/{name}"]
        env = os.environ | {"PYTHONPATH": str(tmp_path / "old")}
        subprocess.run(program, cwd=tmp_path, env=env, check=True)
        return json.loads((tmp_path / "runs" / name / "results.json").read_text())["stages"]

    trained = Path(run_then("forced", "force=[generate]", "until=train")["train"]["path"])
    stale = run_then("edited", f"data.path={edited}", "until=prepare")["prepare"]["key"]
    write_lines(edited, questions(8))
    (left_behind,) = [line for line in command("migrate").splitlines() if "left behind" in line]
    assert stale in left_behind

    run = in_process(tmp_path, *options).ok()
    assert run.ran == ["convert", "evaluate"]
    assert run.weights() == (trained / "draft" / "model.safetensors").read_bytes()
    assert (run.path("convert") / TRAINED_PROMPTS).exists()
    assert len(list(tmp_path.glob("store/cache/*/"))) == 2
    in_process(tmp_path, *options, "seed=1", "until=train").ok()
    assert len(list(tmp_path.glob("store/cache/*/"))) == 2  # it found the one that was linked
