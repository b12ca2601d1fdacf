"""A LoRA adapter as the target: merged once, into what peft computes with it unmerged."""

import json
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

from specflow.base.errors import UserError
from specflow.runtime.loading import load_model
from specflow.target.config import Target
from specflow.target.head import load_head
from specflow.target.tensors import tensor_names
from specflow.target.tokenizer import TargetTokenizer
from tests.support import in_process, questions, write_lines
from tests.target.families import SIZES, make_target
from tests.target.quantised import edit_config, quantise

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = torch.arange(3, 43)[None]
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}


@pytest.fixture(scope="module")
def bases(tiny, tmp_path_factory):
    """Llama has a head of its own, Qwen3's is tied, and Gemma 3 is inside a wrapper."""
    root = tmp_path_factory.mktemp("bases")
    families = ("llama", "qwen3", "gemma3")
    return {name: make_target(name, root / name, tiny.path, Path("absent")) for name in families}


@pytest.fixture
def adapter(bases, tmp_path):
    make_adapter(bases["llama"], tmp_path / "adapter", **ATTENTION)
    return tmp_path / "adapter"


def make_adapter(base, folder, vocab_size=None, seed=0, **options):
    """Save an adapter that changes the model, and return the logits that it gives unmerged."""
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_pretrained(base)
    original = model(TOKENS).logits
    model.resize_token_embeddings(vocab_size, mean_resizing=False)
    adapted = get_peft_model(model, LoraConfig(r=4, task_type="CAUSAL_LM", **options)).eval()
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    logits = adapted(TOKENS).logits
    assert (logits[..., :320] - original).abs().max() > 0.1
    return logits


def merged(path, store, notes=None, **settings):
    target = Target(path=str(path), device="cpu", **settings).resolve()
    with ExitStack() as claims:
        return target.materialise(store, claims, ([] if notes is None else notes).append)


@pytest.mark.parametrize(
    ("family", "options", "stays_tied"),
    [
        ("llama", {"target_modules": "all-linear", "use_dora": True, "use_rslora": True}, False),
        ("llama", ATTENTION | {"vocab_size": 328, "modules_to_save": ["embed_tokens"]}, False),
        ("qwen3", ATTENTION, True),
        ("qwen3", ATTENTION | {"vocab_size": 328}, True),
        ("qwen3", {"target_modules": ["lm_head"]}, False),
        ("qwen3", {"target_modules": ["embed_tokens"]}, False),
        ("qwen3", ATTENTION | {"modules_to_save": ["lm_head"]}, False),
        ("qwen3", ATTENTION | {"trainable_token_indices": [5, 6]}, True),
        ("gemma3", ATTENTION, True),
    ],
)
def test_the_merged_model_computes_what_peft_does(bases, tmp_path, family, options, stays_tied):
    expected = make_adapter(bases[family], tmp_path / "adapter", **options)
    target = merged(tmp_path / "adapter", tmp_path / "store")
    model = load_model(target, None)
    assert (model(TOKENS).logits - expected).abs().max() < 1e-3
    assert torch.equal(load_head(target).head, model.lm_head.weight)
    # vLLM goes by the config alone.
    assert target.read_file("config.json")["tie_word_embeddings"] is stays_tied


def test_it_is_merged_once_for_each_base_and_adapter(bases, adapter, tmp_path):
    store, notes = tmp_path / "store", []
    first = merged(adapter, store, notes)
    assert merged(bases["llama"], store, notes, adapter=str(adapter)) == first
    assert len(notes) == 1

    base = shutil.copytree(bases["llama"], tmp_path / "base")
    edit_config(base, rms_norm_eps=0.01)
    on_other_base = merged(base, store, adapter=str(adapter))
    make_adapter(bases["llama"], adapter, seed=1, **ATTENTION)
    assert len({first.path, on_other_base.path, merged(adapter, store).path}) == 3


def test_an_adapter_changes_the_keys_of_stages(bases, adapter):
    plain = Target(path=str(bases["llama"])).resolve().identity()
    first = Target(path=str(adapter)).resolve().identity()
    edit_config(adapter, "adapter_config.json", lora_alpha=3)
    assert plain != first != Target(path=str(adapter)).resolve().identity()


@pytest.mark.parametrize("template", ["{{ messages[0].content }}<new>", None])
def test_the_adapters_tokenizer_wins(bases, adapter, tmp_path, template):
    tokenizer = AutoTokenizer.from_pretrained(bases["llama"])
    base_template, tokenizer.chat_template = tokenizer.chat_template, template
    tokenizer.add_special_tokens({"eos_token": "<new>"})
    tokenizer.save_pretrained(adapter)
    result = TargetTokenizer(merged(adapter, tmp_path / "store"))
    assert result.encode("<new>") == [259] and 259 in result.stop_ids
    assert result.tokenizer.chat_template == (template or base_template)


def test_a_wrapper_stays_whole_if_only_its_text_model_was_adapted(tmp_path):
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    heads |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = AutoConfig.for_model("qwen3_5", text_config=SIZES | heads, vision_config=vision)
    base = tmp_path / "base"
    AutoModelForImageTextToText.from_config(config).save_pretrained(base)
    expected = make_adapter(base, tmp_path / "adapter", target_modules=["up_proj"])
    target = merged(tmp_path / "adapter", tmp_path / "store")
    assert target.read_file("config.json")["model_type"] == "qwen3_5"
    assert set(tensor_names(target.repository())) == set(load_file(base / "model.safetensors"))
    assert (load_model(target, None)(TOKENS).logits - expected).abs().max() < 1e-3


def test_the_bases_mtp_head_is_kept(bases, adapter, tmp_path):
    base = shutil.copytree(bases["llama"], tmp_path / "base")
    weights = load_file(base / "model.safetensors") | {"mtp.fc.weight": torch.ones(2)}
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    target = merged(base, tmp_path / "store", adapter=str(adapter))
    assert sorted(tensor_names(target.repository())) == sorted(weights)
    load_model(target, None)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"base_model_name_or_path": "/trainer/base"}, "must be merged.*target.adapter="),
        ({"base_model_name_or_path": None}, "must be merged"),
        ({"peft_type": "PROMPT_TUNING"}, "PROMPT_TUNING"),
        ({"alora_invocation_tokens": [5]}, "aLoRA"),
        ({"target_modules": ["q_proj"]}, "no place for .*v_proj"),
        ({"target_modules": ["q_proj", "v_proj", "k_proj"]}, "lacks .*k_proj"),
        ({"r": 2}, "cannot be put on"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(adapter, tmp_path, changes, words):
    edit_config(adapter, "adapter_config.json", **changes)
    with pytest.raises(UserError, match=words):
        merged(adapter, tmp_path / "store")
    assert not list(tmp_path.glob("store/merged/*/model"))


def test_a_quantised_base_and_a_folder_with_both_are_refused(bases, adapter, tmp_path):
    base, _ = quantise(bases["llama"], tmp_path, "awq")
    with pytest.raises(UserError, match=r"quantised \(awq\)"):
        Target(path=str(base), adapter=str(adapter)).resolve()
    shutil.copytree(bases["llama"], adapter, dirs_exist_ok=True)
    with pytest.raises(UserError, match="both a whole model and"):
        Target(path=str(adapter)).resolve()


@pytest.mark.pipeline
def test_a_dry_run_merges_nothing_and_has_the_keys_of_the_run(adapter, tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", questions(12))
    arguments = (
        "+experiment=debug",
        f"data.path={data}",
        f"target.path={adapter}",
        "until=prepare",
    )
    planned = in_process(tmp_path, *arguments, "dry_run=true").ok()
    assert not (tmp_path / "store").exists()
    run = in_process(tmp_path, *arguments).ok()
    assert run.results["stages"]["prepare"]["key"] == planned.results["stages"]["prepare"]["key"]
    assert len(list(run.store.glob("merged/*/model/model.safetensors"))) == 1


@pytest.mark.full
@pytest.mark.pipeline
def test_every_stage_sees_the_merged_model(adapter, tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", questions(12))
    arguments = ["+experiment=debug", "logger=csv", "engine=torch", f"data.path={data}"]
    arguments += ["train.epochs=1", "generate.max_new_tokens=8", f"store={tmp_path / 'store'}"]
    run = in_process(tmp_path, *arguments, f"target.path={adapter}").ok()
    (folder,) = run.store.glob("merged/*/model")
    assert run.metrics("convert")["serve_command"].startswith(f"vllm serve {folder} ")
    about = json.loads((run.path("convert") / "about.json").read_text())
    assert about["target"] == str(folder)

    copy = shutil.copytree(folder, tmp_path / "copy")
    direct = in_process(tmp_path / "other", *arguments[:-1], f"target.path={copy}").ok()
    assert direct.weights() == run.weights()

    shutil.rmtree(folder.parent)  # as pruning does
    assert in_process(tmp_path, *arguments, f"target.path={adapter}").ok().ran == []
    assert (folder / "model.safetensors").is_file()
