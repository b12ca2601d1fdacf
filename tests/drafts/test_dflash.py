import math
from dataclasses import replace

import pytest
import torch

from specflow.base.errors import UserError
from specflow.drafts.dflash.config import DFlash
from specflow.target.head import load_head
from tests.drafts.support import (
    DOCUMENTS,
    WIDTH,
    assert_same_gradients,
    distillation,
    document,
    exported,
    pack,
    places_read,
    their_batch,
    their_model,
    zlab_config,
)
from tests.support import copy_with


def dflash(**options):
    return DFlash(**{"block_size": 4, "anchor_share": 1} | options)


def test_each_slots_label_and_context(tiny):
    #                          01234567          890
    packed = pack([document("..xxx.xx"), document("xxx")], WIDTH)
    draft = distillation(tiny, dflash()).draft
    # Anchors are 2, 3, 6 and 9. A slot counts if its own token is supervised, in their document.
    assert dict(places_read(draft, packed)) == {
        (3, 0): [0, 1],
        (4, 1): [0, 1],
        (4, 0): [0, 1, 2],
        (6, 2): [0, 1, 2],
        (7, 0): [0, 1, 2, 3, 4, 5],
        (10, 0): [8],
    }
    assert draft(packed).weight.tolist() == pytest.approx(
        [math.exp(-depth / 4) for depth in (0, 1, 0, 2, 0, 0)]
    )


def test_a_window_counts_from_each_slot(tiny):
    draft = distillation(tiny, dflash(num_layers=1, sliding_window=4)).draft
    read = dict(places_read(draft, pack([document(".....xxx")], WIDTH)))
    assert read == {(6, 0): [3, 4], (7, 1): [4], (7, 0): [4, 5]}


def test_anchors_are_drawn_by_sample_and_epoch(tiny):
    draft, long = distillation(tiny, dflash(anchor_share=0.25)).draft, document("." + "x" * 400, 7)

    def anchors(documents, seed):
        packed = pack(documents, WIDTH)
        packed.seed = seed
        guesses = draft(packed)
        return [int(t) for t in guesses.token[guesses.depth == 0] - len(packed.mask) if t > -400]

    assert 75 < len(anchors([long], 0)) < 125
    assert anchors([long], 0) == anchors([*DOCUMENTS, long], 0) != anchors([long], 1)


def test_a_pack_without_an_anchor_still_gives_every_weight_a_gradient(tiny):
    ours = distillation(tiny, dflash())
    outcome = ours(pack([document("...x")], WIDTH))
    outcome.loss.backward()
    assert outcome.loss == 0 and all(not weight.grad.any() for weight in ours.parameters())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"slot_weights": "dpace"},
        # A window that reaches the whole document: theirs counts from the anchor.
        {"sliding_window": 32},
        {"sliding_window": 32, "sliding_window_non_causal": True},
    ],
    ids=str,
)
def test_loss_and_gradients_equal_speculators(tiny, monkeypatch, options):
    from speculators.losses import resolve_loss_config
    from speculators.models.dflash import core

    dpace = "slot_weights" in options
    ours = distillation(tiny, dflash(**options), "ce" if dpace else "kl")
    for _ in range(30 * dpace):  # until it is sure enough of some guesses for their weights to vary
        ours(pack(DOCUMENTS, WIDTH)).loss.backward()
        torch.optim.Adam(ours.draft.layers.parameters(), 3e-3).step()
        ours.zero_grad()
    outcome = ours(pack(DOCUMENTS, WIDTH))
    anchors = outcome.token[outcome.depth == 0] - 1
    monkeypatch.setattr(core, "select_anchors", lambda *_: (anchors, anchors > 0))
    both_ways = {"sliding_window_non_causal": options.get("sliding_window_non_causal", False)}
    theirs = their_model(
        core.DFlashDraftModel, ours.draft, tiny, block_size=4, mask_token_id=319, **both_ways
    )
    _, their_loss, _ = theirs(
        **their_batch(),
        loss_config=resolve_loss_config("ce" if dpace else "kl_div", "eager"),
        max_anchors=len(anchors),
        per_position_loss_weight="dpace" if dpace else "fixed-exp-decay",
    )
    assert_same_gradients(ours.draft, outcome.loss / len(outcome.token), theirs, their_loss)


@pytest.mark.parametrize(("window", "both_ways"), [(None, True), (8, False)])
def test_speculators_loads_our_export_and_we_its(tiny, tmp_path, window, both_ways):
    theirs = exported(dflash(sliding_window=window), tiny, tmp_path / "ours")
    assert (theirs.block_size, theirs.sliding_window_non_causal) == (4, both_ways)
    theirs.save_pretrained(tmp_path / "theirs")
    ours, back = (DFlash(path=str(tmp_path / name)).read(tiny) for name in ("ours", "theirs"))
    assert ours[0].architecture == back[0].architecture
    torch.testing.assert_close(ours[1], back[1], atol=0, rtol=0)


def test_a_z_lab_checkpoint_imports_with_equal_logits(tiny, tmp_path):
    from specforge.modeling.draft.dflash import DFlashDraftModel

    dflash_config = {"mask_token_id": 300, "target_layer_ids": [1, 3, 4]}
    config = zlab_config(dflash_config)
    torch.manual_seed(0)
    theirs = DFlashDraftModel(config).eval()
    theirs.save_pretrained(tmp_path / "z")
    algorithm, head = DFlash(path=str(tmp_path / "z")), load_head(tiny)
    header, weights = algorithm.read(tiny)
    assert algorithm.layers(tiny) == [2, 4, 5]
    draft = algorithm.build(header.architecture)
    draft.restore(weights)
    draft.embedding, packed = head.embedding, pack([document(".....xxxx")], WIDTH)
    expected = theirs(
        position_ids=torch.arange(9)[None],
        noise_embedding=head.embedding[[int(packed.tokens[5]), 300, 300, 300]][None],
        target_hidden=packed.aux[None, :5],
        is_causal=False,
    )
    logits = draft.lm_head(draft(packed, 3).features[:3])
    torch.testing.assert_close(logits, expected[0, 1:] @ head.head.T, atol=1e-3, rtol=1e-3)

    for key in ("sample_from_anchor", "use_swa"):
        other = copy_with(
            tmp_path / "z", tmp_path / key, {"dflash_config": dflash_config | {key: True}}
        )
        with pytest.raises(UserError, match=f"(?i){key}=true"):
            DFlash(path=str(other)).check(tiny)


def test_first_weights_have_the_first_guess_attend_to_the_anchor(tiny):
    def share_on_anchor(init_from_target):
        torch.manual_seed(0)
        head, algorithm = load_head(tiny), dflash(init_from_target=init_from_target)
        # A trained embedding has a mean, which the tiny target's random one lacks.
        head = replace(head, embedding=head.embedding + 0.5 * head.embedding.std())
        draft = algorithm.build(algorithm.architecture(head.config, [2, 4, 5], 100))
        draft.initialise(head, torch.arange(100), pack([document("." + "x" * 400)], WIDTH))
        layer, tokens = draft.layers[0], torch.tensor([*range(20, 30), 319])  # the last is a mask
        inputs, positions = layer.input_layernorm(head.embedding[tokens]), torch.arange(11)
        query = layer.self_attn.query(inputs, positions)[-1, 0]
        keys = layer.self_attn.key_value(inputs, positions)[0, :, 0]
        return float((keys @ query / len(query) ** 0.5).softmax(0)[-2].detach())

    assert share_on_anchor(None) < 0.3 < 0.6 < share_on_anchor(True)


def test_the_class_starts_from_the_target_as_the_config_does():
    assert DFlash().init_from_target is True
