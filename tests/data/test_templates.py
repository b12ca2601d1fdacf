"""Loss masks under real chat templates, and under small ones with the same habits."""

import json
import re

import pytest

from specflow.base.decode_requests import Reply, Request
from specflow.chat.messages import Chat, ChatRejected
from specflow.chat.replies import Replier
from specflow.chat.template import ChatTemplate
from specflow.data.readers import Source, read_chats
from tests.data.templates import CALL, REAL, TOOLS, supervised, target_with
from tests.support import chat, in_process, questions, read_lines, write_lines

FORGETFUL = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system role') }}"
    "{% endif %}[{{ m.role }}]{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
WITH_TOOLS = [
    {"role": "user", "content": "QUESTION"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "RESULT", "tool_call_id": "abcdefghi", "name": "look_up"},
    {"role": "assistant", "content": "It is 3."},
]


def test_every_real_template_is_covered(shared_data):
    assert {path.stem for path in (shared_data / "templates").iterdir()} == REAL.keys()


@pytest.mark.parametrize("name", REAL)
@pytest.mark.parametrize(
    "system", [[], [{"role": "system", "content": "Be brief."}]], ids=["", "system"]
)
def test_masks_decode_to_exactly_the_replies(real, name, system):
    template, (stops, opener) = real(name), REAL[name]
    replies = ["<tag> Same", "Same", "Grüße, 世界\n\n- done"]
    turns = chat("Same", replies[0], "Same", replies[1], "And?", replies[2])["messages"]
    conversation = Chat([*system, *turns])
    if system and "gemma" in name:
        with pytest.raises(ChatRejected, match="System role not supported"):
            supervised(template, conversation)
        return
    assert supervised(template, conversation) == [opener + text + stops[0] for text in replies]
    last = template.transcript(conversation, 10**6).samples[-1]
    served = template.prompt(conversation.messages[:-1])
    assert last.tokens[: len(served)] == served


@pytest.mark.parametrize("name", REAL)
def test_tool_calls_are_supervised_and_their_results_are_not(real, name):
    template, (stops, opener) = real(name), REAL[name]
    # R1's shows calls only beside a content of None, which neither vLLM nor Transformers passes on.
    if "gemma" in name or "R1" in name:
        with pytest.raises(ChatRejected, match="leaves tool calls out"):
            supervised(template, Chat(WITH_TOOLS[:2], TOOLS))
        return
    call, answer = supervised(template, Chat(WITH_TOOLS, TOOLS))
    assert "look_up" in call
    assert '"q": 1' in call
    assert not re.search("QUESTION|RESULT|Find", call)
    assert answer == opener + "It is 3." + stops[0]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Qwen-Qwen3-0.6B", "<think>\n{}\n</think>\n\n{}<|im_end|>"),
        (
            "openai-gpt-oss-120b",
            "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}<|return|>",
        ),
    ],
)
def test_reasoning_is_trained_in_its_turn_and_dropped_from_later_ones(real, name, expected):
    template, conversation = real(name), Chat(**chat("1?", "One", "2?", "Two"))
    conversation.messages[1]["reasoning_content"] = "FIRST"
    conversation.messages[3]["reasoning_content"] = "SECOND"
    wanted = [expected.format("FIRST", "One"), expected.format("SECOND", "Two")]
    assert supervised(template, conversation) == wanted
    assert "FIRST" not in template.decode(
        template.transcript(conversation, 10**6).samples[1].tokens
    )
    message = template.message(template.encode(wanted[0]))
    assert "FIRST" not in template.render(
        [*conversation.messages[:1], message, conversation.messages[2]]
    )


def test_template_options_reach_the_prompt(real):
    template = real("Qwen-Qwen3-0.6B", enable_thinking=False)
    assert supervised(template, Chat(**chat("1?", "One"))) == ["One<|im_end|>"]


@pytest.mark.parametrize("name", REAL)
def test_public_files_are_masked_under_every_template(real, shared_data, name):
    template, (stops, opener) = real(name), REAL[name]
    checked = 0
    for path in (shared_data / "formats").iterdir():
        for conversation in list(read_chats([Source(path=str(path))], 0))[:12]:
            try:
                spans = supervised(template, conversation)
            except ChatRejected:
                assert "gemma" in name or any("tool_calls" in m for m in conversation.messages)
                continue
            replies = [m for m in conversation.messages if m["role"] == "assistant"]
            for span, reply in zip(spans, replies, strict=True):
                if reply.keys() == {"role", "content"} and "</think>" not in reply["content"]:
                    checked += 1
                    assert span.removeprefix(opener).removesuffix(stops[0]).strip() == (
                        reply["content"].strip()
                    )
    assert checked > 30


def test_a_template_that_rewrites_earlier_turns_gives_a_sample_for_each(tiny, tmp_path):
    template = ChatTemplate(target_with(tiny, tmp_path, FORGETFUL))
    conversation = Chat(**chat("1?", "<think>a</think>One", "2?", "Two", "3?", "Three"))
    expected = ["<think>a</think>One<|im_end|>", "Two<|im_end|>", "Three<|im_end|>"]
    assert supervised(template, conversation) == expected
    first, second = template.transcript(conversation, 10**6).samples
    assert "think" not in template.decode(second.tokens)
    assert supervised(template, conversation, len(first.tokens) - 2) == ["<think>a</think>On"]


def test_later_turns_build_on_the_targets_own_replies(tiny):
    template = ChatTemplate(tiny)

    def write(requests):
        return [Reply(template.encode(f"len {len(r.prompt)}<|im_end|>")) for r in requests]

    chats = [Chat(**chat("1?", "OLD", "2?", "OLD")), Chat(WITH_TOOLS), Chat(**chat("alone"))]
    plain, tools, alone = Replier(template, write, Request([], 9)).rewrite(chats, 999, None)
    assert [m["content"] for m in plain.chat.messages] == ["1?", "len 21", "2?", "len 50"]
    assert len(plain.transcript.samples) == 1
    assert tools.chat.messages[:3] == WITH_TOOLS[:3]  # the result stays with the call it answers
    assert len(tools.transcript.samples) == 2
    assert len(alone.chat.messages) == 2


def generate(tmp_path, rows, *overrides):
    data = write_lines(tmp_path / "chats.jsonl", rows)
    return in_process(tmp_path, "+experiment=debug", f"data.path={data}", *overrides)


def test_rejected_rows_are_counted_and_the_masks_previewed(tiny, tmp_path):
    target = target_with(tiny, tmp_path, FORGETFUL)
    parts = chat([{"type": "text", "text": "In parts?"}], [{"type": "text", "text": "In parts."}])
    rows = [*questions(9), parts, chat("Hi", "Hello", system="Be brief.")]
    overrides = [
        f"target.path={target.path}",
        "generate.replies=data",
        "+target.template_options.a=1",
    ]
    run = generate(tmp_path, rows, *overrides, "until=convert").ok()
    (skipped,) = read_lines(run.path("prepare") / "skipped.jsonl")
    assert "no system role" in skipped["reason"]
    preview = (run.path("generate") / "preview.txt").read_text()
    assert "In parts?<|im_end|>[assistant]⟦In parts.<|im_end|>⟧" in preview.replace("\n", "")
    about = json.loads((run.path("convert") / "speculators" / "specflow.json").read_text())["about"]
    assert about["template_options"] == {"a": 1}


def test_no_supervised_token_stops_the_run_before_training(tmp_path):
    rows = [{"prompt": f"Question {i}"} for i in range(10)]
    run = generate(tmp_path, rows, "generate.replies=data").refused("generate.replies=target")
    assert run.statuses["train"] == "skipped"


@pytest.mark.full
def test_every_public_file_is_taken_whole(shared_data, tmp_path):
    for path in sorted((shared_data / "formats").iterdir()):
        overrides = [f"data.path={path}", "generate.replies=data", "until=prepare"]
        metrics = in_process(tmp_path, "+experiment=debug", *overrides).ok().metrics("prepare")
        text = path.read_text()
        rows = len(json.loads(text)) if path.suffix == ".json" else len(text.strip().splitlines())
        assert (metrics["rows"] + metrics["rows_with_images"], metrics["skipped_rows"]) == (rows, 0)
