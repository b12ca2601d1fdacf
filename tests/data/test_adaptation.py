"""Messages are adapted to the chat template, and what it still leaves out is noticed."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from specflow.chat.messages import Chat, ChatRejected
from specflow.chat.row_warnings import RowWarning
from specflow.chat.template import ChatTemplate
from specflow.generation.shards import preview
from tests.data.support import assistant, jsonl, read, system, user, write
from tests.data.templates import CALL, TOOLS, target_with
from tests.data.test_regenerated_chats import EACH_CALL, result, template_text
from tests.support import chat, in_process, questions, read_lines, write_lines

TEXT = "{{ m.content }}"
PARTS = "{% for p in m.content %}{{ p.text }}{% endfor %}"
CALLS = EACH_CALL.replace("CALL", "<call>{{ f | tojson }}</call>")
CALLING = assistant("", tool_calls=[CALL])
IMAGE = {"type": "image_url", "image_url": {"url": "http://127.0.0.1/cat.png"}}


def masked(template, *messages):
    """The chat's samples as text, with the supervised parts in brackets."""
    text = preview(template.transcript(Chat(list(messages)), 9999).samples, template)
    return text.partition("tokens -----\n")[2].removesuffix("\n")


def unless(condition, body=CALLS):
    return template_text(f"{{% if not ({condition}) %}}{body}{{% endif %}}")


@pytest.mark.parametrize(
    "body", [PARTS, f"{{% if m.role == 'user' %}}{PARTS}{{% else %}}{TEXT}{{% endif %}}"]
)
def test_content_is_passed_as_parts_to_the_roles_that_want_them(made_up, body):
    assert masked(made_up(template_text(body)), system("Be."), user("Hi"), assistant("Ho")) == (
        "<|system|>Be.<|im_end|><|user|>Hi<|im_end|><|assistant|>⟦Ho<|im_end|>⟧"
    )


@pytest.mark.parametrize(
    ("prefill", "reply", "expected", "is_lost"),
    [
        ("<t></t>", assistant("Ho"), "Ho", False),
        ("<t></t>", assistant("Ho", reasoning_content="Hm."), "Ho", True),
        ("<t></t>", assistant("<t>Hm.</t>Ho"), "Ho", True),
        ("<t>", assistant("Ho"), "</t>Ho", False),
        ("<t>", assistant("Ho", reasoning_content="Hm."), "Hm.</t>Ho", False),
        ("<t>\n", assistant("<t>\nHm.</t> Ho"), "Hm.</t> Ho", False),
        ("", assistant("Ho", reasoning_content="Hm."), "Ho", True),
    ],
)
def test_a_reply_follows_the_prompt_that_is_served(made_up, prefill, reply, expected, is_lost):
    template = made_up(template_text(TEXT, prefill))
    assert masked(template, user("Hi"), reply) == (
        f"<|user|>Hi<|im_end|><|assistant|>{prefill}⟦{expected}<|im_end|>⟧"
    )
    notices = template.transcript(Chat([user("Hi"), reply]), 9999).warnings
    assert notices == ({RowWarning.REASONING_LEFT_OUT} if is_lost else set())


def test_the_next_roles_marker_is_the_stop_token(made_up):
    text = template_text(EACH_CALL.replace("CALL", "{{ f.name }}")).replace("<|im_end|>", "")
    template = made_up(text, stops=("<|im_end|>", "<|user|>", "<|tool|>"))
    assert masked(template, user("Hi"), CALLING, result(), assistant("Ho")) == (
        "<|user|>Hi<|assistant|>⟦look_up<|tool|>⟧RESULT<|assistant|>⟦Ho<|user|>⟧"
    )
    assert template.decode([template.stop_token(template.encode("Ho"))]) == "<|user|>"


def test_a_reply_ends_at_its_first_stop_token(made_up):
    ending = "{% if not add_generation_prompt %}<|eot|>{% endif %}"
    template = made_up(template_text(TEXT) + ending, stops=("<|eot|>", "<|im_end|>"))
    assert masked(template, user("Hi"), assistant("Ho")).endswith("⟦Ho<|im_end|>⟧")


def test_call_ids_are_shortened_only_for_a_template_that_needs_it(made_up):
    body = EACH_CALL.replace("CALL", "{{ f.name }}({{ c.id }})RULE") + "{{ m.tool_call_id }}"
    rule = "{{ raise_exception('nine') if c.id | length != 9 else '' }}"
    ids = ["call_0123456789ab", "other_3456789ab", "c1"]
    calls = assistant("", tool_calls=[CALL | {"id": call_id} for call_id in ids])
    messages = [user("Hi"), calls, *map(result, ids)]

    strict = made_up(template_text(body.replace("RULE", rule)))
    text = strict.render(messages)
    new_ids = [part.partition(")")[0] for part in text.split("(")[1:]]
    assert new_ids[0] == "3456789ab" and len(set(new_ids)) == 3
    assert all(f"RESULT{call_id}<" in text for call_id in new_ids)
    assert RowWarning.CALL_IDS_CHANGED in strict.check(Chat(messages))
    lenient = made_up(template_text(body.replace("RULE", "")))
    assert all(call_id in lenient.render(messages) for call_id in ids)


@pytest.mark.parametrize(
    ("text", "piece"),
    [
        (template_text(TEXT), "tool calls"),
        (
            template_text(CALLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")),
            "tool calls",
        ),
        (unless("m.role == 'tool'"), "tool results"),
        (unless("m.role == 'user' and not loop.first"), "the user's words"),
        (unless("m.role == 'assistant' and not m.tool_calls"), "a reply"),
    ],
)
def test_the_same_words_elsewhere_do_not_hide_an_omission(made_up, text, piece):
    words = 'look_up {"q": 1} RESULT'
    calls = assistant("", tool_calls=[CALL, CALL])
    messages = [user(words), calls, result(), assistant(words), user(words)]
    with pytest.raises(ChatRejected, match=f"leaves {piece} out"):
        made_up(text).check(Chat(messages))


@pytest.mark.parametrize(
    ("text", "notices"),
    [
        (template_text(CALLS), set()),
        (unless("m.role == 'tool' and not loop.last"), set()),  # as an engine would, later on
        (unless("m.role == 'system'"), {RowWarning.SYSTEM_LEFT_OUT}),
        (template_text(EACH_CALL.replace("CALL", "{{ f.name }}")), {RowWarning.ARGUMENTS_LEFT_OUT}),
        (
            template_text(CALLS.replace("m.content", "'' if m.tool_calls else m.content")),
            {RowWarning.CALL_TEXT_LEFT_OUT},
        ),
    ],
)
def test_lesser_omissions_are_noted(made_up, text, notices):
    messages = [system("Hi"), user("Hi"), CALLING | {"content": "Hi"}, result(), assistant("Hi")]
    template = made_up(text)
    assert template.check(Chat(messages)) == notices
    assert template.check(Chat(messages, TOOLS)) == notices | {RowWarning.TOOLS_LEFT_OUT}


def test_formatted_text_is_no_prompt(tiny):
    template = ChatTemplate(tiny)
    formatted = template.render([user("Hi"), assistant("Ho")])
    for text in (formatted, "Go on: " + formatted):
        with pytest.raises(ChatRejected, match="already holds the target's turn markers"):
            template.check(Chat([user(text)]))
    assert template.check(Chat([user("What is <|im_end|>?")])) == {RowWarning.TURN_MARKERS}
    assert not template.check(Chat([user("<b>user</b> [assistant]")]))


def test_a_turn_marker_in_plain_words_is_noted(made_up):
    template = made_up(
        "{% for m in messages %}{{ m.role | upper }}: {{ m.content }}\n{% endfor %}"
        "{{ 'ASSISTANT:' * add_generation_prompt }}"
    )
    assert template.check(Chat([user("USER: Hi\nASSISTANT: Ho")])) == {RowWarning.TURN_MARKERS}


def test_rows_with_media_are_marked(tmp_path):
    with_part = chat([IMAGE, {"type": "text", "text": "What?"}])
    rows = [
        with_part,
        {"messages": json.dumps(with_part["messages"])},
        {"messages": [user("What?") | {"images": ["AAAA"]}]},
        {"prompt": "What?", "image": "cat.png"},
        {"prompt": "What?", "images": []},
        {
            "messages": [
                user("Draw."),
                assistant([{"type": "tool_use", "name": "f", "input": IMAGE}]),
            ]
        },
        chat([IMAGE]),
    ]
    chats = read(write(tmp_path / "rows.jsonl", jsonl(rows)))
    assert [row.had_media for row in chats] == [True] * 4 + [False] * 2 + [True]

    columns = {"image": [{"bytes": b"\xff"}, None, None], "videos": [[], ["a.mp4"], []]}
    pq.write_table(pa.table({"prompt": list("abc"), **columns}), tmp_path / "rows.parquet")
    assert [row.had_media for row in read(tmp_path / "rows.parquet")] == [True, True, False]


def test_what_rows_lose_is_counted_and_in_the_summary(tiny, tmp_path, capsys):
    extra = [f"<|extra{number}|>" for number in range(99)]
    text = template_text(PARTS).replace("<|assistant|>", "<|{{ 'assistant' }}|>")  # no new token
    target = target_with(tiny, tmp_path, text, special=[*extra, "<|past|>"])
    rows = questions(9)
    for row in rows:
        row["messages"][1]["reasoning"] = "Hm."
    data = write_lines(tmp_path / "rows.jsonl", [*rows, chat("Hi", "It is <|past|>.")])
    overrides = [f"target.path={target.path}", f"data.path={data}", "generate.replies=data"]
    run = in_process(tmp_path, "+experiment=debug", *overrides, "until=generate").ok()

    (skipped,) = read_lines(run.path("prepare") / "skipped.jsonl")
    assert skipped["origin"].endswith("rows.jsonl:10")
    assert "'<|past|>'" in skipped["reason"] and "vocab_size 320" in skipped["reason"]
    assert run.metrics("generate")["rows_losing_reasoning"] == run.metrics("prepare")["train_rows"]
    summary = capsys.readouterr().out
    assert "Warning: generate: The reasoning of" in summary
