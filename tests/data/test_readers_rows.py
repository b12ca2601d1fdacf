"""Each form of row, and the conversation that it gives."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specflow.base.errors import UserError
from specflow.chat.messages import BadRow, Chat
from tests.data.support import assistant, jsonl, read, seeded_examples, system, user, write

Q, A = user("q"), assistant("a")
THOUGHT = assistant("a", reasoning_content="hm")
FUNCTION = {"name": "f", "parameters": {"type": "object", "properties": {"x": {"default": None}}}}
TOOL = {"type": "function", "function": FUNCTION}
IMAGE = {"type": "image_url", "image_url": {"url": "http://127.0.0.1/cat.png"}}


def turn(speaker, value):
    return {"from": speaker, "value": value}


def text(value):
    return {"type": "text", "text": value}


@pytest.fixture
def one(tmp_path):
    def one(row, **options):
        (result,) = read(write(tmp_path / "a.jsonl", jsonl([row])), **options)
        return result

    return one


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"messages": [Q, A]}, [Q, A]),
        ({"prompt": "other", "messages": [Q, A]}, [Q, A]),
        ({"prompt": "q", "messages": None}, [Q]),
        ({"prompt": "q", "messages": "[]"}, [Q]),
        ({" Messages": [{"Role": "USER ", "Content": "q"}]}, [Q]),
        ({"messages": json.dumps([Q, A])}, [Q, A]),
        ({"messages": repr([Q, A])}, [Q, A]),
        ({"messages": {"role": ["user", "assistant"], "content": ["q", "a"]}}, [Q, A]),
        ([Q, A], [Q, A]),
        ({"messages": [{"role": "developer", "content": "s"}, Q]}, [system("s"), Q]),
        ({"messages": [system(""), Q]}, [Q]),
        ({"system": "other", "messages": [system("s"), Q]}, [system("s"), Q]),
        ({"messages": [user([text("x"), IMAGE, text("y")])]}, [user("x\ny")]),
        ({"messages": [Q, assistant([text("a")], tool_calls=None, weight=1)]}, [Q, A]),
        ({"messages": [Q, assistant("a", reasoning="hm")]}, [Q, THOUGHT]),
        ({"messages": [Q, assistant("a", thinking="hm")]}, [Q, THOUGHT]),
        ({"messages": [Q, assistant([{"type": "thinking", "thinking": "hm"}, "a"])]}, [Q, THOUGHT]),
        ({"messages": [Q, assistant(None), Q]}, [Q, assistant(""), Q]),
        ({"conversations": [turn("human", "q"), turn("gpt", "a")]}, [Q, A]),
        ({"conversations": [turn("Human", "q")], "system": "s"}, [system("s"), Q]),
        ({"instruction": "q", "input": "", "output": "a", "text": "### q"}, [Q, A]),
        ({"instruction": "q", "input": "more", "output": "a"}, [user("q\n\nmore"), A]),
        ({"instruction": "q", "system": "s", "history": [["q", "a"]]}, [system("s"), Q, A, Q]),
        ({"input": "q", "output": "a"}, [Q, A]),
        ({"question": "q", "reasoning": "hm", "answer": "a"}, [Q, THOUGHT]),
        ({"prompt": [Q], "completion": [A]}, [Q, A]),
        ({"prompt": "q", "chosen": [Q, A]}, [Q, A]),
        ({"chosen": [Q, A], "rejected": [Q]}, [Q, A]),
        ({"prompt": 7, "response": 0}, [user("7"), assistant("0")]),
        ({"prompt": "q", "response": {"x": 1}}, [Q, assistant('{"x": 1}')]),
        ({"prompt": "q", "response": float("nan")}, [Q]),
        ({"prompt": "cut \ud83d"}, [user("cut \ufffd")]),
        ({"prompt": "q", "turns": 3}, [Q]),
        ({"text": "q"}, [Q]),
        ("q", [Q]),
        ({"turns": ["q", "q"]}, [Q, assistant(""), Q]),
        ({"prompt": ["q", "q"]}, [Q, assistant(""), Q]),
        ({"turns": [{"content": "q"}, {"content": "q"}]}, [Q, assistant(""), Q]),
        ({"question": [[system("s"), Q], [Q]]}, [system("s"), Q, assistant(""), Q]),
        ({"prompt": json.dumps([Q]), "response": json.dumps(A)}, [Q, A]),
        ({"prompt": "q", "response": {"choices": [{"message": A}]}}, [Q, A]),
        ({"prompt": "q", "response": '{"role": "cook"}'}, [Q, assistant('{"role": "cook"}')]),
        ({"prompt": "q", "function": "def f(): pass"}, [Q]),
        ({"messages": [Q], "response": "a"}, [Q, A]),
        ({"messages": [Q], "answer": "42"}, [Q]),
        ({"messages": [Q, assistant([{"type": "reasoning", "value": "hm"}, "a"])]}, [Q, THOUGHT]),
        ({"prompt": [{"type": "document", "source": {"type": "text", "data": "q"}}]}, [Q]),
    ],
)
def test_forms(one, row, messages):
    assert one(row) == Chat(messages)


@pytest.mark.parametrize(
    "row",
    [
        {"model": "m", "messages": [Q], "type": "error_correction"},
        {"model": "m", "messages": [Q], "url": "https://example.org/speech-therapy"},
        {"model": "m", "messages": [Q], "error": "KeyError: x", "status": "failed"},
        {"model": "m", "messages": [Q, A]},
        {"model": "m", "prompt": "q", "temperature": 1, "system": "s"},
    ],
)
def test_a_data_sets_row_is_no_log(one, row):
    chat = one(row)
    assert Q in chat.messages
    assert (chat.is_logged, chat.model, chat.sampling) == (False, None, {})


def test_a_path_to_the_prompt_makes_no_log_of_a_row(one):
    row = {"task": {"text": "q"}, "error": "KeyError: x"}
    assert one(row, columns={"prompt": "task.text"}) == Chat([Q])


@pytest.mark.parametrize("prompt", ["explain_sha256sum", "ann@example.com", '{"a": 1} as YAML?'])
def test_no_prompt_is_dropped_for_its_looks(one, prompt):
    assert one({"prompt": prompt}) == Chat([user(prompt)])


def test_json_is_a_prompt_once_the_user_says_so(one):
    assert one({"input": '{"a": 1}'}, format="prompt") == Chat([user('{"a": 1}')])


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user([IMAGE])]},
        {"messages": [Q | {"images": ["cat.png"]}]},
        {"prompt": "", "image": "cat.png"},
        {"messages": [Q, A, {"role": "tool", "content": [IMAGE]}]},
        {"contents": [{"parts": [{"inlineData": {"data": "AAAA"}}]}]},
    ],
)
def test_a_row_with_an_image_says_so(one, row):
    assert one(row).had_media


def test_a_plain_row_keeps_its_template_options(one):
    row = {"messages": [Q, A], "source": "x", "chat_template_kwargs": {"enable_thinking": False}}
    assert one(row).template_options == {"enable_thinking": False}


def test_category_is_kept(one):
    assert one({"turns": ["q"], "category": "math"}) == Chat([Q], category="math")


@pytest.mark.parametrize(
    "columns",
    [
        {"tools": [TOOL]},
        {"functions": [FUNCTION]},
        {"function": [FUNCTION]},
        {"tools": json.dumps([FUNCTION])},
        {"tools": [{"type": "function", **FUNCTION, "description": None}]},
        {"tools": [{"name": "f", "input_schema": json.dumps(FUNCTION["parameters"])}]},
    ],
)
def test_tool_definitions(one, columns):
    assert one({"messages": [Q], **columns}).tools == [TOOL]


CALL = {"name": "f", "arguments": '{"x": 1}'}


@pytest.mark.parametrize(
    "exchange",
    [
        [assistant(None, tool_calls=[{"function": CALL}]), {"role": "tool", "content": "[2]"}],
        [assistant(None, function_call=CALL), {"role": "function", "name": "f", "content": [2]}],
        [assistant([{"type": "tool_call", "value": json.dumps(CALL)}]), turn("tool", "[2]")],
        [turn("function_call", json.dumps(CALL)), turn("observation", "[2]")],
        [
            assistant([{"type": "tool_use", "name": "f", "input": {"x": 1}}]),
            user([{"type": "tool_result", "content": "[2]"}]),
        ],
    ],
)
def test_calls_without_ids_get_stable_ones(one, exchange):
    chat = one({"messages": [Q, *exchange, *exchange]})
    ids = [chat.messages[index]["tool_calls"][0]["id"] for index in (1, 3)]
    call = {"id": ids[0], "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
    assert chat.messages[1:3] == [
        assistant("", tool_calls=[call]),
        {"role": "tool", "content": "[2]", "tool_call_id": ids[0], "name": "f"},
    ]
    assert re.fullmatch("[a-zA-Z0-9]{9}", ids[0])
    assert chat.messages[4]["tool_call_id"] == ids[1] != ids[0]
    assert one({"messages": [Q, *exchange, *exchange]}) == chat


@pytest.mark.parametrize("key", ["name", "tool_call_id"])
def test_results_out_of_order_find_their_calls(one, key):
    calls = [{"name": name, "id": None if key == "name" else name} for name in "fg"]
    results = [{"role": "tool", key: name, "content": ""} for name in "gf"]
    _, asked, *answers = one({"messages": [Q, assistant("", tool_calls=calls), *results]}).messages
    ids = [call["id"] for call in asked["tool_calls"]]
    assert [(m["name"], m["tool_call_id"]) for m in answers] == [("g", ids[1]), ("f", ids[0])]
    assert key == "name" or ids == ["f", "g"]


@pytest.mark.parametrize(
    ("arguments", "schema", "expected"),
    [
        ({"x": None, "y": [{"z": None}]}, None, {"y": [{}]}),
        ({"x": None}, {"type": "string"}, {}),
        ({"x": None}, {"type": ["string", "null"]}, {"x": None}),
        ('{"x": null}', None, {"x": None}),
    ],
)
def test_nulls_that_a_table_adds_to_arguments_are_dropped(one, arguments, schema, expected):
    asks = assistant("", tool_calls=[{"function": {"name": "f", "arguments": arguments}}])
    tool = {"name": "f", "parameters": {"properties": {"x": schema}}}
    (call,) = one({"messages": [Q, asks], "tools": [tool]}).messages[1]["tool_calls"]
    assert call["function"]["arguments"] == expected


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"prompt": " "}, "a user message is empty"),
        ({"messages": [Q | {"context": "c"}]}, "unknown key context"),
        ({"messages": [Q | {"value": "other"}]}, "both content and value"),
        ({"messages": [Q | {"reasoning": "hm"}]}, "unknown key reasoning"),
        ({"messages": [user([text("q") | {"quote": "x"}])]}, "unknown key quote"),
        ({"messages": [Q, A | {"channel": "aside"}]}, "unknown channel"),
        ({"messages": [Q, A | {"channel": "analysis", "recipient": "python"}]}, "built-in tool"),
        ({"input": '{"inputText": "q"}'}, "data.format=MODULE.FUNCTION"),
        ({"input": '{"inputText": "q'}, "JSON of no known form"),
        ({"text": '[{"said": "q"}]'}, "JSON of no known form"),
        ({"prompt": "q", "response": '{"id": "chatcmpl-1", "cho'}, "cut off"),
        ({"prompt": "q", "response": {"said": "a", "usage": {"tokens": 1}}}, "unknown form"),
        ({"user": "ann", "prompt": ""}, "may be a name"),
        ({"user": "ann", "text": "q"}, "may be a name"),
        ({"messages": [system("s"), A]}, "no user message"),
        ({"messages": [turn("narrator", "q")]}, "unknown role 'narrator'"),
        ({"messages": [{"content": "q"}]}, "no role"),
        ({"messages": [user([text("q"), {"type": "map"}])]}, "unknown kind of part 'map'"),
        ({"messages": [Q, assistant([{"type": "map"}])]}, "unknown kind of part 'map'"),
        ({"messages": [Q, assistant([{"map": "x"}])]}, "unknown key map"),
        ({"prompt": json.dumps([Q])[:-3]}, "cut off"),
        ({"messages": 3}, "messages must be a list"),
        ({"prompt": {"en": "q"}}, "expected text"),
        ({"prompt": "q", "history": ["q"]}, "pairs"),
        ({"prompt": "q", "tools": [{}]}, "a tool has no name"),
        ({"prompt": "q", "tools": [{"type": "bash_20250124", "name": "bash"}]}, "built-in tool"),
        ({"messages": [Q, assistant("", function_call={**CALL, "arguments": "{"})]}, "of 'f'"),
        ({"prompt": "q", "response": nested(70)}, "more than 64 levels"),
        ({"messages": [Q, assistant("", tool_calls=[CALL] * 1001)]}, "more than 1000 tool calls"),
        ({"id": 2}, "no column holds"),
        (None, "must be an object"),
    ],
)
def test_a_bad_row_gives_its_reason_and_reading_goes_on(tmp_path, row, reason):
    path = write(tmp_path / "a.jsonl", jsonl([row, {"prompt": "q"}]))
    bad, good = read(path)
    assert bad.origin == f"{path}:1"
    assert reason in bad.reason
    assert good == Chat([Q])


def test_mapped_columns_win_over_detection(one):
    row = {"Frage": "q", "prompt": "a", "messages": [user("other")]}
    assert one(row, columns={"prompt": "frage", "response": "prompt"}) == Chat([Q, A])


@pytest.mark.parametrize(
    ("form", "content"),
    [("auto", "m"), ("messages", "m"), ("sharegpt", "c"), ("turns", "t"), ("alpaca", "i")],
)
def test_format_picks_among_columns(one, form, content):
    row = {"messages": [user("m")], "conversations": [user("c")], "turns": ["t"], "prompt": "i"}
    assert one(row, format=form) == Chat([user(content)])


def test_unknown_columns_are_listed_with_the_override(one):
    with pytest.raises(UserError, match=r"(?s)'id', 'frage'.*\+data\.columns\.prompt=question"):
        one({"id": 1, "frage": "q"})


def test_a_mapped_column_must_exist(one):
    with pytest.raises(UserError, match=r"no column 'replay', which data\.columns\.response names"):
        one({"prompt": "q", "reply": "a"}, columns={"response": "replay"})


NAMES = (
    "messages turns prompt input response history system tools role content type text name "
    "function function_call tool_calls arguments id user assistant tool tool_use tool_result "
    "thinking parameters"
)
WORDS = st.sampled_from(NAMES.split())
SCALARS = st.none() | st.floats() | st.integers() | WORDS | st.text("a[{'\ud800\udc80é", max_size=3)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)
FIELDS = st.dictionaries(WORDS, VALUES, max_size=2)
MESSAGES = st.builds(
    lambda role, content, more: {**more, "role": role, "content": content},
    st.sampled_from(["user", "assistant", "tool", "function_call", "system"]),
    VALUES,
    FIELDS,
)
ROWS = FIELDS | st.builds(
    lambda messages, more: {**more, "messages": [Q, *messages]},
    st.lists(MESSAGES, max_size=3),
    FIELDS,
)


@seeded_examples
@given(row=ROWS)
def test_any_row_is_a_sound_chat_or_a_bad_row(tmp_path, row):
    _, result = read(write(tmp_path / "a.jsonl", jsonl([{"prompt": "q"}, row])))
    json.dumps(vars(result), ensure_ascii=False, allow_nan=False).encode()
    if not isinstance(result, BadRow):
        assert all(isinstance(message["content"], str) for message in result.messages)
        assert any(m["role"] == "user" and m["content"].strip() for m in result.messages)
        again = jsonl([{"messages": result.messages, "tools": result.tools}])
        (reread,) = read(write(tmp_path / "b.jsonl", again))
        assert (reread.messages, reread.tools) == (result.messages, result.tools)


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("formats/alpaca_identity.json", 91),
        ("formats/openai_messages_function_call.jsonl", 100),
        ("formats/openai_style_parts_and_tool_calls.jsonl", 8),
        ("formats/sharegpt_dummy_conversation.json", 500),
        ("formats/sharegpt_glaive_toolcall_en_demo.json", 300),
        ("prompts/mt_bench.jsonl", 80),
        ("prompts/train.jsonl", 9729),
    ],
)
def test_public_files_have_no_bad_rows(shared_data, name, rows):
    assert [type(row) for row in read(shared_data / name)] == [Chat] * rows
