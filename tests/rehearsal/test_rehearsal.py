"""The budgets of a training step at 8B sizes. docs/gpus.md explains them."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT

LLAMA = ["+experiment=llama3_eagle3"]
RANDOM_START = "draft.init_from_target=false"  # the usual start needs the states' values
RUNS = {
    "eagle3": ("llama3_8b", [*LLAMA, RANDOM_START]),
    "peagle": ("llama3_8b", [*LLAMA, "draft=peagle", RANDOM_START]),
    "dflash": ("qwen3_8b", ["+experiment=qwen3_dflash", RANDOM_START]),
    "dspark": ("qwen3_8b", ["+experiment=qwen3_dspark", RANDOM_START]),
    "dflash2": ("qwen3_8b", ["+experiment=qwen3_dflash", "draft=dflash2", RANDOM_START]),
    "mtp": ("mimo_7b", [*LLAMA, "draft=mtp"]),
}
LAYOUTS = [(8, "fsdp"), (8, "ddp"), (1, "single")]
IN_CI = ("eagle3", 8, "fsdp")


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    build = tmp_path_factory.mktemp("build")
    return os.environ | {"SPECFLOW_TEST_BUILD": str(build)}


@pytest.mark.parametrize(
    ("algorithm", "ranks", "strategy"),
    [
        pytest.param(name, *layout, marks=[] if (name, *layout) == IN_CI else pytest.mark.full)
        for name in RUNS
        for layout in LAYOUTS
    ],
)
def test_a_step_keeps_to_its_budgets(environment, algorithm, ranks, strategy):
    model, overrides = RUNS[algorithm]
    command = [sys.executable, "-m", "tests.rehearsal.rehearse", model, str(ranks)]
    command += [*overrides, f"trainer={strategy}"]
    done = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr[-4000:]
    step = json.loads(done.stdout.splitlines()[-1])
    figures = {name: round(value, 2) for name, value in step.items() if name != "waits"}
    print(f"\n{algorithm}, {ranks} x {strategy}: {figures}")

    assert step["waits"] == {}
    assert step["filler_share"] < 0.05
    assert step["busiest_rank"] <= 1.15
    assert step["planned_step_tflop"] == pytest.approx(step["step_tflop"], rel=0.15)
    assert step["planned_peak_gb"] == pytest.approx(step["peak_gb"], rel=0.15)
    assert (step["collective_gb"] > 0) == (ranks > 1)
    if algorithm == "eagle3":
        assert step["peak_gb"] < 40
        assert step["collective_gb"] <= 3
