"""Weights that are not finite, or not as they were published, are refused."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import specflow
from specflow.base.errors import UserError
from specflow.base.hub import Repository
from specflow.drafts.model.config import Model
from specflow.target.checks import check_machine
from specflow.target.integrity import check_files, check_tensors
from tests.support import copy_with

FLOATS = ["float64", "float32", "bfloat16", "float16", "float8_e5m2", "float8_e4m3fn"]


def with_nan(source, destination, name):
    tensor = load_file(f"{source}/model.safetensors")[name]
    tensor.view(-1)[-1] = torch.nan
    return copy_with(source, destination, tensors={name: tensor})


@pytest.mark.parametrize("dtype", [getattr(torch, name) for name in FLOATS], ids=FLOATS)
def test_files_and_tensors_are_judged_alike(dtype, tmp_path):
    largest = torch.finfo(dtype).max
    infinities = [] if dtype == torch.float8_e4m3fn else [torch.inf, -torch.inf]  # it has none
    for value in (0.0, largest, -largest, torch.nan, *infinities):
        weight = torch.tensor([1.0, value], dtype=torch.float64).to(dtype)
        tensors = {"packed": torch.tensor([-1]), "empty": torch.ones(0), "weight": weight}
        save_file(tensors, tmp_path / "model.safetensors")
        if abs(value) <= largest:
            check_files(Repository(str(tmp_path)))
            check_tensors("draft", tensors)
            continue
        with pytest.raises(UserError, match="weight is not finite"):
            check_files(Repository(str(tmp_path)))
        with pytest.raises(UserError, match="weight is not finite"):
            check_tensors("draft", tensors)


def test_a_draft_with_a_nan_is_not_converted_compared_or_loaded(debug_run, run, tmp_path):
    sound = debug_run.path("convert") / "speculators"
    broken = with_nan(sound, tmp_path / "nan", "fc.weight")
    live = tmp_path / "live"
    run("pipeline=convert", f"draft.path={broken}", f"publish.path={live}").refused("not finite")
    assert not live.exists()
    gate = run("pipeline=gate", f"draft.path={sound}", f"gate.baseline={broken}")
    assert gate.refused("fc.weight is not finite").ran == []
    trained = with_nan(debug_run.path("train") / "draft", tmp_path / "trained", "lm_head.weight")
    with pytest.raises(UserError, match=r"lm_head\.weight is not finite"):
        specflow.load(draft=trained)


def test_an_llm_that_only_an_engine_loads_is_checked(tiny, tmp_path):
    broken = str(with_nan(tiny.path, tmp_path / "nan", "model.layers.3.mlp.up_proj.weight"))
    with pytest.raises(UserError, match=r"up_proj\.weight is not finite"):
        Model(path=broken).check(tiny)
    with pytest.raises(UserError, match=r"up_proj\.weight is not finite"):
        check_machine(tiny.model_copy(update={"path": broken}))


def test_published_weights_must_match_their_hashes(debug_run, run, tiny, tmp_path):
    live, source = tmp_path / "live", debug_run.path("convert") / "speculators"
    run("pipeline=convert", f"draft.path={source}", f"publish.path={live}").ok()
    abouts = [json.loads((each / "specflow.json").read_text())["about"] for each in (source, live)]
    assert abouts[0]["token_ids"] == abouts[1]["token_ids"]
    draft = shutil.copytree(live, tmp_path / "copy")
    (draft / "README.md").write_text("Mine.")
    (draft / "trained_prompts.bin").unlink()
    (draft / "config.json").write_text(json.dumps(json.loads((live / "config.json").read_text())))
    run("pipeline=convert", f"draft.path={draft}").ok()

    weights = draft / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4000] + bytes(4000))
    with pytest.raises(UserError, match="differs from its hash"):  # as for a cached stage's key
        Repository(str(draft)).identity()
    run("pipeline=convert", f"draft.path={draft}").refused("is damaged", "published.json")
    with pytest.raises(UserError, match="differs from its hash"):
        specflow.load(tiny.path, draft)


def test_a_mask_embedding_counts_as_weights(tmp_path):
    repository, file = Repository(str(tmp_path)), tmp_path / "mask_embedding.pt"
    without = repository.identity()
    (tmp_path / "optimizer.pt").write_bytes(b"1")
    assert repository.identity() == without
    file.write_bytes(b"1")
    assert repository.identity() != without
    (tmp_path / "published.json").write_text(json.dumps({"sha256": {file.name: "0" * 64}}))
    file.unlink()
    with pytest.raises(UserError, match=r"mask_embedding\.pt is missing"):
        repository.file(file.name)


def test_a_published_target_is_checked_only_where_it_is_read(tmp_path):
    (tmp_path / "target").mkdir()
    (tmp_path / "target" / "model.safetensors").write_bytes(b"1")
    listed = {"sha256": {"target/model.safetensors": "0" * 64}}
    (tmp_path / "published.json").write_text(json.dumps(listed))
    assert Repository(str(tmp_path)).identity()
    with pytest.raises(UserError, match="differs from its hash"):
        Repository(str(tmp_path / "target")).identity()
