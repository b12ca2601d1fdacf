"""No prompt is both trained on and measured: its definition, the split, and whole pipelines."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specflow.chat.messages import Chat
from specflow.data.same_prompt import TRAINED_PROMPTS, Prompts, request_keys
from tests.support import chat, copy_with, in_process, read_lines, write_lines

SHORT = ["generate.max_new_tokens=8", "train.max_steps=1", "eval.repeats=1"]
TOOLS = [{"type": "function", "function": {"name": "look_up"}}]


def asking(*texts, system=None, tools=None):
    opening = [{"role": "system", "content": system}] if system else []
    return Chat(opening + chat(*texts)["messages"], tools)


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        (asking("Why so?"), asking(" why\n SO\N{FULLWIDTH QUESTION MARK}"), True),
        (asking("Why?"), asking("Why?", system="Be brief."), True),
        (asking("Why?"), asking("Why?", tools=TOOLS), True),
        (asking("Why?", system="Be brief."), asking("why?", system="be brief."), True),
        (asking("Hi", "Hello.", "Why?"), asking("Hi", "Good day.", "Why?"), True),
        (asking("Sum it up", system="A text"), asking("Sum it up", system="Another"), False),
        (asking("Hi", "Hello.", "Why?"), asking("Bye", "Hello.", "Why?"), False),
        (asking("Why?"), asking("Why not?"), False),
    ],
)
def test_the_same_prompt(first, second, is_same):
    for trained, measured in ((first, second), (second, first)):
        request = list(request_keys(measured).values())[-1]
        assert Prompts.of([trained]).has_same(request) == is_same
        assert Prompts.matching([request]).has_part_of(trained) == is_same


def log(path, numbers, spell=str):
    return write_lines(path, [chat(spell(f"What is {number} squared?")) for number in numbers])


def asked(run, stage, split):
    rows = read_lines(run.path(stage) / f"{split}.jsonl")
    return {" ".join(row["messages"][-1]["content"].lower().split()) for row in rows}


SPELLINGS = [str, str.upper, str.lower, lambda text: text.replace(" ", "  ")]
LOGS = st.tuples(
    st.integers(0, 60),
    st.integers(20, 90),
    st.sampled_from(SPELLINGS),
    st.randoms(use_true_random=False),
    st.booleans(),
)


@settings(max_examples=8, derandomize=True, deadline=None)
@given(st.lists(LOGS, min_size=3, max_size=4))
def test_a_log_that_grows_shrinks_and_is_recased_through_refreshes(debug_run, logs):
    """Each refresh stops after its rows. A draft passes on their record, as the next test shows."""
    with tempfile.TemporaryDirectory() as name:
        folder, learned, earlier = Path(name), set(), None
        draft = folder / "draft"
        draft.mkdir()
        for file in ("config.json", "model.safetensors", "specflow.json"):
            (draft / file).symlink_to(debug_run.path("convert") / "speculators" / file)
        for index, (start, count, spell, random, names_earlier) in enumerate(logs):
            numbers = random.sample(range(start, start + count), count)
            data = log(folder / f"{index}.jsonl", numbers, spell)
            mixes = bool(earlier and names_earlier)
            last = "mix" if mixes else "prepare"
            options = [f"data.path={data}", f"refresh.earlier={earlier if mixes else 'null'}"]
            options += ["pipeline=refresh", f"draft.path={draft}", f"until={last}"]
            run = in_process(folder, "+experiment=debug", *options)
            if run.code:
                run.refused("No prompt is left to measure on")
                continue
            learned |= asked(run, last, "train")
            assert not learned & (asked(run, last, "held_out") | asked(run, last, "validation"))
            if mixes:
                assert not learned & asked(run, "prepare_earlier", "held_out")
            Prompts.read(draft / TRAINED_PROMPTS, run.path(last) / TRAINED_PROMPTS).write(draft)
            earlier = data
        assert learned


def test_a_published_draft_knows_its_prompts_without_the_store(tmp_path):
    def run(store, *options):
        return in_process(tmp_path / store, "+experiment=debug", *SHORT, *options)

    whole, live = log(tmp_path / "whole.jsonl", range(100)), tmp_path / "live"
    first = run("a", f"data.path={whole}", "until=train").ok()
    fresh = log(tmp_path / "fresh.jsonl", range(60, 160), str.upper)
    second = run(
        "b", f"data.path={fresh}", f"draft.path={first.path('train') / 'draft'}", "until=train"
    )
    trained = asked(first, "prepare", "train") | asked(second.ok(), "prepare", "train")
    assert len(asked(second, "prepare", "held_out") - trained) == 12  # it stays a count
    run(
        "b",
        "pipeline=convert",
        f"draft.path={second.path('train') / 'draft'}",
        f"publish.path={live}",
    ).ok()

    options = ["pipeline=gate", "gate.baseline=ngram", f"draft.path={live}"]
    metrics = run("c", *options, f"eval.prompts={whole}").metrics("gate")
    unseen = {f"what is {number} squared?" for number in range(100)} - trained
    assert (metrics["prompts"], metrics["trained_prompts"]) == (len(unseen), 100 - len(unseen))
    seen = write_lines(tmp_path / "seen.jsonl", map(chat, sorted(trained)))
    options = ["pipeline=gate", f"gate.baseline={live}", "draft=ngram", f"eval.prompts={seen}"]
    run("c", *options).refused("trained on every prompt")


def test_only_prompts_that_match_training_rows_train_the_draft_again(tmp_path):
    data = log(tmp_path / "data.jsonl", range(60))

    def run(*options):
        return in_process(tmp_path, "+experiment=debug", *SHORT, f"data.path={data}", *options)

    first = run().ok()
    unrelated = log(tmp_path / "unrelated.jsonl", range(100, 104))
    assert run(f"eval.prompts={unrelated}").ok().ran == ["evaluate"]

    leaked = (
        sorted(asked(first, "prepare", "train"))[:3]
        + sorted(asked(first, "prepare", "validation"))[:1]
    )
    prompts = write_lines(tmp_path / "prompts.jsonl", map(chat, leaked))
    again = run(f"eval.prompts={prompts}").ok()
    assert (again.metrics("prepare")["withheld_rows"], again.metrics("evaluate")["prompts"]) == (
        4,
        4,
    )
    assert asked(again, "prepare", "train") == asked(first, "prepare", "train") - set(leaked)
    write_lines(prompts, map(chat, [*leaked, "One more?"]))
    assert run(f"eval.prompts={prompts}").ok().ran == ["evaluate"]

    assert "generate" not in run(f"eval.prompts={data}").refused("No row is left to train on").ran


def test_a_held_out_question_is_not_trained_on_under_a_system_prompt(tmp_path):
    bare = [chat(f"What is {number} squared?") for number in range(30)]
    system = {"role": "system", "content": "Be brief."}
    data = write_lines(
        tmp_path / "data.jsonl", bare + [{"messages": [system, *row["messages"]]} for row in bare]
    )
    run = in_process(
        tmp_path, "+experiment=debug", *SHORT, f"data.path={data}", "until=generate"
    ).ok()
    assert not asked(run, "prepare", "train") & asked(run, "prepare", "held_out")


def test_the_earlier_data_tells_what_a_draft_without_a_record_has_learned(debug_run, tmp_path):
    draft = copy_with(debug_run.path("convert") / "speculators", tmp_path / "draft")
    (draft / TRAINED_PROMPTS).unlink()
    earlier, data = (
        log(tmp_path / "earlier.jsonl", range(80)),
        log(tmp_path / "new.jsonl", range(40, 120)),
    )
    options = [f"draft.path={draft}", f"data.path={data}", f"refresh.earlier={earlier}"]
    prompts = log(tmp_path / "prompts.jsonl", [*range(20), *range(200, 204)])
    run = in_process(
        tmp_path,
        "+experiment=debug",
        *SHORT,
        "pipeline=refresh",
        *options,
        f"eval.prompts={prompts}",
    )
    known = asked(run, "prepare_earlier", "train")
    assert not known & asked(run, "prepare", "held_out")
    among_prompts = known & {f"what is {number} squared?" for number in range(20)}
    assert run.metrics("gate")["prompts"] == 24 - len(among_prompts) < 24
    assert run.metrics("forgetting")["prompts"] == 12
