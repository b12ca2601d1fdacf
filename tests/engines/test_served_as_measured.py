"""The serve command has the settings of the measurement, and a draft brings its own along."""

import json
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import load_file

from specflow.base.errors import UserError
from specflow.chat.sampling import Sampling
from specflow.cli.config import Config, packaged_folder
from specflow.cli.gated import with_checkpoint_settings
from specflow.engines.endpoint import Endpoint, ServerSettings
from specflow.engines.engine import EngineLoad
from specflow.engines.llamacpp import LlamaCpp
from specflow.engines.openvino import OpenVino
from specflow.evaluation import verdict
from specflow.flow.graph import read_pipeline
from tests.evaluation.results import evaluate_result
from tests.support import VllmServer, compose, copy_with, read_lines, serve_locally

QUICK = ["eval.repeats=1", "eval.max_prompts=4", "eval.max_new_tokens=12"]
PENALTY = {"repetition_penalty": 1.8, "temperature": 0.7, "do_sample": True}


def flag(command, name):
    words = shlex.split(command)
    return words[words.index(name) + 1]


@pytest.fixture
def exported(debug_run):
    return debug_run.path("convert") / "speculators"


def recording(draft, folder, **about):
    """A copy of a draft whose checkpoint says this of its training."""
    file = shutil.copytree(draft, folder) / "specflow.json"
    saved = json.loads(file.read_text())
    file.write_text(json.dumps(saved | {"about": saved["about"] | about}))
    return folder


def completed_target(pipeline, *overrides):
    raw, folder = compose(f"pipeline={pipeline}", *overrides), packaged_folder("pipelines")
    config = Config.model_validate(OmegaConf.to_container(raw, resolve=True))
    stages = read_pipeline(folder / f"{pipeline}.yaml", folder)
    return with_checkpoint_settings(raw, config, stages).target


def test_the_command_has_the_measured_sampling_and_template_options(run, exported, tmp_path):
    draft = recording(exported, tmp_path / "draft", template_options={"a": 1, "b": 1})
    options = ["+target.template_options.b=2", "eval.temperature=0.5", "eval.top_k=7"]
    done = run("pipeline=evaluate", f"draft.path={draft}", *options, *QUICK).ok()
    for stage in ("convert", "evaluate"):
        command = done.metrics(stage)["serve_command"]
        assert flag(command, "--generation-config") == "vllm"
        assert json.loads(flag(command, "--default-chat-template-kwargs")) == {"a": 1, "b": 2}
    sampling = json.loads(flag(command, "--override-generation-config"))
    assert sampling == {"temperature": 0.5, "top_k": 7, "top_p": 1}


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("generation_config=auto", "generation_config=auto"),
        ("override_generation_config.repetition_penalty=1.05", "repetition_penalty=1.05"),
        ("override_generation_config.temperature=0.6", "eval.temperature=0.6"),
        ("default_chat_template_kwargs.a=1", "+target.template_options.a=1"),
    ],
)
def test_an_argument_that_only_the_server_would_follow_is_refused(run, argument, words):
    assert run(f"+target.vllm_args.{argument}").refused(words).ran == []


def test_llama_server_is_given_them_too(tiny, tmp_path):
    (tmp_path / "model.gguf").touch()
    target = tiny.model_copy(update={"template_options": {"a": 1}})
    load = EngineLoad(1, 8, sampling=Sampling(0.5, 7))
    command = LlamaCpp(target_gguf=str(tmp_path / "model.gguf")).serve_command(
        target, None, load, {}
    )
    expected = {"--samplers": "top_k;temperature;top_p", "--temp": "0.5", "--top-k": "7"}
    expected["--chat-template-kwargs"] = '{"a": 1}'
    assert {name: command[command.index(name) + 1] for name in expected} == expected


@pytest.mark.full
def test_vllm_serves_the_measured_replies_to_a_request_that_names_nothing(run, tiny, tmp_path):
    target = shutil.copytree(tiny.path, tmp_path / "target")
    (target / "generation_config.json").write_text(json.dumps(PENALTY))
    done = run(f"target.path={target}", "pipeline=evaluate", "draft=ngram", *QUICK).ok()
    command = shlex.split(done.metrics("evaluate")["serve_command"])
    with VllmServer(serve_locally(command), tmp_path / "server.log") as server:
        endpoint = Endpoint(ServerSettings(url=server.url))
        for row in read_lines(done.path("evaluate") / "outputs.jsonl"):
            body = {"messages": row["messages"][:-1], "max_tokens": 12, "return_token_ids": True}
            (choice,) = endpoint.ask("chat/completions", body, retries=0)["choices"]
            assert choice["token_ids"] == row["tokens"]


@pytest.mark.parametrize(
    "pipeline", ["train", "refresh", "gate", "evaluate", "tune", "convert", "compare"]
)
def test_every_pipeline_inherits_the_drafts_template_options(exported, tmp_path, pipeline):
    draft = recording(exported, tmp_path / "draft", template_options={"enable_thinking": False})
    options = ["target.path=builtin:tiny", f"draft.path={draft}"]
    options += [f"gate.baseline={exported}"] * (pipeline == "gate")
    inherited = completed_target(pipeline, *options)
    assert inherited.template_options == {"enable_thinking": False}
    assert inherited.default_options == ["enable_thinking"]  # so a row's own value wins
    named = completed_target(pipeline, *options, "+target.template_options.enable_thinking=true")
    assert named.template_options == {"enable_thinking": True} and not named.default_options


def test_a_gate_takes_its_baselines_options_and_stops_if_the_drafts_disagree(exported, tmp_path):
    one, two = (recording(exported, tmp_path / f"{n}", template_options={"a": n}) for n in (1, 2))
    target = completed_target("gate", f"draft.path={exported}", f"gate.baseline={one}")
    assert target.template_options == {"a": 1}
    with pytest.raises(UserError, match="a=2 and a=1"):
        completed_target("gate", f"draft.path={two}", f"gate.baseline={one}")


@pytest.mark.parametrize("name", ["my-model", "/gone/my-model"])
def test_a_target_that_is_not_here_is_asked_for(run, exported, tmp_path, name):
    draft = recording(exported, tmp_path / "draft", target=name, target_revision=None)
    options = ["target.path=null", f"draft.path={draft}", f"gate.baseline={exported}"]
    run("pipeline=gate", *options).refused(name, "Set target.path")


def test_a_draft_that_has_lost_its_acceptance_fails_under_any_target_name(run, exported, tmp_path):
    weights = load_file(exported / "model.safetensors")
    changes = {"fc.weight": torch.zeros_like(weights["fc.weight"])}
    changes["lm_head.weight"] = -weights["lm_head.weight"]
    renamed = recording(exported, tmp_path / "renamed", target="my-model")  # as publishing does
    broken = copy_with(renamed, tmp_path / "broken", tensors=changes)
    options = [f"draft.path={broken}", f"publish.path={tmp_path / 'live'}", *QUICK]
    done = run("pipeline=evaluate", *options).refused("was predicted")
    assert done.statuses["evaluate"] == "failed" and not (tmp_path / "live").exists()


@pytest.mark.parametrize(
    ("measured", "predicted", "comparable", "steps", "fails"),
    [
        (1.004, 3.0, False, 250, True),
        (1.0, 1.2, False, 250, True),
        (1.0, 1.02, True, 250, False),  # it was hardly trained
        (1.0, 1.5, False, 4, False),  # by chance
        (1.3, 3.0, False, 250, False),  # on other prompts
        (1.3, 3.0, True, 250, True),
        (2.6, 3.0, True, 250, False),  # in another precision
    ],
)
def test_which_gaps_fail(measured, predicted, comparable, steps, fails):
    metrics = {"engine": "vllm", "engine_version": "9", "comparable": comparable}
    metrics |= {"acceptance_length": measured, "acceptance_interval": [1, measured + 0.1]}
    try:
        verdict.check_acceptance(evaluate_result(**metrics), predicted, steps)
    except UserError:
        assert fails
    else:
        assert not fails


@pytest.mark.full
def test_openvinos_line_runs_with_sampling_and_template_options(tiny, tmp_path):
    pytest.importorskip("openvino_genai")
    target = tiny.model_copy(update={"template_options": {"enable_thinking": False}})
    load = EngineLoad(1, 64, store=tmp_path, sampling=Sampling(0.5))
    command = OpenVino().serve_command(target, None, load, {})
    assert "repetition_penalty=1" in command[2] and "'enable_thinking': False" in command[2]
    words = [sys.executable, *command[1:]]
    assert len(subprocess.run(words, capture_output=True, check=True).stdout) > 10
