"""Packs, and what they do with hidden states that are not finite."""

import pytest
import torch

from specflow.base.files import read_json
from specflow.flow.manifest import write_manifest
from specflow.states import files
from specflow.states.corpus import Corpus
from specflow.states.packing import pack_tokens


def document(index, length, supervised=True):
    return index, torch.arange(length), torch.full([length], supervised)


def test_a_pack_with_nothing_to_learn_from_is_a_filler():
    filler = pack_tokens([document(0, 2), document(1, 5, supervised=False)])
    assert (filler.indices, filler.lengths) == ([], [3])
    assert not filler.with_states(torch.ones(3, 2, 4)).usable.any()


def test_a_nan_spoils_only_its_own_document_and_not_at_its_last_token():
    states = torch.ones(7, 2, 4)
    states[1, 0, 0] = states[6, 0, 0] = torch.nan
    pack = pack_tokens([document(0, 3), document(1, 4)]).with_states(states)
    assert pack.usable_documents().tolist() == [False, True]
    assert pack.aux[:, 0].tolist() == pack.last[:, 0].tolist() == [0, 0, 0, 1, 1, 1, 0]


@pytest.mark.parametrize(("spoilt", "outcome"), [(2, None), (40, "NaN or infinite")])
def test_samples_with_nan_states_are_skipped_and_many_stop_the_run(run, spoilt, outcome):
    folder = run("until=generate").path("generate")
    path, corpus = folder / "states" / "train-000000-0000.safetensors", Corpus(folder, "train")
    tensors, about = (
        {"states": files.load_stored(path)["states"].clone()},
        files.read_metadata(path),
    )
    tensors["states"][corpus.starts[:spoilt] + 5, 1, 3] = torch.nan
    files.save_tensors(path, tensors, about)
    manifest = read_json(folder / "manifest.json")  # without these, the change goes unnoticed
    del manifest["checksum"], manifest["checksums"]
    write_manifest(folder, manifest)
    result = run("until=train")
    if outcome:
        result.refused(outcome, "target.dtype")
    else:
        assert result.ok().metrics("train")["skipped_samples"] == 3 * spoilt
        assert result.metrics("train")["acceptance_length"] > 2
