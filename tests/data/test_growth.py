"""The work on a row grows with its turns, and not with any text that does not fit."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specflow.chat import omissions, transcript
from specflow.chat.messages import Chat
from specflow.chat.replies import data_replies
from specflow.chat.row_warnings import RowWarning
from specflow.chat.template import ChatTemplate
from specflow.data.screening import RowFilter
from specflow.planning.workload import TokenCounter
from specflow.target.tokenizer import TargetTokenizer
from tests.data.support import assistant, system, user
from tests.data.templates import CALL, REAL, TOOLS
from tests.support import chat

TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\nBODY<|im_end|>\n{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def template_text(body):
    return TURNS.replace("BODY", body) + PROMPT


@pytest.fixture
def work(monkeypatch):
    """Counts the characters that are rendered, and those that are tokenized."""
    counts, render, encode = Counter(), ChatTemplate.render, TargetTokenizer.encode

    def counted_render(self, *arguments, **options):
        text = render(self, *arguments, **options)
        counts["rendered"] += len(text)
        return text

    def counted_encode(self, text):
        counts["tokenized"] += len(text)
        return encode(self, text)

    monkeypatch.setattr(ChatTemplate, "render", counted_render)
    monkeypatch.setattr(TargetTokenizer, "encode", counted_encode)
    return counts


def long_chat(turns):
    pairs = [(user(f"Question {n:03}?"), assistant(f"Answer {n:03}.")) for n in range(turns)]
    return Chat([message for pair in pairs for message in pair])


@pytest.mark.parametrize("place", [0, 1, 2], ids=["prompt", "reply", "later prompt"])
def test_a_text_that_is_far_too_long_is_not_tokenized(made_up, tmp_path, work, place):
    # Some tokens lie past the embedding, so that every text has to be searched for them.
    extra_tokens = [f"<|extra{number}|>" for number in range(70)]
    template = made_up(template_text("{{ m.content }}"), special=extra_tokens)
    assert template._tokens_past_embedding
    texts = ["Hello", "Hi", "And then?", "Nothing"]
    texts[place] = "word " * 400_000
    rows = RowFilter(template, 127, 1, tmp_path / "skipped.jsonl")
    usable = list(rows.usable([Chat(chat(*texts)["messages"]), long_chat(1)]))
    assert rows.skipped == (place == 0)
    answered = data_replies(usable, template, max_length=128)
    assert answered[0].transcript.warnings == ({RowWarning.CUT_SHORT} if place else set())
    assert work["tokenized"] < 30_000


def test_nor_is_it_for_an_estimate(tiny):
    counter, lengths = TokenCounter(tiny), []
    tokenizer = counter.tokenizer

    class Counting:
        def encode(self, text, **options):
            lengths.append(len(text))
            return tokenizer.encode(text, **options)

    counter.tokenizer = Counting()
    assert counter.count("word " * 400_000) == 2_000_000
    assert sum(lengths) <= 200_000


def test_the_start_of_a_text_with_long_tokens_is_exact(made_up):
    token = "<|" + "x" * 60 + "|>"
    template = made_up(template_text("{{ m.content }}"), special=[token])
    text = f"{token}a" * 3000
    for count in (1, 700, 5999, 6000, 9000):
        assert template.encode_start(text, count) == template.encode(text)[:count]


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content }}",
        "{% if m.role != 'user' or loop.revindex < 3 %}{{ m.content }}{% endif %}",
    ],
    ids=["plain", "drops old questions"],
)
def test_screening_ten_times_the_turns_is_at_most_twelve_times_the_work(
    made_up, work, tmp_path, body
):
    rows = RowFilter(made_up(template_text(body)), 4095, 0, tmp_path / "skipped.jsonl")

    def characters(turns):
        work.clear()
        assert list(rows.usable([long_chat(turns)]))
        return work.total()

    characters(1)  # the template is examined once
    assert characters(400) <= 12 * characters(40)


def test_so_is_tokenizing_them(tiny, work):
    template = ChatTemplate(tiny)

    def characters(turns):
        work.clear()
        (row,) = data_replies([long_chat(turns)], template, max_length=10**6)
        assert sum(row.transcript.samples[0].mask) == turns * (len("Answer 000.") + 1)
        return work.total()

    characters(1)
    assert characters(400) <= 12 * characters(40)


TURN_KINDS = {
    "plain": lambda n: [user(f"Q{n}"), assistant(f"A{n}")],
    "spaced": lambda n: [user(f" Q{n}\n"), assistant(f"\nA{n} ")],
    "reasoned": lambda n: [user(f"Q{n}"), assistant(f"A{n}", reasoning_content=f"R{n}")],
    "tool": lambda n: [
        user(f"Q{n}"),
        assistant(f"Looking {n}", tool_calls=[CALL]),
        {"role": "tool", "content": f"T{n}", "tool_call_id": CALL["id"], "name": "look_up"},
        assistant(f"A{n}"),
    ],
}


def assert_excerpts_change_nothing(template, examples):
    @given(
        kinds=st.lists(st.sampled_from([*["plain"] * 6, *TURN_KINDS]), min_size=12, max_size=16),
        opening=st.sampled_from([[], [system("Be brief.")]]),
        max_length=st.sampled_from([10**6, 900, 330]),
    )
    def check(kinds, opening, max_length):
        turns = [message for n, kind in enumerate(kinds) for message in TURN_KINDS[kind](n)]
        conversation = Chat(opening + turns, TOOLS if "tool" in kinds else None)
        (quick,) = data_replies([conversation], template, max_length)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(transcript, "_EXCERPT_TURNS", 10**6)
            patch.setattr(omissions, "_EXCERPT_TURNS", 10**6)
            assert [quick] == data_replies([conversation], template, max_length)

    settings(max_examples=examples)(check)()


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content }}{{ m.tool_calls or '' }}",
        "{% if m.role == 'user' %}{{ loop.index }}. {% endif %}{{ m.content }}{{ m.tool_calls }}",
        "{{ m.content }}{{ m.tool_calls }}{% if loop.index == 19 %}!{% endif %}",
        "{% if loop.last %}{{ m.reasoning_content }}{% endif %}{{ m.content }}{{ m.tool_calls }}",
        "{% if loop.revindex < 20 %}{{ m.content }}{{ m.tool_calls }}{% endif %}",
    ],
    ids=["plain", "numbered", "one odd turn", "drops reasoning", "forgets old turns"],
)
def test_excerpts_give_what_whole_prompts_give(made_up, body):
    assert_excerpts_change_nothing(made_up(template_text(body)), examples=4)


@pytest.mark.full
@pytest.mark.parametrize("name", REAL)
def test_they_do_with_real_templates(real, name):
    assert_excerpts_change_nothing(real(name), examples=20)
