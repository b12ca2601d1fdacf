"""`pipeline=gate`, on the debug experiment's draft and on damaged copies of it."""

import numpy
import pytest
import torch
from safetensors.torch import load_file

from specflow.base.intervals import Counts, length_of
from specflow.chat.messages import Chat
from specflow.data.config import Data
from specflow.engines.vllm import Vllm
from specflow.evaluation.gating import gate_metrics, gate_rejection, gate_warnings, judge
from specflow.evaluation.prompts import PromptSet
from tests.base.test_intervals import simulate
from tests.evaluation.results import gate_result
from tests.support import cli, copy_with, questions, sample_of, write_lines


@pytest.fixture
def good(debug_run):
    return debug_run.path("convert") / "speculators"


def damage(folder, destination):
    weight = load_file(folder / "model.safetensors")["fc.weight"]
    noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    noisy = weight + weight.std() * noise
    return copy_with(folder, destination, tensors={"fc.weight": noisy})


@pytest.fixture
def damaged(good, tmp_path):
    return damage(good, tmp_path / "damaged")


@pytest.fixture
def gate(run):
    return lambda new, old, *more: run(
        "pipeline=gate", f"draft.path={new}", f"gate.baseline={old}", *more
    )


def test_a_draft_is_the_same_as_itself_in_another_format(gate, good, debug_run):
    metrics = gate(good, debug_run.path("train") / "draft").ok().metrics("gate")
    assert (metrics["verdict"], metrics["difference"], metrics["interval"]) == ("same", 0, [0, 0])
    for name in ("acceptance_length", "acceptance_interval"):
        assert metrics[name] == pytest.approx(debug_run.metrics("evaluate")[name])
        assert metrics[name] == pytest.approx(debug_run.metrics("train")[name])


def test_a_worse_draft_exits_with_3_and_is_not_published(gate, good, damaged, tmp_path):
    publish = f"publish.path={tmp_path / 'out'}"
    first = gate(damaged, good, publish).refused("worse than the baseline")
    assert first.statuses["gate"] == "ran"
    assert first.metrics("gate")["interval"][1] < 0

    overrides = first.results["overrides"]
    again = cli(tmp_path, *overrides, "logger=csv")  # from the cache, it is just as bad
    assert again.code == 3
    assert (again.statuses["gate"], again.statuses["publish"]) == ("cached", "skipped")
    assert (again.results["status"], again.results["rejected"]) == ("failed", True)
    assert "Serve it" not in again.output
    assert not (tmp_path / "out").exists()


def test_without_an_engine_it_predicts_what_one_measures(gate, good, damaged, monkeypatch):
    measured = gate(good, damaged).ok().metrics("gate")
    monkeypatch.setattr(Vllm, "is_installed", lambda self: False)
    predicted = gate(good, damaged, "engine=auto").ok().metrics("gate")
    assert (measured["by"], predicted["by"]) == ("engine", "prediction")
    assert measured["verdict"] == predicted["verdict"] == "better"
    assert predicted["interval"] == pytest.approx(measured["interval"])


def test_the_algorithms_and_the_target_come_from_the_checkpoints(run, gate, good):
    dflash = run("draft=dflash", "train.max_steps=1", "until=train").ok().path("train") / "draft"
    metrics = gate(dflash, good, "target.path=null").refused("worse").metrics("gate")
    assert (metrics["draft"], metrics["baseline_draft"]) == ("dflash", "eagle3")
    assert "compares only acceptance" in metrics["warnings"][0]
    assert gate(good, "ngram").ok().metrics("gate")["baseline_draft"] == "ngram"


def test_mistakes_are_named_before_any_work(run, gate, good, tmp_path):
    run("pipeline=gate", f"draft.path={good}").refused("gate.baseline=OLD")
    run("pipeline=gate", f"gate.baseline={good}").refused("draft.path")
    run("pipeline=refresh").refused("draft.path=OLD")
    run(f"gate.baseline={good}").refused("has no gate")
    gate(good, tmp_path / "absent").refused("gate.baseline", "not a folder")
    assert gate(good, "ngram", "gate.by=prediction").refused("gate.by=engine").ran == []
    gate(good, good, "eval.url=http://127.0.0.1:9").refused("eval.url")
    one_prompt = write_lines(tmp_path / "one.jsonl", questions(1) * 5)
    gate(good, good, f"eval.prompts={one_prompt}").refused("two different prompts")


def judged(changes_by_category):
    """The metrics if each prompt's accepted tokens change by so many, from 20 in 20 steps."""
    rows = [(name, change) for name, changes in changes_by_category.items() for change in changes]
    chats = [Chat([], category=name) for name, _ in rows]
    prompt_set = PromptSet(chats, [], 0, chat_keys=list(map(str, range(len(rows)))))
    counts = [Counts(20 + change, 20) for _, change in rows]
    metrics = gate_metrics(prompt_set, counts, [Counts(20, 20)] * len(rows), draft_tokens=3)
    return metrics | {"prompts": len(rows), "draft": "eagle3", "baseline_draft": "eagle3"}


def test_a_category_with_a_clear_loss_stops_a_draft_that_is_better_on_the_whole():
    metrics = judged(
        {"chat": [8, 10] * 20, "code": [-3, -4] * 4, "noise": [-4, 3] * 4, "one": [-9]}
    )
    assert metrics["interval"][0] > 0
    assert (metrics["verdict"], metrics["worse_categories"]) == ("worse", ["code"])
    assert "in the category 'code'" in gate_rejection(metrics)


def test_on_earlier_data_only_a_clear_loss_rejects():
    assert gate_rejection(judged({"chat": [-1, -2] * 4}), on_earlier_data=True) is None
    assert "forgotten" in gate_rejection(judged({"chat": [-3, -4] * 4}), on_earlier_data=True)


def test_a_category_that_may_have_lost_less_than_5_percent_is_only_named():
    metrics = judged({"chat": [8, 10] * 20, "code": [-1, -2] * 4})
    assert (metrics["verdict"], gate_rejection(metrics)) == ("better", None)
    assert gate_warnings(gate_result(**metrics)) == ["The draft got a little worse in: code."]


@pytest.mark.parametrize(
    ("changes", "then"), [([-12, -9, 4], "worse"), ([-5, 5, 0], "same"), ([0, 0, 0], "same")]
)
def test_an_inconclusive_gate_says_how_many_more_prompts_would_decide(changes, then):
    metrics = judged({"chat": changes})
    assert metrics["verdict"] == "inconclusive"
    assert f"About {metrics['more_prompts']} more" in gate_rejection(metrics)
    copies = -(-(len(changes) + metrics["more_prompts"]) // len(changes))
    assert judged({"chat": changes * copies})["verdict"] == then
    assert judged({"chat": changes * max(copies // 3, 1)})["verdict"] == "inconclusive"


def test_two_prompts_let_no_other_draft_pass(gate, good, damaged, tmp_path):
    prompts = f"eval.prompts={write_lines(tmp_path / 'two.jsonl', questions(2))}"
    stopped = gate(damaged, good, prompts, f"publish.path={tmp_path / 'out'}")
    stopped.refused("inconclusive", "more would decide")
    assert stopped.results["rejected"] and not (tmp_path / "out").exists()
    assert gate(good, good, prompts).ok().metrics("gate")["verdict"] == "same"


def share_that_passes(prompts, trials, **difference):
    rng = numpy.random.default_rng(0)
    verdicts = [judge(*simulate(rng, prompts, **difference))["verdict"] for _ in range(trials)]
    return numpy.isin(verdicts, ["same", "better"]).mean()


@pytest.mark.parametrize(
    ("prompts", "trials"),
    [
        *((count, 100) for count in (2, 12)),
        *sample_of(
            [(count, 1000) for count in (2, 3, 5, 9, 12, 20, 50, 128, 500)],
            in_full=[(9, 1000), (50, 1000)],
        ),
    ],
)
@pytest.mark.parametrize("loss", [{"gain": -0.075}, {"gain": -0.146, "share": 0.5}], ids=str)
def test_a_draft_that_is_a_tenth_worse_hardly_ever_passes(prompts, trials, loss):
    worse, baseline = map(length_of, simulate(numpy.random.default_rng(0), 10_000, **loss))
    assert worse / baseline == pytest.approx(0.9, abs=0.005)
    passed = share_that_passes(prompts, trials, **loss)
    print(f"With {prompts} prompts, {passed:.1%} pass.")
    assert passed <= 0.025


@pytest.mark.parametrize("trials", [60, pytest.param(1000, marks=pytest.mark.full)])
def test_another_seed_passes_with_the_default_number_of_prompts(trials):
    """Its errors are independent of the baseline's, as if it had learned nothing in common."""
    passed = share_that_passes(Data().held_out, trials, gain=0)
    print(f"{passed:.1%} pass.")
    assert passed >= 0.9
