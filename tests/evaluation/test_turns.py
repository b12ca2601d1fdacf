"""Which of a chat's requests are measured, and the figures that stand beside the acceptance."""

import pytest

from specflow.base.decode_requests import Reply
from specflow.chat.messages import Chat
from specflow.evaluation.measurement import lookup_acceptance_length, share_outside
from specflow.evaluation.prompts import select_requests
from tests.support import chat, in_process, read_lines, write_lines

SHORT = ["+experiment=debug", "train.epochs=1", "generate.max_new_tokens=12", "data.held_out=2"]


def select(chats, turns, limit=None):
    def answer(requests):
        return [{"role": "assistant", "content": f"<{len(r.messages)}>"} for r in requests]

    selection = select_requests(chats, turns, limit, answer)
    texts = ["".join(m["content"] for m in request.messages) for request in selection.requests]
    return texts, selection


@pytest.mark.parametrize(
    ("turns", "is_logged", "expected", "ignored"),
    [
        (None, False, ["a"], 2),
        (None, True, ["aBcDe"], 0),
        ("first", True, ["a"], 0),
        ("last", False, ["aBcDe"], 0),
        ("all", False, ["a", "aBc", "aBcDe"], 0),
    ],
)
def test_each_setting_picks_its_requests(turns, is_logged, expected, ignored):
    texts, selection = select([Chat(**chat(*"aBcDeF"), is_logged=is_logged)], turns)
    assert (texts, selection.ignored_turns) == (expected, ignored)
    assert ["eval.turns" in warning for warning in selection.warnings()] == [True] * bool(ignored)


def test_all_turns_of_a_log_are_measured_once_up_to_the_limit():
    log = [Chat(**chat(*texts), is_logged=True) for texts in ("aB", "aBcD", "eFgH", "i")]
    assert select(log, "all")[0] == ["a", "aBc", "e", "eFg", "i"]
    assert select(log, "all", limit=3)[0] == ["a", "aBc", "e"]


def test_the_target_writes_the_replies_that_a_list_of_questions_lacks():
    questions = Chat(**chat("a", "", "b", "", "c"))
    assert select([questions], "all")[0] == ["a", "a<1>b", "a<1>b<3>c"]
    assert questions.messages[1]["content"] == ""


def logged(number):
    tools = [{"type": "function", "function": {"name": "find", "parameters": {}}}]
    request = chat(f"Order {number}?", "Which?", "The late one.", tools=tools, model="m")
    reply = {"role": "assistant", "content": "Soon."}
    return {"request": request, "response": {"choices": [{"message": reply}]}}


@pytest.mark.parametrize(
    "make_row",
    [
        logged,
        pytest.param(lambda n: chat("hi", "Hello", f"Order {n}?"), marks=pytest.mark.full),
        pytest.param(lambda n: {"turns": ["hi", "Hm", f"Order {n}?"]}, marks=pytest.mark.full),
    ],
    ids=["logged", "same opening", "same opening without replies"],
)
@pytest.mark.pipeline
def test_whole_requests_are_measured_as_predicted(tmp_path, make_row):
    data = write_lines(tmp_path / "rows.jsonl", map(make_row, range(12)))
    run = in_process(tmp_path, *SHORT, f"data.path={data}").ok()
    metrics = run.metrics("evaluate")
    assert metrics["comparable"] and metrics["ignored_turns"] == 0
    assert metrics["acceptance_length"] == metrics["predicted_acceptance_length"]
    outputs = read_lines(run.path("evaluate") / "outputs.jsonl")
    held_out = read_lines(run.path("prepare") / "held_out.jsonl")
    for output, row in zip(outputs, held_out, strict=True):
        questions = [message for message in row["messages"] if message["role"] == "user"]
        assert output["messages"][:-1:2] == questions

    if make_row is logged:
        again = in_process(tmp_path, *SHORT, f"data.path={data}", "eval.turns=all").ok()
        assert again.ran == ["evaluate"]
        assert (again.metrics("evaluate")["prompts"], len(outputs)) == (4, 2)
        assert not again.metrics("evaluate")["comparable"]


@pytest.mark.full
def test_the_replay_of_lookup_is_what_the_decoder_accepts(tmp_path):
    rows = [{"turns": [f"Count to {n}, count to {n}.", "Again."]} for n in range(3)]
    prompts = write_lines(tmp_path / "prompts.jsonl", rows)
    overrides = ["draft=ngram", f"eval.prompts={prompts}", "eval.turns=last"]
    run = in_process(tmp_path, "+experiment=debug", *overrides, "eval.max_new_tokens=48").ok()
    outputs = read_lines(run.path("evaluate") / "outputs.jsonl")
    assert all(row["messages"][1]["content"] for row in outputs)
    # The decoder's last step also counts what it accepts beyond the reply's end.
    steps = sum(len(row["accepted"]) for row in outputs)
    inside = sum(
        min(sum(row["accepted"]), len(row["tokens"]) - len(row["accepted"])) for row in outputs
    )
    assert 1 < run.metrics("evaluate")["lookup_acceptance_length"] == 1 + inside / steps


def test_lookup_and_the_vocabulary_on_a_reply_that_copies():
    prompt, replies = [1, 2, 3, 4, 5, 6, 9], [Reply([1, 2, 3, 4, 5, 6])]
    assert lookup_acceptance_length([prompt], replies, 3, cut=False) == 1 + (0 + 3) / 2
    assert share_outside([1, 2, 3, 4], replies) == pytest.approx(1 / 3)
    assert share_outside(None, replies) is None
