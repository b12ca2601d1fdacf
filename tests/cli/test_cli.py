import csv
import json
import re
import shlex
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import metadata

import pytest

from specflow.base.settings import parse
from specflow.cli.config import Config
from tests.support import ROOT, STAGES, cli, compose, in_process, questions, write_lines


def test_results_follow_the_contract(debug_run):
    results = debug_run.results
    assert (results["format"], results["status"]) == (1, "ok")
    assert debug_run.ran == STAGES
    for name, stage in results["stages"].items():
        assert {"status", "key", "path", "seconds", "metrics"} <= stage.keys()
        assert json.loads((debug_run.path(name) / "manifest.json").read_text())["format"] == 2
    assert debug_run.metrics("prepare")["rows"] == 120
    train, served = debug_run.metrics("train"), debug_run.metrics("evaluate")
    assert (train["world_size"], train["resumed_from_step"]) == (1, 0)
    assert served["acceptance_length"] == pytest.approx(1 + sum(served["acceptance_by_position"]))
    ratio = served["tokens_per_second"] / served["baseline_tokens_per_second"]
    assert served["speedup"] == pytest.approx(ratio)
    assert served["identical_outputs"] == 1
    assert served["predicted_acceptance_length"] == train["acceptance_length"]
    assert served["comparable"]
    assert served["acceptance_by_position"] == pytest.approx(train["acceptance_by_position"])
    assert list(debug_run.store.rglob("*.ckpt"))
    assert f"{served['acceptance_length']:.3f}" in debug_run.output


def test_versions_are_recorded_and_printed(debug_run):
    ours = metadata.version("specflow")
    manifests = [json.loads(path.read_text()) for path in debug_run.store.glob("*/*/manifest.json")]
    assert len(manifests) > len(STAGES)  # the replies have one too
    for record in (debug_run.results, *manifests):
        assert record["versions"]["specflow"] == ours
        assert record["versions"]["torch"] == metadata.version("torch")
    printed = subprocess.check_output([sys.executable, "-m", "specflow", "--version"], text=True)
    assert printed == f"specflow {ours}\n"


def test_the_model_card_serves_the_published_draft(debug_run):
    folder = debug_run.path("convert") / "speculators"
    (line,) = [x for x in (folder / "README.md").read_text().splitlines() if "vllm serve" in x]
    assert json.loads(shlex.split(line)[4])["model"] == str(folder)


def test_a_rerun_computes_nothing_and_imports_no_heavy_library(debug_run, tmp_path):
    program = [sys.executable, "-X", "importtime", "-m", "specflow"]
    arguments = ["+experiment=debug", f"store={debug_run.store}", "logger=csv"]
    run = cli(tmp_path, *arguments, program=program).ok()
    assert set(run.statuses.values()) == {"cached"}
    assert run.metrics("evaluate") == debug_run.metrics("evaluate")
    imported = {line.split("|")[-1].strip() for line in run.output.splitlines()}
    assert "hydra" in imported
    heavy = {"torch", "transformers", "lightning", "datasets", "wandb", "matplotlib", "scipy"}
    assert not imported & heavy
    rows = list(csv.DictReader((run.folder / "metrics.csv").open()))
    assert [float(r["value"]) for r in rows if r["name"] == "train/loss" and r["step"]] == (
        debug_run.curve("loss")
    )


@pytest.mark.full
def test_each_change_reruns_just_what_it_affects(tmp_path):
    data = write_lines(tmp_path / "chats.jsonl", questions(20))

    def ran(*overrides):
        base = ["+experiment=debug", f"data.path={data}", "train.epochs=1"]
        return in_process(tmp_path, *base, *overrides).ok().ran

    assert ran() == STAGES
    assert ran("train.lr=0.02") == ["train", "convert", "evaluate"]
    assert ran("eval.num_draft_tokens=2") == ["evaluate"]
    assert ran("eval.temperature=0.7", "eval.concurrency=4") == ["evaluate"]
    assert ran("trainer=fsdp", "trainer.devices=2", "generate.batch_size=3") == []
    assert ran("draft.layer_ids=[1,3]") == STAGES[1:]
    assert len(list((tmp_path / "store").glob("replies/*/manifest.json"))) == 1
    write_lines(data, questions(21))
    assert ran() == STAGES


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("train.lrr=1", ["Unknown setting 'train.lrr'", "'train.lr'"]),
        ("+train.lrr=1", ["Unknown setting 'train.lrr'", "'train.lr'"]),
        ("train.learning_rate=1", ["Unknown setting 'train.learning_rate'", "--cfg job"]),
        ("draft=eagle", ["Did you mean 'eagle3'"]),
        ("objective=evaluate.acceptance_lenght", ["Did you mean 'evaluate.acceptance_length'"]),
        ("store", ["'store' is not a setting"]),
        ("+trian.lr=1", ["Unknown setting 'trian'"]),
        ("train.lr=fast", ["train.lr='fast'"]),
        ("train.epochs=0", ["train.epochs=0"]),
        ("engine=vlm", ["'vllm'"]),
        ("pipeline=trian", ["'train'"]),
        ("pipeline=evaluate", ["draft.path"]),
        ("target.path=./nowhere/at/all", ["target.path", "not a folder"]),
        ("target.template_options.thinking=true", ["+target.template_options.thinking="]),
        ("data.path=absent.jsonl", ["absent.jsonl"]),
        ("data.path=empty.jsonl", ["empty.jsonl"]),
        ("eval.prompts=absent.jsonl", ["absent.jsonl"]),
        ("draft.layer_ids=[2,4,9]", ["draft.layer_ids", "0 to 8"]),
        ("draft.layer_ids=[4,2]", ["rising order"]),
        ("convert.formats=[speculator]", ["'speculators'"]),
        ("trainer.devices=2", ["trainer=fsdp"]),
    ],
)
def test_a_mistake_gets_a_few_lines_before_any_work(tmp_path, override, words):
    (tmp_path / "empty.jsonl").write_text("\n")
    run = cli(tmp_path, "+experiment=debug", override).refused(*words)
    assert len(run.output.splitlines()) <= 5
    assert "Error executing job" not in run.output
    assert not (tmp_path / "outputs" / "store").exists()


def test_a_failed_run_writes_its_results(tmp_path):
    results = cli(tmp_path).refused("target.path", "smollm2_eagle3").results
    assert results["status"] == "failed"


@pytest.mark.parametrize(
    "path", sorted((ROOT / "conf" / "experiment").rglob("*.yaml")), ids=lambda p: p.stem
)
def test_every_experiment_is_valid(path):
    from omegaconf import OmegaConf

    config = parse(
        Config, OmegaConf.to_container(compose(f"+experiment={path.stem}"), resolve=True)
    )
    assert config.target.path


def test_a_gated_target_is_explained_and_the_demo_named(tmp_path):
    class Gated(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(401)

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Gated) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0"}
        run = cli(tmp_path, "+experiment=llama3_eagle3", env=env)
        hub.shutdown()
    run.refused("gated", "hf auth login", "+experiment=smollm2_eagle3")


def test_a_large_target_without_a_gpu_is_explained(tmp_path):
    target = tmp_path / "llama"
    target.mkdir()
    sizes = {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336}
    config = {**sizes, "vocab_size": 128256, "tie_word_embeddings": False}
    (target / "config.json").write_text(json.dumps(config))
    data = write_lines(tmp_path / "chats.jsonl", questions(5))
    overrides = ["+experiment=llama3_eagle3", f"target.path={target}", f"data.path={data}"]
    run = cli(tmp_path, *overrides, env={"CUDA_VISIBLE_DEVICES": ""})
    run.refused("8B parameters and no GPU", "+experiment=smollm2_eagle3")


def test_an_existing_draft_is_converted_evaluated_and_fine_tuned(debug_run, run, tmp_path):
    from safetensors.torch import load_file

    folder = debug_run.path("convert") / "speculators"
    original = load_file(folder / "model.safetensors")
    converted = run("pipeline=convert", f"draft.path={folder}").ok()
    again = load_file(converted.path("convert") / "speculators" / "model.safetensors")
    assert again.keys() == original.keys()
    assert all(again[name].equal(original[name]) for name in again)

    served = run("pipeline=evaluate", f"draft.path={folder}").ok().metrics("evaluate")
    assert served["acceptance_length"] == debug_run.metrics("evaluate")["acceptance_length"]

    data = write_lines(tmp_path / "other.jsonl", questions(20))
    tuned = run(f"draft.path={folder}", f"data.path={data}", "train.lr=1e-9", "until=convert").ok()
    weights = load_file(tuned.path("convert") / "speculators" / "model.safetensors")
    assert weights["d2t"].equal(original["d2t"])
    assert weights["fc.weight"].allclose(original["fc.weight"], atol=1e-5)


def test_other_prompts_are_measured_by_category_and_not_called_comparable(debug_run, tmp_path):
    rows = [{"turns": [f"Question {i}", "And then?"], "category": "ab"[i % 2]} for i in range(6)]
    prompts = write_lines(tmp_path / "bench.jsonl", rows)
    overrides = [f"store={debug_run.store}", f"eval.prompts={prompts}", "eval.max_prompts=5"]
    metrics = in_process(tmp_path, "+experiment=debug", *overrides).ok().metrics("evaluate")
    assert {k: v["prompts"] for k, v in metrics["acceptance_by_category"].items()} == {
        "a": 3,
        "b": 2,
    }
    assert (metrics["comparable"], metrics["not_comparable_because"]) == (
        False,
        "other prompts or grammars",
    )


def test_the_example_stage_runs_from_its_own_folder(debug_run, tmp_path):
    pipeline = ROOT / "examples" / "own_stage" / "gated.yaml"
    arguments = [
        "+experiment=debug",
        f"store={debug_run.store}",
        f"pipeline={pipeline}",
        "logger=csv",
    ]
    passed = cli(tmp_path, *arguments, "+extra.floor=1.2").ok()
    assert passed.ran == ["package"]
    assert (passed.path("package") / "draft.zip").stat().st_size > 1000
    cli(tmp_path, *arguments, "+extra.floor=3.9").refused("below 3.9")


def test_every_setting_is_documented():
    from specflow.base.settings import flatten_keys, unparse
    from specflow.drafts.builtin import METHODS

    manual = (ROOT / "docs" / "configuration.md").read_text()
    keys = [key for key in flatten_keys(unparse(Config())) if not key.endswith("_target_")]
    keys += [f"draft.{key}" for method in METHODS.values() for key in method.model_fields]
    keys = [re.sub(r"^compare\.\w+\.", "engine.", key) for key in keys]
    assert [key for key in keys if f"`{key}`" not in manual] == []
