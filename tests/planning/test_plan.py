"""The estimate that comes before a run, and the advice when the run will not fit."""

import json
import re
import subprocess
import sys

import pytest

from specflow.base import hardware
from specflow.data import sample
from specflow.planning import budget
from specflow.planning.config import Planning
from specflow.planning.workload import TokenCounter
from specflow.runtime import runner
from specflow.target.config import Target
from tests.evaluation.suite_copies import deepspec_copy
from tests.support import chat, in_process, questions, write_lines
from tests.target_configs import write_config


@pytest.fixture
def plan(tmp_path):
    """A dry run for a target of which there is only the config, on a sample like UltraChat."""
    rows = [chat(f"{n} " + "word" * 140, "Yes.", "more" * 33, "No.", "Why?") for n in range(20)]
    sample = write_lines(tmp_path / "sample.jsonl", rows)

    def dry_run(experiment, model, *overrides):
        target = (
            tmp_path / model
            if (tmp_path / model).exists()
            else write_config(tmp_path / model, model)
        )
        common = [
            f"target.path={target}",
            f"data.path={sample}",
            "plan.rows=200000",
            "dry_run=true",
        ]
        run = in_process(tmp_path, f"+experiment={experiment}", *common, *overrides)
        file = run.folder / "plan.json"
        run.stages = json.loads(file.read_text())["stages"] if file.exists() else None
        return run

    return dry_run


def total(stages, figure):
    return sum(stage[figure] for stage in stages.values())


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def test_the_8b_run_on_eight_h100s_takes_hours_and_gigabytes(plan):
    stages = plan("llama3_eagle3", "llama3_8b", "plan.gpu=h100", "plan.gpus=8").ok().stages
    assert list(stages) == ["prepare", "generate", "train", "convert", "evaluate"]
    assert 1 < stages["train"]["hours"] <= 3
    assert 16 < stages["train"]["gpu_memory_gb"] < 40
    assert total(stages, "disk_gb") <= 50
    alone = plan("llama3_eagle3", "llama3_8b", "plan.gpu=h100").ok().stages
    assert 7 < alone["train"]["hours"] / stages["train"]["hours"] < 8


@pytest.mark.parametrize(
    ("experiment", "model", "starts"),
    [
        ("llama3_eagle3", "llama3_8b", [0, 8 + 1, 0, 0, 4]),  # one reads the data's replies
        ("llama3_eagle3_quick", "llama3_8b", [0, 5 + 1, 0, 0, 4]),  # it has only five shards
        ("llama3_70b_eagle3", "llama3_70b", [0, 2 + 1, 1, 0, 4]),  # one tries the extractor first
    ],
)
def test_every_engine_start_is_counted(plan, experiment, model, starts):
    """tests/engines/test_vllm.py holds the count to a real run's."""
    stages = plan(experiment, model, "plan.gpu=h100", "plan.gpus=8").ok().stages
    assert [stage["engine_starts"] for stage in stages.values()] == starts


def test_the_quick_experiment_takes_under_half_an_hour(plan):
    assert (
        total(plan("llama3_eagle3_quick", "llama3_8b", "plan.gpu=h100").ok().stages, "hours") < 0.5
    )


@pytest.mark.parametrize(
    ("experiment", "model", "machine"),
    [
        ("llama3_eagle3", "llama3_8b", "plan.gpu=a100-40gb"),
        ("llama3_eagle3", "llama3_8b", "plan.gpu=l40s plan.gpus=2"),
        ("qwen3_eagle3", "qwen3_8b", "plan.gpu=H100"),
        ("qwen3_vl_eagle3", "qwen3_vl_8b", "plan.gpu=h100"),
        ("qwen3_dflash", "qwen3_8b", "plan.gpu=h100"),
        ("llama3_70b_eagle3", "llama3_70b", "plan.gpu=h100 plan.gpus=8"),
    ],
)
def test_each_experiment_fits_the_gpus_that_it_names(plan, experiment, model, machine):
    assert plan(experiment, model, *machine.split()).ok().stages["train"]["gpu_memory_gb"] > 10


@pytest.mark.parametrize("draft", ["eagle3", "dflash", "dspark"])
def test_deepspecs_experiments_fit_an_h100_and_count_its_prompts(plan, tmp_path, draft):
    copy = deepspec_copy(tmp_path / "eval_datasets", 500)
    options = [f"qwen3_4b_{draft}", "qwen3_4b", "plan.gpu=h100", "compare.published=null"]
    plan(*options).refused("github.com/deepseek-ai/DeepSpec")
    run = plan(*options, f"eval.prompts={copy}").ok()
    assert not [warning for warning in run.results["warnings"] if "DeepSpec" in warning]
    assert run.stages["train"]["gpu_memory_gb"] > 10
    if draft == "dspark":
        fewer = plan(*options, f"eval.prompts={copy}", "eval.max_prompts=1000").ok()
        assert fewer.stages["evaluate"]["hours"] < run.stages["evaluate"]["hours"]


def test_stored_states_are_counted_in_full(plan):
    stored = plan("llama3_eagle3", "llama3_8b", "plan.gpu=h100", "generate.mode=stored").ok()
    assert stored.stages["generate"]["disk_gb"] > 200_000 * 1320 * 4 * 4096 * 2 / 1e9


@pytest.mark.parametrize(
    ("experiment", "model", "settings"),
    [
        ("llama3_eagle3", "llama3_8b", "plan.gpu=h100 plan.disk_gb=500 generate.mode=stored"),
        ("llama3_eagle3", "llama3_8b", "plan.gpu=h100 plan.disk_gb=500 generate.mode=hybrid"),
        ("llama3_eagle3", "llama3_8b", "plan.gpu=a100-40gb trainer.accumulate=1"),
        ("llama3_eagle3", "llama3_8b", "plan.gpu=rtx-4090 plan.disk_gb=500"),
        ("llama3_eagle3", "llama3_70b", "plan.gpu=h100 plan.gpus=8"),
        ("llama3_70b_eagle3", "llama3_70b", "plan.gpu=h100 plan.gpus=8 plan.disk_gb=900"),
        ("qwen3_dflash", "qwen3_8b", "plan.gpu=a100-40gb plan.disk_gb=900"),
        ("qwen3_dflash", "qwen3_8b", "plan.gpu=a100-40gb plan.gpus=8 trainer=ddp"),
    ],
)
def test_following_the_advice_ends_in_a_run_that_fits(plan, experiment, model, settings):
    overrides = settings.split()

    def shortages():
        notes = json.loads((plan(experiment, model, *overrides).folder / "plan.json").read_text())
        return " ".join(notes["problems"] + notes["warnings"])

    said = shortages()
    for _ in range(3):
        advice = re.search(r"[Uu]se ((?:\+*\w+\.[\w.]+=[\w.+]*\w ?)+)", said)
        assert advice, said
        overrides += advice[1].split()
        if not (said := shortages()):
            plan(experiment, model, *overrides).ok()
            return
    pytest.fail(f"{overrides} still gives: {said}")


def test_only_what_is_certain_refuses_a_run(plan):
    tight = plan("llama3_eagle3", "llama3_8b", "plan.gpu=a100-40gb", "trainer.accumulate=1").ok()
    assert any("train needs about" in warning for warning in tight.results["warnings"])

    stored = ["llama3_eagle3", "llama3_8b", "plan.gpu=h100", "generate.mode=stored"]
    plan(*stored, "plan.memory_gb=15").refused("generate needs about")  # less than its weights
    guessed = plan(*stored, "plan.disk_gb=4000").ok()  # enough, if the replies are short
    assert any("of disk" in warning for warning in guessed.results["warnings"])
    plan(*stored, "plan.disk_gb=4000", "plan.reply_tokens=550").refused("of disk")
    plan(*stored, "plan.disk_gb=500").refused("of disk")  # too little for the prompts alone


def test_a_users_own_gpu(plan):
    plan("llama3_eagle3", "llama3_8b", "plan.gpu=h1000").refused("h100", "plan.memory_gb")
    figures = ["plan.gpu=mine", "plan.memory_gb=96", "plan.bandwidth_gbs=2000"]
    slow, fast = (
        plan("llama3_eagle3", "llama3_8b", *figures, f"plan.tflops={tflops}").ok().stages["train"]
        for tflops in (200, 400)
    )
    assert slow["hours"] / fast["hours"] == pytest.approx(2, rel=0.01)
    plan("llama3_eagle3", "llama3_8b", "plan.gpu=h100", "dry_run=false").refused("dry_run=true")


@pytest.mark.parametrize(
    ("listed", "name", "tflops", "memory_gb"),
    [
        ("0, NVIDIA H100 80GB HBM3, 81559", "h100", 989, 80),
        ("0, NVIDIA H100 PCIe, 81559", "h100-pcie", 756, 80),
        ("0, NVIDIA A100-SXM4-40GB, 40960", "a100-40gb", 312, 40),
        ("0, NVIDIA L40S, 46068", "l40s", 362, 45),
        ("0, Tesla T4, 15360", "Tesla T4", 312, 15),
    ],
)
def test_this_machines_gpu_is_recognised(monkeypatch, listed, name, tflops, memory_gb):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(hardware, "_installed_gpus", lambda: [hardware._gpu(*listed.split(", "))])
    device = Planning().device()
    assert (device.name.partition(" (")[0], device.tflops) == (name, tflops)
    assert device.memory_gb == pytest.approx(memory_gb, abs=0.5)


def test_the_disk_estimate_is_never_under_a_real_runs(debug_run):
    stages = json.loads((debug_run.folder / "plan.json").read_text())["stages"]
    for name, estimate in stages.items():
        assert size_of(debug_run.path(name)) <= estimate["disk_gb"] * 1e9, name
    assert size_of(debug_run.path("generate")) > stages["generate"]["disk_gb"] * 1e9 / 1.2


@pytest.mark.parametrize("replies", ["data", "target"])
def test_nor_is_it_for_chats_of_several_turns(run, tmp_path, replies):
    rows = [chat(*(m["content"] for m in row["messages"] * 3)) for row in questions(30)]
    data = write_lines(tmp_path / "chats.jsonl", rows)
    made = run(f"data.path={data}", f"generate.replies={replies}", "until=generate").ok()
    planned = json.loads((made.folder / "plan.json").read_text())["stages"]["generate"]["disk_gb"]
    assert 1 <= planned * 1e9 / size_of(made.path("generate")) < (1.2 if replies == "data" else 2.2)


def test_a_real_run_is_refused_before_its_first_stage(run, monkeypatch):
    monkeypatch.setattr(runner, "load_model", None)
    monkeypatch.setattr(budget, "free_bytes", lambda path: 10**8)
    huge = ["generate.max_new_tokens=30000", "data.own_prompts=200", "plan.reply_tokens=7500"]
    refused = run(*huge).refused("of disk", "has 100 MB", "generate.mode=online")
    assert set(refused.statuses.values()) == {"skipped"}
    run(*huge, "generate.mode=hybrid").refused("generate.cache_gb=0.08")


def test_the_disk_is_checked_again_once_the_rows_are_counted(run, monkeypatch, tmp_path):
    monkeypatch.setattr(runner, "load_model", None)
    monkeypatch.setattr(budget, "free_bytes", lambda path: 2 * 10**6)
    monkeypatch.setattr(sample, "_MAX_SOURCE_ROWS", 20)  # so the plan cannot count them
    data = write_lines(tmp_path / "chats.jsonl", questions(200))
    refused = run(f"data.path={data}").refused("of disk", "has 2 MB", "generate.mode=online")
    assert (refused.statuses["prepare"], refused.statuses["generate"]) == ("ran", "skipped")


def test_a_template_that_drops_old_reasoning_makes_a_sample_of_each_reply(tiny, tmp_path):
    assert not TokenCounter(tiny).rewrites_turns
    folder = write_config(tmp_path / "thinker", "small")
    template = "{% for m in messages %}<{{ m.content.split('</think>')[-1] }}>{% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    assert TokenCounter(Target(path=str(folder))).rewrites_turns


def test_a_plan_imports_neither_torch_nor_transformers(tmp_path):
    target = write_config(tmp_path / "target", "llama3_8b")
    command = [sys.executable, "-X", "importtime", "-m", "specflow", "+experiment=llama3_eagle3"]
    command += [f"target.path={target}", "data.path=null", "dry_run=true", "plan.gpu=h100"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "This assumes" in done.stdout
    assert not re.search(r"\| +(torch|transformers)$", done.stderr, re.MULTILINE)
