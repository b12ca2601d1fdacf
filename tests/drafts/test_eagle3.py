import pytest
import torch
from transformers import LlamaConfig

from specflow.drafts.eagle3.config import Eagle3
from specflow.drafts.vocabulary import choose_vocabulary
from specflow.target.head import TargetHead
from tests.drafts.support import (
    DOCUMENTS,
    LAYERS,
    WIDTH,
    assert_same_gradients,
    distillation,
    document,
    exported,
    pack,
    places_read,
    shifted_batch,
    their_model,
)

FLAGS = [
    {},
    {"norm_before_residual": True},
    {"norm_before_fc": True},
    {"fc_norm": True, "norm_output": True},
    {"num_layers": 3},
]


@pytest.mark.parametrize(
    ("flags", "loss"), [*((flags, "kl") for flags in FLAGS), ({}, "ce")], ids=str
)
def test_loss_and_gradients_equal_speculators(tiny, flags, loss):
    from speculators.losses import resolve_loss_config
    from speculators.models.eagle3 import Eagle3DraftModel

    ours = distillation(tiny, Eagle3(**flags), loss)
    outcome = ours(pack(DOCUMENTS, WIDTH))
    options = {"norm_before_residual": False, "ttt_steps": 3} | flags
    theirs = their_model(Eagle3DraftModel, ours.draft, tiny, **options)
    kind = resolve_loss_config({"kl": "kl_div", "ce": "ce"}[loss], "eager")
    _, their_loss, _ = theirs(**shifted_batch(), ttt_step_loss_decay=0.8, loss_config=kind)
    assert_same_gradients(ours.draft, outcome.loss / outcome.tokens, theirs, their_loss)


@pytest.mark.parametrize("flags", FLAGS, ids=str)
def test_speculators_loads_our_export(tiny, tmp_path, flags):
    theirs = exported(Eagle3(**flags), tiny, tmp_path)
    assert len(theirs.layers) == flags.get("num_layers", 1)
    assert theirs.target_layer_ids == LAYERS
    for flag in ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"):
        assert getattr(theirs.config, flag) == flags.get(flag, False)


def test_supervised_positions_at_both_ends_of_replies_and_at_the_seam(tiny):
    #                          0123456          7890
    packed = pack([document("...xx.x"), document(".xxx")], WIDTH)
    guesses = distillation(tiny, Eagle3()).draft(packed)
    by_step = [guesses.token[guesses.depth == step].tolist() for step in range(3)]
    # Step k guesses token j from row j - 2 - k, which has to be in the same document.
    assert by_step == [[3, 4, 6, 9, 10], [3, 4, 6, 10], [4, 6]]
    assert guesses.weight.unique().tolist() == pytest.approx([0.64, 0.8, 1])


@pytest.mark.parametrize("layers", [1, 2])
def test_a_guess_depends_on_no_later_state_and_no_other_document(tiny, layers):
    packed = pack(DOCUMENTS, WIDTH)
    starts = torch.arange(len(packed.mask)) - packed.positions
    for (token, depth), read in places_read(
        distillation(tiny, Eagle3(num_layers=layers)).draft, packed
    ):
        assert read == list(range(starts[token], token - 1 - depth))


def test_a_window_counts_the_drafts_own_steps(tiny):
    draft = distillation(tiny, Eagle3(sliding_window=3)).draft
    read = dict(places_read(draft, pack([document("........x")], WIDTH)))
    # A later step reads through the first, whose window reaches furthest back.
    assert read == {(8, 0): [4, 5, 6], (8, 1): [3, 4, 5], (8, 2): [2, 3, 4]}


def test_few_tokens_still_give_a_full_vocabulary():
    counts = torch.zeros(1000, dtype=torch.long)
    counts[[900, 2, 500]] = torch.tensor([1, 5, 2])
    assert choose_vocabulary(counts, 6).tolist() == [0, 1, 2, 3, 500, 900]
    assert choose_vocabulary(counts, 2).tolist() == [2, 500]


@pytest.mark.parametrize("kv_heads", [2, 6])
@pytest.mark.parametrize("from_target", [True, False])
def test_before_any_training_a_draft_copies_what_followed_its_token(from_target, kv_heads):
    torch.manual_seed(0)
    sizes = {"hidden_size": 384, "num_attention_heads": 6, "num_key_value_heads": kv_heads}
    config = LlamaConfig(vocab_size=500, intermediate_size=64, rope_theta=1e5, **sizes)
    embedding, head = torch.randn(2, 500, 384)
    documents = []
    for index in range(40):  # 30 tokens, said twice; the earliest layer's state is the embedding
        tokens, states = torch.randperm(500)[:30].repeat(2), torch.randn(59, 4, 384)
        states[:, 0] = embedding[tokens[:-1]]
        documents.append((index, tokens, torch.arange(60) > 30, states))
    method, example = Eagle3(init_from_target=from_target), pack(documents[1:], (4, 384))
    draft = method.build(method.architecture(config, LAYERS, 500))
    draft.initialise(
        TargetHead(config, embedding, torch.ones(384), head), torch.arange(500), example
    )
    draft.embedding, unseen = embedding, pack(documents[:1], (4, 384))
    guesses = draft(unseen, 1)
    right = draft.lm_head(guesses.features).argmax(-1) == unseen.tokens[guesses.token]
    assert right.float().mean() > 0.5 if from_target else right.float().mean() < 0.1


def test_later_steps_train_on_a_share_of_the_rows_and_are_measured_on_all(tiny):
    packed = pack([document("...." + "x" * 1000)], WIDTH)
    draft = distillation(tiny, Eagle3(depth_share=0.5)).draft
    assert draft(packed).depth.bincount().tolist() == pytest.approx([1000, 500, 250], rel=0.15)
    assert draft(packed, 3).depth.bincount().tolist() == [1000] * 3
