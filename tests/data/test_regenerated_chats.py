"""A reply that goes back into a chat keeps its reasoning and its calls apart from its text."""

import json

import pytest

from specflow.base.decode_requests import Reply, Request
from specflow.chat.messages import Chat
from specflow.chat.replies import Replier
from specflow.chat.row_warnings import RowWarning
from specflow.data.readers.conversations import chat_from_fields
from specflow.data.split import chat_to_row
from specflow.engines.endpoint import ServerSettings
from specflow.generation.server import ServerWriter
from tests.data.support import assistant, user
from tests.data.templates import CALL, REAL, TOOLS
from tests.generation.test_server import scripted

QWEN_CALL = '<tool_call>\n{"name": "look_up", "arguments": {"q": 1}}\n</tool_call>'
HARMONY_THOUGHT = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant"
# How each model writes a thought, a call and an answer.
SCRIPTS = {
    "Qwen-Qwen2.5-7B-Instruct": ("", QWEN_CALL, "{}"),
    "Qwen-Qwen3-0.6B": ("<think>\n{}\n</think>\n\n", QWEN_CALL, "{}"),
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": ("{}\n</think>\n\n", None, "{}"),
    "google-gemma-2-2b-it": ("", None, "{}"),
    "meta-llama-Llama-3.1-8B-Instruct": ("", '{"name": "look_up", "parameters": {"q": 1}}', "{}"),
    "mistralai-Mistral-Nemo-Instruct-2407": (
        "",
        '[TOOL_CALLS][{"name": "look_up", "arguments": {"q": 1}, "id": "ownid6789"}]',
        "{}",
    ),
    "openai-gpt-oss-120b": (
        HARMONY_THOUGHT,
        ' to=functions.look_up<|channel|>commentary json<|message|>{"q": 1}',
        "<|channel|>final<|message|>{}",
    ),
}
TURNS = "{% for m in messages %}<|{{ m.role }}|>BODY<|im_end|>{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<|assistant|>PREFILL{% endif %}"


def template_text(body, prefill=""):
    return TURNS.replace("BODY", body) + PROMPT.replace("PREFILL", prefill)


def result(call_id="abcdefghi"):
    return {"role": "tool", "content": "RESULT", "tool_call_id": call_id, "name": "look_up"}


def regenerate(template, conversation, *texts, stop="<|im_end|>"):
    replies = [Reply(template.encode(text + stop)) for text in texts]
    replier = Replier(template, lambda _: [replies.pop(0)], Request([], 999))
    (row,) = replier.rewrite([conversation], 9999, None)
    return row


def reread(row):
    return chat_from_fields(json.loads(json.dumps(chat_to_row(row.chat))), "saved")


def as_transformers_takes(message):
    if reasoning := message.get("reasoning_content"):
        message = message | {"thinking": reasoning}
    return message


@pytest.mark.parametrize("name", REAL)
def test_a_served_chat_has_the_contexts_that_transformers_renders(real, name):
    template, (thought, call, answer) = real(name), SCRIPTS[name]

    def reply(number, content, **fields):
        return assistant(
            content, **fields, **({"reasoning_content": f"T{number}"} if thought else {})
        )

    texts = [thought.format(f"T{turn}") + answer.format(f"A{turn}") for turn in (1, 2, 3)]
    data = [user("1?"), assistant("OLD"), user("2?"), assistant("OLD"), user("3?")]
    expected = [user("1?"), reply(1, "A1"), user("2?"), reply(2, "A2"), user("3?"), reply(3, "A3")]
    if call:
        call_id = "ownid6789" if "ownid6789" in call else CALL["id"]
        texts[1] = thought.format("T2") + call
        data[3:] = [assistant("", tool_calls=[CALL]), result()]
        expected[3:5] = [reply(2, "", tool_calls=[CALL | {"id": call_id}]), result(call_id)]
    prompts = []

    def complete(body, _):
        prompts.append(body["prompt"])
        return 200, {"choices": [{"text": texts[len(prompts) - 1], "finish_reason": "stop"}]}

    with scripted(complete) as url:
        server = ServerWriter(ServerSettings(url=url), template.target)
        replier = Replier(
            template,
            lambda requests: server.write(requests, lambda: None),
            Request([], 999, template.stop_ids),
        )
        (row,) = replier.rewrite([Chat(data, TOOLS)], max_length=9999, max_turns=None)

    messages = [as_transformers_takes(message) for message in expected]
    assert prompts == [
        template.tokenizer.apply_chat_template(
            messages[:end], tools=TOOLS, add_generation_prompt=True, return_dict=False
        )
        for end in (1, 3, 5)
    ]
    saved = reread(row)
    assert saved.messages == expected
    assert template.transcript(saved, 9999).samples == row.transcript.samples
    assert not row.transcript.warnings


def test_a_call_in_another_order_than_the_templates_is_read_and_counted(real):
    template = real("openai-gpt-oss-120b")
    header = "<|channel|>commentary to=functions.look_up <|constrain|>json<|message|>"
    text = HARMONY_THOUGHT.format("Hm.") + header + '{"q": 1}'
    row = regenerate(template, Chat([user("1?")], TOOLS), text, stop="<|call|>")
    reply = row.chat.messages[1]
    assert (reply["content"], reply["reasoning_content"]) == ("", "Hm.")
    assert [call["function"] for call in reply["tool_calls"]] == [CALL["function"]]
    assert row.transcript.warnings == {RowWarning.INEXACT_REPLY}


@pytest.mark.parametrize(
    ("body", "prefill", "text"),
    [
        ("{{ m.content.split('</t>')[-1] }}", "", "<t>Hm.</t>Hi"),
        ("{{ m.content.split('</t>')[-1] }}", "<t>", "Hm.</t>Hi"),
        ("{{ m.content }}", "<t>\n", "Hm.\n</t>\n\nHi"),
        ("{{ m.content }}", "", "<think>Hm.</think>Hi"),
        (
            "{% if m.reasoning and loop.last %}<t>{{ m.reasoning }}</t>{% endif %}{{ m.content }}",
            "",
            "<t>Hm.</t>Hi",
        ),
    ],
    ids=["stripped", "stripped and prefilled", "prefilled", "special tokens", "written"],
)
def test_a_thought_stays_out_of_later_turns_and_in_the_saved_chat(made_up, body, prefill, text):
    special = ["<think>", "</think>"] if "think" in text else ["<t>", "</t>"]
    template = made_up(template_text(body, prefill), special=special)
    row = regenerate(template, Chat([user("1?"), assistant(""), user("2?")]), text, text)
    assert template.decode(row.transcript.samples[1].tokens) == (
        "<|user|>1?<|im_end|><|assistant|>Hi<|im_end|><|user|>2?<|im_end|>"
        f"<|assistant|>{prefill}{text}<|im_end|>"
    )
    assert row.chat.messages[1] == assistant("Hi", reasoning_content="Hm.")
    assert template.transcript(reread(row), 9999).samples == row.transcript.samples
    assert not row.transcript.warnings

    cut_off = regenerate(template, Chat([user("1?")]), text.partition(".")[0], stop="")
    assert cut_off.chat.messages[1] == assistant("", reasoning_content="Hm")


EACH_CALL = (
    "{{ m.content }}{% for c in m.tool_calls or [] %}{% set f = c.function %}CALL{% endfor %}"
)
EACH_ARGUMENT = "{% for k, v in f.arguments.items() %}"
BARE = (
    "{% macro bare(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v.items() %}{{ k }}:{{ bare(x) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        (
            "[CALL]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
            '[CALL]now[ARGS]{}[CALL]find[ARGS]{"q": "7", "n": 7, "o": {"a": "x,b:y", "b": true}}',
        ),
        (
            "<call={{ f.name }}>" + EACH_ARGUMENT + "<arg={{ k }}>"
            "{{ v if v is string else v | tojson }}</arg>{% endfor %}</call>",
            "<call=now></call><call=find><arg=q>7</arg><arg=n>7</arg>"
            '<arg=o>{"a": "x,b:y", "b": true}</arg></call>',
        ),
        (
            "<|call|>{{ f.name }}{{ bare(f.arguments) }}<|done|>",
            "<|call|>now{}<|done|><|call|>find{q:<|q|>7<|q|>,n:7,"
            "o:{a:<|q|>x,b:y<|q|>,b:true}}<|done|>",
        ),
        (
            "<py>{{ f.name }}(" + EACH_ARGUMENT + "{{ k }}={{ v | pprint }}"
            "{{ '' if loop.last else ', ' }}{% endfor %})</py>",
            "<py>now()</py><py>find(q='7', n=7, o={'a': 'x,b:y', 'b': True})</py>",
        ),
    ],
    ids=["JSON", "tags", "bare keys", "Python"],
)
def test_calls_are_read_in_the_templates_syntax(made_up, syntax, text):
    template = made_up(BARE + template_text(EACH_CALL.replace("CALL", syntax)))
    parameters = {"properties": {"q": {"type": "string"}, "n": {"type": "integer"}}}
    tools = [{"type": "function", "function": {"name": "find", "parameters": parameters}}]
    row = regenerate(template, Chat([user("1?")], tools), "Wait." + text)
    reply = row.chat.messages[1]
    assert reply["content"] == "Wait."
    assert [call["function"] for call in reply["tool_calls"]] == [
        {"name": "now", "arguments": {}},
        {"name": "find", "arguments": {"q": "7", "n": 7, "o": {"a": "x,b:y", "b": True}}},
    ]
    assert template.transcript(reread(row), 9999).samples == row.transcript.samples

    broken = regenerate(template, Chat([user("1?")], tools), text[:-9])
    assert "tool_calls" not in broken.chat.messages[1]


def test_a_tokenizers_response_template_is_used(made_up):
    template = made_up(template_text("{{ m.content }}"))
    template.tokenizer.response_template = {
        "start_anchor": "<|assistant|>",
        "fields": {
            "thinking": {"open": "((", "close": "))", "content": "text"},
            "content": {"close": "<|im_end|>", "content": "text"},
        },
    }
    row = regenerate(template, Chat([user("1?")]), "((Hm.))Hi")
    assert row.chat.messages[1] == assistant("Hi", reasoning_content="Hm.")


def test_a_result_stays_with_the_datas_call_if_the_target_makes_another(made_up):
    syntax = "<call>{{ f | tojson }}</call>"
    template = made_up(template_text(EACH_CALL.replace("CALL", syntax)))
    data = [user("1?"), assistant("", tool_calls=[CALL]), result()]
    other_call = '<call>{"name": "look_up", "arguments": {"q": 2}}</call>'
    row = regenerate(template, Chat(data, TOOLS), other_call, "Done")
    assert row.chat.messages == [*data, assistant("Done")]
    assert row.transcript.warnings == {RowWarning.DATA_CALL_KEPT}
