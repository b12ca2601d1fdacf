"""DSpark and DFlash2, against speculators and SpecForge."""

import json

import pytest
import torch

from specflow.base.errors import UserError
from specflow.drafts.dflash2.config import DFlash2
from specflow.drafts.dspark.config import DSpark
from specflow.drafts.dspark.initialisation import bigram_factors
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

SMALL = {"block_size": 4, "anchor_share": 1, "init_from_target": False}
DSPARK = DSpark(**SMALL, markov_rank=8)
DFLASH2 = DFlash2(**SMALL, selector_rank=8, selector_top_k=6, conv_kernel_size=3)


def test_dsparks_anchor_guesses_too(tiny):
    draft = distillation(tiny, DSPARK).draft
    # Anchors are 2 and 3. A guess is (its token, how many guesses come before it).
    assert dict(places_read(draft, pack([document("..xxx")], WIDTH))) == {
        (3, 0): [0, 1],
        (4, 1): [0, 1],
        (4, 0): [0, 1, 2],
    }


@pytest.mark.parametrize("algorithm", [DSPARK, DFLASH2], ids=lambda draft: draft.name)
def test_loss_and_gradients_equal_speculators(tiny, monkeypatch, algorithm):
    from speculators.losses import resolve_loss_config
    from speculators.models.dflash import core
    from speculators.models.dflash2.core import DFlash2DraftModel
    from speculators.models.dspark.core import DSparkDraftModel

    ours = distillation(tiny, algorithm)
    outcome = ours(pack(DOCUMENTS, WIDTH))
    anchors = outcome.token[outcome.depth == 0] - 1
    monkeypatch.setattr(core, "select_anchors", lambda *_: (anchors, anchors > 0))
    is_dspark = algorithm is DSPARK
    sizes = algorithm.model_dump(
        include={"block_size", "markov_rank", "selector_rank", "selector_top_k", "conv_kernel_size"}
    )
    theirs = their_model(
        DSparkDraftModel if is_dspark else DFlash2DraftModel,
        ours.draft,
        tiny,
        mask_token_id=319,
        sample_from_anchor=is_dspark,
        sliding_window_non_causal=True,
        **sizes,
    )
    _, their_loss, _ = theirs(
        **their_batch(shift=is_dspark),  # their DSpark masks by the token before the guessed one
        loss_config=resolve_loss_config("kl_div", "eager"),
        tv_loss_fn=resolve_loss_config("tv", "eager")["tv"][0],
        max_anchors=len(anchors),
    )
    assert_same_gradients(ours.draft, outcome.loss / len(outcome.token), theirs, their_loss)


@pytest.mark.parametrize("algorithm", [DSPARK, DFLASH2], ids=lambda draft: draft.name)
def test_speculators_loads_our_export_and_we_its(tiny, tmp_path, algorithm):
    exported(algorithm, tiny, tmp_path / "ours").save_pretrained(tmp_path / "theirs")
    kind = type(algorithm)
    ours, back = (kind(path=str(tmp_path / name)).read(tiny) for name in ("ours", "theirs"))
    assert ours[0].architecture == back[0].architecture
    torch.testing.assert_close(ours[1], back[1], atol=0, rtol=0)


def test_specforges_and_deepspecs_dspark_import_with_equal_guesses(tiny, tmp_path):
    from specforge.modeling.draft.dspark import DSparkDraftModel

    own = {"mask_token_id": 300, "target_layer_ids": [1, 3, 4], "markov_rank": 8}
    own |= {"confidence_head_alpha": 1.0}
    config = zlab_config(own)
    torch.manual_seed(0)
    theirs = DSparkDraftModel(config).eval()
    theirs.save_pretrained(tmp_path / "specforge")
    top_level = own | {"dflash_config": None, "architectures": ["Qwen3DSparkModel"]}
    copy_with(tmp_path / "specforge", tmp_path / "deepspec", top_level)

    head, packed = load_head(tiny), pack([document(".....xxxxx")], WIDTH)
    hidden = theirs(
        position_ids=torch.arange(9)[None],
        noise_embedding=head.embedding[[int(packed.tokens[5]), 300, 300, 300]][None],
        target_hidden=packed.aux[None, :5],
        is_causal=False,
    )[0]
    markov, previous = theirs.markov_head, packed.tokens[5:9]
    expected = hidden @ head.head.T + markov.project_bias(markov.get_prev_embeddings(previous))
    for layout in ("specforge", "deepspec"):
        algorithm = DSpark(path=str(tmp_path / layout))
        header, weights = algorithm.read(tiny)
        assert header.architecture["layer_ids"] == [2, 4, 5]
        draft = algorithm.build(header.architecture)
        draft.restore(weights)
        draft.share_embedding(head.embedding)
        features = draft(packed, 4).features[:4]
        logits = draft.adjust_logits(draft.lm_head(features), features, previous)
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)


def test_a_markov_head_that_vllm_lacks_is_refused(tiny, tmp_path):
    exported(DSPARK, tiny, tmp_path / "ours")
    gated = copy_with(tmp_path / "ours", tmp_path / "gated", {"markov_head_type": "gated"})
    with pytest.raises(UserError, match="markov_head_type"):
        DSpark(path=str(gated)).check(tiny)
    # vLLM takes a missing key for false, and speculators for true.
    config = json.loads((tmp_path / "ours/config.json").read_text())
    assert config["sample_from_anchor"] and config["enable_confidence_head"]


def test_a_token_keeps_its_bias_when_the_vocabulary_changes(tiny):
    draft, previous = distillation(tiny, DSPARK).draft, torch.tensor([7])
    features = torch.randn(1, 64)

    def logits_by_token():
        logits = draft.adjust_logits(draft.lm_head(features), features, previous)[0]
        return dict(zip(draft.vocabulary.tolist(), logits.tolist(), strict=True))

    before = logits_by_token()
    draft.change_vocabulary(
        torch.cat([torch.tensor([0, 1]), draft.vocabulary[:-2]]), load_head(tiny)
    )
    after = logits_by_token()
    kept = before.keys() & after.keys()
    assert len(kept) == 98
    assert [after[token] for token in kept] == pytest.approx(
        [before[token] for token in kept], abs=1e-5
    )


def test_dflash2_names_sizes_that_do_not_fit(tiny):
    with pytest.raises(UserError, match="conv_group_size"):
        DFlash2(conv_group_size=7).check(tiny)


def test_the_markov_head_starts_out_knowing_the_targets_bigrams(tiny):
    head, tokens = load_head(tiny), torch.arange(3, 23).repeat(10)
    states = torch.zeros(len(tokens) - 1, *WIDTH)
    states[:, -1] = head.head[tokens[1:]] / head.norm  # a target that always knows the next token
    example = pack([(0, tokens, torch.ones_like(tokens, dtype=torch.bool), states)], WIDTH)
    by_token, to_bias = bigram_factors(head, torch.arange(100), example, rank=32)
    assert (by_token[tokens[:20]] @ to_bias.T).argmax(-1).equal(tokens[1:21])
