"""What the command line says to a name that is nearly right."""

import shutil

import pytest
import yaml

from specflow import UserError
from specflow.base.errors import suggest
from specflow.cli.graph import check_objective
from specflow.cli.mistakes import intended_setting
from specflow.evaluation.config import Evaluation
from specflow.flow.graph import StageSpec
from specflow.stages import Evaluate
from tests.support import ROOT, Run, cli


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("train.lrr", "train.lr"),
        ("trian.lr", "train.lr"),
        ("evl.temprature", "eval.temperature"),
        ("train.lr.max", None),
        ("train.learning_rate", None),
        ("train.label_smoothing", None),
    ],
)
def test_the_intended_setting_is_found(typed, meant):
    assert intended_setting(typed) == meant


@pytest.mark.parametrize("word", ["eagle", "eagle2"])
def test_a_tie_goes_to_the_choice_that_starts_alike(word):
    assert suggest(word, ["peagle", "eagle3", "eagle3_1"]) == "Did you mean 'eagle3'?"


def graph_of(stage_class):
    return {"measure": StageSpec(stage_class.model_construct(eval=Evaluation()), needs={})}


def test_a_misspelt_metric_is_refused_under_any_stage_name():
    with pytest.raises(UserError, match=r"Did you mean 'measure\.acceptance_by_position\.0'"):
        check_objective("measure.acceptance_by_positon.0", graph_of(Evaluate))


@pytest.mark.parametrize(
    "metric", ["speedup", "acceptance_by_category.code.prompts", "time_to_first_token_ms.p95"]
)
def test_a_real_metric_is_let_through(metric):
    check_objective(f"measure.{metric}", graph_of(Evaluate))


def test_a_users_stage_may_have_any_metric():
    class Extended(Evaluate):
        pass

    check_objective("measure.acceptance_lengths", graph_of(Extended))


@pytest.mark.parametrize(("word", "hint"), [("stor", "'store'"), ("evaluate", "pipeline=evaluate")])
def test_an_unknown_command_lists_the_real_ones(tmp_path, word, hint):
    run = cli(tmp_path, word, "--yes").refused(hint, "dashboard, status, store, stream")
    assert len(run.output.splitlines()) == 2


@pytest.mark.parametrize(
    ("options", "statuses"),
    [
        (["+extra.fail=true,false"], ["failed", "ok"]),
        (["+extra.fail=true,false", "hydra/launcher=joblib"], ["failed", "ok"]),
        (["+extra.fail=true", "+search=optuna", "hydra.sweeper.n_trials=2"], ["failed", "failed"]),
    ],
    ids=["basic", "joblib", "optuna"],
)
@pytest.mark.full
def test_a_failed_job_fails_its_sweep_without_hydras_line(tmp_path, options, statuses):
    shutil.copy(ROOT / "tests" / "flow" / "toy_stages.py", tmp_path)
    stage = {"_target_": "toy_stages.Number", "settings": {"fail": "${extra.fail}"}}
    (tmp_path / "graph.yaml").write_text(yaml.safe_dump({"stages": {"sum": stage}}))
    sweep = cli(tmp_path, "-m", "pipeline=graph.yaml", "logger=csv", *options)
    sweep.refused("Job 0 failed: sum: told to fail")
    assert "Error executing job" not in sweep.output
    assert [Run(0, "", sweep.folder / job).results["status"] for job in "01"] == statuses
