"""Rows that repeat or extend one another, and what `prepare` says of its rows."""

from dataclasses import replace
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specflow.base.errors import UserError
from specflow.base.files import digest
from specflow.chat.messages import Chat, measured_points, reply_points
from specflow.chat.rendering import reply_message, result_message, tool_call
from specflow.chat.template import ChatTemplate
from specflow.data.lengths import measurable_part
from specflow.data.overview import Overview, show_chat
from specflow.data.screening import RowFilter
from specflow.data.split import SPLITS, read_split, write_splits
from specflow.stages.prepare import PrepareResult
from tests.data.test_growth import template_text
from tests.data.test_split import prepare
from tests.support import chat, questions


def row(*texts, system=None, **fields):
    opening = [{"role": "system", "content": system}] if system else []
    return Chat(opening + chat(*texts)["messages"], **fields)


def split(chats, folder, held_out=3, **options):
    counts = write_splits(chats, folder, held_out, 2, 0, **options)
    return counts, [list(read_split(folder, name)) for name in SPLITS]


def asked(chat, point):
    return tuple(m["content"] for m in chat.messages[:point] if m["role"] != "assistant")


def logged_conversation(number, turns, system=lambda turn: "Be brief."):
    texts = [f"{kind} {number}.{turn}" for turn in range(turns) for kind in ("Ask", "Say")]
    return [row(*texts[: 2 * n + 2], system=system(n), is_logged=True) for n in range(turns)]


def test_chats_that_open_alike_are_distinct_and_measured_where_they_differ(tmp_path):
    chats = [row("hi", "Hello", f"Where is order {n}?") for n in range(12)]
    counts, (_, _, held_out) = split(chats, tmp_path)
    assert counts == {"train": 9, "validation": 1, "held_out": 2, "duplicate": 0, "merged": 0}
    for turns in (None, "first", "last", "all"):
        assert [measured_points(chat, turns) for chat in held_out] == [[3], [3]]


def test_one_question_about_different_documents_is_no_duplicate(tmp_path):
    counts, _ = split([row("Sum it up.", system=f"Report {n}") for n in range(10)], tmp_path)
    assert (counts["train"], counts["duplicate"]) == (7, 0)


@pytest.mark.parametrize("system", [lambda turn: "Be brief.", lambda turn: f"It is 10:0{turn}."])
def test_a_logged_conversation_is_kept_once_at_its_full_length(tmp_path, system):
    requests = [request for n in range(10) for request in logged_conversation(n, 3, system)]
    counts, splits = split(requests + requests[2::3], tmp_path)
    assert counts == {"train": 7, "validation": 1, "held_out": 2, "duplicate": 10, "merged": 20}
    kept = [chat for chats in splits for chat in chats]
    assert sorted(kept, key=requests.index) == requests[2::3]
    assert all(measured_points(chat) == [6] for chat in kept)


def test_the_steps_of_an_agent_are_one_conversation(tmp_path):
    def steps(city):
        call = {"id": "1", "function": {"name": "weather", "arguments": {"city": city}}}
        messages = [
            {"role": "user", "content": "Is it raining?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "No", "tool_call_id": "1"},
        ]
        return [Chat(messages[:length], is_logged=True) for length in (2, 3)]

    counts, _ = split(steps("Oslo") + steps("Rome"), tmp_path)
    assert counts == {"train": 1, "validation": 0, "held_out": 1, "duplicate": 0, "merged": 2}


@settings(derandomize=True, max_examples=60)
@given(st.lists(st.text("abc", min_size=1, max_size=4), max_size=40), st.booleans())
def test_no_measured_request_is_trained_on(tmp_path_factory, paths, is_logged):
    folder, paths = tmp_path_factory.mktemp("split"), [*paths, "x", "y"]
    chats = [row(*"-".join(path), is_logged=is_logged) for path in paths]
    counts, (train, validation, held_out) = split(chats, folder)
    trained = {asked(chat, point) for chat in train for point in reply_points(chat.messages)}
    measured = [
        asked(chat, point)
        for chat in validation + held_out
        for point in measured_points(chat, "all")
    ]
    assert train and held_out and sum(counts.values()) == len(chats)
    assert trained.isdisjoint(measured) and len(set(measured)) == len(measured)
    longest = {p for p in paths if not any(q != p and q.startswith(p) for q in paths)}
    assert {"".join(asked(chat, None)) for chat in train + validation + held_out} == longest
    in_other_order = split(chats[::-1], folder)[1][2]
    assert {asked(chat, None) for chat in in_other_order} == {asked(c, None) for c in held_out}


def test_rows_with_their_own_first_question_are_ranked_by_it_as_in_the_first_release(tmp_path):
    chats = [row(f"Ask  {n}", "Yes", "Why?", system="Be brief.") for n in range(40)]
    lowest = sorted(range(40), key=lambda n: digest([0, ["ask", str(n)]]))[:3]
    assert split(chats, tmp_path)[1][2] == [chats[n] for n in sorted(lowest)]


def test_a_request_that_is_too_long_is_not_held_out(tmp_path, tiny):
    part = partial(measurable_part, ChatTemplate(tiny), 200)
    long = [row("hi", "Hello", f"{n} " * 200, is_logged=n % 2) for n in range(20)]
    short = row("hi", "Hello", "Bye")
    (held_out,) = split([*long, short], tmp_path, measurable_part=part)[1][2]
    assert held_out.messages == short.messages
    with pytest.raises(UserError, match=r"data\.max_length"):
        split(long, tmp_path, measurable_part=part)


def agent_trace(number, steps):
    messages = [{"role": "user", "content": f"Mend bug {number}."}]
    for step in range(steps):
        call = tool_call("read", {"line": step}, f"call{step:05}")
        messages += [reply_message(calls=[call]), result_message(call, "x" * 100)]
    return [*messages, reply_message("Done.")]


def test_a_long_trace_keeps_the_turns_that_fit(tmp_path, made_up):
    template = made_up(template_text("{{ m.content }}{{ m.tool_calls or '' }}"))
    traces = [Chat(agent_trace(n, 40), is_logged=True) for n in range(10)]
    rows = RowFilter(template, 999, 0, tmp_path / "skipped.jsonl", keeps_early_turns=True)
    part = partial(measurable_part, template, 999)
    _, (train, _, held_out) = split(rows.usable(traces), tmp_path, measurable_part=part)

    def prompt(messages, point):
        return template.prompt(messages[:point])

    whole = traces[0].messages
    fitting = [point for point in reply_points(whole) if len(prompt(whole, point)) <= 999]
    assert 2 < len(fitting) < 10 and len(held_out) == 2
    for request in held_out:
        assert measured_points(request) == fitting[-1:]
        assert request.messages in [trace.messages[: fitting[-1] + 1] for trace in traces]
    (sample,) = template.transcript(train[0], 1000).samples
    last_prompt = prompt(train[0].messages, fitting[-1])
    assert sample.tokens[: len(last_prompt)] == last_prompt and sample.mask[len(last_prompt)]
    tokens = len(template.encode(template.render(whole)))
    assert rows.tokens == pytest.approx(10 * tokens, rel=0.03)
    assert rows.left_out_tokens == pytest.approx(10 * (tokens - len(sample.tokens)), rel=0.03)


def test_prepare_says_how_much_the_limit_leaves_out(tmp_path, capsys):
    rows = [chat(f"Question {n}?", "y" * 100, "z" * 900, "No.") for n in range(9)]
    run = prepare(tmp_path, rows, "data.max_length=500").ok()
    assert run.metrics("prepare")["left_out_token_share"] == pytest.approx(0.86, abs=0.04)
    assert "(data.max_length) leaves out about" in capsys.readouterr().out
    assert prepare(tmp_path, rows).ok().metrics("prepare")["left_out_token_share"] == 0


SETTINGS = [{}, {"sampling": {"temperature": 1}}, {"template_options": {"enable_thinking": False}}]


def test_requests_that_differ_in_their_settings_are_all_kept_on_one_side(tmp_path):
    requests = [row(f"Ask {n}", is_logged=True, **own) for own in SETTINGS for n in range(20)]
    counts, splits = split(requests * 2, tmp_path)
    assert counts == {"train": 45, "validation": 6, "held_out": 9, "duplicate": 60, "merged": 0}
    without_settings = split(requests[:20], tmp_path)[1]
    for chats, plain in zip(splits, without_settings, strict=True):
        assert [asked(chat, None) for chat in chats] == [asked(chat, None) for chat in plain] * 3


@settings(derandomize=True, max_examples=40)
@given(st.lists(st.tuples(st.text("ab", min_size=1, max_size=3), st.integers(0, 2)), max_size=30))
def test_only_requests_with_the_same_settings_are_merged(tmp_path_factory, requests):
    requests = [*requests, *((letter, 0) for letter in "uvwxyz")]
    chats = [row(*"-".join(path), is_logged=True, **SETTINGS[own]) for path, own in requests]
    _, (train, validation, held_out) = split(chats, tmp_path_factory.mktemp("split"))
    longest = {
        chats.index(chat)
        for chat, (path, own) in zip(chats, requests, strict=True)
        if not any(p != path and p.startswith(path) and o == own for p, o in requests)
    }
    kept = [replace(chat, shared_turns=0) for chat in train + validation + held_out]
    assert sorted(map(chats.index, kept)) == sorted(longest)
    trained, validated, measured = (
        {asked(chat, point) for chat in chats for point in measured_points(chat, "all")}
        for chats in (train, validation, held_out)
    )
    assert trained.isdisjoint(validated | measured) and validated.isdisjoint(measured)


def test_rows_that_are_too_long_point_to_the_setting(tmp_path):
    rows = [*questions(3), *[chat("x" * 500)] * 9]
    prepare(tmp_path, rows, "data.max_length=200").refused("Raise data.max_length")


def test_the_summary_accounts_for_every_row(tmp_path):
    rows = [*[chat("Why is the sky blue?")] * 30, *[chat("Why is grass green?")] * 30]
    rows += [chat("What is a cloud?"), chat("What is a cloud?", "Water.", "And fog?")] * 15
    metrics = prepare(tmp_path, rows).ok().metrics("prepare")
    parts = [metrics[f"{name}_rows"] for name in (*SPLITS, "duplicate", "merged")]
    assert sum(parts) == metrics["rows"] == 90
    summary = PrepareResult.from_metrics(metrics).summary()
    assert f"{parts[3]} duplicates dropped, 15 merged" in summary
    assert "alike: 90 rows have 4 distinct" in metrics["warnings"][0]


def test_prepare_shows_what_it_read(tmp_path, capsys):
    metrics = prepare(tmp_path, questions(6), "show_text=true").ok().metrics("prepare")
    printed = capsys.readouterr().out
    assert "messages" in metrics["forms"][0] and metrics["forms"][0] in printed
    (file,) = metrics["files"]
    assert file.endswith(".jsonl") and "Files, in reading order:" in printed
    assert "user: What is 0 times 0?\n  assistant: It is 0." in printed
    assert metrics["warnings"] == []


def test_tiny_prompts_are_warned_of_but_not_a_tiny_opening():
    for texts, count in [(["u1"], 1), (["hi", "Hello", "Where is my order?"], 0)]:
        overview = Overview(distinct_rows=10)
        for _ in range(10):
            overview.add(row(*texts, form="messages"))
        assert len(overview.warnings()) == count


def test_a_long_chat_is_shown_in_a_few_short_lines():
    tools = [{"type": "function", "function": {"name": "find"}}]
    lines = show_chat(row(*["word\n" * 999] * 50, tools=tools)).splitlines()
    assert len(lines) == 10 and max(map(len, lines)) < 120
    assert (lines[4], lines[-1]) == ("  (42 more)", "  tools: find")
