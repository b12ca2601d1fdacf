import itertools

import pytest
import torch

from specflow.drafts.peagle.config import PEagle
from tests.drafts.support import (
    DOCUMENTS,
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


def test_each_depths_label_and_context(tiny):
    #                          012345          6789
    packed = pack([document("...xx."), document(".xxx")], WIDTH)
    draft = distillation(tiny, PEagle(depths=3, depth_share=1)).draft
    assert dict(places_read(draft, packed)) == {
        (3, 0): [0, 1],
        (4, 0): [0, 1, 2],
        (8, 0): [6],
        (9, 0): [6, 7],
        (3, 1): [0],
        (4, 1): [0, 1],
        (9, 1): [6],
        (4, 2): [0],
    }
    # The last of those guesses is made before tokens 2 and 3 are known.
    before = draft(packed).features[-1]
    packed.tokens[2:4] += 1
    assert draft(packed).features[-1].equal(before)


def test_each_depth_keeps_a_share_of_the_last(tiny):
    draft, packed = distillation(tiny, PEagle()).draft, pack([document("." + "x" * 1000)], WIDTH)
    guesses = draft(packed)
    rows = [set((guesses.token[guesses.depth == d] - 2 - d).tolist()) for d in range(8)]
    assert all(deeper <= starts for starts, deeper in itertools.pairwise(rows))
    shares = [1, 0.7, 0.49, 0.34, 0.24, 0.2, 0.2, 0.2]
    assert [len(starts) / 1000 for starts in rows] == pytest.approx(shares, abs=0.04)
    assert len(draft(packed, 3).token) == 999 + 998 + 997


@pytest.mark.parametrize("options", [{}, {"num_layers": 2, "sliding_window": 6}], ids=str)
def test_loss_and_gradients_equal_speculators(tiny, monkeypatch, options):
    from speculators.losses import resolve_loss_config
    from speculators.models.peagle import core

    ours, packed = distillation(tiny, PEagle(depths=4, **options)), pack(DOCUMENTS, WIDTH)
    outcome = ours(packed)
    # Our draw in the place of theirs. Their batch is a token shorter for each document.
    rows = outcome.token - 2 - outcome.depth
    rows -= ((packed.positions == 0).cumsum(0) - 1)[rows]
    chains = zip(rows.tolist(), outcome.depth.tolist(), strict=True)
    drawn = {(0, row) for row in range(64)} | {(d, row) for row, n in chains for d in range(n + 1)}
    depths, anchors = torch.tensor(sorted(drawn)).T
    monkeypatch.setattr(core, "generate_cod_sample_indices", lambda **_: (anchors, depths))
    theirs = their_model(core.PEagleDraftModel, ours.draft, tiny, mask_token_id=319)
    _, their_loss, _ = theirs(**shifted_batch(), loss_config=resolve_loss_config("kl_div", "eager"))
    assert_same_gradients(ours.draft, outcome.loss / len(outcome.token), theirs, their_loss)


def test_speculators_loads_our_export(tiny, tmp_path):
    assert exported(PEagle(mask_token_id=7), tiny, tmp_path).mask_token_id == 7


def test_fine_tuning_starts_from_the_same_function(tiny):
    draft, packed = distillation(tiny, PEagle()).draft, pack(DOCUMENTS, WIDTH)
    again = PEagle().build(draft.architecture)
    again.restore(draft.export(draft.state_dict()), pack(DOCUMENTS[:1], WIDTH))
    again.embedding = draft.embedding
    torch.testing.assert_close(again(packed).features, draft(packed).features, atol=1e-4, rtol=0)
