"""`draft.copy_range` and `train.join_tokens`: copying from a long prompt, and ignoring the rest."""

import pytest
import torch
from transformers import LlamaConfig

from specflow.drafts.dflash.config import DFlash
from specflow.drafts.dspark.config import DSpark
from specflow.drafts.eagle3.config import Eagle3
from specflow.drafts.eagle3.copying import fitted_matcher
from specflow.drafts.fitting import ExampleRows, whitened_axes
from specflow.target.head import TargetHead
from tests.drafts.support import DOCUMENTS, LAYERS, WIDTH, distillation, pack, places_read

HIDDEN, TOKENS = 384, 500


def test_the_matcher_tells_uses_of_a_token_apart_by_what_came_before(monkeypatch):
    monkeypatch.setattr("specflow.drafts.eagle3.copying._STRETCH", 128)  # many quick steps
    torch.manual_seed(0)
    embedding = torch.randn(12, 48)

    def rows(count):
        """Each stretch of 64 tokens is said twice. A later layer holds the token before."""
        tokens = torch.randint(12, (count // 128, 64)).repeat(1, 2).flatten()
        states = torch.cat([embedding[tokens], embedding[tokens.roll(1)]], dim=1)
        return ExampleRows(states, None, tokens, tokens.roll(-1), tokens.roll(-2))

    def share_copied_right(example_rows):
        matcher = fitted_matcher(rows(example_rows), embedding, whitened_axes(embedding), 24)
        token, state = embedding[unseen.next_tokens], unseen.states
        queries = token @ matcher.query_from_token.T + state @ matcher.query_from_state.T
        keys = token @ matcher.key_from_token.T + state @ matcher.key_from_state.T
        scores = queries.view(-1, 128, 24)[:, 64:126] @ keys.view(-1, 128, 24)[:, :64].mT
        copied = unseen.next_tokens.view(-1, 128).gather(1, scores.argmax(-1))
        return (copied == unseen.true_guesses.view(-1, 128)[:, 64:126]).float().mean()

    unseen = rows(2560)
    by_token_alone = share_copied_right(128)  # too few rows to learn from
    assert 0.2 < by_token_alone < 0.35 and share_copied_right(12800) > 0.6


@pytest.mark.parametrize("kv_heads", [2, 6])
def test_a_new_draft_copies_from_within_its_range_and_not_from_far_beyond(kv_heads):
    torch.manual_seed(0)
    sizes = {"hidden_size": HIDDEN, "num_attention_heads": 6, "num_key_value_heads": kv_heads}
    config = LlamaConfig(vocab_size=TOKENS, intermediate_size=64, **sizes)
    embedding, head = torch.randn(2, TOKENS, HIDDEN)
    embedding += torch.randn(HIDDEN)  # as in real models, all tokens have something in common

    def document(index, tokens):
        states = torch.randn(len(tokens) - 1, 4, HIDDEN)
        states[:, 0] = embedding[tokens[:-1]]
        return index, tokens, torch.arange(len(tokens)) > len(tokens) - 29, states

    example = [document(index, torch.randperm(TOKENS)[:30].repeat(2)) for index in range(40)]
    method = Eagle3(copy_range=100)
    draft = method.build(method.architecture(config, LAYERS, TOKENS))
    target = TargetHead(config, embedding, torch.ones(HIDDEN), head)
    draft.initialise(target, torch.arange(TOKENS), pack(example, (4, HIDDEN)))
    draft.embedding = embedding

    def share_copied(distance):
        tokens = torch.randperm(TOKENS)[:distance]
        unseen = pack([document(0, torch.cat([tokens, tokens[:30]]))], (4, HIDDEN))
        guesses = draft(unseen, 1)
        guessed = draft.lm_head(guesses.features).argmax(-1)
        return (guessed == unseen.tokens[guesses.token]).float().mean()

    assert share_copied(100) > 0.8 and share_copied(480) < 0.1


@pytest.mark.parametrize(("algorithm", "kv_heads"), [(DFlash, 2), (DSpark, 2), (DFlash, 6)])
def test_a_new_block_draft_copies_with_each_of_its_first_guesses(algorithm, kv_heads):
    torch.manual_seed(0)
    sizes = {"hidden_size": HIDDEN, "num_attention_heads": 6, "num_key_value_heads": kv_heads}
    config = LlamaConfig(vocab_size=TOKENS, intermediate_size=64, **sizes)
    embedding = torch.randn(TOKENS, HIDDEN) + torch.randn(HIDDEN)
    target = TargetHead(config, embedding / 10, torch.ones(HIDDEN), torch.randn(TOKENS, HIDDEN))

    def said_twice(count):
        """Documents that repeat 30 tokens. The states hold a row's token and the two before it."""
        documents = []
        for index in range(count):
            tokens = torch.randperm(TOKENS)[:30].repeat(2)
            states = torch.stack([embedding[tokens.roll(back)] for back in (0, 1, 2, 0)], dim=1)
            documents.append((index, tokens, torch.arange(60) > 35, states[:-1]))
        return pack(documents, (4, HIDDEN))

    def shares_copied(copy_range):
        method = algorithm(copy_range=copy_range, init_from_target=True)
        draft = method.build(method.architecture(config, LAYERS, TOKENS))
        draft.initialise(target, torch.arange(TOKENS), example)
        draft.share_embedding(target.embedding)
        guesses = draft(unseen, 2)
        is_right = draft.lm_head(guesses.features).argmax(-1) == unseen.tokens[guesses.token]
        return [float(is_right[guesses.depth == depth].float().mean()) for depth in range(2)]

    example, unseen = said_twice(150), said_twice(10)
    first, second = shares_copied(100)
    assert first > 0.9 and second > 0.5 and max(shares_copied(None)) < 0.1


def test_a_block_draft_needs_two_layers_to_copy(run):
    refused = run("draft=dspark_copying", "draft.num_layers=1").refused("draft.num_layers=2")
    assert refused.ran == []


@pytest.mark.parametrize("algorithm", [Eagle3(), DFlash()], ids=lambda draft: draft.name)
def test_a_joined_document_sees_those_before_it_in_its_context_and_no_others(tiny, algorithm):
    draft = distillation(tiny, algorithm).draft
    apart = dict(places_read(draft, pack(DOCUMENTS, WIDTH), depth=3))
    packed = pack(DOCUMENTS, WIDTH)
    packed.contexts = {1: 0, 2: 0, 3: 1}
    assert packed.context_lengths == [32, 8]
    joined = dict(places_read(draft, packed, depth=3))
    assert joined.keys() == apart.keys()  # the same guesses are supervised
    for (token, depth), places in joined.items():
        before = list(range(13)) if 13 <= token < 32 else []
        assert set(places) | {12} == {*before, *apart[token, depth], 12}


def test_joining_changes_the_loss_and_the_number_of_passes_does_not(run):
    def first_loss(*overrides):
        done = run("until=train", "train.max_steps=1", "force=[train]", *overrides).ok()
        return done.curve("loss")[0]

    joined = first_loss("train.join_tokens=300")
    assert first_loss("train.join_tokens=300", "trainer.accumulate=3") == pytest.approx(joined)
    assert first_loss() != pytest.approx(joined)
