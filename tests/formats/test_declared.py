"""An import understands every key and file, or refuses it by name. No test here loads weights."""

import json

import pytest

from specflow import UserError
from specflow.base.hub import Repository
from specflow.drafts.builtin import identify_draft
from specflow.formats import read_header
from specflow.formats.declared import TRANSFORMERS_KEYS
from tests.support import ROOT, copy_with

RELEASED = ROOT / "tests/compat/081a037/drafts"
KEY = "eagle_aux_hidden_state_layer_ids"
SIZES = {"hidden_size": 64, "vocab_size": 320, "intermediate_size": 16, "num_attention_heads": 2}
SIZES |= {"rms_norm_eps": 1e-6, "max_position_embeddings": 64, "num_hidden_layers": 1}
BLOCK = {"target_layer_ids": [0, 4], "mask_token_id": 7, "block_size": 4}
SELECTOR = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 4}
CONFIGS = {
    folder.name: json.loads((folder / "config.json").read_text())
    for folder in sorted(RELEASED.iterdir())
    if folder.name != "mtp-stitched"
} | {
    "eagle": SIZES | {"architectures": ["LlamaForCausalLMEagle3"]},
    "zlab": SIZES | {"architectures": ["DFlashDraftModel"], "dflash_config": BLOCK},
    "dflash2": SIZES | {"architectures": ["DFlash2DraftModel"], "dflash_config": BLOCK | SELECTOR},
    "deepspec": SIZES | BLOCK | {"architectures": ["Qwen3DSparkModel"], "markov_rank": 8},
}


def changed(config, dotted_key, value):
    key, _, rest = dotted_key.partition(".")
    return config | {key: changed(config.get(key) or {}, rest, value) if rest else value}


def sections(config, prefix=""):
    yield prefix
    for key, value in config.items():
        # `about` is a record, and the native RoPE parameters are Transformers' to read.
        if isinstance(value, dict) and prefix + key not in (
            "about",
            "architecture.rope_parameters",
        ):
            yield from sections(value, f"{prefix}{key}.")


@pytest.fixture
def header(tiny, tmp_path):
    def read(config, target=tiny, **settings):
        (tmp_path / "config.json").write_text(json.dumps(config))
        method, _ = identify_draft(str(tmp_path), "draft.path")
        return method.model_copy(update=settings).header(target)

    return read


@pytest.mark.parametrize("layout", CONFIGS)
def test_an_unknown_key_is_refused_in_every_section(header, layout):
    assert header(CONFIGS[layout]).architecture["hidden_size"] == 64
    for section in sections(CONFIGS[layout]):
        with pytest.raises(UserError, match=r"newest_trick, which specflow does not implement"):
            header(changed(CONFIGS[layout], f"{section}newest_trick", 0.5))


@pytest.mark.parametrize(
    ("layout", "key", "value"),
    [
        ("eagle", "logit_scale", 0.5),
        ("eagle", "is_neox_style", False),
        ("eagle", "quantization_config", {"quant_method": "fp8"}),
        ("eagle", "architectures", ["Eagle3DeepseekV2ForCausalLM"]),
        ("eagle", "eagle_config.use_last_layernorm", False),
        ("eagle", "rope_scaling.rope_type", "longrope"),
        ("eagle", "layer_types", ["linear_attention"]),
        ("eagle3-sglang", "rope_parameters.rope_theta", 7.0),  # it has another at the top
        ("eagle3-speculators", "transformer_layer_config.attention_bias", True),
        ("eagle3-speculators", "block_size", 4),
        ("dflash-speculators", "selector_top_k", 0),
        ("zlab", "architectures", ["DFlashLagunaForCausalLM"]),
        ("zlab", "mask_token_id", 8),  # it has another in `dflash_config`
        ("zlab", KEY, [0, 4]),
        ("zlab", "attention_value_scale", 0.5),  # where vLLM would not read it
        ("zlab", "dflash_config.attention_value_scale", "half"),
        ("zlab", "dflash_config.attention_sink_bias", True),
        ("zlab", "dflash_config.input_embedding_scale", 8),  # vLLM has it for DFlash2 alone
        ("zlab", "dflash_config.use_swa", True),
        ("dflash2", "final_logit_softcapping", 20),
        ("dflash2", "dflash_config.output_multiplier", 0),
        ("deepspec", "dspark_draft_topk", 4),
    ],
)
def test_a_value_that_is_not_run_is_refused_by_name(header, layout, key, value):
    with pytest.raises(UserError, match=key.rpartition(".")[2]):
        header(changed(CONFIGS[layout], key, value))


@pytest.mark.parametrize("layout", ["eagle", "zlab", "deepspec"])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_all_that_transformers_writes_is_harmless(header, layout, family):
    from transformers import AutoConfig

    complete = AutoConfig.for_model(family, head_dim=32, num_key_value_heads=2, **SIZES).to_dict()
    config = dict.fromkeys(TRANSFORMERS_KEYS) | complete | CONFIGS[layout]
    assert header(config).architecture == header(CONFIGS[layout]).architecture


@pytest.mark.parametrize("name", ["eagle3", "peagle", "dflash", "dflash2", "dspark"])
def test_all_that_speculators_writes_is_declared(header, tmp_path, name):
    from speculators import SpeculatorModelConfig
    from transformers import Qwen3Config

    values = {"speculators_model_type": name, "draft_vocab_size": 320}
    values["speculators_config"] = CONFIGS["eagle3-speculators"]["speculators_config"]
    values["transformer_layer_config"] = Qwen3Config(num_key_value_heads=2, **SIZES).to_dict()
    if name != "eagle3":
        values["mask_token_id"] = 7
    SpeculatorModelConfig.from_dict(values).save_pretrained(tmp_path)
    assert header(json.loads((tmp_path / "config.json").read_text())).algorithm == name


def test_published_configs_are_read(shared_data, tmp_path):
    algorithms = []
    for file in sorted((shared_data / "configs").glob("[es]*.json")):  # EAGLE's and SpecForge's
        (tmp_path / "config.json").write_bytes(file.read_bytes())
        algorithms.append(read_header(Repository(str(tmp_path))).algorithm)
    assert algorithms == ["eagle3", "eagle3", "eagle3", "dflash"]


@pytest.mark.parametrize("layout", ["eagle", "deepspec", "eagle3-speculators", "eagle3-specflow"])
def test_a_file_that_an_engine_might_read_is_refused(header, tmp_path, layout):
    for name in ("model.safetensors", "README.md", "LICENSE", "dflash.py", "trained_prompts.bin"):
        (tmp_path / name).touch()
    (tmp_path / "checkpoint-2").mkdir()
    assert header(CONFIGS[layout]).architecture["hidden_size"] == 64
    for name in ("mask_embedding.pt", "hf_quant_config.json", "extra.safetensors", "head.bin"):
        (tmp_path / name).touch()
        with pytest.raises(UserError, match=f"has {name}, which"):
            header(CONFIGS[layout])
        (tmp_path / name).unlink()


def test_qwens_windows_are_read_without_layer_types(header):
    keys = {"model_type": "qwen3", "use_sliding_window": True, "sliding_window": 8}
    config = CONFIGS["zlab"] | keys | {"num_hidden_layers": 2, "max_window_layers": 1}
    assert header(config).architecture["windows"] == [None, 8]


@pytest.mark.parametrize("name", ["Qwen3Eagle3Model", "Eagle3Qwen3ForCausalLM"])
def test_deepspecs_eagle3_has_qwen3s_layers_and_names_outputs(header, name):
    keys = {"architectures": [name], "target_layer_ids": [0, 1, 3, 5, 6], "ttt_length": 7}
    architecture = header(SIZES | keys | {"step_loss_decay": 0.8}).architecture
    assert (architecture["model_type"], architecture["layer_ids"]) == ("qwen3", [1, 2, 4, 6, 7])


@pytest.fixture
def family(tiny, tmp_path):
    """The tiny target of 8 layers, under another family's name."""

    def rename(model_type):
        folder = copy_with(tiny.path, tmp_path / model_type, {"model_type": model_type})
        return tiny.model_copy(update={"path": str(folder)})

    return rename


@pytest.mark.parametrize(
    ("model_type", "nested", "top", "expected"),
    [
        ("llama", [1, 3, 4], None, [2, 4, 5]),
        ("llama", [2, 4, 5], [2, 4, 5], [2, 4, 5]),
        ("llama", [2, 4, 5], [3, 5, 6], [3, 5, 6]),
        ("gpt_oss", [3, 6, 8], None, [3, 6, 8]),
        ("gpt_oss", [3, 6, 8], [3, 6, 8], [3, 6, 8]),
        ("deepseek_v3", [1, 3, 4], None, [2, 4, 5]),
        ("deepseek_v3", [2, 4, 5], None, [2, 4, 5]),
        ("kimi_k2", [3, 4, 7], None, [3, 4, 7]),
    ],
)
def test_nested_layer_ids_are_read_for_the_family(
    header, family, model_type, nested, top, expected
):
    config = CONFIGS["eagle"] | {"eagle_config": {KEY: nested}, KEY: top}
    assert header(config, family(model_type)).architecture["layer_ids"] == expected


@pytest.mark.parametrize(("nested", "top"), [([2, 4, 5], None), ([1, 3, 6], [1, 3, 6])])
def test_the_user_settles_ambiguous_layer_ids(header, nested, top):
    config = CONFIGS["eagle"] | {"eagle_config": {KEY: nested}, KEY: top}
    with pytest.raises(UserError, match=r"ambiguous.* draft.layer_ids=\S+ or draft.layer_ids="):
        header(config)
    for meant in (nested, [layer + 1 for layer in nested]):
        assert header(config, layer_ids=meant).architecture["layer_ids"] == meant


def test_an_earlier_sglang_export_names_outputs_for_every_family(header, family, tmp_path):
    (tmp_path / "specflow.json").write_bytes(
        (RELEASED / "eagle3-sglang/specflow.json").read_bytes()
    )
    architecture = header(CONFIGS["eagle3-sglang"], family("deepseek_v3")).architecture
    assert architecture["layer_ids"] == [1, 5, 7]


def test_a_model_type_that_is_no_text_is_refused(header):
    with pytest.raises(UserError, match=r"config\.json is malformed"):
        header(CONFIGS["eagle"] | {"model_type": ["llama"]})
