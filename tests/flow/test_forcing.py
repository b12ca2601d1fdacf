"""`force=` loses no work: neither its own when it is interrupted, nor another job's."""

import pytest

from specflow.base.errors import Interrupted
from specflow.flow.inventory import entries, prune
from tests.flow.test_runner import stage
from tests.support import Started, cli


@pytest.fixture
def stages(tmp_path):
    return {"data": stage(), "train": stage("Steps", ["data"], stop=str(tmp_path / "stop"))}


@pytest.fixture
def interrupted(go, stages, tmp_path):
    def run(*overrides):
        go(stages).ok()
        (tmp_path / "stop").touch()
        with pytest.raises(Interrupted):
            go(stages, *overrides)

    return run


@pytest.mark.parametrize("forced", ["train", "data"])
def test_the_same_command_goes_on_and_the_next_starts_afresh(go, stages, interrupted, forced):
    interrupted(f"force=[{forced}]")
    resumed = go(stages, f"force=[{forced}]").ok()
    assert resumed.ran == ["train"] and resumed.metrics("train")["first_step"] == 1
    assert "goes on" in resumed.results["warnings"][0]
    afresh = go(stages, f"force=[{forced}]").ok()
    assert afresh.ran[0] == forced and afresh.metrics("train")["first_step"] == 0


def test_a_force_that_a_plain_run_finished_is_over(go, stages, interrupted):
    interrupted("force=[data]")
    assert go(stages).ok().metrics("train")["first_step"] == 1
    assert go(stages, "force=[data]").ok().ran == ["data", "train"]


def test_a_forced_stage_resumes_under_other_overrides(go, stages, interrupted):
    interrupted("force=[train]")
    assert go(stages, "force=[train]", "until=train").ok().metrics("train")["first_step"] == 1


def test_another_job_does_not_take_an_abandoned_force_for_its_own(go, stages, interrupted):
    interrupted("force=[data]")
    assert go(stages, "force=[data]", "until=data").ok().ran == ["data"]


def test_the_warning_names_the_file_that_starts_it_over(go, stages, interrupted, tmp_path):
    interrupted("force=[train]")
    (record,) = (tmp_path / "store").glob("*/*.forced")
    (warning,) = go(stages, "force=[train]", "dry_run=true").results["warnings"]
    assert f"delete {record}" in warning
    record.unlink()
    assert go(stages, "force=[train]").ok().metrics("train")["first_step"] == 0


def test_a_force_leaves_the_job_that_reads_the_stage_alone(pipeline, tmp_path):
    until = tmp_path / "until"
    draft = stage("Product", tally=str(tmp_path / "tally"))
    graph = pipeline({"draft": draft, "reader": stage("SlowReader", ["draft"], until=str(until))})
    reader = Started(tmp_path, graph, "logger=csv")
    try:
        reader.wait_for(until.with_suffix(".waiting").exists)
        forced = cli(tmp_path, graph, "logger=csv", "force=[draft]", "until=draft").ok()
    finally:
        until.touch()
    assert [(run.path("draft") / "n").read_text() for run in (reader.wait().ok(), forced)] == [
        "1",
        "2",
    ]


def test_pruning_spares_a_folder_that_a_running_job_was_given(go, pipeline, tmp_path):
    draft, until = go({"draft": stage()}).path("draft"), tmp_path / "until"
    (tmp_path / "link").symlink_to(draft)
    graph = pipeline({"reader": stage("SlowReader", until=str(until), path="link")})
    reader = Started(tmp_path, graph, "logger=csv", "store=another")
    (entry,) = entries(tmp_path / "store")
    try:
        reader.wait_for(until.with_suffix(".waiting").exists)
        assert not prune(entry)
    finally:
        until.touch()
    reader.wait().ok()
    assert prune(entry)
