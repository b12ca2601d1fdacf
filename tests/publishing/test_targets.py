"""Publishing that takes the target along: inside an MTP head's folder, or merged with its LoRA."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from specflow.flow.inventory import entries, prune
from specflow.publishing.anonymising import Anonymiser
from specflow.publishing.contents import names_in
from specflow.target.model_files import companion_names
from tests.drafts.mtp_targets import make_mtp_target
from tests.support import VllmServer, in_process, serve_locally
from tests.target.quantised import edit_config
from tests.target.test_adapters import ATTENTION, TOKENS, make_adapter

pytestmark = [pytest.mark.pipeline, pytest.mark.filterwarnings("ignore::UserWarning:peft")]


def litter(folder):
    """Leave in a folder what a fine-tune does."""
    for name in ("train_data.json", "predictions.txt", "train.py", "a.jinja", "old.safetensors"):
        (folder / name).write_text("SECRET")


def assert_nothing_private(folder):
    for name in names_in(folder):
        for private in (b"SECRET", bytes(folder.parent)):
            assert private not in (folder / name).read_bytes(), name


def card_command(folder):
    lines = (folder / "README.md").read_text().splitlines()
    (line,) = [line for line in lines if "vllm serve" in line]
    return shlex.split(line)


def test_an_mtp_head_takes_only_the_models_own_files(tiny, tmp_path):
    target = make_mtp_target("mimo", tmp_path / "my-finetune", tiny.path)
    own_files = names_in(target)
    litter(target)
    edit_config(target, output_dir="SECRET", logs="runs/SECRET", notes="For SECRET Inc.")
    edit_config(target, "tokenizer_config.json", vocab_file="/home/SECRET/vocab.json")
    shard = target / "first.safetensors"
    save_file(load_file(shard), shard, {"format": "pt", "trained_on": "/home/SECRET/data"})

    out, options = tmp_path / "out", ["pipeline=convert", "draft=mtp", f"target.path={target}"]
    done = in_process(tmp_path, "+experiment=debug", *options, f"publish.path={out}").ok()
    assert set(names_in(out)) == {*own_files, "README.md", "published.json", "specflow.json"}
    assert not (done.path("convert") / "stitched/train.py").exists()
    assert_nothing_private(out)
    published = load_file(out / "first.safetensors")
    assert all(tensor.equal(published[name]) for name, tensor in load_file(shard).items())
    assert card_command(out)[2] == "."


def test_a_models_code_is_followed_through_its_imports(tmp_path):
    files = {
        "config.json": json.dumps({"auto_map": {"AutoModel": "org/base--modeling.Model"}}),
        "tokenizer_config.json": json.dumps({"auto_map": {"AutoTokenizer": ["words.Slow", None]}}),
        "modeling.py": "from .layers import Layer",
        "layers.py": "from .modeling import Model",
        "words.py": 'NAMES = {"vocab_file": "own.tiktoken"}',
        "own.tiktoken": "",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    litter(tmp_path)
    assert companion_names(tmp_path) == sorted(files)


def test_a_config_keeps_what_the_model_needs_and_no_more():
    needed = {
        "scoring_func": "sigmoid",
        "transformers_version": "4.50.0.dev0",
        "auto_map": {"AutoConfig": "org/base--configuration.Config"},
        "rope_parameters": {"rope_type": "yarn", "mrope_section": [2, 1, 1]},
        "quantization_config": {"ignore": [r"re:.*mlp\.gate$", "model.layers.0"]},
        "eos_token": "</s>",
        "think_token": {"content": "/think"},
        "chat_template": "{{ '/a/b' }}",
    }
    private = {
        "data": "train.jsonl",
        "logs": ["ok", "~/logs"],
        "server": "10.0.0.5",
        "output_dir": "acme",
        "hub_token": "hf_" + "a1B2" * 9,
        "file_pattern": "/srv/acme/*.json",
        "/srv/acme": 1,
    }
    config = needed | private | {"_name_or_path": "/srv/acme/model"}
    assert Anonymiser("model").public(config) == needed | {"_name_or_path": "model"}


@pytest.fixture
def lora(run, debug_run, tiny, tmp_path):
    """Converts the debug experiment's draft for an adapter. `logits` are the adapter's own."""

    def convert(*more):
        draft = debug_run.path("convert") / "speculators"
        return run("pipeline=convert", f"draft.path={draft}", f"target.path={adapter}", *more).ok()

    adapter = tmp_path / "my-lora"
    convert.logits = make_adapter(tiny.path, adapter, **ATTENTION)
    litter(adapter)
    return convert


def test_a_lora_targets_commands_need_no_store(lora, run, store, tmp_path):
    out = tmp_path / "out"
    for _ in range(2):
        done = lora(f"publish.path={out}")
    assert not list(store.glob("*/*.pinned"))
    in_place = [f"draft.path={out}", f"target.path={out / 'target'}", f"publish.path={out}"]
    run("pipeline=convert", *in_place).refused("would replace the target")
    shutil.rmtree(store)
    assert_nothing_private(out)
    for command in (card_command(out), shlex.split(done.metrics("publish")["serve_command"])):
        assert (out / command[2]).samefile(out / "target")
        assert (out / json.loads(command[4])["model"]).samefile(out)
    model = AutoModelForCausalLM.from_pretrained(out / "target")
    assert (model(TOKENS).logits - lora.logits).abs().max() < 1e-3
    assert AutoTokenizer.from_pretrained(out / "target").chat_template


def test_an_unpublished_lora_targets_command_outlasts_pruning(lora, store):
    command = shlex.split(lora().metrics("convert")["serve_command"])
    for entry in entries(store):
        prune(entry)
    for folder in (command[2], json.loads(command[4])["model"]):
        assert (Path(folder) / "model.safetensors").is_file()
    assert len(list(entries(store))) == 2


@pytest.mark.full
def test_vllm_runs_a_lora_targets_card(lora, store, tmp_path, monkeypatch):
    lora(f"publish.path={tmp_path / 'out'}")
    shutil.rmtree(store)
    monkeypatch.chdir((tmp_path / "out").rename(tmp_path / "moved"))
    with VllmServer(serve_locally(card_command(Path())), tmp_path / "server.log") as server:
        assert server.process.poll() is None
