"""The hooks through which a subclass puts a head of its own on a draft."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from specflow import DFlash, DFlashArchitecture, DFlashDraft, ParameterGroup, ScoredGuesses
from specflow.decoding.proposer import CacheLimits
from specflow.decoding.tree import ROOT, Tree
from specflow.drafts.eagle3.config import Eagle3, Eagle3Architecture
from specflow.drafts.eagle3.model import Eagle3Draft
from specflow.drafts.peagle.config import PEagle, PEagleArchitecture
from specflow.drafts.peagle.model import PEagleDraft
from specflow.training import chunked
from specflow.training.config import Training
from specflow.training.optimizers import make_optimizer, set_learning_rate
from tests.drafts.support import DOCUMENTS, WIDTH, distillation, document, pack


class Bias:
    """A low-rank bias from the previous token."""

    def __init__(self, shape, settings):
        super().__init__(shape, settings)
        self.previous = nn.Embedding(shape.vocab_size, 8)
        self.to_bias = nn.Linear(8, shape.draft_vocab_size, bias=False)

    def adjust_logits(self, logits, features, previous_tokens):
        return logits + self.to_bias(self.previous(previous_tokens))


class Confidence:
    """An extra loss with parameters of its own."""

    def __init__(self, shape, settings):
        super().__init__(shape, settings)
        self.confidence = nn.Linear(shape.hidden_size, 1)

    def extra_loss(self, guesses):
        draft_probs = guesses.logits.detach().float().softmax(-1)
        acceptance = draft_probs.minimum(guesses.teacher_log_probs.exp()).sum(-1)
        predicted = self.confidence(guesses.features)[:, 0].float()
        return binary_cross_entropy_with_logits(predicted, acceptance, reduction="none")


class Selector:
    """A head that re-ranks the top candidates, and learns from its extra loss alone."""

    distils_adjusted_logits = False

    def __init__(self, shape, settings):
        super().__init__(shape, settings)
        self.previous = nn.Embedding(shape.vocab_size, 8)
        self.candidate = nn.Embedding(shape.draft_vocab_size, 8)
        self.project = nn.Linear(shape.hidden_size, 8)

    def scores(self, logits, features, previous_tokens, candidates):
        context = self.previous(previous_tokens) * self.project(features)
        return logits.gather(1, candidates) + (self.candidate(candidates) * context[:, None]).sum(2)

    def adjust_logits(self, logits, features, previous_tokens):
        candidates = logits.topk(4).indices
        scores = self.scores(logits, features, previous_tokens, candidates)
        return torch.full_like(logits, -torch.inf).scatter(1, candidates, scores.to(logits.dtype))

    def extra_loss(self, guesses):
        label = guesses.teacher_log_probs.argmax(-1, keepdim=True)
        candidates = torch.cat([label, guesses.head_logits.topk(3).indices], dim=1)
        scores = self.scores(
            guesses.head_logits, guesses.features, guesses.previous_tokens, candidates
        )
        return cross_entropy(scores, torch.zeros_like(label[:, 0]), reduction="none")


class FromAnchor(DFlashArchitecture):
    sample_from_anchor: bool = True


def dflash_with(*heads, architecture_class=DFlashArchitecture, **options):
    class Settings(DFlash):
        shape = architecture_class

        def build(self, architecture):
            return type("Headed", (*heads, DFlashDraft), {})(self.shape(**architecture), self)

    return Settings(block_size=4, anchor_share=1, **options)


class BiasedEagle3(Eagle3):
    def build(self, architecture):
        return type("Headed", (Bias, Eagle3Draft), {})(Eagle3Architecture(**architecture), self)


class BiasedPEagle(PEagle):
    def build(self, architecture):
        return type("Headed", (Bias, PEagleDraft), {})(PEagleArchitecture(**architecture), self)


ALGORITHMS = {
    "bias": dflash_with(Bias),
    "extra_loss": dflash_with(Confidence),
    "both_from_anchor": dflash_with(Bias, Confidence, architecture_class=FromAnchor),
    "both_dpace": dflash_with(Bias, Confidence, slot_weights="dpace"),
    "selector": dflash_with(Selector),
    "eagle3": BiasedEagle3(),
    "peagle": BiasedPEagle(),
}
each_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS.values(), ids=ALGORITHMS)


def plain_pass(model, packed, depth=None):
    """The loss by plain autograd over all the logits at once, with the guesses and the logits."""
    draft, guesses = model.draft, model.draft(packed, depth)
    previous = packed.tokens[guesses.token - 1]
    head_logits = draft.lm_head(guesses.features)
    logits = draft.adjust_logits(head_logits, guesses.features, previous)
    with torch.autocast("cpu", enabled=False):
        teacher = model._teacher(packed, guesses.token)
    log_probs = (logits if draft.distils_adjusted_logits else head_logits).float().log_softmax(-1)
    losses, weights = model.row_loss(log_probs, teacher), guesses.weight
    tokens = packed.tokens[guesses.token]
    scored = ScoredGuesses(guesses.features, tokens, previous, head_logits, logits, teacher)
    if (extra := draft.extra_loss(scored)) is not None:
        losses = losses + extra
    if guesses.reweigh:
        confidences = log_probs.detach().gather(1, teacher.argmax(-1, keepdim=True)).exp()
        weights = weights * guesses.reweigh(confidences[:, 0])
    return (losses * weights).sum(), guesses, logits


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunked, "_CPU_LOGITS", 1)
    monkeypatch.setattr(chunked, "_MIN_ROWS", 7)


@each_algorithm
@pytest.mark.parametrize(("loss", "bf16"), [("kl", False), ("lk_hybrid", False), ("kl", True)])
def test_loss_and_gradients_equal_plain_autograd(tiny, small_chunks, algorithm, loss, bf16):
    model, packed = distillation(tiny, algorithm, loss), pack(DOCUMENTS, WIDTH)
    with torch.autocast("cpu", enabled=bf16):
        chunked_loss = model(packed).loss
    with torch.autocast("cpu", enabled=bf16):
        plain_loss, _, _ = plain_pass(model, packed)
    tolerance = 3e-2 if bf16 else 1e-4
    torch.testing.assert_close(chunked_loss, plain_loss, rtol=tolerance, atol=0)

    names, parameters = zip(*model.draft.named_parameters(), strict=True)
    assert all(parameter.grad is None for parameter in parameters)
    # Halved, as gradient accumulation would.
    gradients = torch.autograd.grad(chunked_loss / 2, parameters)
    references = torch.autograd.grad(plain_loss / 2, parameters)
    for name, gradient, reference in zip(names, gradients, references, strict=True):
        assert (gradient - reference).norm() < tolerance * reference.norm(), name


@each_algorithm
@torch.no_grad()
def test_a_hit_is_judged_by_the_adjusted_logits(tiny, small_chunks, algorithm):
    model, packed = distillation(tiny, algorithm), pack(DOCUMENTS, WIDTH)
    plain_loss, guesses, logits = plain_pass(model, packed, 3)
    # Random tokens are never hit, so the vocabulary is made to name the true token of each guess.
    best_ids, true_tokens = logits.argmax(-1), packed.tokens[guesses.token]
    model.draft.d2t[best_ids] = true_tokens - best_ids
    outcome = model(packed, 3)
    assert outcome.hit.any() and outcome.hit.equal(model.draft.vocabulary[best_ids] == true_tokens)
    torch.testing.assert_close(outcome.loss, plain_loss)


@each_algorithm
@torch.no_grad()
def test_each_branch_of_a_tree_gets_the_logits_that_training_gives_it(tiny, algorithm):
    model = distillation(tiny, algorithm)
    index, tokens, mask, states = document("...xxxxx")
    anchor, branches = 4, [[10, 11], [20, 21]]
    proposer = model.draft.proposer(CacheLimits(slots=1, capacity=32, depth=3))
    proposer.read([tokens[: anchor + 1].tolist()], [states[:anchor]])
    tree = Tree()
    paths = [[ROOT, *tree.path(tree.extend(ROOT, branch))] for branch in branches]
    by_depth = [
        proposer.logits([tree], [(0, node) for node in nodes]) for nodes in zip(*paths, strict=True)
    ]
    for branch, decoded in zip(branches, torch.stack(by_depth, dim=1), strict=True):
        tokens[anchor + 1 : anchor + 3] = torch.tensor(branch)
        _, guesses, logits = plain_pass(model, pack([(index, tokens, mask, states)], WIDTH), 3)
        from_anchor = guesses.token - 1 - guesses.depth == anchor
        torch.testing.assert_close(decoded, logits[from_anchor], atol=1e-3, rtol=1e-3)


@torch.no_grad()
def test_a_node_past_the_block_has_no_guess(tiny):
    _, tokens, _, states = document("...xx")
    draft = distillation(tiny, ALGORITHMS["selector"]).draft
    proposer, tree = draft.proposer(CacheLimits(slots=1, capacity=32, depth=2)), Tree()
    proposer.read([tokens.tolist()], [states])
    tree.extend(ROOT, [5, 6, 7])
    logits = proposer.logits([tree], [(0, 0), (0, 1), (0, 2)])
    assert logits.isfinite().sum(1).tolist() == [4, 0, 0] and not logits.isnan().any()


def test_no_logits_are_kept_for_the_backward_pass(tiny, small_chunks):
    model = distillation(tiny, ALGORITHMS["both_dpace"])
    rows_seen = []
    model.draft.to_bias.register_forward_hook(lambda _, __, bias: rows_seen.append(len(bias)))
    loss = model(pack(DOCUMENTS, WIDTH)).loss
    assert max(rows_seen) == 7
    assert all(saved.shape[-1] != 100 for saved in loss.grad_fn.saved_tensors)


def test_a_draft_without_hooks_does_not_pay_for_them(tiny, monkeypatch):
    monkeypatch.setattr(chunked.DraftHooks, "__init__", None)
    distillation(tiny, DFlash())(pack(DOCUMENTS, WIDTH)).loss.backward()


@pytest.mark.parametrize("name", ["both_dpace", "selector"])
def test_the_hooks_read_nothing_back_from_the_device(tiny, monkeypatch, name):
    """Tensors on the meta device have no values, so any read fails."""
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *device: False)
    monkeypatch.setattr(torch, "autocast", lambda *device, **options: nullcontext())
    model = distillation(tiny, ALGORITHMS[name]).to("meta")
    model(pack(DOCUMENTS, WIDTH).to(torch.device("meta"))).loss.backward()
    make_optimizer(model.draft, Training(), 1e-3).step()


def test_an_extra_loss_that_is_already_reduced_is_refused(tiny):
    class Mean:
        def extra_loss(self, guesses):
            return guesses.features.mean()

    with pytest.raises(ValueError, match="one loss for each guess"):
        distillation(tiny, dflash_with(Mean))(pack(DOCUMENTS, WIDTH))


def test_parameter_groups_choose_the_optimizer_rate_and_decay(tiny):
    def step(groups):
        model = distillation(tiny, ALGORITHMS["bias"])
        draft = model.draft
        draft.parameter_groups = lambda: groups(draft)
        before = {name: weight.detach().clone() for name, weight in draft.named_parameters()}
        optimizer = make_optimizer(draft, Training(weight_decay=0), lr=1.0)

        def closure():  # as Lightning's, in which the schedule sets the rate
            model(pack(DOCUMENTS, WIDTH)).loss.backward()
            set_learning_rate(optimizer, 0.01)

        optimizer.step(closure)
        changes = {name: weight - before[name] for name, weight in draft.named_parameters()}
        return changes, before, set(optimizer.state[draft.to_bias.weight])

    plain, before, plain_state = step(lambda draft: [])
    changes, _, state = step(
        lambda draft: [
            ParameterGroup([draft.fc.weight, draft.norm.weight], lr_scale=3),
            ParameterGroup(draft.previous.parameters(), weight_decay=0.5),
            ParameterGroup(draft.to_bias.parameters(), optimizer="adamw"),
        ]
    )
    assert plain_state == {"momentum"} and "exp_avg" in state
    expected = plain | {
        "fc.weight": 3 * plain["fc.weight"],
        "norm.weight": 3 * plain["norm.weight"],
        "previous.weight": plain["previous.weight"] - 0.005 * before["previous.weight"],
        "to_bias.weight": changes["to_bias.weight"],
    }
    torch.testing.assert_close(changes, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [([{}, {}], "two of"), ([{"optimizer": "muon"}], "cannot"), ([{"optimizer": "sgd"}], "cannot")],
)
def test_a_wrong_parameter_group_is_named(tiny, options, message):
    draft = distillation(tiny, DFlash()).draft
    draft.parameter_groups = lambda: [ParameterGroup([draft.norm.weight], **o) for o in options]
    with pytest.raises(ValueError, match=f"^norm.weight.*{message}"):
        make_optimizer(draft, Training(), 1e-3)
