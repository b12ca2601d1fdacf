"""`generate.replies=auto`: which of the data's replies are kept."""

import pytest
import torch

from specflow.chat.sampling import Sampling
from specflow.generation import authorship
from specflow.generation.authorship import Ranks, judge, rank_tokens
from specflow.states.corpus import Corpus
from tests.generation.test_states import assert_states_are_the_targets
from tests.support import chat, read_lines, write_lines

OWN, FOREIGN = Ranks(100, excess=0.5), Ranks(100, excess=20)
NEARLY_OWN = Ranks(100, excess=4)


def drawn(logits, temperature, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.multinomial((logits / temperature).softmax(-1), 1, generator=generator)[:, 0]


def test_the_targets_tokens_rank_one_half_under_their_own_sampling_only():
    logits = 3 * torch.randn(4000, 50, generator=torch.Generator().manual_seed(1))
    written = {0: logits.argmax(-1), 0.5: drawn(logits, 0.5), 1: drawn(logits, 1)}
    for asked in written:
        for temperature, tokens in written.items():
            ranks = rank_tokens(logits, tokens, Sampling(asked))
            assert ranks.fit(0.025) == (temperature == asked)
    assert not rank_tokens(logits, written[1], Sampling(1, top_k=2)).fit(0.025)


def test_the_variance_is_that_of_the_targets_ranks():
    logits = 2 * torch.randn(32, 50, generator=torch.Generator().manual_seed(1))
    ranks = [rank_tokens(logits, drawn(logits, 1, seed), Sampling(1)) for seed in range(500)]
    excesses = torch.tensor([one.excess for one in ranks])
    assert float(excesses.var()) == pytest.approx(ranks[0].variance, rel=0.15)


def test_no_token_and_no_finite_logit_show_nothing():
    token = torch.zeros(1, dtype=torch.long)
    assert not rank_tokens(torch.full([1, 4], torch.nan), token, Sampling()).fit(1)
    assert not rank_tokens(torch.zeros(0, 4), token[:0], Sampling()).fit(1)


@pytest.mark.parametrize(
    ("pattern", "read", "kept"),
    [
        ([OWN], 64, 1000),
        ([FOREIGN], 16, 0),
        ([NEARLY_OWN, FOREIGN], 16, 0),
        ([OWN] * 9 + [FOREIGN], 1000, 900),
    ],
)
def test_reading_ends_once_the_rest_is_clear(pattern, read, kept):
    found = judge((row, pattern[row % len(pattern)]) for row in range(1000))
    assert len(found.passed) + len(found.failed) == read
    assert sum(map(found.target_wrote, range(1000))) == kept


def test_rows_of_a_mix_past_the_limit_are_written_again(monkeypatch):
    monkeypatch.setattr(authorship, "_MAX_ROWS", 96)
    found = judge((row, [OWN, FOREIGN][row % 2]) for row in range(1000))
    assert list(filter(found.target_wrote, range(1000))) == list(range(0, 96, 2))


@pytest.fixture
def own_chats(debug_run):
    """Chats with the tiny target's greedy replies, where those are text that gives their tokens."""
    rows = read_lines(debug_run.path("generate") / "chats" / "train-000000.jsonl")
    replies = [(row["messages"][0]["content"], row["messages"][1]["content"]) for row in rows]
    return [chat(prompt, reply) for prompt, reply in replies if reply.isascii() and len(reply) > 8]


def samples_of(run):
    corpus = Corpus(run.path("generate"), "train")
    return sorted(corpus.sample(index)[0].tolist() for index in range(len(corpus)))


@pytest.mark.pipeline
@pytest.mark.parametrize("backend", ["transformers", pytest.param("vllm", marks=pytest.mark.full)])
def test_a_mix_gives_the_samples_that_writing_every_reply_does(
    run, tmp_path, tiny, own_chats, backend
):
    foreign = [chat(f"What is {number} squared?", f"It is {number**2}.") for number in range(9)]
    data = write_lines(tmp_path / "chats.jsonl", own_chats[:20] + foreign)
    options = [f"data.path={data}", "until=generate", "generate.shard_rows=8"]
    options += ["generate.max_new_tokens=8", "generate.storage=bfloat16"]
    auto = run(*options, f"generate.backend={backend}").ok()
    trained = read_lines(auto.path("prepare") / "train.jsonl")
    own_rows = sum("squared" not in row["messages"][0]["content"] for row in trained)
    assert 10 < own_rows == auto.metrics("generate")["kept_rows"] < len(trained)
    assert_states_are_the_targets(auto, tiny, tolerance=5e-3)

    written = run(*options, "generate.replies=target").ok()
    assert "kept_rows" not in written.metrics("generate")
    assert samples_of(auto) == samples_of(written)


@pytest.mark.pipeline
def test_greedy_replies_are_not_kept_for_a_run_that_samples(run, tmp_path, own_chats):
    data = write_lines(tmp_path / "chats.jsonl", own_chats[:20])
    sampled = run(f"data.path={data}", "until=generate", "generate.temperature=1").ok()
    assert "kept_rows" not in sampled.metrics("generate")


def test_kept_replies_stay_within_the_limits_of_written_ones(tiny):
    from specflow.chat.messages import Chat
    from specflow.chat.replies import as_written
    from specflow.chat.template import ChatTemplate

    template = ChatTemplate(tiny)

    def supervised(*texts, turns=None, tokens=100):
        row = as_written(Chat(**chat(*texts)), template, 1000, turns, tokens)
        if row is None:
            return None
        (sample,) = row.transcript.samples
        pairs = zip(sample.tokens, sample.mask, strict=True)
        return template.decode(
            [one for one, is_on in pairs if is_on and one not in template.stop_ids]
        )

    assert supervised("a", "one", "b", "second") == "onesecond"
    assert supervised("a", "one", "b", "second", turns=1) == "one"
    assert supervised("a", "one", "b", "second", "c", "x", tokens=5) == "onesecon"
    assert supervised("a", "one", "b") is None
    assert supervised("a", "one", "b", turns=1) == "one"
