"""Whatever drafts, and however, the reply is the target's own."""

import json
from collections import Counter
from dataclasses import replace
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, grammar_from
from llguidance.hf import from_tokenizer
from scipy.stats import chisquare

from specflow.base.acceptance import acceptance
from specflow.base.decode_requests import Drafting, Request
from specflow.decoding import loop, sampling
from specflow.decoding.lookup import look_up
from specflow.decoding.loop import Decoder
from specflow.decoding.tree import ROOT as TREE_ROOT
from tests.support import ROOT

SCHEMA = json.dumps(
    {
        "type": "object",
        "properties": {"größe": {"enum": ["s", "xl"]}, "n": {"type": "string", "maxLength": 5}},
        "required": ["größe", "n"],
        "additionalProperties": False,
        "x-guidance": {"whitespace_flexible": False},
    }
)
GRAMMARS = [
    None,
    None,
    SCHEMA,
    (ROOT / "examples/grammars/json_array.gbnf").read_text(),
    'root ::= ( [a-z] "==" )+',
    'root ::= "only this"',
]
TOKEN = st.integers(3, 96)
REQUESTS = st.lists(
    st.builds(
        Request,
        prompt=st.lists(TOKEN, min_size=1, max_size=12).map(lambda tokens: [1, 9, *tokens]),
        max_new_tokens=st.integers(1, 30),
        stop_ids=st.lists(TOKEN, max_size=4).map(lambda ids: [2, *ids]),
        temperature=st.sampled_from([0.0, 0.0, 1.0]),
        seed=st.integers(0, 99),
        grammar=st.sampled_from(GRAMMARS),
    ),
    min_size=1,
    max_size=4,
)
SHAPES = st.builds(
    Drafting,
    tokens=st.integers(1, 5),
    tree_width=st.integers(1, 4),
    tree_tokens=st.none() | st.integers(1, 12),
    min_lead=st.sampled_from([None, 2.0]),
    lookup=st.sampled_from([None, (1, 3)]),
    mask=st.booleans(),
    force=st.booleans(),
)
PROMPTS = [[1, 9, 10 + n, 40, 70 - n] for n in range(12)]


def plainly(model, tokenizer, request):
    """Greedy constrained decoding with no cache, no rollback and nothing of specflow."""
    form = "json_schema" if request.grammar.startswith("{") else "gbnf"
    matcher = LLMatcher(from_tokenizer(tokenizer, 320), grammar_from(form, request.grammar))
    reply = []
    while len(reply) < request.max_new_tokens and reply[-1:] != [2]:
        logits = model(torch.tensor([request.prompt + reply])).logits[0, -1]
        banned = torch.tensor(list(matcher.compute_logit_bias())[:320]) == 0
        reply.append(int(logits.masked_fill(banned, -torch.inf).argmax()))
        matcher.consume_token(reply[-1])
    return reply


@pytest.mark.parametrize("grammar", GRAMMARS[2:], ids=["schema", "array", "loop", "constant"])
def test_plain_constrained_decoding_equals_a_reference(runner, reference, template, grammar):
    requests = [Request(prompt, 40, [2], grammar=grammar) for prompt in PROMPTS[:2]]
    for request, reply in zip(requests, Decoder(runner, 2).decode(requests), strict=True):
        assert reply.tokens == plainly(reference, template.tokenizer, request)


@pytest.mark.parametrize(
    "proposer", ["eagle3", "dflash", "dflash2", "dspark", "peagle", "model", "none"]
)
@settings(max_examples=12)
@given(requests=REQUESTS, batch_size=st.integers(1, 4), shape=SHAPES)
def test_no_draft_changes_a_reply(runner, proposers, requests, batch_size, shape, proposer):
    alone = Decoder(runner, 1, shape, proposers[proposer])
    together = replace(alone, batch_size=batch_size).decode(requests)
    for request, reply in zip(requests, together, strict=True):
        assert reply.tokens == Decoder(runner).decode([request])[0].tokens
        assert reply.accepted == alone.decode([request])[0].accepted


def length(runner, proposer, shape, grammar=None):
    requests = [Request(prompt, 30, [2], grammar=grammar) for prompt in PROMPTS]
    replies = Decoder(runner, 12, shape, proposer).decode(requests)
    return acceptance((n for reply in replies for n in reply.accepted), 0)["acceptance_length"]


@pytest.mark.parametrize("name", ["eagle3", "model"])
def test_a_tree_accepts_more_than_a_chain_and_an_early_stop_less(runner, proposers, name):
    shapes = [Drafting(3, min_lead=5), Drafting(3), Drafting(3, tree_width=4)]
    stopped, chain, tree = (length(runner, proposers[name], shape) for shape in shapes)
    assert 1.1 < stopped < chain < tree - 0.1


def test_a_model_that_drafts_for_itself_is_always_right(runner, tiny):
    from specflow.drafts.model.config import Model

    itself = Model(path=tiny.path).proposer(None, runner)
    assert length(runner, itself, Drafting(4)) == 5
    assert length(runner, itself, Drafting(2, tree_width=2, tree_tokens=6)) > 2.9
    assert length(runner, itself, Drafting(4, force=False), GRAMMARS[4]) == 5
    assert length(runner, itself, Drafting(4, mask=False, force=False), GRAMMARS[4]) < 2


def test_masks_and_forced_tokens_each_gain(runner, proposers):
    grammar = 'root ::= ( [01] [23] "===" )+'  # narrow choices for the mask, and a run to force
    blind, masked, forced, both = (
        length(runner, proposers["eagle3"], Drafting(3, mask=mask, force=force), grammar)
        for force, mask in product([False, True], repeat=2)
    )
    assert blind < min(masked, forced) - 0.3
    assert max(masked, forced) < both - 0.3


def test_forced_tokens_need_not_be_in_the_draft_vocabulary(runner, proposers, template):
    from specflow.decoding.proposer import CacheLimits

    text = "€€€€"
    known = proposers["eagle3"](CacheLimits(1, 8, 1)).vocabulary.tolist()
    assert not set(template.encode(text)) <= set(known)
    request = Request([1, 9], 30, [2], grammar=f'root ::= "{text}"')
    (reply,) = Decoder(runner, 1, Drafting(1), proposers["eagle3"]).decode([request])
    assert (template.decode(reply.tokens, special=False), reply.accepted) == (text, [12])


def test_lookup_takes_the_latest_match_of_the_longest_ending():
    tokens = [7, 2, 5, 1, 2, 3, 4, 1, 2, 6, 1, 2]
    assert look_up(tokens, (1, 3), 3) == [6, 1, 2]
    assert look_up([1, 2, 3, 9, 2, 4, 1, 2], (1, 2), 2) == [3, 9]
    assert look_up(tokens, (3, 4), 2, fill=False) == look_up([5], (1, 2), 2, fill=False) == []


def test_lookup_fills_empty_places_with_the_last_token():
    assert look_up([7, 1, 2, 1], (1, 2), 4) == [2, 1, 1, 1]
    assert look_up([7, 8], (1, 2), 2) == [8, 8]


def greedy_acceptance(tree, choose, stop_ids):
    """A wrong rule: a draft token gets a second chance if its sibling is drawn."""
    nodes, tokens, node = [], [], TREE_ROOT
    while not (tokens and tokens[-1] in stop_ids):
        tokens.append(choose(node, tokens))
        if tree.child(node, tokens[-1]) is None:
            break
        node = tree.parents.index(node)
        nodes.append(node)
        tokens[-1] = tree.tokens[node]
    return nodes, tokens


def replace_without_the_residual(guess, logits, choice):
    """A wrong rule: after a rejection, the token is drawn from p and not from max(p - q, 0)."""
    p = sampling.target_distribution(logits, [choice])[0, guess.token]
    q = guess.probabilities[guess.vocabulary == guess.token]
    is_accepted = sampling._uniform(choice.request, choice.position, ":accept") * q < p
    return guess.token if is_accepted else sampling._choose(logits, [choice])[0]


def exact(reference, template, request, letters):
    """The probability of every reply of three tokens, from Transformers' own logits processors."""
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    replies = {(): 1.0}
    for _ in range(3):
        longer = {}
        for reply, chance in replies.items():
            logits = reference(torch.tensor([request.prompt + list(reply)])).logits[:, -1]
            if letters:
                allowed = torch.isin(torch.arange(320), torch.tensor(template.encode(letters)))
                logits = logits.masked_fill(~allowed, -torch.inf)
            logits = TemperatureLogitsWarper(request.temperature)(None, logits)
            logits = TopKLogitsWarper(request.top_k)(None, logits)
            after = TopPLogitsWarper(request.top_p)(None, logits)[0].double().softmax(-1)
            longer |= {
                (*reply, t): chance * float(after[t]) for t in after.nonzero()[:, 0].tolist()
            }
        replies = longer
    return replies


@pytest.mark.parametrize(
    ("method", "letters", "rule"),
    [
        *product(["greedy"], ["", "abcde"], ["right", "wrong"]),
        *product(["probabilistic"], ["", "abcde"], ["right"]),
        pytest.param("probabilistic", "", "wrong", marks=pytest.mark.full),
    ],
)
def test_sampling_keeps_the_distribution(
    runner, proposers, reference, template, monkeypatch, letters, rule, method
):
    drafting = Drafting(2, tree_width=2 if method == "greedy" else 1, sample_method=method)
    if (rule, method) == ("wrong", "greedy"):
        monkeypatch.setattr(loop, "verify", greedy_acceptance)
    if (rule, method) == ("wrong", "probabilistic"):
        monkeypatch.setattr(sampling, "_accept_or_replace", replace_without_the_residual)
    grammar = f"root ::= [{letters}]{{9}}" if letters else None
    prompt = template.prompt([{"role": "user", "content": "Hi"}])
    # At the higher one, a guess drawn from all tokens would seldom be among the target's top four.
    temperature = 2.0 if method == "probabilistic" and not grammar else 5.0
    request = Request(prompt, 3, [], temperature, top_k=4, top_p=0.85, grammar=grammar)
    decoder = Decoder(runner, 500, drafting, proposers["eagle3"])
    replies = decoder.decode([replace(request, seed=seed) for seed in range(1500)])
    assert sum(reply.accepted[0] > 0 for reply in replies) > 200
    counts = Counter(tuple(reply.tokens) for reply in replies)
    chances = exact(reference, template, request, letters)
    assert len(chances) > 8
    expected = [1500 * chance / sum(chances.values()) for chance in chances.values()]
    fits = counts.keys() <= chances.keys() and (
        chisquare([counts[reply] for reply in chances], expected).pvalue > 0.001
    )
    assert fits == (rule == "right")
