"""What can be known of training on a GPU without one. docs/gpus.md explains each check."""

import json
import os
import subprocess
import sys
from itertools import product

import pytest

from specflow.drafts.builtin import METHODS
from tests.rehearsal.gpus import GPUS, KB
from tests.support import ROOT, USERS_TORCH_ENV, sample_of

TRAINED = [name for name, method in METHODS.items() if method.is_trained]
MODELS = ["llama3_8b", "llama3_70b"]
LLAMA = ["+experiment=llama3_eagle3"]
RANDOM_START = "draft.init_from_target=false"  # the usual start needs the states' values
RUNS = {
    "eagle3": ("llama3_8b", [*LLAMA, RANDOM_START]),
    "peagle": ("llama3_8b", [*LLAMA, "draft=peagle", RANDOM_START]),
    "dflash": ("qwen3_8b", ["+experiment=qwen3_dflash", RANDOM_START]),
    "dspark": ("qwen3_8b", ["+experiment=qwen3_dspark", RANDOM_START]),
    "dflash2": ("qwen3_8b", ["+experiment=qwen3_dflash", "draft=dflash2", RANDOM_START]),
    "mtp": ("mimo_7b", [*LLAMA, "draft=mtp"]),
    # Its samples are text: an image's positions depend on values, which fake tensors lack.
    "qwen3_vl": ("qwen3_vl_8b", ["+experiment=qwen3_vl_eagle3", RANDOM_START]),
}
# The rows of the table in docs/gpus.md.
STEPS = [(name, 8, "fsdp") for name in RUNS]
STEPS += [("eagle3", 8, "ddp"), ("eagle3", 1, "single"), ("dflash", 1, "single")]


@pytest.fixture(scope="module")
def rehearse(tmp_path_factory):
    """Run a part on the users' torch, and return its report. All share their compiled kernels."""
    build = {"SPECFLOW_TEST_BUILD": str(tmp_path_factory.mktemp("build"))}
    environment = os.environ | USERS_TORCH_ENV | build
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # that torch is laid out without bytecode

    def run(*arguments):
        command = [sys.executable, "-m", "tests.rehearsal", *map(str, arguments)]
        done = subprocess.run(
            command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stderr[-4000:]
        return json.loads(done.stdout.splitlines()[-1])

    return run


def assert_has_attention_and_loss(kernels):
    """Inductor names a kernel after its operators, and those from a template `triton_tem`."""
    for part in ("tem_fused_flex_attention_0", "tem_fused_flex_attention_backward", "log_softmax"):
        assert any(part in name for name in kernels), f"no {part} among {list(kernels)}"


def assert_built(report, gpu, name):
    """Every kernel fits the GPU, and only the first pack or step brought graphs."""
    limit = GPUS[gpu].shared_memory_per_block_optin
    assert report["shared_memory"], f"{name} has no kernels"
    for kernel, size in report["shared_memory"].items():
        assert size <= limit, f"{name}: {kernel} does not fit the shared memory of the {gpu}"
    assert len(set(report["graphs"])) == 1, f"{name} was compiled again: {report['graphs']}"


@pytest.mark.parametrize(
    ("algorithm", "ranks", "strategy"),
    sample_of(STEPS, by_default=[("eagle3", 8, "fsdp")]),
)
def test_a_step_keeps_to_its_budgets(rehearse, algorithm, ranks, strategy):
    model, overrides = RUNS[algorithm]
    step = rehearse("train", model, ranks, *overrides, f"trainer={strategy}")
    figures = {name: round(value, 2) for name, value in step.items() if isinstance(value, float)}
    print(f"\n{algorithm}, {ranks} x {strategy}: {figures}")

    assert_has_attention_and_loss(step["shared_memory"])
    assert_built(step, "h100", algorithm)
    assert step["waits"] == {}
    assert step["filler_share"] < 0.05
    assert step["busiest_rank"] <= 1.15
    assert step["planned_step_tflop"] == pytest.approx(step["step_tflop"], rel=0.15)
    assert step["planned_peak_gb"] == pytest.approx(step["peak_gb"], rel=0.15)
    assert (step["collective_gb"] > 0) == (ranks > 1)
    if algorithm == "eagle3":
        assert step["peak_gb"] < 40
        assert step["collective_gb"] <= 3


@pytest.mark.exhaustive
@pytest.mark.parametrize("gpu", GPUS)
def test_the_kernels_fit_the_gpu_and_serve_any_pack(rehearse, gpu):
    passes = rehearse("build", gpu, *MODELS)
    print()
    for name, report in passes.items():
        sizes = report["shared_memory"].values()
        print(f"{gpu}, {name}: at most {max(sizes, default=0) / KB:.1f} KB of shared memory")

    for model, algorithm in product(MODELS, TRAINED):
        assert_has_attention_and_loss(passes[f"{model} {algorithm}"]["shared_memory"])
    for name, report in passes.items():
        assert_built(report, gpu, name)


@pytest.mark.parametrize(
    "algorithms",
    [
        pytest.param(["eagle3"], id="eagle3"),
        pytest.param(sorted({*TRAINED} - {"eagle3"}), id="others", marks=pytest.mark.exhaustive),
    ],
)
def test_the_interpreted_kernels_give_the_dense_loss_and_gradients(rehearse, algorithms):
    reports = rehearse("interpret", *algorithms)
    for algorithm in algorithms:
        differences = reports[algorithm]["differences"]
        worst = max(differences, key=differences.get)
        print(f"\n{algorithm}: loss {differences['loss']:.1e}, {worst} {differences[worst]:.1e}")

        assert_has_attention_and_loss(reports[algorithm]["kernels"])
        for name, difference in differences.items():
            assert difference <= 1e-4, f"{algorithm}: {name}"
