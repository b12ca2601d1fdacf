"""Acceptance under sampling: what is predicted, against what decoders count."""

import json
import shlex
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from specflow.base.acceptance import acceptance, expected_acceptance, expected_steps, greedy_steps
from specflow.base.decode_requests import Drafting, Request
from specflow.base.errors import UserError
from specflow.base.settings import parse
from specflow.decoding.sampling import NextToken, target_distribution
from specflow.drafts.dflash2.config import DFlash2
from specflow.drafts.dspark.config import DSpark
from specflow.drafts.eagle3.config import Eagle3
from specflow.drafts.ngram.config import Ngram
from specflow.drafts.peagle.config import PEagle
from specflow.engines.builtin import Torch
from specflow.engines.engine import EngineLoad, Speculation
from specflow.engines.llamacpp import LlamaCpp
from specflow.engines.openvino import OpenVino
from specflow.engines.vllm import Vllm
from specflow.evaluation.config import Evaluation
from specflow.evaluation.evaluating import method_to_serve
from specflow.evaluation.measurement import acceptance_length
from specflow.evaluation.prediction import predict_acceptance, write_replies
from specflow.evaluation.verdict import continue_replies
from tests.evaluation.results import evaluate_result
from tests.support import held_out_requests, in_process, questions, write_lines

BY_METHOD = "predicted_by_draft_sample_method"
PROBABILISTIC = "eval.draft_sample_method=probabilistic"


@given(runs=st.lists(st.integers(0, 5), max_size=20), limit=st.integers(2, 20), cut=st.booleans())
def test_certain_guesses_give_the_greedy_walk(runs, limit, cut):
    accepted, position, last = [], 0, min(len(runs), limit) - 1
    while position < last:
        accepted.append(min(runs[position], 3, last - position - 1 if cut else 3))
        position += accepted[-1] + 1
    expected = greedy_steps(runs, 3, limit, cut)
    assert expected.counts == (sum(accepted), len(accepted))
    assert expected_acceptance([expected]) == acceptance(accepted, 3)


def test_uncertain_guesses_share_out_the_steps():
    # A second step starts after token 1 if the first guess fails, which it does 3 times in 4.
    expected = expected_steps([[0.25, 0.5], [0.4, 0], [0, 0]], 2, max_new_tokens=3)
    assert expected.steps == 1.75
    assert expected.accepted_by_position == pytest.approx([0.25 + 0.75 * 0.4, 0.125])


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (0, 0.9), (0, 0.999), (20, 0.8)])
def test_the_targets_distribution_is_that_of_transformers(top_k, top_p):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    logits = 3 * torch.randn(8, 1000, generator=torch.Generator().manual_seed(0)).double()
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 1000)(None, logits / 0.7))
    choice = NextToken(Request([], 1, temperature=0.7, top_k=top_k, top_p=top_p), 0, None)
    torch.testing.assert_close(target_distribution(logits, [choice] * 8), expected.softmax(-1))


def sampled_requests(run, target, copies, **settings):
    requests = held_out_requests(run, target) * copies
    return [replace(request, seed=seed, **settings) for seed, request in enumerate(requests)]


def measured_and_predicted(session, engine, target, algorithm, folder, requests, method):
    """As `evaluate` has them, but with one engine for both the replies and their continuations."""
    replies = session.generate(requests)
    continued = continue_replies(session, requests, replies, engine, 3, max_length=1024)
    predictions = predict_acceptance(target, algorithm, folder, requests, replies=continued)
    predicted = expected_acceptance(predictions[method])["acceptance_length"]
    return acceptance_length(replies), predicted


def assert_greedy_drafting_is_predicted_exactly(target, algorithm, folder, requests):
    """The predictor writes its own replies. A seed gives the built-in decoder the same ones."""
    speculation = Speculation(algorithm, folder, Drafting(3))
    with Torch().open(target, speculation, EngineLoad(12, 256)) as session:
        counts = [reply.accepted for reply in session.generate(requests)]
    assert sum(map(sum, counts)) > len(requests)
    replies = write_replies(target, requests)
    predicted = predict_acceptance(target, algorithm, folder, requests, replies)["greedy"]
    assert [reply.counts for reply in predicted] == [(sum(row), len(row)) for row in counts]


def mixed_requests(run, target):
    requests = sampled_requests(run, target, 1, temperature=0.7, top_k=20, top_p=0.9)
    return requests[:6] + [replace(request, temperature=0.0) for request in requests[6:9]]


def test_steps_and_tokens_are_predicted_for_each_prompt(debug_run, tiny):
    folder, requests = debug_run.path("train") / "draft", mixed_requests(debug_run, tiny)
    assert_greedy_drafting_is_predicted_exactly(tiny, Eagle3(), folder, requests)


def assert_probabilistic_drafting_is_predicted(run, target, algorithm, **settings):
    folder = run.path("train") / "draft"
    speculation = Speculation(algorithm, folder, Drafting(3, sample_method="probabilistic"))
    requests = sampled_requests(run, target, 30, **settings)
    with Torch().open(target, speculation, EngineLoad(120, 256)) as session:
        measured, predicted = measured_and_predicted(
            session, Torch(), target, algorithm, folder, requests, "probabilistic"
        )
    assert 1.1 < measured == pytest.approx(predicted, abs=0.03)


@pytest.mark.full
@pytest.mark.parametrize(
    "algorithm", [Eagle3(), PEagle(), DSpark(), DFlash2()], ids=lambda draft: draft.name
)
def test_each_algorithm_is_predicted(run, tiny, algorithm):
    # The vocabulary is so small that the replies often leave it.
    trained = run(f"draft={algorithm.name}", "draft.vocab_size=24", "until=train").ok()
    folder, requests = trained.path("train") / "draft", mixed_requests(trained, tiny)
    assert_greedy_drafting_is_predicted_exactly(tiny, algorithm, folder, requests)
    assert_probabilistic_drafting_is_predicted(
        trained, tiny, algorithm, temperature=2.0, top_k=5, top_p=0.9
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("top_p", [1.0, 0.9])
@pytest.mark.parametrize("method", ["greedy", "probabilistic"])
def test_vllm_measures_what_is_predicted(debug_run, tiny, method, top_p):
    folder = debug_run.path("convert") / "speculators"
    speculation = Speculation(Eagle3(), folder, Drafting(3, sample_method=method))
    requests = sampled_requests(debug_run, tiny, 8, temperature=0.7, top_p=top_p, max_new_tokens=48)
    with Vllm().open(tiny, speculation, EngineLoad(48, 256)) as session:
        measured, predicted = measured_and_predicted(
            session, Vllm(), tiny, Eagle3(), folder, requests, method
        )
    print(f"{method}, top_p={top_p}: measured {measured:.3f}, predicted {predicted:.3f}")
    assert 1.5 < measured == pytest.approx(predicted, abs=0.03)


def served_method(metrics):
    words = shlex.split(metrics["serve_command"])
    config = json.loads(words[words.index("--speculative-config") + 1])
    return config.get("draft_sample_method", "greedy")


def evaluate(debug_run, tmp_path, *overrides):
    options = [f"store={debug_run.store}", "eval.concurrency=12", *overrides]
    run = in_process(tmp_path, "+experiment=debug", *options).ok()
    assert "train" not in run.ran and "generate" not in run.ran
    return run.metrics("evaluate")


def test_evaluate_predicts_both_ways_and_serves_the_better(debug_run, tmp_path):
    metrics = evaluate(debug_run, tmp_path, "eval.temperature=3", "eval.top_p=0.95")
    lengths = metrics[BY_METHOD]
    assert metrics["comparable"] and metrics["draft_sample_method"] == "greedy"
    assert metrics["predicted_acceptance_length"] == lengths["greedy"]
    assert metrics["acceptance_length"] == pytest.approx(lengths["greedy"], abs=0.03)
    assert lengths["probabilistic"] > lengths["greedy"] + 0.1
    assert served_method(metrics) == metrics["served_draft_sample_method"] == "probabilistic"


@pytest.mark.full
def test_a_measurement_outlives_a_failed_prediction(debug_run, tmp_path, monkeypatch):
    def run_out_of_memory(*args, **kwargs):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr("specflow.evaluation.prediction.predict_acceptance", run_out_of_memory)
    metrics = evaluate(debug_run, tmp_path, "eval.temperature=0.6")
    assert (metrics["comparable"], metrics["not_comparable_because"]) == (False, "sampling")
    assert metrics["predicted_acceptance_length"] == debug_run.metrics("train")["acceptance_length"]
    assert "Nothing is predicted for sampling: CUDA out of memory." in metrics["warnings"]
    assert served_method(metrics) == "greedy"


@pytest.mark.full
def test_the_way_of_drafting_in_vllms_own_arguments_is_reported(debug_run, tmp_path):
    own = "+target.vllm_args={speculative_config:{draft_sample_method:greedy}}"
    metrics = evaluate(debug_run, tmp_path, "eval.temperature=3", own)
    assert metrics[BY_METHOD]["probabilistic"] > metrics[BY_METHOD]["greedy"]
    assert served_method(metrics) == metrics["served_draft_sample_method"] == "greedy"


def test_the_users_way_of_drafting_is_served():
    result = evaluate_result(**{BY_METHOD: {"greedy": 1.6, "probabilistic": 1.5}})
    assert method_to_serve(Evaluation(), result) == "greedy"
    assert method_to_serve(Evaluation(), evaluate_result()) == "greedy"
    chosen = Evaluation(draft_sample_method="probabilistic")
    assert method_to_serve(chosen, result) == "probabilistic"


@pytest.mark.full
def test_a_checkpoint_is_predicted_on_any_prompts(debug_run, tmp_path):
    prompts = write_lines(tmp_path / "prompts.jsonl", questions(120))
    options = ["pipeline=evaluate", f"draft.path={debug_run.path('convert') / 'speculators'}"]
    options += [f"eval.prompts={prompts}", "eval.temperature=3", "eval.num_draft_tokens=10"]
    metrics = evaluate(debug_run, tmp_path, *options, PROBABILISTIC, "eval.repeats=1")
    lengths = metrics[BY_METHOD]
    assert metrics["comparable"] and served_method(metrics) == "probabilistic"
    assert metrics["acceptance_length"] == pytest.approx(lengths["probabilistic"], abs=0.05)
    assert metrics["acceptance_length"] > lengths["greedy"] + 0.1

    tree = evaluate(debug_run, tmp_path, *options, "eval.tree_width=2", "eval.max_prompts=4")
    assert (tree["comparable"], tree["not_comparable_because"]) == (False, "eval.tree_width")


@pytest.mark.full
def test_a_grammar_narrows_the_targets_distribution(debug_run, tmp_path):
    grammar = tmp_path / "words.gbnf"
    grammar.write_text("root ::= [a-z ]{16}")
    prompts = write_lines(tmp_path / "prompts.jsonl", questions(200))
    options = [f"eval.grammar={grammar}", "eval.mask_draft=false", "eval.temperature=3"]
    options += [f"eval.prompts={prompts}", PROBABILISTIC]
    metrics = evaluate(debug_run, tmp_path, *options)
    predicted = pytest.approx(metrics["predicted_acceptance_length"], abs=0.03)
    assert metrics["comparable"] and 1.1 < metrics["acceptance_length"] == predicted

    cut = evaluate(debug_run, tmp_path, *options, "eval.max_new_tokens=8", "eval.max_prompts=4")
    assert "reach the length limit" in cut["not_comparable_because"]


@pytest.mark.parametrize(
    ("engine", "method", "words"),
    [
        (OpenVino(), Eagle3(), "engine=openvino has no eval.draft_sample_method"),
        (LlamaCpp(), Eagle3(), "engine=llamacpp has no eval.draft_sample_method"),
        (Torch(), Ngram(), "draft=ngram has no probabilities"),
        (Vllm(), Ngram(), "draft=ngram has no probabilities"),
    ],
)
def test_probabilistic_drafting_is_refused_where_it_cannot_run(tiny, engine, method, words):
    with pytest.raises(UserError, match=words):
        engine.check(tiny, method, Evaluation(draft_sample_method="probabilistic"))


@pytest.mark.parametrize("branches", [{"tree_width": 2}, {"lookup": 3}])
def test_only_a_chain_is_probabilistic(branches):
    with pytest.raises(UserError, match="single chain"):
        parse(Evaluation, {"draft_sample_method": "probabilistic"} | branches)
