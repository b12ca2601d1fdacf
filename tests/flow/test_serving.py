"""A run ends with its draft whole and names where it is, or else says that it did not."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from specflow.flow.manifest import replace_folder, stored_folders_in
from tests.flow.test_runner import stage

KEY = "0123456789abcdef0123"


def served(**draft_settings):
    return {
        "draft": stage("Product", **draft_settings),
        "measure": stage(needs=["draft"]),
        "gate": stage(needs=["measure"]),
    }


def test_a_pruned_draft_is_rebuilt_though_no_stage_reads_it(go):
    shutil.rmtree(go(served()).path("draft"))
    again = go(served()).ok()
    assert again.statuses == {"draft": "ran", "measure": "cached", "gate": "cached"}


@pytest.mark.parametrize("first_rebuild", [[], ["until=draft"]])
def test_a_draft_that_comes_out_otherwise_is_measured_again(go, tmp_path, first_rebuild):
    stages = served(tally=str(tmp_path / "tally"))
    shutil.rmtree(go(stages).path("draft"))
    go(stages, *first_rebuild).ok()
    assert go(stages).ok().metrics("gate")["total"] == 2


def test_a_later_stage_sees_a_command_as_the_results_show_it(go, tmp_path):
    stages = {"draft": stage("Product"), "mine": stage("Repeats", ["draft"])}
    run = go(stages, f"store={tmp_path}/my store").ok()
    assert run.metrics("mine")["seen"] == run.metrics("draft")
    assert shlex.split(run.metrics("draft")["serve_command"])[1] == str(run.path("draft") / "n")


def test_a_moved_store_is_served_from_where_it_is(go, tmp_path, capsys):
    key = go(served()).results["stages"]["draft"]["key"]
    moved = (tmp_path / "store").rename(tmp_path / "moved")
    capsys.readouterr()
    run = go(served(), f"store={moved}").ok()
    command = f"serve {moved}/product/{key}/n"
    assert run.ran == [] and run.metrics("draft")["serve_command"] == command
    assert f"Serve it: {command}" in capsys.readouterr().out
    assert command in (run.folder / "report.html").read_text()


@pytest.mark.parametrize(
    ("gate", "overrides"), [({"fail": True}, []), ({}, ["objective=gate.absent"])]
)
def test_a_failed_run_gives_no_command(go, capsys, gate, overrides):
    run = go(served() | {"gate": stage(needs=["measure"], **gate)}, *overrides).refused()
    assert run.statuses["draft"] == "ran"
    assert "Serve it" not in capsys.readouterr().out
    assert "<pre>" not in (run.folder / "report.html").read_text()


@pytest.mark.parametrize("old", ["/old", '/it\'s a "störe" 🙂/convert/' + KEY])
@pytest.mark.parametrize("new", ["/new", '/it\'s $new, "nöw"'])
@pytest.mark.parametrize(
    "words",
    [
        lambda folder: ["llama-server", "-md", folder, "-m", "/models/target"],
        lambda folder: ["vllm", "serve", "org/name", "--config", json.dumps({"model": folder})],
        lambda folder: ["python", "-c", f"g.draft_model({json.dumps(folder)}, 'CPU')"],
    ],
    ids=["word", "json", "python"],
)
def test_each_engines_way_to_name_a_folder_is_relocated(old, new, words):
    stored, moved = (words(f"{store}/convert/{KEY}/draft") for store in (old, new))
    assert replace_folder(stored, old, new) == moved
    assert stored_folders_in(moved, Path(new)) == [Path(new, "convert", KEY)]


def test_a_model_in_another_store_stays_where_it_is():
    command = ["serve", f"/old-2/merged/{KEY}", json.dumps({"model": f"/srv/old/convert/{KEY}"})]
    assert replace_folder(command, "/old", "/new") == command


def test_a_command_whose_export_was_pruned_is_left_out(go, tmp_path):
    export = tmp_path / "store" / "exports" / KEY
    export.mkdir(parents=True)
    stages = {"measure": stage("Reports", metrics={"serve_command": f"serve {export}"})}
    assert go(stages).ok().metrics("measure")["serve_command"] == f"serve {export}"
    export.rmdir()
    run = go(stages).ok()
    (warning,) = run.results["warnings"]
    assert run.metrics("measure")["serve_command"] is None and "force=[measure]" in warning
    assert warning in (run.folder / "report.html").read_text()


def test_the_report_shows_the_warnings_of_any_stage(go):
    run = go({"prepare": stage("Reports", metrics={"warnings": ["3 rows lost <images>"]})}).ok()
    assert '"warning">3 rows lost &lt;images&gt;' in (run.folder / "report.html").read_text()
