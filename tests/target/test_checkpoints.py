"""Quantised checkpoints give their true logits, and faulty ones are refused."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from specflow.base.errors import UserError
from specflow.base.hub import Repository
from specflow.runtime.loading import load_model
from specflow.target.checks import check_machine, check_transformers, transformers_warnings
from specflow.target.config import Target
from tests.support import in_process, questions, write_lines
from tests.target.families import make_target
from tests.target.quantised import LAYOUTS, edit_config, quantise

TOKENS = torch.arange(3, 43)[None]
DEQUANTISED = sorted(LAYOUTS.keys() - {"modelopt"})
UP = "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("plain")
    families = ("qwen3", "qwen3_moe", "gemma3")
    return {name: make_target(name, root / name, tiny.path, Path("absent")) for name in families}


def load(folder, **settings):
    return load_model(Target(path=str(folder), device="cpu", **settings), None)


def changed(source, tmp_path, tensors):
    """A copy of a checkpoint with `tensors` laid over its own. None removes one."""
    folder = shutil.copytree(source, tmp_path / "changed")
    weights = load_file(folder / "model.safetensors") | tensors
    weights = {name: tensor for name, tensor in weights.items() if tensor is not None}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("family", "layout"),
    [("qwen3_moe", layout) for layout in DEQUANTISED] + [("gemma3", "fp8"), ("qwen3", "awq")],
)
def test_a_quantised_target_has_the_logits_that_it_stands_for(folders, tmp_path, family, layout):
    quantised, plain = quantise(folders[family], tmp_path, layout)
    expected = AutoModelForCausalLM.from_pretrained(plain)(TOKENS).logits
    original = AutoModelForCausalLM.from_pretrained(folders[family])(TOKENS).logits
    assert (expected - original).abs().max() > 0.005  # so the weights really were rounded
    # The library gives FP4 weights in bfloat16.
    tolerance = 0.1 if "nvfp4" in layout else 1e-4
    assert (load(quantised)(TOKENS).logits - expected).abs().max() < tolerance


@pytest.mark.parametrize("layout", ["awq", "gptq"])
def test_vllms_own_packing_is_read(folders, tmp_path, layout):
    """The fixtures could share a misreading of the layout with the loader; vLLM's packer cannot."""
    utils = pytest.importorskip("vllm.model_executor.layers.quantization.utils.quant_utils")
    values = torch.randint(16, (64, 96), generator=torch.Generator().manual_seed(0))  # [in, out]
    pack = utils.awq_pack if layout == "awq" else utils.gptq_pack
    eights = -0x77777778 if layout == "awq" else 0x77777777  # GPTQ stores 7 for 8
    tensors = {
        f"{UP}.qweight": pack(values, 4, 64, 96),
        f"{UP}.qzeros": torch.full((2, 12), eights, dtype=torch.int32),
        f"{UP}.scales": torch.full((2, 96), 0.5).half(),
    }
    folder = changed(quantise(folders["qwen3"], tmp_path, layout)[0], tmp_path, tensors)
    assert torch.equal(load(folder).get_submodule(UP).weight, (values.T - 8) * 0.5)


def test_a_modules_scale_may_be_in_another_file(folders, tmp_path):
    quantised, plain = quantise(folders["qwen3"], tmp_path, "fp8-blocks")
    weights = load_file(quantised / "model.safetensors")
    files = {name: f"part-{'scale' in name}.safetensors" for name in weights}
    for file in set(files.values()):
        save_file({name: weights[name] for name in files if files[name] == file}, quantised / file)
    (quantised / "model.safetensors").unlink()
    (quantised / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    expected = load_file(plain / "model.safetensors")[f"{UP}.weight"].bfloat16()
    assert torch.equal(load(quantised, dtype="bfloat16").get_submodule(UP).weight, expected)


@pytest.mark.parametrize(
    ("layout", "tensors", "words"),
    [
        ("fp8-blocks", {f"{UP}.weight_scale_inv": None}, "has no scale"),
        ("fp8-blocks", {f"{UP}.weight_scale_inv": torch.ones(3, 3)}, "does not fit"),
        ("fp8", {f"{UP}.weight_scale": torch.tensor(torch.inf)}, "not finite"),
        ("fp8", {f"{UP}.pre_quant_scale": torch.ones(64)}, "would ignore"),
        ("gptq", {f"{UP}.qzeros": None}, "does not fit"),
    ],
)
def test_a_damaged_quantised_target_is_refused(folders, tmp_path, layout, tensors, words):
    with pytest.raises(UserError, match=words) as raised:
        load(changed(quantise(folders["qwen3"], tmp_path, layout)[0], tmp_path, tensors))
    assert UP in str(raised.value)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "modelopt"),
        (LAYOUTS["awq"][1] | {"version": "GEMV"}, "awq with the gemv layout"),
        (LAYOUTS["gptq"][1] | {"bits": 3}, "gptq with 3 bits"),
        (
            LAYOUTS["compressed-w4a16"][1] | {"transform_config": {"config_groups": {"u": {}}}},
            "compressed-tensors with transforms",
        ),
    ],
)
def test_other_methods_are_refused_by_name(folders, tmp_path, settings, name):
    folder = shutil.copytree(folders["qwen3"], tmp_path / "target")
    edit_config(folder, quantization_config=settings)
    with pytest.raises(UserError, match=rf"quantised \({name}\).*generate.backend=vllm"):
        check_transformers(Target(path=str(folder)), "generate.backend=vllm")


@pytest.mark.parametrize(
    ("layout", "warns"), [("fp8", True), ("compressed-w8a8", True), ("compressed-w4a16", False)]
)
def test_unrounded_activations_are_warned_of(folders, tmp_path, layout, warns):
    target = Target(path=str(quantise(folders["qwen3"], tmp_path, layout)[0]))
    assert ["activations" in caution for caution in transformers_warnings(target)] == [True] * warns


@pytest.mark.parametrize("tensor", [None, torch.ones(3, 64)])
def test_a_missing_or_misshapen_expert_is_refused(folders, tmp_path, tensor):
    name = "model.layers.1.mlp.experts.2.up_proj.weight"
    with pytest.raises(UserError, match="experts"):
        load(changed(folders["qwen3_moe"], tmp_path, {name: tensor}))


def test_modelopt_is_refused_before_any_stage_and_even_without_its_file(folders, tmp_path):
    folder, _ = quantise(folders["qwen3"], tmp_path, "modelopt")
    run = in_process(tmp_path, "+experiment=debug", f"target.path={folder}")
    assert run.refused("quantised (modelopt)", "generate.backend=vllm").ran == []
    (folder / "hf_quant_config.json").unlink()
    with pytest.raises(UserError, match="56 tensors that loading would ignore"):
        load(folder)


@pytest.mark.full
@pytest.mark.pipeline
def test_a_quantised_target_trains_the_draft_of_its_plain_equivalent(folders, tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", questions(12))
    short = [f"data.path={data}", "train.epochs=1", "generate.max_new_tokens=8", "engine=torch"]
    runs = [
        in_process(tmp_path, "+experiment=debug", f"target.path={folder}", *short).ok()
        for folder in quantise(folders["qwen3"], tmp_path, "fp8-blocks")
    ]
    assert runs[0].weights() == runs[1].weights()
    assert runs[0].metrics("evaluate")["identical_outputs"] == 1


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({f"{UP}.bias": torch.ones(96)}, f"would ignore, such as {UP}.bias"),
        ({"model.layers.4.mlp.up_proj.weight": torch.ones(96, 64)}, "would ignore"),
        ({f"{UP}.lora_A.weight": torch.ones(2, 64)}, "would ignore"),
        ({f"{UP}.weight": None}, f"lacks 1 tensors, such as {UP}.weight"),
        ({f"{UP}.weight": torch.ones(95, 64)}, r"has the shape \[95, 64\]"),
        ({f"{UP}.weight": torch.ones(96, 64).fill_diagonal_(torch.nan)}, "not finite"),
        ({"model.norm.weight": torch.full((64,), -torch.inf)}, "model.norm.weight is not finite"),
    ],
)
def test_a_faulty_checkpoint_is_refused(folders, tmp_path, tensors, words):
    with pytest.raises(UserError, match=words):
        load(changed(folders["qwen3"], tmp_path, tensors))


def test_weights_too_large_for_float16_are_refused_only_there(folders, tmp_path):
    folder = changed(folders["qwen3"], tmp_path, {f"{UP}.weight": torch.full((96, 64), 1e5)})
    load(folder)
    with pytest.raises(UserError, match=r"target\.dtype=bfloat16"):
        load(folder, dtype="float16")


def test_tensors_that_the_text_model_does_not_use_are_let_through(folders, tmp_path):
    harmless = [
        "model.visual.blocks.0.attn.qkv.weight",
        "vision_tower.patch_embedding.weight",
        "multi_modal_projector.linear_1.weight",
        "mtp.fc.weight",
        "model.mtp_layers.0.input_proj.weight",
        "model.layers.4.eh_proj.weight",
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.0.self_attn.rotary_emb.cos_cached",
        "model.layers.0.self_attn.k_scale",
        "model.layers.0.self_attn.v_proj.v_scale",
    ]
    folder = changed(folders["qwen3"], tmp_path, {name: torch.ones(2) for name in harmless})
    edit_config(folder, num_nextn_predict_layers=1)
    assert torch.equal(load(folder)(TOKENS).logits, load(folders["qwen3"])(TOKENS).logits)


@pytest.mark.parametrize(
    ("is_quantised", "total_size", "needed"),
    [(True, 40e9, None), (True, None, None), (True, 72e9, "72"), (False, None, r"1\d\d")],
)
def test_a_hub_model_needs_the_disk_of_its_files(
    tmp_path, monkeypatch, is_quantised, total_size, needed
):
    """A model of 70B parameters, on a disk with 50 GB free."""
    config = {"model_type": "llama", "num_hidden_layers": 80, "hidden_size": 8192}
    config |= {"intermediate_size": 28672, "num_key_value_heads": 8, "vocab_size": 128256}
    if is_quantised:
        config["quantization_config"] = {"quant_method": "awq", "bits": 4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    if total_size:
        index = {"metadata": {"total_size": total_size}}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))

    class OnTheHub(Repository):
        def file(self, name):
            return Repository(str(tmp_path)).file(name)

    monkeypatch.setattr(Target, "repository", lambda _: OnTheHub("org/model", "0" * 40))
    monkeypatch.setattr("specflow.base.files.free_bytes", lambda _: 50e9)
    target = Target(path="org/model", device="cpu")
    if needed:
        with pytest.raises(UserError, match=rf"needs about {needed}\S* GB"):
            check_machine(target)
    else:
        check_machine(target)
