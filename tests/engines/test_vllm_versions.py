"""What depends on vLLM's version and arguments. No engine is started."""

import json
import subprocess
import sys

import pytest

from specflow.base.decode_requests import Drafting
from specflow.drafts.eagle3.config import Eagle3
from specflow.engines.engine import EngineLoad, Speculation
from specflow.engines.vllm import Vllm, client, versions
from specflow.target.config import Target
from tests.support import ROOT, in_process
from tests.target_configs import write_config


@pytest.fixture
def installed(monkeypatch):
    """Stands for a release that this machine does not have."""
    return lambda version: monkeypatch.setattr(versions, "installed", lambda *_: version)


def test_peagle_is_refused_before_any_stage_with_the_version_that_serves_it(run):
    assert run("draft=peagle", "engine=vllm").refused("0.34", "vllm<0.34", "engine=torch").ran == []
    run("draft=peagle", "engine=vllm", "dry_run=true", "plan.gpu=h100").refused("vllm<0.34")
    assert "vllm<0.34" in run("draft=peagle", "dry_run=true").ok().results["warnings"][0]


def test_the_v1_runner_serves_peagle_and_cannot_sample(run, vllm_v1):
    run("draft=peagle", "engine=vllm", "dry_run=true").ok()
    assert run("engine=vllm", "eval.temperature=0.8").refused("V1", "Use vLLM").ran == []


@pytest.mark.parametrize(
    ("version", "word"),
    [("0.99.1+cpu", "newer"), ("1.0.0rc1+cpu", "newer"), ("0.31.0+cpu", "older")],
)
@pytest.mark.parametrize("use", ["engine=vllm", "generate.backend=vllm"])
def test_an_untested_version_is_warned_of(run, installed, version, word, use):
    installed(version)
    (warning,) = run(use, "dry_run=true").ok().results["warnings"]
    assert f"vLLM {version} is {word}" in warning


def test_a_tested_version_is_not(run):
    assert run("engine=vllm", "dry_run=true").ok().results["warnings"] == []


def test_the_table_and_the_tests_follow_the_extra():
    """If this fails after the cap was raised, run `make vllm-table`."""
    oldest, newest = versions.OLDEST_TESTED, versions.NEWEST_TESTED
    extra = f'"vllm>=0.{oldest[1]},<0.{newest[1] + 1}"'
    assert extra in (ROOT / "pyproject.toml").read_text()
    assert versions.release_of(versions.installed_version()) == newest


def test_the_plan_counts_the_gpus_that_engine_args_ask_for(tmp_path):
    target = write_config(tmp_path / "target", "llama3_8b")
    options = [f"target.path={target}", "dry_run=true", "plan.gpu=h100", "plan.gpus=4"]
    planned = in_process(tmp_path, *options, "engine=vllm", "+engine.args.tensor_parallel_size=4")
    assert json.loads((planned.ok().folder / "plan.json").read_text())["serving_gpus"] == 4


def test_the_cpu_cache_is_bounded_and_holds_the_longest_sequence(tiny):
    one, many = (client._cpu_cache_bytes(tiny, 32768, count) for count in (1, 256))
    keys_and_values = 2 * 8 * tiny.shape().kv_heads * tiny.shape().head_dim * 4 * 32768
    assert 2 * keys_and_values <= one <= many <= 512 << 20


PARSE = """
import json, sys
from vllm.entrypoints.cli.serve import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

parsed = make_arg_parser(FlexibleArgumentParser()).parse_args(sys.argv[1:])
print(json.dumps(vars(parsed), default=str))
"""


@pytest.mark.full
def test_vllm_parses_the_serve_command_into_the_arguments_that_were_measured(
    tiny, tmp_path, monkeypatch
):
    repository = tiny.repository()
    monkeypatch.setattr(Target, "repository", lambda _: repository)  # in the place of the hub's
    given = {
        "tensor_parallel_size": 2,
        "gpu_memory_utilization": 0.5,
        "cudagraph_capture_sizes": [1, 2, 4],
        "ignore_patterns": ["original/*", "a b"],
        "enable_prefix_caching": False,
        "disable_log_stats": False,
        "aggregate_engine_logging": False,
        "quantization": None,
        "hf_overrides": {"sliding_window": None},
    }
    target = Target(path="org/model", revision="a" * 40, dtype="bfloat16", vllm_args=given)
    engine_args = {"tensor_parallel_size": 4, "speculative_config": {"enforce_eager": True}}
    speculation = Speculation(Eagle3(), tmp_path, Drafting(5))
    command = Vllm(args=engine_args).serve_command(target, speculation, EngineLoad(1, 8), {})
    words = [sys.executable, "-c", PARSE, *command[2:]]
    parsed = json.loads(subprocess.check_output(words).splitlines()[-1])
    draft = {"method": "eagle3", "model": str(tmp_path), "num_speculative_tokens": 5}
    expected = given | {"tensor_parallel_size": 4, "revision": "a" * 40, "dtype": "bfloat16"}
    expected["speculative_config"] = draft | {"enforce_eager": True}
    assert {name: parsed[name] for name in expected} == expected


def test_the_v1_runner_is_not_given_a_draft_that_needs_v2(run, vllm_v1):
    assert run("draft=dspark", "engine=vllm").refused("V2 model runner", "engine=torch").ran == []
    planned = run("draft=dspark", "engine=auto", "dry_run=true").ok()
    assert "measures the draft in torch" in " ".join(planned.results["warnings"])


def test_a_gate_chooses_an_engine_that_runs_its_baseline_too(run, debug_run, vllm_v1):
    baseline = run("draft=dspark", "train.max_steps=1", "until=train").ok().path("train") / "draft"
    drafts = [f"draft.path={debug_run.path('train') / 'draft'}", f"gate.baseline={baseline}"]
    metrics = run("pipeline=gate", "engine=auto", "gate.by=engine", *drafts).ok().metrics("gate")
    assert (metrics["engine"], metrics["baseline_draft"]) == ("torch", "dspark")
