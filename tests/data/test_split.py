from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specflow.chat.messages import Chat
from specflow.data.overlaps import ConversationIndex
from specflow.data.split import SPLITS, read_split, write_splits
from specflow.states.packing import balance_by_tokens, batch_by_tokens
from tests.support import chat, in_process, questions, read_lines, write_lines


@given(st.lists(st.integers(0, 40), min_size=2, max_size=90).filter(lambda ids: len(set(ids)) > 1))
def test_no_held_out_prompt_is_trained_on_in_any_spelling(tmp_path_factory, ids):
    folder = tmp_path_factory.mktemp("split")
    spellings = ["Question {}", "question  {}", " QUESTION {}\n"]
    chats = [Chat(**chat(spellings[n % 3].format(i), f"reply {n}")) for n, i in enumerate(ids)]
    counts = write_splits(chats, folder, 5, 3, 0)
    train, validation, held_out = (
        [int(c.messages[0]["content"].split()[1]) for c in read_split(folder, s)] for s in SPLITS
    )
    assert train and held_out
    assert len({*validation, *held_out}) == len(validation + held_out)
    assert sorted(train) == sorted(i for i in ids if i not in validation + held_out)
    assert sum(counts.values()) == len(ids)


@given(st.lists(st.integers(1, 50), max_size=40), st.integers(1, 120), st.integers(1, 5))
def test_batches_hold_each_sample_once_within_the_budget(lengths, budget, hands):
    lengths = np.array(lengths, dtype=int)
    cuts = batch_by_tokens(np.arange(len(lengths)), lengths, budget)
    assert all(len(cut) == 1 or lengths[cut].sum() <= budget for cut in cuts)
    dealt = [balance_by_tokens(cut, lengths, hands) for cut in cuts]
    assert all(len(shares) == hands for shares in dealt)
    assert sorted(i for shares in dealt for s in shares for i in s) == list(range(len(lengths)))


def prepare(tmp_path, rows, *overrides):
    data = write_lines(tmp_path / "chats.jsonl", rows)
    return in_process(
        tmp_path, "+experiment=debug", f"data.path={data}", "until=prepare", *overrides
    )


def test_bad_rows_are_counted_with_their_line_and_reason(tmp_path):
    rows = [*questions(10), {"messages": []}, chat("x" * 500)]
    run = prepare(tmp_path, rows, "data.max_length=200").ok()
    assert (run.metrics("prepare")["rows"], run.metrics("prepare")["skipped_rows"]) == (10, 2)
    first, second = read_lines(run.path("prepare") / "skipped.jsonl")
    assert first["origin"].endswith("chats.jsonl:11")
    assert "max_length" in second["reason"]


def test_too_many_bad_rows_stop_the_run(tmp_path):
    rows = [*questions(10), *[{"messages": []}] * 8]
    prepare(tmp_path, rows).refused("8 of 18 rows", "chats.jsonl:11", "data.max_skipped")
    assert prepare(tmp_path, rows, "data.max_skipped=0.5").ok().metrics("prepare")["rows"] == 10


def test_max_samples_counts_usable_rows(tmp_path):
    run = prepare(tmp_path, [{"messages": []}, *questions(10)], "data.max_samples=4").ok()
    assert run.metrics("prepare")["rows"] == 4


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.pipeline
def test_the_smallest_data_sets_run_through(tmp_path, count):
    assert (
        prepare(tmp_path, questions(count), "until=evaluate").ok().metrics("evaluate")["prompts"]
        == 1
    )


def test_one_prompt_is_too_few(tmp_path):
    prepare(tmp_path, [chat("Hi")] * 5).refused("At least 2")


@pytest.mark.parametrize("opening", [[], ["hi", "Hello"]], ids=["distinct", "opening alike"])
def test_splitting_ten_times_the_prompts_is_at_most_twelve_times_the_work(opening):
    def sqlite_steps(prompts):
        steps = []
        chats = [Chat(**chat(*opening, f"Question {number}")) for number in range(prompts)]
        merged = chats if opening else []
        longer = [Chat(one.messages + chat("", "So.", "Why?")["messages"][1:]) for one in merged]
        with closing(ConversationIndex(seed=0)) as index:
            for number, row in enumerate(chats + longer):
                index.add(number, row)
            index._database.set_progress_handler(lambda: steps.append(1), 100)
            assert index.group() == len(list(index.ranked())) == prompts
            assert sum(first is not None for first in index.first_rows()) == prompts
            assert sum(map(index.shared_turns, longer)) == len(longer)
        return len(steps)

    assert sqlite_steps(1000) <= 12 * sqlite_steps(100)
