"""Replies that a draft changes: near-ties are counted, and any other difference fails the stage."""

import math
from itertools import pairwise

import pytest

from specflow.base.decode_requests import Reply, Request
from specflow.base.errors import UserError
from specflow.decoding import loop
from specflow.engines.builtin import Torch
from specflow.engines.engine import EngineLoad, Session
from specflow.engines.llamacpp import LlamaCpp
from specflow.engines.openvino import OpenVino
from specflow.engines.vllm import Vllm
from specflow.evaluation.agreement import compare_outputs, near_tie_margin
from tests.evaluation.results import evaluate_result
from tests.support import copy_with, in_process, questions, write_lines

PROMPT = [1, 40, 5]


@pytest.fixture(scope="module")
def session(tiny):
    with Torch().open(tiny, None, EngineLoad(1, 64)) as session:
        yield session


@pytest.fixture(scope="module")
def ranked(session):
    """The tokens after `PROMPT` with their logits, the highest first."""
    logits = session.next_logits(PROMPT, list(range(256)))
    return sorted(logits.items(), key=lambda pair: -pair[1])


class OnlyTheTopTwo(Session):
    """A user's engine that has `logit_margin`, and no `next_logits`."""

    generate = None

    def __init__(self, margin):
        self.margin = margin

    def logit_margin(self, tokens):
        return self.margin


def compare(session, plain, drafted, max_margin=0.05, grammar=None):
    """One reply that is the same, and these two after a first token that they share."""
    requests = [Request(PROMPT[:2], 3, grammar=grammar)] * 2
    return compare_outputs(
        session, requests, [Reply([9]), plain], [Reply([9]), drafted], max_margin
    )


def test_the_margin_is_between_the_two_tokens_that_were_taken(session, ranked):
    (best, highest), (second, next_highest), (worst, _) = ranked[0], ranked[1], ranked[-1]
    margin = highest - next_highest
    assert session.logit_margin(PROMPT) == pytest.approx(margin)
    metrics = compare(session, Reply([5, best]), Reply([5, second]), max_margin=1.01 * margin)
    assert metrics["first_divergence"] == {"prompt": 1, "token": 1, "logit_margin": margin}
    assert [metrics[name] for name in ("identical_outputs", "differing_outputs", "near_ties")] == [
        0.5,
        1,
        1,
    ]
    with pytest.raises(UserError, match=r"1 of 2 greedy replies .* prompt 1 differs at token 1"):
        compare(session, Reply([5, best]), Reply([5, worst]), max_margin=1.01 * margin)


def test_under_a_grammar_two_unlikely_tokens_can_tie(session, ranked):
    assert session.logit_margin(PROMPT) > 0.05
    pairs = pairwise(ranked[2:])
    first, second = min(pairs, key=lambda pair: pair[0][1] - pair[1][1])
    replies = Reply([5, first[0]]), Reply([5, second[0]])
    assert compare(session, *replies, grammar="root ::= .*")["near_ties"] == 1


def test_an_engine_with_only_the_older_hook_is_judged_by_it_where_it_can_be():
    replies = Reply([5, 6]), Reply([5, 7])
    assert compare(OnlyTheTopTwo(0.01), *replies)["near_ties"] == 1
    with pytest.raises(UserError, match="margin of 3,"):
        compare(OnlyTheTopTwo(3.0), *replies)
    for margin, grammar in [(math.nan, None), (3.0, "root ::= .*")]:
        metrics = compare(OnlyTheTopTwo(margin), *replies, grammar=grammar)
        assert dict(evaluate_result(**metrics).facts())["replies that differ"] == (
            "1, 0 at near-ties, and 1 at unknown margins"
        )


def test_a_reply_that_stops_early_is_a_fault_unless_the_engine_gave_it_up():
    for replies in [(Reply([5, 6]), Reply([5])), (Reply([5]), Reply([5, 6]))]:
        with pytest.raises(UserError, match="one reply stops"):
            compare(OnlyTheTopTwo(0.0), *replies)
    metrics = compare(OnlyTheTopTwo(9.0), Reply([5, 6]), Reply([5], refusal="NaN"))
    assert (metrics["differing_outputs"], metrics["near_ties"]) == (1, 0)


@pytest.mark.parametrize(
    ("engine", "target", "margin"),
    [
        (Torch(), {}, 0.05),
        (Torch(), {"dtype": "float16"}, 0.25),
        (Torch(), {"dtype": "bfloat16"}, 2),
        (Vllm(), {}, 0.05),
        (Vllm(), {"device": "cuda"}, 2),
        (Vllm(args={"dtype": "half"}), {}, 0.25),
        (Vllm(), {"vllm_args": {"kv_cache_dtype": "fp8"}}, 5),
        (OpenVino(), {}, 0.05),
        (OpenVino(weights="int8"), {}, 5),
        (OpenVino(args={"KV_CACHE_PRECISION": "u8"}), {}, 5),
        (LlamaCpp(target_gguf="q4.gguf"), {}, 5),
    ],
)
def test_the_limit_follows_what_the_engine_computes_in(tiny, engine, target, margin):
    assert near_tie_margin(engine, tiny.model_copy(update=target)) == margin


def test_a_target_with_experts_has_the_widest_limit(tiny, tmp_path):
    folder = copy_with(tiny.path, tmp_path / "moe", {"num_experts": 8, "num_experts_per_tok": 2})
    assert near_tie_margin(Torch(), tiny.model_copy(update={"path": str(folder)})) == 5


@pytest.fixture
def evaluate(tmp_path):
    prompts = write_lines(tmp_path / "prompts.jsonl", questions(16))
    options = ["+experiment=debug", "pipeline=evaluate", "draft=ngram", f"eval.prompts={prompts}"]
    options += ["eval.repeats=1", "eval.concurrency=16", "eval.max_new_tokens=48"]
    return lambda *overrides: in_process(tmp_path, *options, *overrides)


@pytest.mark.pipeline
def test_bfloat16_changes_replies_only_at_near_ties(evaluate):
    done = evaluate("target.dtype=bfloat16").ok()
    metrics = done.metrics("evaluate")
    assert metrics["near_ties"] == metrics["differing_outputs"] > 0
    assert f"{metrics['near_ties']}, all at near-ties" in (done.folder / "report.html").read_text()


@pytest.mark.pipeline
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_engine_that_accepts_wrong_guesses_fails_the_stage(evaluate, monkeypatch, dtype):
    verify = loop.verify

    def accept_every_first_guess(tree, choose_after, stop_ids):
        def choose(node, tokens):
            return tree.tokens[0] if len(tree) and not tokens else choose_after(node, tokens)

        return verify(tree, choose, stop_ids)

    monkeypatch.setattr(loop, "verify", accept_every_first_guess)
    failed = evaluate(f"target.dtype={dtype}").refused("verifies drafts wrongly", "logit margin")
    assert failed.statuses["evaluate"] == "failed" and not failed.results.get("serve_command")
    if dtype == "float32":
        assert evaluate("eval.near_tie_margin=1000").ok().metrics("evaluate")["near_ties"] > 0


def assert_same_logits(engine, tiny, reference, store):
    with engine.open(tiny, None, EngineLoad(1, 64, store=store)) as session:
        for tokens in (PROMPT, PROMPT[:2]):  # a second call must not see the first one's cache
            ours, theirs = (side.next_logits(tokens, [7, 200]) for side in (session, reference))
            assert ours[7] - ours[200] == pytest.approx(theirs[7] - theirs[200], abs=0.05)
        margin = session.logit_margin(PROMPT)
    assert margin == pytest.approx(reference.logit_margin(PROMPT), abs=0.05)


@pytest.mark.full
@pytest.mark.pipeline
@pytest.mark.parametrize("engine", [Vllm(), OpenVino()], ids=["vllm", "openvino"])
def test_an_engines_logits_are_the_built_in_decoders(engine, tiny, session, tmp_path):
    assert_same_logits(engine, tiny, session, tmp_path)
