"""The forecast of serving, against published measurements and from the command line."""

import json
import runpy
import uuid

import numpy as np
import pytest

from specflow.base.acceptance import length_at_rate, length_with, rate_for
from specflow.evaluation.roofline import ERROR_RANGE, Constants
from specflow.target.config import Target
from specflow.target.size import loaded_bytes, saved_bytes
from tests.support import ROOT, in_process
from tests.target_configs import write_config


@pytest.fixture(scope="module")
def fitting():
    return runpy.run_path(str(ROOT / "benchmarks" / "forecast.py"))


def test_it_holds_on_sources_that_it_was_not_fitted_to(fitting):
    rows = fitting["read_rows"]()
    ratios = fitting["held_out_ratios"](rows)[:, 0]  # measured over forecast
    in_vllm = np.array([row.cells["engine"] == "vllm" for row in rows])
    assert np.median(abs(1 / ratios[in_vllm] - 1)) <= 0.1
    low, high = ERROR_RANGE
    assert 0.88 <= np.mean((low <= ratios) & (ratios <= high)) <= 0.93
    measured = np.array([row.number("speedup") for row in rows])
    lower_ends = (low * measured / ratios)[measured < 1]
    assert len(lower_ends) == 2
    assert all(lower_ends <= 1)


def test_the_constants_are_the_fitted_ones(fitting):
    assert Constants() == pytest.approx(fitting["fit"](fitting["read_rows"]()), rel=0.03)


@pytest.mark.parametrize("draft_tokens", [1, 3, 15])
def test_a_rate_gives_its_length_back(draft_tokens):
    for length in np.linspace(1, draft_tokens + 1, 7):
        rate = rate_for(length, draft_tokens)
        assert length_at_rate(rate, draft_tokens) == pytest.approx(length, abs=1e-6)
    lengths = [length_with(tokens, {draft_tokens: 1.8}) for tokens in range(1, 9)]
    assert lengths == sorted(lengths)


@pytest.fixture
def forecast(tmp_path):
    def dry_run(*overrides, model="llama3_8b", **config):
        target = write_config(tmp_path / uuid.uuid4().hex, model, **config)
        common = [f"target.path={target}", "dry_run=true", "plan.gpu=h100"]
        run = in_process(tmp_path, *common, *overrides)
        file = run.folder / "plan.json"
        run.plan = json.loads(file.read_text()) if file.exists() else None
        return run

    return dry_run


def cell(run, concurrency=1, draft_tokens=3):
    place = {"concurrency": concurrency, "draft_tokens": draft_tokens}
    (found,) = [entry for entry in run.plan["serving"] if place.items() <= entry.items()]
    return found


def test_each_load_and_length_has_an_entry_that_agrees_with_itself(forecast):
    run = forecast("plan.acceptance=2.4", "plan.concurrency=[1,200]").ok()
    assert len(run.plan["serving"]) == 2 * 8
    assert cell(run)["acceptance_length"] == 2.4
    for entry in run.plan["serving"]:
        low, high = entry["speedup_range"]
        ratio = entry["tokens_per_second"] / entry["baseline_tokens_per_second"]
        assert low < entry["speedup"] == pytest.approx(ratio)
        assert entry["speedup"] < high
        assert (entry["verdict"] == "may not help") == (low <= 1 <= high)
    alone, busy = run.plan["best"]
    assert alone["draft_tokens"] > busy["draft_tokens"]
    assert alone["speedup"] == max(cell(run, 1, tokens)["speedup"] for tokens in range(1, 9))

    even = cell(run, 200)["break_even_acceptance"]
    at_even = forecast(f"plan.acceptance={even}", "plan.concurrency=[200]").ok()
    assert cell(at_even, 200)["speedup"] == pytest.approx(1)


def test_it_names_the_load_past_which_drafting_loses(forecast):
    last = forecast("plan.acceptance=1.4").ok().plan["turn_off_above"]
    around = forecast("plan.acceptance=1.4", f"plan.concurrency=[{last},{last + 1}]").ok()
    assert [best["speedup"] > 1 for best in around.plan["best"]] == [True, False]
    assert forecast("plan.acceptance=1").ok().plan["turn_off_above"] == 0


@pytest.mark.parametrize(
    "change",
    [
        "draft.vocab_size=null",
        "draft.num_layers=4",
        "+target.vllm_args.quantization=fp8",
        "plan.prompt_tokens=8000",
    ],
)
def test_what_lowers_the_speedup(forecast, change):
    plain, changed = (forecast("plan.acceptance=2.4", *more).ok() for more in ([], [change]))
    assert cell(changed)["speedup"] < 0.98 * cell(plain)["speedup"]


def test_verifying_costs_more_where_it_touches_more_experts(forecast):
    dense, sparse = (
        cell(forecast("plan.acceptance=2.4", model=model))["break_even_acceptance"]
        for model in ("qwen3_8b", "qwen3_30b_moe")
    )
    assert sparse > 1.1 * dense


def test_a_target_that_cannot_be_trained_there_still_gets_its_forecast(forecast):
    for experiment in ([], ["+experiment=llama3_eagle3", "data.path=null"]):
        run = forecast(*experiment, "plan.price=2", model="llama3_70b").refused("GPU")
        assert (run.plan["serving_gpus"], run.plan["run_cost"]) == (2, None)
        assert run.plan["problems"]
        assert cell(run)["speedup"] > 2
    awq = {"quant_method": "awq", "bits": 4}
    assert forecast(model="llama3_70b", quantization_config=awq).plan["serving_gpus"] == 1
    named = forecast("+target.vllm_args.tensor_parallel_size=4", model="llama3_70b")
    assert named.plan["serving_gpus"] == 4


def test_the_price_of_the_run_is_paid_back_by_the_saving(forecast):
    run = forecast("plan.price=3", "plan.gpus=2", "trainer=fsdp", "plan.acceptance=1.4").ok()
    hours = sum(stage["hours"] for stage in run.plan["stages"].values())
    assert run.plan["run_cost"] == pytest.approx(3 * 2 * hours)
    entry = cell(run)
    cost_without, cost_with = (
        3 * 1e6 / entry[speed] / 3600
        for speed in ("baseline_tokens_per_second", "tokens_per_second")
    )
    assert entry["saving_per_million_tokens"] == pytest.approx(cost_without - cost_with)
    saved = entry["tokens_to_pay_back"] / 1e6 * entry["saving_per_million_tokens"]
    assert saved == pytest.approx(run.plan["run_cost"])
    assert cell(run, 256, 8)["tokens_to_pay_back"] is None


def test_without_a_figure_it_takes_the_published_range(forecast):
    run = forecast("draft=dflash").ok()
    assert max(entry["draft_tokens"] for entry in run.plan["serving"]) == 7  # its block
    assert "from 3.07 on chat to 5.4 on maths" in " ".join(run.plan["serving_assumptions"])
    low, high = cell(run, 1, 7)["speedup_range"]
    assert high / low > 1.5 * ERROR_RANGE[1] / ERROR_RANGE[0]
    assert list(run.plan["algorithms"]) == ["eagle3", "dflash", "dspark"]
    assert "serving" not in forecast("draft=ngram").ok().plan
    assert cell(forecast("draft=ngram", "plan.acceptance=1.5").ok())["speedup"] > 1.4
    forecast("plan.acceptance=4.5").refused("plan.acceptance=4.5", "eval.num_draft_tokens")


def test_a_trained_draft_brings_its_own_figure(debug_run, tmp_path):
    def planned(*overrides):
        common = ["+experiment=debug", f"store={debug_run.store}", "dry_run=true"]
        run = in_process(tmp_path, *common, *overrides).ok()
        run.plan = json.loads((run.folder / "plan.json").read_text())
        return run

    trained = debug_run.metrics("train")
    assert (
        cell(planned())["acceptance_length"] == debug_run.metrics("evaluate")["acceptance_length"]
    )
    longer = cell(planned("until=train"), draft_tokens=6)["acceptance_length"]
    assert longer == trained["acceptance_by_draft_tokens"]["6"]
    saved = planned("pipeline=convert", f"draft.path={debug_run.path('train') / 'draft'}")
    assert cell(saved)["acceptance_length"] == round(trained["acceptance_length"], 3)


def test_a_targets_size_is_that_of_its_published_files(tmp_path):
    def target(model, **config):
        return Target(
            path=str(write_config(tmp_path / uuid.uuid4().hex, model, **config)), device="cuda"
        )

    assert saved_bytes(target("llama3_8b")) == pytest.approx(16.06e9, rel=0.01)
    assert saved_bytes(target("qwen3_30b_moe")) == pytest.approx(61.06e9, rel=0.01)
    awq = target("llama3_8b", quantization_config={"quant_method": "awq", "bits": 4})
    assert loaded_bytes(awq, in_vllm=True) == saved_bytes(awq) == pytest.approx(5.73e9, rel=0.02)
    assert loaded_bytes(awq, in_vllm=False) == pytest.approx(16.06e9, rel=0.01)
