"""Another tool may have trained a draft's embedding, so an imported draft keeps it."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support import copy_with, served_by_vllm, steps_of

EMBEDDING = "embed_tokens.weight"


def embedding_of(folder):
    return load_file(folder / "model.safetensors")[EMBEDDING]


@pytest.fixture
def imported(debug_run, tmp_path):
    source = debug_run.path("convert") / "speculators"
    noise = 0.7 * torch.randn(320, 64, generator=torch.Generator().manual_seed(0))
    folder = copy_with(
        source, tmp_path / "theirs", tensors={EMBEDDING: embedding_of(source) + noise}
    )
    (folder / "specflow.json").unlink()
    return folder


def test_it_is_kept_through_training_and_conversion(run, imported):
    tuned = run(f"draft.path={imported}", "train.max_steps=1", "until=convert").ok()
    again = run("pipeline=convert", f"draft.path={tuned.path('convert') / 'speculators'}").ok()
    assert embedding_of(again.path("convert") / "speculators").equal(embedding_of(imported))
    assert again.results["warnings"] == []
    refused = run("pipeline=convert", f"draft.path={imported}", "convert.formats=[gguf]")
    refused.refused("gguf format cannot hold")


@pytest.mark.full
def test_it_accepts_what_vllm_accepts_with_the_original(debug_run, run, imported, tiny):
    measured = run("pipeline=evaluate", f"draft.path={imported}", "eval.max_new_tokens=24").ok()
    assert steps_of(measured) != steps_of(debug_run)
    replies = served_by_vllm(debug_run, tiny, imported)
    assert [(reply.tokens, reply.accepted[:-1]) for reply in replies] == steps_of(measured)
