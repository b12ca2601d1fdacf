"""The diagnosis adds up, and a draft that is spoiled on purpose gets advice that comes true."""

import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specflow.base.decode_requests import Reply, Request
from specflow.base.hardware import Gpu, assume_gpus
from specflow.chat.template import ChatTemplate
from specflow.decoding.lookup import look_up
from specflow.drafts.eagle3.config import Eagle3
from specflow.engines.builtin import Torch
from specflow.evaluation import advice, diagnosis
from specflow.evaluation.config import Evaluation
from specflow.evaluation.roofline import Traffic
from specflow.target.config import Target
from tests.data.templates import target_with
from tests.support import in_process, questions, write_lines
from tests.target_configs import write_config

QUICK = ["eval.repeats=1", "eval.concurrency=16"]


def followed(run, *spoiled):
    """Return the first advice, after checking that it gains between half and twice what it says."""
    before = run(*spoiled, *QUICK).ok().metrics("evaluate")
    gains = [entry["expected_gain"] for entry in before["advice"]]
    assert gains == sorted(gains, reverse=True)
    overrides = before["advice"][0]["overrides"]
    after = run(*spoiled, *QUICK, *overrides).ok().metrics("evaluate")
    gain = after["acceptance_length"] - before["acceptance_length"]
    print(f"{spoiled}: {overrides} said {gains[0]:+.2f}, and gained {gain:+.2f}")
    assert gains[0] / 2 <= gain <= 2 * gains[0]
    return overrides


def test_a_small_vocabulary(run):
    assert followed(run, "draft.vocab_size=16") == ["draft.vocab_size=128"]


@pytest.mark.full
def test_too_little_data(run):
    assert followed(run, "data.own_prompts=40") == ["data.max_samples=160"]


@pytest.mark.full
def test_too_many_epochs(run):
    cure = followed(run, "data.own_prompts=60", "train.epochs=32")
    assert cure == ["train.epochs=8", "data.max_samples=240"]


def test_no_more_rows_are_advised_than_the_data_has(run, tmp_path):
    data = [f"data.path={write_lines(tmp_path / 'rows.jsonl', questions(70))}", *QUICK]

    def advised(*overrides):
        entries = run(*data, *overrides).ok().metrics("evaluate")["advice"]
        return [entry["overrides"] for entry in entries if "data." in str(entry["overrides"])]

    assert advised("data.max_samples=35", "train.max_steps=4") == [
        ["data.max_samples=70", "train.max_steps=8"]
    ]
    assert advised() == []


def test_the_diagnosis_adds_up(debug_run):
    metrics, trained = debug_run.metrics("evaluate"), debug_run.metrics("train")
    found = metrics["diagnosis"]
    lost = metrics["num_draft_tokens"] + 1 - metrics["acceptance_length"]
    assert found["lost_tokens"] == pytest.approx(lost)
    divisions = [name for name in found if name.startswith("by_")]
    assert len(divisions) == 5
    for name in divisions:
        assert sum(found[name].values()) == pytest.approx(lost), name
    assert found["by_position"]["1"] == pytest.approx(
        3 * (1 - metrics["acceptance_by_position"][0])
    )
    assert 0 < found["by_cause"]["target_unsure"] < lost / 2
    gap = trained["training_acceptance_length"] - trained["acceptance_length"]
    assert found["training_gap"] == gap > 0
    first = metrics["advice"][0]
    assert f"{first['expected_gain']:+.2f}  {' '.join(first['overrides'])}" in debug_run.output


def test_each_wrong_guess_counts_against_its_own_token():
    prompt, reply = [1, 2, 3, 9], Reply([1, 2, 3, 7, 4, 5, 6], accepted=[1, 0, 3])
    guesses = list(diagnosis.checked_guesses([Request(prompt, 7, [])], [reply], 3, range(7)))
    assert [(guess.token, guess.lost_tokens) for guess in guesses] == [
        *[(2, 0), (3, 2)],
        (7, 3),
        *[(4, 0), (5, 0), (None, 0)],
    ]
    assert [guess.token for guess in guesses if guess.is_repeat] == [3]
    assert [guess.token for guess in guesses if guess.token and not guess.is_in_vocabulary] == [7]


@given(tokens=st.lists(st.integers(0, 2), min_size=2, max_size=30))
def test_a_match_is_what_the_lookup_proposes(tokens):
    for index, match in enumerate(diagnosis._matches(tokens)):
        assert look_up(tokens[:index], (2, 4), 1, fill=False) == ([match.token] if match else [])


def test_a_reply_is_divided_into_its_parts(shared_data, tiny, tmp_path):
    source = (shared_data / "templates" / "Qwen-Qwen3-0.6B.jinja").read_text()
    template = ChatTemplate(target_with(tiny, tmp_path, source))
    call = json.dumps({"name": "look", "arguments": {}})
    parts = {
        "reasoning": "<think>\nHm.",
        "answer": "\n</think>\n\nWait.",
        "tool calls": f"\n<tool_call>\n{call}\n</tool_call><|im_end|>",
    }
    tokens = template.encode("".join(parts.values()))
    found = diagnosis._parts(template, Reply(tokens, []), template.message(tokens))
    assert found == [name for name, text in parts.items() for _ in template.encode(text)]


def measured_on_an_h100(folder, concurrency, draft=None, guesses=()):
    harness = SimpleNamespace(
        target=Target(path=str(write_config(folder, "llama3_8b"))),
        draft=draft or Eagle3(),
        engine=Torch(),
        settings=Evaluation(),
        metadata={"trainings": [{"tokens": 10**6}]},
    )
    result = SimpleNamespace(acceptance_length=2.4, num_draft_tokens=2, concurrency=concurrency)
    return advice.Measured(harness, result, guesses, Traffic())


def test_a_longer_draft_is_advised_only_where_it_is_faster(tmp_path):
    with assume_gpus([Gpu("0", "NVIDIA H100", 85)]):
        alone, busy = (
            advice._longer_draft(measured_on_an_h100(tmp_path / str(load), load), {})
            for load in (1, 256)
        )
    assert alone.overrides == ["eval.num_draft_tokens=5"]
    assert 0.5 < alone.expected_gain < 1.5
    assert busy is None


@pytest.mark.parametrize(
    ("settings", "distance", "cure"),
    [
        ({}, 100, ["draft.copy_range=1500"]),
        ({"copy_range": 1500}, 100, None),
        ({"copy_range": 1500}, 4000, ["draft.copy_range=4000"]),
        ({"copy_range": 1500, "sliding_window": 64}, 100, ["draft.sliding_window=0"]),
    ],
)
def test_repeats_that_it_misses_call_for_what_it_lacks(tmp_path, settings, distance, cure):
    miss = diagnosis.Guess(0, 1, 0, 2, 7, True, diagnosis.Match(4, distance, 7))
    found = advice._copying(measured_on_an_h100(tmp_path / "t", 1, Eagle3(**settings), [miss] * 99))
    assert (found and found.overrides) == cure


@pytest.mark.parametrize(("looked_up", "gain"), [(2.9, pytest.approx(0.5)), (2.4, None)])
def test_a_lookup_is_advised_if_it_accepts_more(tmp_path, looked_up, gain):
    measured = measured_on_an_h100(tmp_path / "target", concurrency=1)
    measured.result.lookup_acceptance_length = looked_up
    found = advice._lookup(measured)
    assert (found and found.expected_gain) == gain


def test_a_saved_draft_gets_no_advice_on_training(debug_run, tmp_path):
    saved = ["pipeline=evaluate", f"draft.path={debug_run.path('train') / 'draft'}", *QUICK]
    run = in_process(tmp_path, "+experiment=debug", f"store={debug_run.store}", *saved).ok()
    metrics = run.metrics("evaluate")
    assert metrics["advice"] == []
    assert metrics["diagnosis"]["by_cause"].keys() <= {"repeats_context", "other", "reply_ended"}
