"""Every architecture in Transformers trains on its true logits, or is refused before any stage."""

import json
import re
from unittest import mock

import pytest
import torch

from specflow.base.decode_requests import Request
from specflow.base.errors import UserError
from specflow.drafts.eagle3.config import Eagle3
from specflow.generation.backends import Backends
from specflow.generation.config import Generation
from specflow.runtime import checks, delegation
from specflow.runtime.runner import TargetRunner
from specflow.target.checks import why_it_needs_own_cache
from specflow.target.config import Target
from specflow.target.head import load_head
from specflow.training.distillation import Distillation
from specflow.training.losses import kl
from tests.support import ROOT, in_process, sample_of, write_lines
from tests.target.architectures import ARCHITECTURES, CannotBuild, make_architecture
from tests.target.vllm_support import served_with_a_draft

REQUIRED = ["gemma4", "gemma4_text", "deepseek_v3", "glm4_moe", "glm4_moe_lite", "llama4"]
REQUIRED += ["cohere", "cohere2", "olmo", "olmo2", "olmo3", "stablelm", "qwen3_vl", "mistral3"]
# Between them: a logit scale, a cap, LayerNorm, a head's bias, latent and chunked attention, a
# wrapper, and a recurrent state.
QUICK = ["cohere", "gemma4_text", "phi", "deepseek_v3", "llama4_text", "qwen3_vl", "lfm2"]
# One from each row of the table in docs/targets.md.
SAMPLE = ["gemma4", "glm4_moe", "qwen3_next", "mamba2", "bert", "musicgen"]
CLOSE = {"atol": 1e-3, "rtol": 1e-3}


def documented_rows():
    """Each model type's row in the table of docs/targets.md, as its first two cells."""
    page = (ROOT / "docs/targets.md").read_text()
    _heading, *rows = re.findall(r"^\| (.+?) \| (.*?) ?\| (`.*) \|$", page, re.MULTILINE)
    return {
        name: (outcome, vllm)
        for outcome, vllm, names in rows
        for name in re.findall("`(.+?)`", names)
    }


def build(model_type, tmp_path, tiny):
    model = make_architecture(model_type, tmp_path / model_type, tiny.path)
    return Target(path=str(tmp_path / model_type), device="cpu"), model


def assert_same_as_transformers(target, model):
    """Replies, stored states and packed states must all give the model's own logits."""
    prompts = torch.randint(3, 259, (2, 30), generator=torch.Generator().manual_seed(0)).tolist()
    requests = [Request(prompts[0], 12), Request(prompts[1][:9], 25)]
    with Backends(target, Generation(), max_length=64) as backends:
        backend = backends.writer(layers=[1])
        replies, runner = backend.write(requests, lambda: None), backend._runner
        assert runner.own_cache_reason == why_it_needs_own_cache(target)  # it was known beforehand
        sequences = [
            request.prompt + reply.tokens for request, reply in zip(requests, replies, strict=True)
        ]
        lengths = list(map(len, sequences))
        packed = runner.packed_states(torch.tensor(sequences[0] + sequences[1]), lengths)
        head = load_head(target)
        for request, tokens, states in zip(requests, sequences, packed.split(lengths), strict=True):
            logits = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]
            start = len(request.prompt)
            assert logits[start - 1 : -1].argmax(-1).tolist() == tokens[start:]
            torch.testing.assert_close(head.logits(states[:, -1]), logits, **CLOSE)
            torch.testing.assert_close(runner.states(tokens), states, **CLOSE)

    # Training has a path of its own from the last state to the teacher's distribution.
    draft = Eagle3().build(Eagle3().header(target).architecture)
    draft.d2t.zero_()
    teacher = Distillation(draft, head, kl, temperature=1.0, bf16=False)._teacher
    pack = mock.Mock(last=states[:, -1], allowed=None)
    log_probs = teacher(pack, torch.arange(len(states)) + 1)
    torch.testing.assert_close(log_probs, logits.log_softmax(-1), **CLOSE)


def run_pipeline(target, tmp_path, *overrides):
    data = write_lines(tmp_path / "rows.jsonl", [{"prompt": f"q{i**3}"} for i in range(12)])
    sizes = ["train.epochs=1", "generate.max_new_tokens=6", "data.max_length=256"]
    paths = [f"target.path={target.path}", f"data.path={data}"]
    return in_process(tmp_path, "+experiment=debug", *paths, *sizes, *overrides)


def outcome_of(model_type, tmp_path, tiny):
    try:
        target, model = build(model_type, tmp_path, tiny)
    except CannotBuild:
        return "Not tested", ""
    run = run_pipeline(target, tmp_path, "until=convert")
    if run.code:
        assert run.refused(f"({model_type})", "cannot train a draft").ran == []
        return "Refused", ""

    assert run.metrics("train")["steps"] >= 1
    assert_same_as_transformers(target, model)
    (architecture,) = json.loads((tmp_path / model_type / "config.json").read_text())[
        "architectures"
    ]
    vllm = "Yes" if architecture in served_with_a_draft() else "No"
    measured = run_pipeline(target, tmp_path)
    if why_it_needs_own_cache(target):
        assert measured.refused("built-in decoder", "engine=vllm").ran == []
        return "Transformers' cache", vllm
    metrics = measured.ok().metrics("evaluate")
    assert metrics["identical_outputs"] == 1
    assert metrics["acceptance_length"] == pytest.approx(metrics["predicted_acceptance_length"])
    return "Fast runner", vllm


@pytest.mark.parametrize("model_type", sample_of(ARCHITECTURES, in_full=SAMPLE))
def test_each_architecture_does_what_the_docs_say(model_type, tmp_path, tiny):
    outcome = outcome_of(model_type, tmp_path, tiny)
    assert documented_rows().get(model_type) == outcome, f"{model_type} belongs in row {outcome}"


def test_the_docs_list_every_architecture_and_those_that_must_work():
    rows = documented_rows()
    assert sorted(rows) == ARCHITECTURES
    assert {rows[model_type][0] for model_type in REQUIRED} == {"Fast runner"}


@pytest.mark.parametrize("model_type", QUICK)
def test_unusual_heads_and_attention_give_transformers_logits(model_type, tmp_path, tiny):
    assert_same_as_transformers(*build(model_type, tmp_path, tiny))


@pytest.mark.parametrize(
    ("model_type", "reason"), [("gemma3n_text", "one state per token"), ("bart", "no final norm")]
)
def test_an_unsupported_architecture_is_refused_before_any_stage(
    model_type, reason, tmp_path, tiny
):
    target, _ = build(model_type, tmp_path, tiny)
    assert run_pipeline(target, tmp_path).refused(model_type, reason).ran == []


def test_a_teacher_that_differs_from_the_loaded_model_stops_the_run(tiny):
    runner = TargetRunner(tiny)
    checks.check_teacher(runner)
    runner.probe.logits.mul_(1.05)  # as if the model had a scale that was not found
    with pytest.raises(UserError, match=r"cannot rebuild .* logits"):
        checks.check_teacher(runner)


def test_an_attention_that_the_fast_path_gets_wrong_falls_back(tmp_path, tiny):
    target, model = build("llama4_text", tmp_path, tiny)
    with mock.patch.object(delegation, "_layer_type", return_value=None):  # chunks go unnoticed
        runner = TargetRunner(target)
    assert "does not match" in runner.own_cache_reason
    tokens = list(range(3, 60))
    logits = load_head(target).logits(runner.states(tokens)[:, -1])
    torch.testing.assert_close(logits, model(torch.tensor([tokens])).logits[0], **CLOSE)
    with pytest.raises(UserError, match="built-in decoder"):
        runner.new_cache(slots=1, capacity=8)
