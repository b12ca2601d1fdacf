"""A row on which the target computes NaN is given up, and changes no other row."""

import random
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from specflow.base.decode_requests import Drafting, Request
from specflow.chat.template import ChatTemplate
from specflow.decoding.loop import Decoder
from specflow.drafts.model.config import Model
from specflow.generation.backends import Backends
from specflow.generation.config import Generation
from specflow.runtime.runner import TargetRunner
from specflow.states.corpus import Corpus
from specflow.states.packing import pack_tokens
from specflow.states.sources import StoredStates
from specflow.target.config import Target
from specflow.target.verification import probe_tokens
from tests.support import chat, copy_with, in_process, questions, read_lines, write_lines
from tests.target.architectures import make_architecture

BAD_ROWS = [1, 4]


def with_nan_tokens(source, folder, tokens, first_norm="input_layernorm"):
    """A target with finite weights, whose first norm overflows on these tokens alone."""
    weights = load_file(f"{source}/model.safetensors")
    weights["model.embed_tokens.weight"][:, 0] = 0
    weights["model.embed_tokens.weight"][tokens, 0] = 3
    weights[f"model.layers.0.{first_norm}.weight"][0] = 3e38
    return Target(path=str(copy_with(source, folder, tensors=weights)), device="cpu")


@pytest.fixture(scope="module")
def nan_token(tiny):
    (token,) = ChatTemplate(tiny).encode("\t")  # which the tiny target never writes
    assert token not in probe_tokens(tiny)
    return token


@pytest.fixture(scope="module")
def target(tiny, nan_token, tmp_path_factory):
    return with_nan_tokens(tiny.path, tmp_path_factory.mktemp("nan") / "target", [nan_token])


@pytest.fixture(scope="module")
def nan_runner(target):
    return TargetRunner(target, layers=[1])


def make_requests(nan_token, count, prefix=(), **settings):
    """The bad rows are the longest, so that they leave NaNs beyond the end of any other."""
    chance, requests = random.Random(0), []
    for row in range(count):
        prompt = [chance.randrange(40, 90) for _ in range(chance.randrange(2, 14))]
        if row in BAD_ROWS:
            prompt = [7, nan_token, *[8] * 20]
        requests.append(Request([*prefix, *prompt], 3 + row % 2, seed=row, **settings))
    return requests


def assert_only_bad_rows_fail(write, requests):
    replies = write(requests)
    healthy = [row for row in range(len(requests)) if row not in BAD_ROWS]
    expected = write([requests[row] for row in healthy])
    assert [replies[row] for row in healthy] == expected
    assert not any(reply.refusal for reply in expected)
    for row in BAD_ROWS:
        assert replies[row].tokens == [] and "NaN" in replies[row].refusal
    return replies


@pytest.mark.parametrize(
    ("batch_size", "prefix", "settings"),
    [
        (4, [], {}),
        (4, [5, 6, 7], {}),
        (18, [], {}),  # the ragged kernel
        (18, [5, 6, 7], {"temperature": 1.0}),
        (4, [], {"temperature": 1.0, "top_k": 5}),
        (4, [], {"grammar": "root ::= [a-z]+"}),
    ],
)
def test_in_plain_decoding(nan_runner, nan_token, batch_size, prefix, settings):
    decoder = Decoder(nan_runner, batch_size, keep_states=True)
    requests = make_requests(nan_token, batch_size + 5, prefix, **settings)
    replies = assert_only_bad_rows_fail(decoder.decode, requests)
    assert all(reply.refusal or reply.states.isfinite().all() for reply in replies)


def test_with_a_draft_that_has_a_cache_of_its_own(nan_token, target, runner):
    """Only the draft computes NaN here. That may cost the bad rows their speed, and no other."""
    proposer = Model(path=target.path).proposer(None, runner)
    decoder = Decoder(runner, 4, Drafting(2, tree_width=2), proposer)
    requests = [replace(request, max_new_tokens=8) for request in make_requests(nan_token, 9)]
    replies = decoder.decode(requests)
    healthy = [row for row in range(9) if row not in BAD_ROWS]
    assert sum(sum(replies[row].accepted) for row in healthy) > 10
    assert [replies[row] for row in healthy] == decoder.decode([requests[row] for row in healthy])


def test_a_nan_in_a_rejected_draft_token_or_late_in_a_reply(nan_runner, nan_token):
    class OffersTheNanToken:
        vocabulary = torch.tensor([nan_token])

        def __init__(self, limits):
            self.read = self.move = lambda *_: None

        def logits(self, trees, asked):
            return torch.zeros(len(asked), 1)

    requests = make_requests(nan_token, 6)
    requests[2] = replace(requests[2], grammar='root ::= "a\\tbcdefg"')
    plain = Decoder(nan_runner, 4).decode(requests)
    drafting = Drafting(2, force=False)
    drafted = Decoder(nan_runner, 4, drafting, OffersTheNanToken).decode(requests)
    assert [row for row, reply in enumerate(plain) if reply.refusal] == [1, 2, 4]
    assert plain[2].tokens[1:] == [nan_token]
    assert [(r.tokens, r.refusal) for r in drafted] == [(r.tokens, r.refusal) for r in plain]


def test_with_transformers_own_cache(tiny, nan_token, tmp_path):
    """Token 0 is NaN too, as a padding token that was never trained may be."""
    make_architecture("lfm2", tmp_path / "lfm2", tiny.path)
    tokens = [0, nan_token]
    target = with_nan_tokens(tmp_path / "lfm2", tmp_path / "target", tokens, "operator_norm")
    with Backends(target, Generation(batch_size=8), 64) as backends:
        writer = backends.writer()
        assert writer._runner.own_cache_reason and writer._can_pad_batches
        requests = make_requests(nan_token, 8, temperature=1.0, top_k=3)
        assert_only_bad_rows_fail(lambda batch: writer.write(batch, lambda: None), requests)


def test_in_a_pack(nan_runner, nan_token):
    documents = [torch.tensor(tokens) for tokens in ([5, 6, 7], [5, nan_token, 9], [5, 6, 7])]
    pack = pack_tokens([(index, ids, ids > 0) for index, ids in enumerate(documents)])
    pack = pack.with_states(nan_runner.packed_states(pack.tokens, pack.lengths))
    assert pack.usable_documents().tolist() == [True, False, True]
    torch.testing.assert_close(pack.aux[6:], pack.aux[:3])
    assert nan_token not in pack.tokens  # which the draft would embed


def test_a_run_counts_the_rows_and_stores_the_same_at_any_batch_size(target, tmp_path):
    rows = questions(10)
    rows[2] = chat("What is \t, and what does it stand for in a path?")
    rows[5] = chat("Good day", "Hi", "And \t?")  # its first turn has states, which must go too
    data = write_lines(tmp_path / "rows.jsonl", rows)
    options = [f"target.path={target.path}", f"data.path={data}", "generate.max_new_tokens=3"]
    options += ["+experiment=debug", "generate.max_turns=2", "until=generate"]
    stored = []
    for size in (1, 5):
        run = in_process(tmp_path / str(size), *options, f"generate.batch_size={size}").ok()
        folder = run.path("generate")
        skipped = read_lines(folder / "skipped.jsonl")
        assert sorted(row["origin"][-2:] for row in skipped) == [":3", ":6"]
        assert run.metrics("generate")["skipped_rows"] == 2 and "NaN" in skipped[0]["reason"]
        corpus = Corpus(folder, "train")
        states = StoredStates(corpus).read(range(len(corpus)))["states"]
        stored.append(([corpus.sample(index)[0] for index in range(len(corpus))], states))
    torch.testing.assert_close(*stored, atol=1e-4, rtol=1e-4)


@pytest.mark.full
def test_a_measurement_counts_the_replies_and_refuses_if_all_fail(target, tmp_path):
    options = ["+experiment=debug", "pipeline=evaluate", "draft=ngram", "engine=torch"]
    options += [f"target.path={target.path}", "eval.max_new_tokens=6"]
    some = write_lines(tmp_path / "some.jsonl", [chat("What is \t?"), *questions(3)])
    metrics = in_process(tmp_path, *options, f"eval.prompts={some}").ok().metrics("evaluate")
    assert metrics["failed_replies"] == 1 and "NaN" in " ".join(metrics["warnings"])
    only = write_lines(tmp_path / "only.jsonl", [chat("What is \t?")])
    in_process(tmp_path, *options, f"eval.prompts={only}").refused("No prompt", "NaN")
