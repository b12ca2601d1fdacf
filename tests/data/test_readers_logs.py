"""Logs of requests, in each maker's form, and the chats that they give."""

import csv
import json
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specflow.base.errors import UserError
from specflow.chat.messages import BadRow, Chat
from specflow.data.readers import Source, is_batch_output, read_chats
from tests.data.support import assistant, jsonl, prompts, read, seeded_examples, system, user, write

S, Q, A = system("Be brief."), user("Is it wet?"), assistant("It is.")
FUNCTION = {"name": "rain", "parameters": {"type": "object"}}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"id": "c1", "type": "function", "function": {"name": "rain", "arguments": {"day": 1}}}
RESULT = {"role": "tool", "content": "yes", "tool_call_id": "c1", "name": "rain"}
BODY = {"model": "m", "messages": [S, Q], "tools": [TOOL]}


def completion(message=A):
    return {"id": "chatcmpl-1", "choices": [{"message": message, "finish_reason": "stop"}]}


def item(text):
    return {"type": "message", **assistant([{"type": "output_text", "text": text}])}


def events(*values):
    return "".join(f"data: {json.dumps(value)}\n\n" for value in values) + "data: [DONE]\n\n"


def chunk(**delta):
    return {"choices": [{"index": 0, "delta": delta}]}


ANTHROPIC = {
    "model": "m",
    "system": [{"type": "text", "text": S["content"]}],
    "messages": [Q],
    "tools": [{"name": "rain", "input_schema": {"type": "object"}}],
}
ANTHROPIC_REPLY = {"type": "message", **assistant([{"type": "text", "text": "It is."}])}
RESPONSES = {
    "model": "m",
    "instructions": S["content"],
    "input": Q["content"],
    "tools": [{"type": "function", **FUNCTION}],
}
RESPONSES_REPLY = {"id": "resp_1", "object": "response", "output": [item("It is.")]}
EXCHANGES = [
    {"user": "ann@example.com", "request": BODY, "response": completion()},
    {"request": {"url": "/v1/chat/completions", "body": BODY}, "response": {"body": completion()}},
    {"requestBody": json.dumps(BODY), "responseBody": json.dumps(completion()), "error": ""},
    {"request.messages": [S, Q], "request.tools": [TOOL], "response.choices": [{"message": A}]},
    {"request": BODY, "response": "It is.", "status": 200},
    {"request": BODY, "response": events(chunk(content="It "), chunk(content="is."))},
    {"request": BODY, "response": [chunk(content="It "), chunk(content="is.")]},
    {"input": BODY, "output": A},
    {**BODY, "response": completion()},
    {
        "call_type": "acompletion",
        "user": "u1",
        "messages": [S, Q],
        "model_parameters": {"tools": [TOOL]},
        "response": completion(),
    },
    {"messages": "{}", "proxy_server_request": BODY, "response": completion()},
    {"request": ANTHROPIC, "response": ANTHROPIC_REPLY},
    {"request": ANTHROPIC | {"messages": [Q, assistant("It")]}, "response": assistant(" is.")},
    {
        "request": ANTHROPIC,
        "response": events(
            {"type": "content_block_start", "content_block": {"type": "text", "text": ""}},
            {"type": "content_block_delta", "delta": {"type": "text_delta", "text": "It is."}},
            {"type": "message_stop"},
        ),
    },
    {"request": RESPONSES, "response": RESPONSES_REPLY},
    {**RESPONSES, "output": RESPONSES_REPLY["output"]},
    {
        "request": RESPONSES,
        "response": events({"type": "response.completed", "response": RESPONSES_REPLY}),
    },
]


def write_table(path, rows):
    """Write Parquet, or CSV with JSON in its cells."""
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
        return path
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        for row in rows:
            writer.writerow({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()})
    return path


@pytest.fixture
def rows_of(tmp_path):
    return lambda *rows, **options: read(write(tmp_path / "a.jsonl", jsonl(rows)), **options)


@pytest.mark.parametrize("extension", ["jsonl", "json", "csv", "parquet"])
@pytest.mark.parametrize("row", EXCHANGES)
def test_a_request_is_read_with_its_tools_and_reply(tmp_path, row, extension):
    path = tmp_path / f"a.{extension}"
    if extension.startswith("json"):
        write(path, jsonl([row]) if extension == "jsonl" else json.dumps([row], indent=1))
    else:
        write_table(path, [row])
    (chat,) = read(path)
    assert chat == Chat([S, Q, A], [TOOL])
    assert chat.is_logged


def test_the_form_names_the_columns_and_a_data_set_is_no_log(rows_of):
    plain, logged = rows_of({"model": "m", "messages": [Q, A], "error": "typo"}, EXCHANGES[0])
    assert logged.form == "OpenAI requests (request.messages, response)"
    assert (plain.form, plain.is_logged) == ("messages (messages)", False)


@pytest.mark.parametrize(
    "row",
    [BODY, ANTHROPIC, RESPONSES, {"request": BODY, "result": "ok", "response": {"status": 200}}],
)
def test_a_request_without_a_response_has_no_reply(rows_of, row):
    (chat,) = rows_of(row)
    assert chat == Chat([S, Q], [TOOL])
    assert chat.is_logged


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"status": "failure"}, "the request failed"),
        ({"status_code": "429"}, "the request failed"),
        ({"error": {"message": "busy"}, "response": None}, "the request failed: 'busy'"),
        ({"error": "busy", "request": None}, "the request failed"),
        ({"response": {"status_code": 500, "body": "Oops"}}, "the request failed"),
        ({"response": {"type": "error", "error": {"type": "overloaded"}}}, "the request failed"),
        (
            {"response": {"choices": [{"message": A, "finish_reason": "abort"}]}},
            "the request failed",
        ),
        ({"response": events(chunk(content="It"), {"error": "x"})}, "the request failed"),
        ({"response": json.dumps(completion())[:50]}, "cut off"),
        ({"response": "ModelResponse(id='chatcmpl-1', choices=[])"}, "not JSON"),
        ({"response": "chatcmpl-1"}, "only an id"),
        ({"response": {"verdict": "fine"}}, "unknown form"),
        ({"request": json.dumps(BODY)[:50]}, "cut off"),
        ({"request": None}, "has no request"),
        ({"url": "/v1/embeddings", "request": {"input": "wet"}}, "not a chat request"),
        ({"request": {"messages": [user("redacted-by-litellm")]}}, "redacted"),
        ({"request": RESPONSES | {"previous_response_id": "x"}}, "no earlier response"),
        ({"request": {"input": [Q, {"type": "item_reference"}]}}, "unknown kind of item"),
    ],
)
def test_a_request_that_cannot_be_used_is_skipped(rows_of, changes, reason):
    good, bad = rows_of(EXCHANGES[0], EXCHANGES[0] | changes)
    assert isinstance(good, Chat)
    assert reason in bad.reason


def test_a_streamed_call_is_put_together(rows_of):
    start = {"index": 0, "id": "c1", "function": {"name": "rain", "arguments": '{"day"'}}
    rest = {"index": 0, "function": {"arguments": ": 1}"}}
    stream = events(chunk(tool_calls=[start]), chunk(tool_calls=[rest]))
    (chat,) = rows_of({"request": BODY, "response": stream})
    assert chat.messages[-1] == assistant("", tool_calls=[CALL])


def test_a_response_is_continued_by_its_id(rows_of):
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Look."}]}
    call = {"type": "function_call", "id": "fc_1", "call_id": "c1", **CALL["function"]}
    output = {"type": "function_call_output", "call_id": "c1", "output": "yes"}
    _, second = rows_of(
        {"request": RESPONSES, "response": {"id": "resp_0", "output": [thought, call]}},
        {
            "request": {"previous_response_id": "resp_0", "input": [output]},
            "response": RESPONSES_REPLY,
        },
    )
    asks = assistant("", reasoning_content="Look.", tool_calls=[CALL])
    assert second.messages == [Q, asks, RESULT, A]


@pytest.mark.parametrize("extension", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"messages": "call.messages", "response": "got"}, Chat([S, Q, A], [TOOL])),
        (
            {"prompt": "call.messages.1.content", "response": "got.choices[0].message.content"},
            Chat([Q, A]),
        ),
    ],
)
def test_columns_may_be_dotted_paths(tmp_path, extension, columns, expected):
    rows = [{"call": BODY, "got": completion(), "status": status} for status in (200, 500)]
    path = tmp_path / f"a.{extension}"
    write(path, jsonl(rows)) if extension == "jsonl" else write_table(path, rows)
    good, bad = read(path, columns=columns)
    assert good == expected
    assert "failed" in bad.reason


def test_errors_list_the_paths_that_there_are(rows_of):
    with pytest.raises(UserError, match=r"is recognised.*'call\.messages'"):
        rows_of({"call": BODY})
    with pytest.raises(UserError, match=r"no column 'call\.mesages'.*'call\.messages'"):
        rows_of({"call": BODY}, columns={"messages": "call.mesages"})


def batch(folder, name, questions):
    """Write a batch whose results are in reverse order, and repeat their questions."""
    requests = [{"custom_id": n, "body": {"messages": [user(q)]}} for n, q in enumerate(questions)]
    results = [
        {"custom_id": n, "response": {"status_code": 200, "body": completion(assistant(q))}}
        for n, q in enumerate(questions)
    ]
    return (
        write(folder / f"{name}_input.jsonl", jsonl(requests)),
        write(folder / f"{name}_output.jsonl", jsonl(results[::-1])),
    )


def echoes(*questions):
    return [Chat([user(question), assistant(question)]) for question in questions]


def test_batches_that_use_the_same_ids_are_told_apart_by_name(tmp_path):
    batch(tmp_path, "a", ["a?", "b?"])
    _, results = batch(tmp_path, "b", ["c?", "d?"])
    assert read(tmp_path) == echoes("a?", "b?", "c?", "d?")
    results.rename(tmp_path / "other.jsonl")
    assert ["several requests" in row.reason for row in read(tmp_path)[2:]] == [True, True]


def test_a_batch_is_joined_across_sources_and_its_results_alone_are_refused(tmp_path):
    sources = [Source(path=str(path)) for path in batch(tmp_path, "a", ["a?", "b?"])]
    assert list(read_chats(sources[::-1], seed=0)) == echoes("a?", "b?")
    assert [is_batch_output(source) for source in sources] == [False, True]
    with pytest.raises(UserError, match="input file too"):
        read(sources[1].path)


def test_a_damaged_result_costs_one_reply(tmp_path):
    _, results = batch(tmp_path, "a", ["a?", "b?"])
    write(results, results.read_text()[:-20])
    unanswered, answered, damaged = read(tmp_path)
    assert [unanswered, answered] == [Chat([user("a?")]), *echoes("b?")]
    assert "not valid JSON" in damaged.reason


def test_each_outcome_of_an_anthropic_batch_is_accounted_for(tmp_path):
    requests = [{"custom_id": name, "params": ANTHROPIC} for name in ("retried", "late", "open")]
    results = [
        {"custom_id": "retried", "result": {"type": "errored"}},
        {"custom_id": "retried", "result": {"type": "succeeded", "message": ANTHROPIC_REPLY}},
        {"custom_id": "late", "result": {"type": "expired"}},
        {"custom_id": "stray", "result": {"type": "succeeded", "message": ANTHROPIC_REPLY}},
    ]
    write(tmp_path / "a.jsonl", jsonl(results))
    write(tmp_path / "b.jsonl", jsonl(requests))
    stray, retried, late, unanswered = read(tmp_path)
    assert "no request has the custom_id 'stray'" in stray.reason
    assert (retried.messages, unanswered.messages) == ([S, Q, A], [S, Q])
    assert late.reason == "the request failed: type is expired"


PREFIX = "\x1b[0;36m(APIServer pid=7)\x1b[0m DEBUG 03-04 09:00:00 [request_logger.py:55] "
ACCESS = 'INFO:     127.0.0.1:4000 - "POST /v1/chat/completions HTTP/1.1" 200 OK\n'
CHATML = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nIs it wet?<|im_end|>\n"
LLAMA = (
    "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\nCutting Knowledge Date: 2023\n"
    "Today Date: 26 Jul 2024\n\nBe brief.<|eot_id|><|start_header_id|>user<|end_header_id|>\n\n"
    "Is it wet?<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"
)


@pytest.mark.parametrize(
    "line",
    [
        "Received request chatcmpl-1: prompt: {!r}, params: SamplingParams(n=1).",
        "Request chatcmpl-1 details: prompt: {!r}, prompt_token_ids: [1, 2].",
    ],
)
def test_vllms_formatted_prompts_become_messages(tmp_path, line):
    texts = [CHATML + "<|im_start|>assistant\n", LLAMA, CHATML[:-15], "[INST] Hi [/INST]", None]
    log = "".join(PREFIX + line.format(text) + "\n" + ACCESS for text in texts)
    chatml, llama, cut, unknown, missing = read(write(tmp_path / "a.log", log))
    assert chatml == llama == Chat([S, Q])
    assert chatml.is_logged
    assert "--max-log-len" in cut.reason
    assert "unknown chat template" in unknown.reason
    assert "does not have" in missing.reason


def test_vllms_json_body_stands_for_its_request(tmp_path):
    lines = [f"Request 1 JSON body: {json.dumps(BODY)}", f"Request 1 details: prompt: {LLAMA!r}"]
    log = "".join(f"{PREFIX}{line}\n" for line in lines)
    assert read(write(tmp_path / "a.txt", log)) == [Chat([S, Q], [TOOL])]


@pytest.mark.parametrize(
    "line",
    [
        ACCESS,
        PREFIX + "Received request chatcmpl-1: params: SamplingParams(n=1), lora_request: None.\n",
        "2025-03-04 09:00:00,123 - gateway - INFO - started\n",
    ],
)
def test_a_log_without_prompts_is_refused(tmp_path, line):
    path = write(tmp_path / "a.log", line * 2)
    with pytest.raises(UserError, match="is a log with no prompts"):
        read(path)
    assert prompts(read(path, format="text")) == [line.strip()] * 2


@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_single_messages_are_grouped_and_ordered(tmp_path, extension):
    messages = [("x", 10, A), ("y", 1, user("Hi")), ("x", 9, Q), ("x", 2, S), ("", 1, Q)]
    rows = [{"Session ID": chat, "turn": n, "user": "u1", **more} for chat, n, more in messages]
    stray, *chats = read(write_table(tmp_path / f"a.{extension}", rows))
    assert "has no Session ID" in stray.reason
    assert chats == [Chat([S, Q, A]), Chat([user("Hi")])]


def test_one_branch_of_a_tree_of_messages_is_read(rows_of):
    tree = [(1, None, Q), (2, 1, assistant("No.")), (3, 1, A)]
    rows = [{"chat_id": 1, "id": id_, "parent_id": parent, **more} for id_, parent, more in tree]
    assert rows_of(*rows) == [Chat([Q, A])]


def test_posts_with_authors_are_prompts(rows_of):
    assert rows_of({"thread_id": 1, "author": "ann", "text": Q["content"]}) == [Chat([Q])]


def test_a_table_of_messages_with_other_names_is_refused_until_they_are_mapped(tmp_path):
    path = write(tmp_path / "a.csv", "case,who,said\n1,user,Is it wet?\n1,assistant,It is.\n")
    with pytest.raises(UserError, match="'case', 'who', 'said'"):
        read(path)
    columns = {"role": "who", "content": "said"}
    with pytest.raises(UserError, match=r"data\.columns\.conversation_id"):
        read(path, columns=columns)
    assert read(path, columns=columns | {"conversation_id": "case"}) == [Chat([Q, A])]


@pytest.mark.parametrize("extension", ["csv", "parquet"])
@pytest.mark.parametrize(
    ("column", "cell"),
    [
        ("user", "u100"),
        ("user", "ann@example.com"),
        ("user", "Ann Lee"),
        ("user", "ann"),
        ("query", "q-17"),
        ("prompt", "123e4567-e89b-12d3-a456-426614174000"),
        ("text", "2025-03-04 09:00:00 INFO started"),
    ],
)
def test_a_prompt_column_of_ids_stops_the_run(tmp_path, extension, column, cell):
    path = write_table(tmp_path / f"a.{extension}", [{column: cell, "said": Q["content"]}] * 30)
    with pytest.raises(UserError, match=rf"(?s)column '{column}'.*Columns with text: 'said'"):
        read(path)
    assert prompts(read(path, columns={"prompt": column})) == [cell] * 30


def test_short_prompts_are_kept_but_a_name_does_not_replace_a_missing_one(rows_of):
    short = [{"user": text, "note": "from a survey"} for text in ("hi", "Is it wet?", "2+2?")]
    assert prompts(rows_of(*short)) == ["hi", "Is it wet?", "2+2?"]
    rows = [{"user": "ann", "prompt": text} for text in ("Is it wet?", "")]
    assert prompts(rows_of(*rows)) == ["Is it wet?", None]


def write_log(folder, kind, count):
    questions = [f"Question {number}? " + "word " * 8000 for number in range(count)]
    if kind == "batch":
        batch(folder, "a", questions)
    else:
        rows = [{"chat_id": n, **m} for m in (Q, A) for n in range(count)]
        write(folder / "a.jsonl", jsonl(row | {"content": questions[0]} for row in rows))
    return folder


@pytest.mark.parametrize("kind", ["batch", "messages"])
def test_joining_and_grouping_hold_no_rows_in_memory(tmp_path, kind):
    def held_bytes(count):
        source = Source(path=str(write_log(tmp_path / str(count), kind, count)))
        chats = read_chats([source], seed=0)
        tracemalloc.start()
        try:
            next(chats)  # by now, all rows have been indexed
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert sum(len(chat.messages) == 2 for chat in chats) == count - 1
        return held

    assert held_bytes(60) < held_bytes(30) + 300_000  # 30 more chats have 2.4 MB


NAMES = (
    "request response body messages input output choices message delta role content type model "
    "error status custom_id result call_id function_call reasoning summary user assistant text "
    "tool_calls index prompt chat_id message_start response.completed tool_call source document"
)
WORDS = st.sampled_from(NAMES.split())
VALUES = st.recursive(
    st.none() | st.integers() | WORDS | st.sampled_from([Q, A, BODY, "\ud800", "{}", "data: {}"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


@seeded_examples
@given(row=st.sampled_from(EXCHANGES), changes=st.dictionaries(WORDS, VALUES, max_size=2))
def test_any_row_of_a_log_is_a_sound_chat_or_a_bad_row(tmp_path, row, changes):
    _, result = read(write(tmp_path / "a.jsonl", jsonl([EXCHANGES[0], row | changes])))
    json.dumps(vars(result), ensure_ascii=False, allow_nan=False).encode()
    if not isinstance(result, BadRow):
        assert all(isinstance(message["content"], str) for message in result.messages)
        assert "ann@example.com" not in json.dumps(result.messages)
