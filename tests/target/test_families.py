import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from specflow.base.decode_requests import Request
from specflow.base.errors import UserError
from specflow.decoding.loop import Decoder
from specflow.evaluation.measurement import acceptance_metrics
from specflow.runtime.runner import TargetRunner
from specflow.target.config import Target
from specflow.target.head import load_head
from tests.support import ROOT, in_process, read_lines, sample_of, served_by_vllm, write_lines
from tests.target.families import FAMILIES, make_target

PUBLIC = Path(os.environ.get("SPECFLOW_TEST_DATA", ROOT.parent / "shared" / "data")) / "configs"
SERVED = [family for family in FAMILIES if not family.startswith("gemma")]


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    return {family: make_target(family, root / family, tiny.path, PUBLIC) for family in FAMILIES}


def assert_matches_transformers(folder, **options):
    target = Target(path=str(folder), device="cpu", **options)
    prompts = torch.randint(3, 259, (2, 30), generator=torch.Generator().manual_seed(0)).tolist()
    requests = [Request(prompts[0], 12), Request(prompts[1][:9], 25)]
    replies = Decoder(TargetRunner(target, [1, 3]), 2, keep_states=True).decode(requests)
    model = AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", dtype="float32"
    )
    for request, reply in zip(requests, replies, strict=True):
        with torch.no_grad():
            tokens = torch.tensor([request.prompt + reply.tokens[:-1]])
            expected = model(tokens, output_hidden_states=True)
        assert expected.logits[0, len(request.prompt) - 1 :].argmax(-1).tolist() == reply.tokens
        close = {"atol": 1e-3, "rtol": 1e-3}
        torch.testing.assert_close(reply.states[:, 1], expected.hidden_states[3][0], **close)
        logits = load_head(target).logits(reply.states[:, -1])
        torch.testing.assert_close(logits, expected.logits[0], **close)


@pytest.mark.parametrize("family", FAMILIES)
def test_states_and_logits_equal_transformers(folders, family):
    assert_matches_transformers(folders[family])


def test_device_map_reaches_transformers(folders):
    assert_matches_transformers(folders["llama"], device_map="auto")
    with pytest.raises(UserError, match="device_map"):
        TargetRunner(Target(path=str(folders["llama"]), device_map="nowhere"))


def through(tmp_path, folder, *overrides):
    data = write_lines(tmp_path / "prompts.jsonl", [{"prompt": f"{i**3} q{i}"} for i in range(90)])
    sizes = [f"data.path={data}", "data.max_length=256", "draft.vocab_size=300", "train.epochs=6"]
    return in_process(tmp_path, "+experiment=debug", f"target.path={folder}", *sizes, *overrides)


def assert_served_as_predicted(metrics):
    assert metrics["identical_outputs"] == 1
    assert metrics["acceptance_length"] > 1.15  # an untrained draft gets 1.0
    assert metrics["acceptance_length"] == pytest.approx(
        metrics["predicted_acceptance_length"], abs=0.03
    )


@pytest.mark.parametrize("family", sample_of(FAMILIES, by_default=["gemma3"]))
@pytest.mark.pipeline
def test_each_family_goes_through_the_pipeline(folders, tmp_path, family):
    assert_served_as_predicted(through(tmp_path, folders[family]).ok().metrics("evaluate"))


@pytest.mark.parametrize(
    "family", sample_of([*SERVED, "mistral draft.sliding_window=0"], in_full=["mistral"])
)
def test_vllm_serves_each_family_as_the_built_in_decoder_does(folders, tmp_path, family):
    name, *overrides = family.split()
    folder = folders[name]
    run = through(tmp_path, folder, *overrides).ok()
    replies = served_by_vllm(run, Target(path=str(folder)))
    assert [r.tokens for r in replies] == [
        row["tokens"] for row in read_lines(run.path("evaluate") / "outputs.jsonl")
    ]
    served = acceptance_metrics(replies, 3)["acceptance_length"]
    assert served == pytest.approx(run.metrics("evaluate")["acceptance_length"], abs=0.01)
    assert served == pytest.approx(run.metrics("train")["acceptance_length"], abs=0.03)


def quantised(source, destination, method):
    folder = shutil.copytree(source, destination)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": method}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.pipeline
@pytest.mark.full
def test_gpt_oss_runs_from_its_mxfp4_weights(folders, tmp_path):
    folder = quantised(folders["gpt_oss"], tmp_path / "target", "mxfp4")
    weights, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [
        name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))
    ]:
        experts, inputs, outputs = weights.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        weights[f"{name}_blocks"] = torch.randint(256, (*shape, 16), generator=generator).byte()
        weights[f"{name}_scales"] = torch.full(shape, 122).byte()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    assert_served_as_predicted(through(tmp_path, folder).ok().metrics("evaluate"))


def test_a_target_or_draft_with_a_tensor_missing_is_refused(folders, debug_run, run, tmp_path):
    def without(source, name, **more):
        folder = shutil.copytree(source, tmp_path / name)
        weights = load_file(folder / "model.safetensors") | more
        del weights[name]
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        return folder

    name = "model.layers.1.mlp.up_proj.weight"
    through(tmp_path, without(folders["llama"], name)).refused(name)
    draft = without(debug_run.path("convert") / "speculators", "fc.weight", stray=torch.ones(1))
    run("pipeline=convert", f"draft.path={draft}").refused("fc.weight is missing", "stray is not")
