"""Which targets vLLM runs, and that training learns from vLLM's own predictions."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

from specflow.base.decode_requests import TargetInput
from specflow.base.errors import UserError
from specflow.engines.vllm import support, versions
from specflow.generation.backends import Backends
from specflow.generation.config import Generation
from specflow.target.config import Target
from tests.support import ROOT, in_process, questions, sample_of, write_lines
from tests.target.quantised import LAYOUTS, edit_config, quantise
from tests.target.vllm_support import served_with_a_draft

USES = ["engine=vllm", "generate.backend=vllm"]
RUN_ON_A_CPU = ["awq", "gptq", "compressed-w4a16", "compressed-fp8"]
NEVER_RUN = {
    "gptq-reordered": "activation order",
    "compressed-w4a16-reordered": "activation order",
    "gptq-v2-8-bit": "sym=false",
}
# vLLM's final norm then differs from the one that training reads from config.json.
WRONG_TEACHER = "+target.vllm_args.hf_overrides.rms_norm_eps=1.0"
on_a_cpu_build = pytest.mark.skipif(not versions.is_cpu_build(), reason="vLLM is built for GPUs")


@pytest.fixture
def debug(tmp_path):
    return lambda *overrides: in_process(tmp_path, "+experiment=debug", *overrides)


@pytest.fixture
def named(tiny, tmp_path):
    """The override for a copy of the tiny target that claims to be of an architecture."""

    def override(architecture):
        folder = shutil.copytree(tiny.path, tmp_path / architecture)
        edit_config(folder, architectures=[architecture])
        return f"target.path={folder}"

    return override


@pytest.mark.parametrize("use", USES)
def test_an_architecture_without_states_is_refused_before_any_stage(debug, named, use):
    target = named("MixtralForCausalLM")
    assert debug(target, use).refused("no hidden states of MixtralForCausalLM").ran == []
    debug(target, use, "dry_run=true", "plan.gpu=h100").refused("no hidden states")
    debug(target, use, "dry_run=true", "+target.vllm_args.model_impl=transformers").ok()


def test_the_oldest_vllm_gives_no_states_of_a_wrapper_in_transformers(tiny, tmp_path, vllm_v1):
    folder = shutil.copytree(tiny.path, tmp_path / "wrapper")
    target = Target(path=str(folder), vllm_args={"model_impl": "transformers"})
    vllm = versions.Installation.find()
    assert support.target_error(target, vllm, needs_states=True) is None
    edit_config(folder, vision_config={"hidden_size": 32})
    assert "vision-language target" in support.target_error(target, vllm, needs_states=True)
    assert support.target_error(target, vllm, needs_states=False) is None


def test_a_draft_that_reads_no_states_needs_only_a_model(debug, named):
    ngram = ["draft=ngram", "engine=vllm", "dry_run=true"]
    debug(named("MixtralForCausalLM"), *ngram).ok()
    debug(named("XGLMForCausalLM"), *ngram).refused("has no model for XGLMForCausalLM")


def test_auto_falls_back_to_torch_and_says_why(debug, named):
    def plan(*overrides):
        results = debug(*overrides, "dry_run=true").ok().results
        return results["stages"]["evaluate"]["key"], results["warnings"]

    target = named("MixtralForCausalLM")
    key, (about_serving, warning) = plan(target, "engine=auto")
    assert "command to serve this draft will not work" in about_serving
    assert key == plan(target, "engine=torch")[0]
    assert "MixtralForCausalLM" in warning
    assert "in torch" in warning
    ngram = [target, "draft=ngram"]
    assert plan(*ngram, "engine=auto") == plan(*ngram, "engine=vllm")
    debug(target, "engine=auto", "+engine.args.seed=1").refused("no hidden states")


def test_each_release_has_the_nearest_table():
    def lacks_gemma(release):
        return "GemmaForCausalLM" in support.unsupported(release)["without_states"]

    newest = versions.NEWEST_TESTED[1]
    assert [lacks_gemma((0, minor)) for minor in (31, 32, 33)] == [True] * 3
    assert not any(lacks_gemma((0, minor)) for minor in range(newest - 2, newest + 1))
    assert not any(support.unsupported((0, newest + 1)).values())


def test_wrappers_count_by_their_own_class():
    served = served_with_a_draft()
    assert {"Qwen3VLForConditionalGeneration", "Gemma4ForConditionalGeneration"} <= served
    assert "Qwen2ForCausalLM" in served
    assert "Qwen2VLForConditionalGeneration" not in served


def assert_the_table_is_the_registrys(tmp_path):
    written = tmp_path / "table.json"
    command = [sys.executable, "-m", "tests.target.vllm_support", written]
    subprocess.run(command, cwd=ROOT, check=True)
    assert json.loads(written.read_text()) == json.loads(versions.TABLE.read_text())


@pytest.mark.exhaustive
def test_the_table_is_the_current_registrys(tmp_path):
    assert_the_table_is_the_registrys(tmp_path)


@pytest.mark.exhaustive
def test_and_the_older_registrys(tmp_path, vllm_v1):
    assert_the_table_is_the_registrys(tmp_path)


@pytest.mark.full
def test_a_wrong_teacher_stops_the_run_before_any_reply(debug, tmp_path):
    data = write_lines(tmp_path / "chats.jsonl", questions(30))
    overrides = [f"data.path={data}", "generate.backend=vllm", "generate.mode=hybrid"]
    debug(*overrides, WRONG_TEACHER).refused("wrong teacher", "logits differ")
    assert not list(tmp_path.glob("store/replies/**/*.safetensors"))


@pytest.mark.full
def test_nor_does_an_extractor_give_its_states(tiny):
    """As in a state server, or when the replies are already written."""
    target = tiny.model_copy(update={"vllm_args": {"hf_overrides": {"rms_norm_eps": 1.0}}})
    backends = Backends(target, Generation(backend="vllm"), 64)
    with backends, pytest.raises(UserError, match="wrong teacher"):
        backends.extractor([3]).states([TargetInput([5, 6, 7])])


@pytest.mark.exhaustive
def test_the_probe_is_exact_whatever_the_storage_and_vllm_args(tiny, vllm_v1):
    arguments = {"max_logprobs": 0, "logprobs_mode": "raw_logits"}
    target = tiny.model_copy(update={"vllm_args": arguments})
    with Backends(target, Generation(backend="vllm", storage="fp8"), 64) as backends:
        (stored,) = backends.extractor([3]).states([TargetInput([5, 6, 7])])
    assert stored["states"].dtype == torch.float8_e4m3fn


@on_a_cpu_build
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_quantised_target_that_vllm_cannot_run_is_refused(debug, tiny, tmp_path, layout):
    folder, _ = quantise(tiny.path, tmp_path, layout)
    plan = [f"target.path={folder}", "generate.backend=vllm", "engine=vllm", "dry_run=true"]
    on_cpu, on_gpu = debug(*plan), debug(*plan, "plan.gpu=h100")
    if layout in RUN_ON_A_CPU:
        on_cpu.ok()
        debug(*plan, "target.dtype=float32").refused("target.dtype=auto")
    else:
        on_cpu.refused("is quantised", "generate.backend=transformers")
    if layout in NEVER_RUN:
        on_gpu.refused(NEVER_RUN[layout])
    else:
        on_gpu.ok()


@pytest.mark.parametrize("layout", sample_of(RUN_ON_A_CPU, in_full=["awq"]))
def test_vllm_gives_the_states_that_quantised_weights_stand_for(
    tiny, tmp_path, layout, record_property
):
    def states(folder, backend):
        target = Target(path=str(folder)).resolve()
        with Backends(target, Generation(backend=backend), 64) as backends:
            (stored,) = backends.extractor([1, 5]).states([TargetInput(list(range(40, 80)))])
        return stored["states"].float().cpu()

    if not (torch.cuda.is_available() or torch.backends.cpu.get_cpu_capability() == "AVX512"):
        pytest.skip("vLLM's CPU build has its quantised kernels only for AVX-512")
    quantised, plain = quantise(tiny.path, tmp_path, layout)
    expected = states(plain, "transformers")
    error = (states(quantised, "vllm") - expected).norm() / expected.norm()
    record_property("error", float(error))
    assert error < (0.08 if "fp8" in layout else 0.03)  # FP8 rounds the activations too


@pytest.mark.exhaustive
def test_an_awq_target_goes_through_vllm_from_replies_to_serving(debug, tiny, tmp_path):
    folder, _ = quantise(tiny.path, tmp_path, "awq")
    data = write_lines(tmp_path / "chats.jsonl", questions(60))
    overrides = [f"target.path={folder}", f"data.path={data}", "eval.concurrency=12"]
    metrics = debug(*overrides, *USES, "train.epochs=8").ok().metrics("evaluate")
    assert "--dtype bfloat16" in metrics["serve_command"]
    assert metrics["acceptance_length"] > 1.5  # an untrained draft gets 1.0
    predicted = pytest.approx(metrics["predicted_acceptance_length"], abs=0.15)
    assert metrics["acceptance_length"] == predicted
