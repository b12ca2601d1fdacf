"""Real vLLM. Where it is missing these fail; they never skip."""

import json
from dataclasses import replace
from unittest import mock

import pytest
import torch
from scipy.stats import kstest
from transformers import AutoModelForCausalLM

from specflow.base.decode_requests import Drafting, Request, TargetInput
from specflow.base.errors import StageCrash
from specflow.base.hardware import Gpu, assume_gpus
from specflow.drafts.eagle3.config import Eagle3
from specflow.engines.engine import EngineLoad, Speculation
from specflow.engines.vllm import Vllm, client
from specflow.engines.vllm.versions import NEWEST_TESTED, is_cpu_build, release_of
from specflow.generation.backends import Backends
from specflow.generation.config import Generation
from tests.support import (
    STAGES,
    cli,
    held_out_requests,
    questions,
    served_by_vllm,
    steps_of,
    write_lines,
)

FLOOR = 2.0


def test_a_trained_draft_clears_the_floor_as_predicted(debug_run, tmp_path):
    overrides = [f"store={debug_run.store}", "engine=auto", "eval.concurrency=12", "logger=csv"]
    run = cli(tmp_path, "+experiment=debug", *overrides, "eval.repeats=1").ok()
    metrics = run.metrics("evaluate")
    assert run.ran == ["evaluate"]
    assert metrics["engine"] == "vllm"
    assert release_of(metrics["engine_version"]) == NEWEST_TESTED
    assert steps_of(run) == steps_of(debug_run)
    assert metrics["acceptance_length"] > FLOOR
    assert metrics["identical_outputs"] == 1
    by_position = pytest.approx(metrics["acceptance_by_position"], abs=0.01)
    assert debug_run.metrics("evaluate")["acceptance_by_position"] == by_position
    assert debug_run.metrics("train")["acceptance_by_position"] == by_position


@pytest.mark.full
def test_vllm_reads_the_norms_and_layers_as_they_were_trained(run, tiny, monkeypatch, capfd):
    """It schedules asynchronously, as on a GPU. tests/e2e has the norms of EAGLE-3.1."""
    options = ["draft.norm_before_fc=true", "draft.norm_before_residual=true"]
    trained = run(*options, "draft.vocab_size=null", "draft.layer_ids=[1,6]").ok()
    monkeypatch.setenv("SPECFLOW_TEST_ASYNC_SCHEDULING", "1")
    replies = served_by_vllm(trained, tiny, async_scheduling=True)
    assert "Scheduler: AsyncScheduler" in capfd.readouterr().out or not is_cpu_build()
    assert [(reply.tokens, reply.accepted[:-1]) for reply in replies] == steps_of(trained)
    assert trained.metrics("evaluate")["acceptance_length"] > 1.5


def assert_top_p_and_top_k_narrow_what_is_sampled(session):
    greedy = Request([1, 40, 5], 8)
    sampled = replace(greedy, temperature=2)
    narrowed = [replace(sampled, top_p=1e-4), replace(sampled, top_k=1)]
    *same, other = session.generate([greedy, *narrowed, sampled])
    assert same[0].tokens == same[1].tokens == same[2].tokens != other.tokens


def chance_that_the_target_sampled_them(debug_run, tiny):
    """The p-value of vLLM's sampled replies, under the target's own distribution.

    A token that follows the distribution lies at a uniform place in its cumulative sum.
    """
    requests = [
        replace(request, temperature=1.5, max_new_tokens=12, stop_ids=[], seed=seed)
        for seed, request in enumerate(held_out_requests(debug_run, tiny) * 2)
    ]
    speculation = Speculation(Eagle3(), debug_run.path("convert") / "speculators", Drafting(3))
    with Vllm().open(tiny, speculation, EngineLoad(len(requests), 256)) as session:
        replies = session.generate(requests)
        assert_top_p_and_top_k_narrow_what_is_sampled(session)
    assert any(any(reply.accepted) for reply in replies)
    model, places = AutoModelForCausalLM.from_pretrained(tiny.path), []
    generator = torch.Generator().manual_seed(0)
    for request, reply in zip(requests, replies, strict=True):
        logits = model(torch.tensor([request.prompt + reply.tokens[:-1]])).logits[0].detach()
        logits = logits[len(request.prompt) - 1 :].double() / request.temperature
        probabilities = logits.softmax(-1)
        chosen = probabilities.gather(1, torch.tensor(reply.tokens)[:, None])
        likelier = (probabilities * (probabilities > chosen)).sum(-1)
        places += (likelier + torch.rand(len(chosen), generator=generator) * chosen[:, 0]).tolist()
    return float(kstest(places, "uniform").pvalue)


@pytest.mark.full
def test_sampling_keeps_the_targets_distribution(debug_run, run, tiny, record_property):
    run("engine=vllm", "eval.temperature=0.8", "dry_run=true").ok()
    record_property("p", p_value := chance_that_the_target_sampled_them(debug_run, tiny))
    assert p_value > 0.01


@pytest.mark.full
def test_the_llama3_experiment_runs_at_a_smaller_size_as_planned(tmp_path):
    data = write_lines(tmp_path / "chats.jsonl", questions(30))
    sizes = ["generate.max_new_tokens=16", "generate.held_out_tokens=16", "train.batch_tokens=512"]
    overrides = ["target.path=builtin:tiny", f"data.path={data}", "trainer.devices=2", *sizes]
    run = cli(tmp_path, "+experiment=llama3_eagle3", *overrides, "eval.repeats=1").ok()
    assert run.ran == STAGES
    plan = json.loads((run.folder / "plan.json").read_text())["stages"]
    logs = [(run.folder / "logs" / stage / "output.log").read_text() for stage in STAGES]
    starts = [0, 2, 0, 0, 2]  # in generate, one reads the replies in the data and one writes
    assert [log.count("Initializing a V1 LLM engine") for log in logs] == starts
    assert [plan[stage]["engine_starts"] for stage in STAGES] == starts
    assert (run.metrics("train")["world_size"], run.metrics("evaluate")["engine"]) == (2, "vllm")


@pytest.mark.exhaustive
def test_the_last_state_may_be_among_a_drafts_layers(tiny):
    tokens, states = list(range(3, 40)), []
    for backend in ("transformers", "vllm"):
        with Backends(tiny, Generation(backend=backend), 64) as backends:
            states += [
                stored["states"]
                for stored in backends.extractor([3, 8]).states([TargetInput(tokens)])
            ]
    assert states[0][:, 1].equal(states[0][:, 2])
    torch.testing.assert_close(*states, atol=1e-4, rtol=1e-4)


def test_on_a_gpu_it_compiles_no_sampler_and_leaves_some_memory(tiny, monkeypatch):
    start_worker = mock.MagicMock()
    monkeypatch.setattr(client, "start_worker", start_worker)
    with assume_gpus([Gpu("0", "H100", 80)]), Vllm().open(tiny, None, EngineLoad(1, 64)) as worker:
        assert worker.call.call_args.kwargs["arguments"]["gpu_memory_utilization"] == 0.9
    assert start_worker.call_args.args[3]["VLLM_USE_FLASHINFER_SAMPLER"] == "0"


def test_an_engine_that_does_not_answer_in_generate_is_given_up(tiny):
    backends = Backends(tiny, Generation(backend="vllm", timeout=0.1), 64)
    for work in (
        lambda: backends.writer().write([], print),
        lambda: backends.verify_extractor([1]),
    ):
        with backends, pytest.raises(StageCrash, match=r"no answer in 0.1 s .*generate.timeout"):
            work()
