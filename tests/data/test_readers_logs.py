"""Logs of requests, in each maker's form, and the chats that they give."""

import copy
import csv
import json
import random
import re
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter

from specflow.base.errors import UserError
from specflow.chat.messages import BadRow, Chat
from specflow.data.columns import bare_key
from specflow.data.logs.anthropic import MessagesRequest
from specflow.data.logs.openai_chat import ChatRequest
from specflow.data.logs.openai_completions import CompletionRequest
from specflow.data.logs.openai_responses import ResponsesRequest
from specflow.data.readers import Source, is_batch_output, read_chats
from tests.data.support import assistant, jsonl, prompts, read, seeded_examples, system, user, write
from tests.support import ROOT

S, Q, A = system("Be brief."), user("Is it wet?"), assistant("It is.")
NAMED = {"name": "rain", "description": "Look it up."}
FUNCTION = {**NAMED, "parameters": {"type": "object"}}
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
    "tools": [{**NAMED, "input_schema": {"type": "object"}}],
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
    {
        "call_type": "pass_through_endpoint",
        "messages": [user(json.dumps(ANTHROPIC))],
        "response": A,
    },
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
        ({"request": {"inputText": "Is it wet?"}}, "data.format=MODULE.FUNCTION"),
        ({"request": BODY | {"preamble": "Be kind."}}, "unknown key preamble"),
        ({"request": BODY | {"documents": [{"text": "Rain."}]}}, "sets documents"),
        ({"request": BODY | {"chat_template": "{{ messages }}"}}, "sets chat_template"),
        ({"request": BODY | {"add_generation_prompt": False}}, "sets add_generation_prompt"),
        ({"request": BODY | {"continue_final_message": True}}, "sets continue_final_message"),
        ({"request": BODY | {"structured_outputs": {"regex": "a+"}}}, "unknown key regex"),
        ({"request": BODY | {"temperature": "warm"}}, "temperature of the request is wrong"),
        ({"request": BODY | {"tools": [{"name": "litellm_truncated"}]}}, "redacted"),
        ({"request": BODY | {"tools": [{"type": "web_search", "name": "web"}]}}, "built-in tool"),
        ({"run_type": "llm", "inputs": BODY}, "a run of LangSmith"),
        ({"response": {"generations": [[{"text": "It is."}]]}}, "unknown form"),
        ({"call_type": "aembedding", "messages": [Q]}, "not a chat request"),
        ({"response": [{"choices": [{"delta": A, "finish_reason": None}]}]}, "cut off"),
    ],
)
def test_a_request_that_cannot_be_used_is_skipped(rows_of, changes, reason):
    good, bad = rows_of(EXCHANGES[0], EXCHANGES[0] | changes)
    assert isinstance(good, Chat)
    assert reason in bad.reason


NEW_YEAR = 1767225600  # 2026
OFF = {"reasoning_effort": "none", "enable_thinking": False}
LOW = {"reasoning_effort": "low", "enable_thinking": True}


@pytest.mark.parametrize(
    ("body", "options"),
    [
        (BODY, {}),
        (BODY | {"chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": False}),
        (BODY | {"extra_body": {"chat_template_kwargs": {"style": "x"}}}, {"style": "x"}),
        (BODY | {"reasoning_effort": "none"}, OFF),
        (
            BODY | {"reasoning_effort": "low", "chat_template_kwargs": OFF},
            OFF | {"reasoning_effort": "low"},
        ),
        (RESPONSES | {"reasoning": {"effort": "low", "summary": "auto"}}, LOW),
        (ANTHROPIC | {"output_config": {"effort": "low"}}, LOW),
        (ANTHROPIC | {"output_config": {"effort": "low"}, "thinking": {"type": "disabled"}}, OFF),
        (ANTHROPIC | {"thinking": {"type": "enabled", "budget_tokens": 1024}}, {}),
    ],
)
def test_a_request_keeps_its_own_settings(rows_of, body, options):
    body = body | {"temperature": 0, "top_k": 5, "max_tokens": 9}
    for chat in rows_of({"request": body, "ts": NEW_YEAR * 1000}, body | {"time": "1 Jan 2026"}):
        assert (chat.model, chat.time) == ("m", NEW_YEAR)
        assert chat.sampling == {"temperature": 0, "top_k": 5}
        assert chat.template_options == options


@pytest.mark.parametrize(
    ("body", "wrapper"),
    [
        ({"contents": "Is it wet?", "thinkingConfig": {"thinkingBudget": 0}}, "generationConfig"),
        ({"contents": "Is it wet?", "thinkingConfig": {"thinkingBudget": 0}}, "config"),
        ({"messages": [Q], "thinking": {"type": "disabled"}}, "additionalModelRequestFields"),
        ({"messages": [Q], "thinking": {"type": "disabled"}}, "inferenceConfig"),
    ],
)
def test_settings_are_read_from_their_wrapper_and_never_overwritten(rows_of, body, wrapper):
    prompt, thinking = body.items()
    body = dict([prompt, (wrapper, dict([thinking], topP=0.5))])
    rows = [{"request": body}, body | {"model": "m"}, {"request": body | {"top_p": 1}}]
    wrapped, bare, conflicting = rows_of(*rows)
    unnamed = rows_of(body) if "messages" in body else []
    for chat in (wrapped, bare, *unnamed):
        assert (chat.messages, chat.sampling) == ([Q], {"top_p": 0.5})
        assert chat.template_options["enable_thinking"] is False
    assert "two values for top_p" in conflicting.reason


def test_a_logged_tool_is_what_vllm_gives_the_template(rows_of):
    schema = {"properties": {"day": {"title": None}}}
    tools = [{"function": {"name": "a"}}, {"function": {"parameters": schema, "name": "b"}}]
    logged, plain = rows_of({"request": BODY | {"tools": tools}}, {"prompt": "q", "tools": tools})
    assert [list(tool["function"].items()) for tool in logged.tools] == [
        [("name", "a"), ("description", None), ("parameters", None)],
        [("name", "b"), ("description", None), ("parameters", schema)],
    ]
    assert plain.tools[0]["function"] == {"name": "a"}


def gemini_mode(mode):
    return {"contents": "Is it wet?", "toolConfig": {"functionCallingConfig": {"mode": mode}}}


def bedrock_choice(choice):
    return {"messages": [Q], "toolConfig": {"toolChoice": choice}}


@pytest.mark.parametrize(
    ("free", "forced"),
    [
        (BODY | {"tool_choice": "none"}, BODY | {"tool_choice": "required"}),
        (BODY | {"tool_choice": "auto"}, BODY | {"tool_choice": {"function": {"name": "rain"}}}),
        (BODY | {"function_call": "auto"}, BODY | {"function_call": {"name": "rain"}}),
        (RESPONSES, RESPONSES | {"tool_choice": {"type": "function", "name": "rain"}}),
        (
            ANTHROPIC | {"tool_choice": {"type": "auto"}},
            ANTHROPIC | {"tool_choice": {"type": "any"}},
        ),
        (gemini_mode("AUTO"), gemini_mode("ANY")),
        (bedrock_choice({"auto": {}}), bedrock_choice({"any": {}})),
    ],
)
def test_a_request_that_forces_a_call_is_skipped(rows_of, free, forced):
    good, bad = rows_of({"request": free}, {"request": forced})
    assert Q in good.messages
    assert "tool_choice forces a call" in bad.reason


def text(value, kind="text", key="text"):
    return {"type": kind, key: value}


ARGUMENTS = json.dumps(CALL["function"]["arguments"])
JSON_CALL = CALL | {"function": {"name": "rain", "arguments": ARGUMENTS}}
THOUGHT = A | {"reasoning_content": "Look."}
ASKS = assistant("", tool_calls=[CALL])
LANGCHAIN = [
    {"type": "system", "data": {"content": "Be brief.", "additional_kwargs": {}}},
    {
        "lc": 1,
        "type": "constructor",
        "id": ["x", "HumanMessage"],
        "kwargs": {"content": "Is it wet?"},
    },
    {"type": "ai", "content": "", "tool_calls": [{"name": "rain", "args": {"day": 1}, "id": "c1"}]},
    {"type": "tool", "content": "yes", "tool_call_id": "c1", "status": "success"},
]
LANGCHAIN_REPLY = {
    "type": "ai",
    "content": "It is.",
    "additional_kwargs": {"reasoning_content": "Look."},
}
SPAN = {
    "gen_ai.request.model": "m",
    "gen_ai.system_instructions": [text("Be brief.", key="content")],
    "gen_ai.tool.definitions": [{"type": "function", **FUNCTION}],
    "gen_ai.input.messages": [
        {"role": "user", "parts": [text("Is it wet?", key="content")]},
        {"role": "assistant", "parts": [{"type": "tool_call", "id": "c1", **CALL["function"]}]},
        {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c1", "response": "yes"}]},
    ],
    "gen_ai.output.messages": [
        {
            "role": "assistant",
            "parts": [text("Look.", "reasoning", "content"), text("It is.", key="content")],
            "finish_reason": "stop",
        }
    ],
}
# One conversation, with a call and a thought, in every form.
TRACES = {
    "chat": {
        "request": BODY | {"messages": [S, Q, assistant("", tool_calls=[JSON_CALL]), RESULT]},
        "response": completion(THOUGHT),
    },
    "responses": {
        "request": RESPONSES
        | {
            "input": [
                Q,
                {"type": "function_call", "call_id": "c1", **JSON_CALL["function"]},
                {"type": "function_call_output", "call_id": "c1", "output": "yes"},
            ],
            "tools": [{"type": "function", **FUNCTION, "strict": None}],
        },
        "response": {
            "output": [
                {"type": "reasoning", "summary": [text("Look.", "summary_text")]},
                item("It is."),
            ]
        },
    },
    "anthropic": {
        "request": ANTHROPIC
        | {
            "max_tokens": 9,
            "system": [text("x-anthropic-billing-header: 1"), text("Be "), text("brief.")],
            "tools": [ANTHROPIC["tools"][0] | {"cache_control": {"type": "ephemeral"}}],
            "messages": [
                Q,
                assistant([{"type": "tool_use", "id": "c1", "name": "rain", "input": {"day": 1}}]),
                user([{"type": "tool_result", "tool_use_id": "c1", "content": [text("yes")]}]),
            ],
        },
        "response": ANTHROPIC_REPLY
        | {"content": [text("Look.", "thinking", "thinking") | {"signature": "x"}, text("It is.")]},
    },
    "gemini": {
        "request": {
            "systemInstruction": {"parts": [{"text": "Be brief."}]},
            "tools": [{"functionDeclarations": [{**NAMED, "parameters": {"type": "OBJECT"}}]}],
            "contents": [
                {"parts": [{"text": "Is it wet?"}]},
                {
                    "role": "model",
                    "parts": [{"functionCall": {"id": "c1", "name": "rain", "args": {"day": 1}}}],
                },
                {
                    "role": "user",
                    "parts": [{"functionResponse": {"name": "rain", "response": "yes"}}],
                },
            ],
        },
        "response": [
            {"candidates": [{"content": {"role": "model", "parts": [part]}}]}
            for part in ({"text": "Look.", "thought": True}, {"text": "It "}, {"text": "is."})
        ],
    },
    "bedrock": {
        "input": {
            "inputBodyJson": {
                "system": [{"text": "Be brief."}, {"cachePoint": {"type": "default"}}],
                "toolConfig": {
                    "tools": [{"toolSpec": {**NAMED, "inputSchema": {"json": {"type": "object"}}}}]
                },
                "messages": [
                    user([{"text": "Is it wet?"}]),
                    assistant(
                        [{"toolUse": {"toolUseId": "c1", "name": "rain", "input": {"day": 1}}}]
                    ),
                    user([{"toolResult": {"toolUseId": "c1", "content": [{"text": "yes"}]}}]),
                ],
            }
        },
        "output": {
            "outputBodyJson": {
                "output": {
                    "message": assistant(
                        [
                            {"reasoningContent": {"reasoningText": {"text": "Look."}}},
                            {"text": "It is."},
                        ]
                    )
                },
                "stopReason": "end_turn",
            }
        },
    },
    "opentelemetry": {"attributes": SPAN},
    "langfuse": {
        "type": "GENERATION",
        "traceId": "t",
        "input": [
            *(S, Q, assistant("", additional_kwargs={"tool_calls": [JSON_CALL]}), RESULT),
            {"role": "tool", "content": TOOL},
        ],
        "output": THOUGHT,
    },
    "langchain": {"input": {"messages": LANGCHAIN, "tools": [TOOL]}, "output": LANGCHAIN_REPLY},
    "harmony": {
        "tools": [TOOL],
        "messages": [
            *(S, Q, assistant(ARGUMENTS, channel="commentary", recipient="functions.rain")),
            {"author": {"role": "tool", "name": "functions.rain"}, "content": [text("yes")]},
            assistant("Look.", channel="analysis"),
            assistant("It is.", channel="final"),
        ],
    },
}


@pytest.mark.parametrize("extension", ["jsonl", "csv"])
@pytest.mark.parametrize("form", TRACES)
def test_every_form_gives_the_same_conversation(tmp_path, form, extension):
    path = tmp_path / f"a.{extension}"
    write(path, jsonl([TRACES[form]])) if extension == "jsonl" else write_table(
        path, [TRACES[form]]
    )
    (chat,) = read(path)
    assert isinstance(chat, Chat), chat
    if form == "harmony":  # whose calls have no ids
        chat.messages[2]["tool_calls"][0]["id"] = chat.messages[3]["tool_call_id"] = "c1"
    assert chat == Chat([S, Q, ASKS, RESULT, THOUGHT], [TOOL])


def places(value, path=()):
    """Yield the path of every object and list in a row."""
    if isinstance(value, dict | list):
        yield path
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


# Where a log notes things of its own, and where a response does: the last key of each place.
NOTES = {"response", "choices", "candidates", "output", "outputBodyJson"}
NOTES |= {"attributes", "cache_control", "cachePoint", "id"}


@pytest.mark.parametrize("form", TRACES)
def test_an_unknown_key_or_part_is_read_or_refused_and_no_text_is_lost(rows_of, form):
    rng, rows, may_ignore = random.Random(0), [], []
    # What is put first among the choices is the reply.
    for path in [path for path in places(TRACES[form]) if path[-1:] != ("choices",)] * 3:
        row = place = copy.deepcopy(TRACES[form])
        for key in path:
            place = place[key]
        name = "".join(rng.choices("qxz", k=6))
        if isinstance(place, list):
            parts = [
                {"type": name, "text": "NOVEL"},
                {name: "NOVEL"},
                {"role": name, "content": "NOVEL"},
            ]
            place.insert(rng.randint(0, len(place)), rng.choice(parts))
        else:
            place[name] = rng.choice(["NOVEL", ["NOVEL"], {"text": "NOVEL"}])
        keys = [key for key in path if isinstance(key, str)]
        rows.append(row)
        may_ignore.append(
            not keys or keys[-1] in NOTES | {"gen_ai.output.messages"} or path == ("input",)
        )

    def words(chat):
        return set(re.findall(r"\w+", str((chat.messages, chat.tools))))

    clean, *results = rows_of(TRACES[form], *rows)
    for row, result, is_note in zip(rows, results, may_ignore, strict=True):
        if isinstance(result, Chat) and "NOVEL" in words(result):  # in a schema or in arguments
            assert [m["content"] for m in result.messages if m["role"] != "tool"] == [
                m["content"] for m in clean.messages if m["role"] != "tool"
            ], row
        elif isinstance(result, Chat):
            assert is_note and result == clean, row


def sdk_types():
    from anthropic.types import message_create_params
    from openai.types import completion_create_params
    from openai.types.chat import completion_create_params as chat_params
    from openai.types.responses import response_create_params

    return {
        "chat": (ChatRequest, chat_params.CompletionCreateParamsNonStreaming),
        "completions": (
            CompletionRequest,
            completion_create_params.CompletionCreateParamsNonStreaming,
        ),
        "responses": (ResponsesRequest, response_create_params.ResponseCreateParamsNonStreaming),
        "anthropic": (MessagesRequest, message_create_params.MessageCreateParamsNonStreaming),
    }


@pytest.mark.parametrize("api", ["chat", "completions", "responses", "anthropic"])
def test_every_key_of_the_providers_own_types_is_declared(api):
    form, params = sdk_types()[api]
    declared = form.listed("harmless") | form.read_keys()
    assert [key for key in params.__annotations__ if bare_key(key) not in declared] == []
    if api in TRACES:
        TypeAdapter(params).validate_python(TRACES[api]["request"])


def test_responses_are_read_as_the_providers_own_types_write_them(rows_of):
    from anthropic.types import Message
    from openai.types.chat import ChatCompletion, ChatCompletionChunk
    from openai.types.responses import Response

    head = {"id": "x", "model": "m", "created": NEW_YEAR}
    choice = {"index": 0, "finish_reason": "stop"}
    message = item("It is.") | {"id": "x", "status": "completed"}
    message["content"][0]["annotations"] = []
    whole = ChatCompletion(**head, object="chat.completion", choices=[choice | {"message": A}])
    piece = ChatCompletionChunk(
        **head, object="chat.completion.chunk", choices=[choice | {"delta": A}]
    )
    items = Response(
        **head,
        object="response",
        created_at=NEW_YEAR,
        output=[message],
        parallel_tool_calls=True,
        tool_choice="auto",
        tools=[],
    )
    blocks = Message(**head, **ANTHROPIC_REPLY, usage={"input_tokens": 1, "output_tokens": 1})
    responses = [whole.model_dump(), [piece.model_dump()], items.model_dump(), blocks.model_dump()]
    chats = rows_of(*({"request": BODY, "response": response} for response in responses))
    assert chats == [Chat([S, Q, A], [TOOL])] * 4


def test_the_docs_function_reads_a_log_of_another_form(tmp_path, monkeypatch):
    docs = (ROOT / "docs" / "data-formats.md").read_text()
    write(tmp_path / "my_logs.py", re.search(r"```python\n(# my_logs.py.*?)```", docs, re.S)[1])
    monkeypatch.syspath_prepend(tmp_path)
    row = {
        "engine": "m",
        "heat": 0,
        "at": NEW_YEAR,
        "log": [["you", "Is it wet?"]],
        "said": "It is.",
    }
    path = write(tmp_path / "a.jsonl", jsonl([row, {"engine": "m"}]))
    with pytest.raises(UserError, match=r"(?s)'engine', 'heat'.*data\.format=MODULE\.FUNCTION"):
        read(path)
    chat, bad = read(path, format="my_logs.to_request")
    assert chat == Chat([Q, A], sampling={"temperature": 0})
    assert (chat.model, chat.time) == ("m", NEW_YEAR)
    assert "my_logs.to_request raised KeyError" in bad.reason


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
    good, failed = read(path, columns=columns)
    assert good == expected
    assert isinstance(failed, BadRow) == ("messages" in columns)  # which are those of a request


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


def test_batches_that_use_the_same_ids_are_paired_in_order_if_their_names_agree(tmp_path):
    _, first_results = batch(tmp_path, "a", ["a?", "b?"])
    _, results = batch(tmp_path, "b", ["c?", "d?"])
    assert read(tmp_path) == echoes("a?", "b?", "c?", "d?")
    results.rename(tmp_path / "other.jsonl")
    with pytest.raises(UserError, match="cannot be told apart"):
        read(tmp_path)
    first_results.unlink()
    assert ["several requests" in row.reason for row in read(tmp_path)] == [True] * 4


def test_names_never_give_other_rows_under_the_same_cache_key(tmp_path):
    files = [*batch(tmp_path, "a", ["a?"]), *batch(tmp_path, "b", ["b?"])]
    key = Source(path=str(tmp_path)).identity()
    # In the same order, the first results are now named like the second requests.
    for file, name in zip(files, ["input_a", "output_b", "request_b", "result_a"], strict=True):
        file.rename(tmp_path / f"{name}.jsonl")
    assert Source(path=str(tmp_path)).identity() == key
    with pytest.raises(UserError, match="cannot be told apart"):
        read(tmp_path)


def test_a_batch_is_joined_across_sources_and_its_results_alone_are_refused(tmp_path):
    sources = [Source(path=str(path)) for path in batch(tmp_path, "a", ["a?", "b?"])]
    assert list(read_chats(sources[::-1], seed=0)) == echoes("a?", "b?")
    assert [is_batch_output(source) for source in sources] == [False, True]
    with pytest.raises(UserError, match="input file too"):
        read(sources[1].path)


def test_a_batch_is_joined_if_its_files_are_named_like_logs(tmp_path):
    for file in batch(tmp_path, "a", ["a?", "b?"]):
        file.rename(file.with_suffix(".log"))
    assert read(tmp_path) == echoes("a?", "b?")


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
    assert read(write(tmp_path / "a.txt", log), format="vllm") == [Chat([S, Q], [TOOL])]


def test_a_rotated_part_of_vllms_log_may_have_no_request(tmp_path):
    write(tmp_path / "a.log.2", f"{PREFIX}Avg prompt throughput: 0.0 tokens/s\n")
    write(tmp_path / "a.log", ACCESS)
    with pytest.raises(UserError, match="is a log with no prompts"):
        read(tmp_path)
    write(tmp_path / "a.log.1", f"{PREFIX}Request 1 JSON body: {json.dumps(BODY)}\n")
    assert read(tmp_path) == [Chat([S, Q], [TOOL])]
    write(tmp_path / "b.log", "ann asked: Is it wet?\n")
    with pytest.raises(UserError, match=r"b\.log is a log with no prompts"):
        read(tmp_path)


def test_vllms_logged_prompt_keeps_its_settings(tmp_path):
    prompt = CHATML + "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    lines = [
        f"Request chatcmpl-1 details: prompt: {prompt!r}, prompt_token_ids: [1].",
        "Received request chatcmpl-1: params: SamplingParams(n=1, temperature=0.5, top_k=9, x=1).",
    ]
    (chat,) = read(write(tmp_path / "a.log", "".join(f"{PREFIX}{line}\n" for line in lines)))
    assert chat.sampling == {"temperature": 0.5, "top_k": 9}
    assert chat.template_options == {"enable_thinking": False}


@pytest.mark.parametrize("name", ["a.log", "a.jsonl"])
def test_vllms_log_may_be_json_and_have_schemas(tmp_path, name):
    schema = {"type": "object"}
    bodies = [
        BODY | {"response_format": {"type": "json_schema", "json_schema": {"json_schema": schema}}},
        RESPONSES | {"text": {"format": {"type": "json_schema", "schema_": schema}}},
    ]
    messages = ["Started", *(f"Request resp_1 JSON body: {json.dumps(body)}" for body in bodies)]
    record = {"asctime": "2026-01-01 00:00:00,500", "levelname": "INFO", "name": "vllm.logger"}
    chats = read(write(tmp_path / name, jsonl(record | {"message": text} for text in messages)))
    assert chats == [Chat([S, Q], [TOOL], grammar=json.dumps(schema))] * 2
    assert chats[0].time == NEW_YEAR + 0.5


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


def dated(tmp_path, *times, **options):
    """Read a conversation whose newest message comes first."""
    rows = [{"chat_id": 1, "time": time, **m} for time, m in zip(times, (A, Q, S), strict=True)]
    return read(write_table(tmp_path / "a.csv", rows), **options)


@pytest.mark.parametrize(
    "times",
    [
        ("01/13/2026 10:01", "01/13/2026 10:00", "01/13/2026 9:59"),
        ("13.01.2026 10:00", "12.01.2026 10:00", "31.12.2025 10:00"),
        ("1/2/26 1:00 PM", "1/2/26 11:00 AM", "1/2/26 9:00 AM"),
        ("2026/02/01", "2026/01/03", "2026/01/02"),
        ("Feb 1, 2026", "3 January 2026", "02-Jan-26"),
        ("01/13/2026 10:00", "01/13/2026 10:00", "01/13/2026 9:59"),
        ("01/13/2026", "01/13/2026", "01/13/2026"),
    ],
)
def test_messages_are_ordered_by_dates_as_spreadsheets_write_them(tmp_path, times):
    assert dated(tmp_path, *times) == [Chat([S, Q, A])]


@pytest.mark.parametrize(
    ("times", "problem"),
    [
        (("01/03/2026", "02/02/2026", "03/01/2026"), "ambiguous"),
        (("01/13/2026", "13/01/2026", "01/01/2026"), "not written like those above"),
        (("late", "noon", "early"), "no number and no date"),
    ],
)
def test_dates_that_do_not_tell_the_order_stop_the_run(tmp_path, times, problem):
    with pytest.raises(UserError, match=rf"a\.csv:\d: the time .* is {problem}"):
        dated(tmp_path, *times)
    assert dated(tmp_path, *times, columns={"order": ""}) == [Chat([A, Q, S])]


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
