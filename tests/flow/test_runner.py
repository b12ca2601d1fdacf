import os
import shutil
from contextlib import suppress

import pytest

from specflow.base.errors import Interrupted
from tests.support import Started, cli, in_process


def stage(kind="Number", needs=(), **settings):
    needs = needs if isinstance(needs, dict) else list(needs)
    return {"_target_": f"toy_stages.{kind}", "needs": needs, "settings": settings}


def diamond(**changes):
    return {
        "bottom": stage(needs=["left", "right"]),
        "left": stage(needs=["top"], value=10),
        "right": stage(needs=["top"], value=100),
        "top": stage(value=1),
    } | changes


def test_any_graph_runs_in_order_and_once(go):
    first = go(diamond()).ok()
    assert first.metrics("bottom")["total"] == 112
    again = go(diamond()).ok()
    assert set(again.statuses.values()) == {"cached"}
    assert again.metrics("bottom") == first.metrics("bottom")


def test_a_change_reruns_what_depends_on_it(go):
    go(diamond())
    assert go(diamond(left=stage(needs=["top"], value=20))).ran == ["left", "bottom"]


def test_a_path_setting_is_keyed_by_content(go, tmp_path):
    for name, text, ran in [("a", "1", ["s"]), ("b", "1", []), ("a", "2", ["s"])]:
        (tmp_path / name).write_text(text)
        assert go({"s": stage(file=str(tmp_path / name))}).ok().ran == ran


def test_until_runs_only_what_that_stage_needs(go):
    statuses = go(diamond(), "until=left").ok().statuses
    assert statuses == {"top": "ran", "left": "ran", "right": "skipped", "bottom": "skipped"}


def test_a_forced_result_is_a_new_folder_that_later_runs_use(go):
    first = go(diamond()).ok()
    manifest = (first.path("left") / "manifest.json").read_bytes()
    forced = go(diamond(), "force=[left]", "until=left")
    later = go(diamond())
    assert (forced.ran, later.ran, go(diamond()).ran) == (["left"], ["bottom"], [])
    assert first.path("left") != forced.path("left") == later.path("left")
    assert first.path("bottom") != later.path("bottom") and first.path("bottom").is_dir()
    assert (first.path("left") / "manifest.json").read_bytes() == manifest
    again = go(diamond(), "force=[left]")
    assert again.ran == ["left", "bottom"] and again.path("left") != forced.path("left")
    shutil.rmtree(again.path("left"))  # pruning does not bring a superseded result back
    assert go(diamond(), "until=left").path("left") == again.path("left")


def test_dry_run_prints_the_plan_and_stores_nothing(go, tmp_path, capsys):
    assert go(diamond(), "dry_run=true").ok().ran == []
    assert "bottom" in capsys.readouterr().out
    assert not (tmp_path / "store").exists()


def test_a_deleted_artifact_is_rebuilt_only_when_it_is_read(go):
    shutil.rmtree(go(diamond()).path("top"))
    assert go(diamond()).ok().ran == []
    assert go(diamond(left=stage(needs=["top"], value=2))).ok().ran == ["top", "left", "bottom"]


def test_a_failure_publishes_nothing_and_spares_other_branches(go, tmp_path):
    failing = diamond(left=stage(needs=["top"], fail=True))
    run = go(failing).refused("left: told to fail")
    assert run.statuses == {"top": "ran", "left": "failed", "right": "ran", "bottom": "skipped"}
    assert run.results["status"] == "failed"
    assert not list((tmp_path / "store").glob(f"*/{run.results['stages']['left']['key']}"))
    assert go(failing).statuses["left"] == "failed"


def test_a_damaged_artifact_stays_until_its_replacement_is_whole(go, tmp_path):
    stages = {"train": stage("Steps", stop=str(tmp_path / "stop"))}
    folder = go(stages).path("train")
    (folder / "n").write_text("my edit")
    (folder / "step-1").unlink()
    (folder / "step-2").unlink()
    go(stages).refused("/n is truncated", "again")
    (tmp_path / "stop").touch()
    with pytest.raises(Interrupted):
        go(stages)
    assert (folder / "n").read_text() == "my edit"
    rebuilt = go(stages).ok()
    assert rebuilt.metrics("train")["first_step"] == 1  # it kept the file that was whole
    assert (rebuilt.path("train"), (folder / "n").read_text()) == (folder, "3")


@pytest.mark.parametrize("then", ["finish", "fail", "interrupt"])
def test_an_attempt_whose_input_changes_is_thrown_away(go, tmp_path, then):
    file = tmp_path / "weights"
    file.write_text("first")
    with suppress(Interrupted):
        go({"s": stage("ChangesItsInput", file=str(file), then=then)}).refused()
    assert file.read_text() == "second"
    assert not [path for path in (tmp_path / "store").glob("*/*") if path.is_dir()]


def test_a_rejection_outlasts_a_second_plan(go, tmp_path):
    stages = {
        "draft": stage("Product", tally=str(tmp_path / "tally")),
        "gate": stage("Rejects"),
        "measure": stage(needs=["draft"]),
    }
    shutil.rmtree(go({name: stages[name] for name in ("draft", "measure")}).path("draft"))
    run = go(stages | {"publish": stage(needs=["gate", "measure"])}).refused("not good enough")
    assert run.ran == ["draft", "gate", "measure"] and run.statuses["publish"] == "skipped"


@pytest.mark.parametrize(
    ("stages", "overrides", "words"),
    [
        (diamond(top=stage(needs=["bottom"])), [], ["cycle", "top -> "]),
        (diamond(bottom=stage(needs=["lfet"])), [], ["'lfet'", "Did you mean 'left'"]),
        (diamond(bottom=stage("NeedsLeft", ["right"])), [], ["lacks its input 'left'"]),
        (diamond(bottom=stage(valeu=1)), [], ["Unknown setting 'valeu'"]),
        (diamond(bottom=stage(value="many")), [], ["value='many'", "integer"]),
        (diamond(bottom=stage(value="${nowhere}")), [], ["nowhere"]),
        (diamond(bottom=stage("Absent")), [], ["Cannot import 'toy_stages.Absent'"]),
        (diamond(bottom=stage("Path")), [], ["subclass of specflow.Stage"]),
        (diamond(bottom=stage(file="absent.txt")), [], ["absent.txt", "does not exist"]),
        (diamond(**{"../up": stage()}), [], ["../up"]),
        (diamond(), ["until=botom"], ["Did you mean 'bottom'"]),
        (diamond(), ["force=[topp]"], ["Did you mean 'top'"]),
        ({}, [], ["no stages"]),
    ],
)
def test_faults_are_named_before_any_work(go, tmp_path, stages, overrides, words):
    go(stages, *overrides).refused(*words)
    assert not (tmp_path / "store").exists()


def test_needs_can_give_a_stage_under_another_role(go):
    stages = {"a": stage(value=3), "b": stage("NeedsLeft", {"left": "a"})}
    assert go(stages).ok().metrics("b")["total"] == 3


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_pipeline_files_may_be_saved_on_windows(pipeline, tmp_path, encoding):
    override, path = pipeline(diamond()), tmp_path / "graph.yaml"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert in_process(tmp_path, override).ok().metrics("bottom")["total"] == 112


@pytest.mark.parametrize(
    ("text", "word"),
    [
        ("stages: [", "not valid YAML"),
        ("- a", "'stages' mapping"),
        ("extends: graph.yaml\nstages: {}", "extends itself"),
        ("stages: &loop {a: *loop}", "limits"),
        ("stages: " + "[" * 5000 + "]" * 5000, "limits"),
    ],
    ids=lambda value: value[:20],
)
def test_unusable_pipeline_files(tmp_path, text, word):
    (tmp_path / "graph.yaml").write_text(text)
    in_process(tmp_path, f"pipeline={tmp_path / 'graph.yaml'}").refused(word)


def test_a_plug_in_runs_apart_and_again_when_its_source_changes(pipeline, tmp_path):
    arguments = [pipeline({"s": stage("Apart", value="${extra.n}")}), "+extra.n=4", "logger=csv"]
    started = Started(tmp_path, *arguments)
    metrics = started.wait().ok().metrics("s")
    assert metrics["total"] == 4
    assert metrics["pid"] not in (os.getpid(), started.process.pid)
    assert cli(tmp_path, *arguments).ran == []
    with (tmp_path / "toy_stages.py").open("a") as source:
        source.write("# edited\n")
    assert cli(tmp_path, *arguments).ran == ["s"]


@pytest.mark.parametrize(
    ("how", "words"), [("raise", "ZeroDivisionError"), ("kill", "memory"), ("exit", "last words")]
)
def test_a_crash_is_contained_and_explained(pipeline, tmp_path, how, words):
    override = pipeline({"bad": stage("Crash", how=how), "good": stage()})
    run = cli(tmp_path, override, "logger=csv").refused(words, "output.log")
    assert run.statuses == {"bad": "failed", "good": "ran"}


def test_racing_runs_compute_each_stage_once(pipeline, tmp_path):
    slow = {"tally": str(tmp_path / "tally"), "seconds": 1.5}
    override = pipeline({"a": stage("Apart", **slow), "b": stage("Apart", ["a"], **slow)})
    racers = [Started(tmp_path, override, "logger=csv") for _ in range(3)]
    runs = [racer.wait().ok() for racer in racers]
    assert (tmp_path / "tally").read_text() == "xx"
    assert sorted(name for run in runs for name in run.ran) == ["a", "b"]


def test_a_stages_threads_keep_to_the_quota_and_spin_only_briefly(pipeline, tmp_path, monkeypatch):
    waiting = {"GOMP_SPINCOUNT": "1000", "OMP_WAIT_POLICY": "ACTIVE", "KMP_BLOCKTIME": "1"}
    for name in ("OMP_NUM_THREADS", *waiting):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # which joblib counts like a cgroup's quota
    run = cli(tmp_path, pipeline({"s": stage("Threads")}), "logger=csv").ok()
    assert run.metrics("s") == {"threads": 1, **waiting}
