"""Stages' results as dataclasses, and the dicts that they are stored as."""

from specflow.evaluation.results import EvaluateResult
from specflow.flow.manifest import read_manifest
from specflow.flow.metrics import Result, read_result, stored_result
from specflow.stages import Evaluate
from tests.evaluation.results import evaluate_result
from tests.support import ROOT, cli, questions, write_lines


def test_a_null_is_stored_and_an_absent_metric_is_not():
    metrics = evaluate_result(speedup_range=None, other={"rows_with_images": 2}).metrics()
    assert (metrics["speedup_range"], metrics["rows_with_images"]) == (None, 2)
    assert metrics.keys().isdisjoint(["comparable", "suite", "other"])
    assert read_result("evaluate", metrics).metrics() == metrics


def test_a_users_metrics_may_have_any_names():
    for kind in ("", "train", "unknown"):
        result = read_result(kind, {"steps": "many", "other": 0.12345, "warnings": 3})
        assert (result.summary(), result.facts()) == ("steps many, other 0.1235", [])
        assert not result.warnings
    assert type(read_result("", evaluate_result().metrics())) is Result


def test_the_first_releases_artifacts_have_summaries():
    (folder,) = (ROOT / "tests/compat/081a037/store/generate").glob("*/")
    manifest = read_manifest(folder)
    assert stored_result(folder, manifest).summary().startswith("12 samples, 108 reply tokens")


class WithCost(Evaluate):
    def run(self, context):
        return super().run(context).metrics() | {"cost": 7}


def test_a_subclass_that_returns_a_dict_is_reported_like_its_base(tmp_path):
    (tmp_path / "own.yaml").write_text(
        f"extends: evaluate\nstages:\n  evaluate:\n    _target_: {__name__}.WithCost\n"
    )
    prompts = write_lines(tmp_path / "prompts.jsonl", questions(2))
    options = ["+experiment=debug", "pipeline=own.yaml", "draft=ngram", f"eval.prompts={prompts}"]
    run = cli(tmp_path, *options, "logger=csv", env={"PYTHONPATH": str(ROOT)}).ok()
    assert "by position" in run.output
    result = stored_result(run.path("evaluate"), read_manifest(run.path("evaluate")))
    assert isinstance(result, EvaluateResult) and result.other == {"cost": 7}
