"""Long prompts in every engine, and what stands in their way."""

import json
from dataclasses import replace

import pytest

from specflow import UserError
from specflow.base.decode_requests import Drafting
from specflow.drafts.eagle3.config import Eagle3
from specflow.engines.builtin import Torch
from specflow.engines.engine import EngineLoad, Speculation
from specflow.engines.llamacpp import LlamaCpp
from specflow.engines.openvino import OpenVino
from specflow.engines.vllm import Vllm, versions
from specflow.engines.vllm.support import check_rope_overrides
from specflow.evaluation.measurement import acceptance_length
from specflow.target.config import Target
from tests.support import copy_with, held_out_requests, in_process

THETA = 1e16
DRAFTS = {"own_theta": "draft.copy_range=5000", "window": "draft.sliding_window=16"}


def with_layers(source, destination, **changes):
    """A copy of a speculators checkpoint, with other keys in the config of its layers."""
    layers = json.loads((source / "config.json").read_text())["transformer_layer_config"]
    return copy_with(source, destination, {"transformer_layer_config": layers | changes})


@pytest.fixture
def draft(debug_run):
    return debug_run.path("convert") / "speculators"


def test_exports_have_the_drafts_theta_and_the_targets_context(run, draft, tmp_path):
    from gguf import GGUFReader

    rope = {"rope_theta": THETA, "rope_parameters": {"rope_type": "default", "rope_theta": THETA}}
    short = with_layers(draft, tmp_path / "short", max_position_embeddings=64, **rope)
    options = ["pipeline=convert", f"draft.path={short}", "convert.formats=[sglang,gguf]"]
    folder = run(*options).ok().path("convert")
    speculators, sglang = (
        json.loads((folder / name / "config.json").read_text())
        for name in ("speculators", "sglang")
    )
    for config in (speculators["transformer_layer_config"], sglang):
        assert (config["max_position_embeddings"], config["rope_theta"]) == (32768, THETA)
    fields = GGUFReader(folder / "gguf/draft.gguf").fields
    assert fields["eagle3.context_length"].contents() == 32768
    assert fields["eagle3.rope.freq_base"].contents() == pytest.approx(THETA)


@pytest.mark.parametrize("name", ["gguf", "openvino", "sglang"])
def test_a_format_without_windows_refuses_one_before_training(run, name):
    refused = run("draft.sliding_window=16", f"convert.formats=[{name}]")
    assert refused.refused(name, "draft.sliding_window").ran == []


def test_an_override_of_rope_that_would_reach_the_draft_is_refused(monkeypatch):
    monkeypatch.setattr(versions, "installed", lambda *_: "0.35.0")
    arguments = {"hf_overrides": {"rope_parameters": {"rope_type": "yarn", "factor": 4}}}
    with pytest.raises(UserError, match=r"hf_overrides.rope_parameters .* config.json"):
        check_rope_overrides(Eagle3(), arguments)
    check_rope_overrides(Eagle3(), {"hf_overrides": {"head_dtype": 1}})
    monkeypatch.setattr(versions, "installed", lambda *_: "0.32.0")
    check_rope_overrides(Eagle3(), arguments)


def test_a_new_draft_has_the_window_of_a_target_whose_layers_all_slide(tiny, tmp_path):
    config = {"model_type": "mistral", "sliding_window": 4096}
    sliding = Target(path=str(copy_with(tiny.path, tmp_path / "sliding", config)))
    for target, setting, windows in [
        (sliding, None, [4096]),
        (sliding, 16, [16]),
        (sliding, 0, None),
        (tiny, None, None),
    ]:
        algorithm = Eagle3(sliding_window=setting)
        assert algorithm.header(target).architecture["windows"] == windows
        assert bool(algorithm.derived(target)) == (windows == [4096])  # which changes train's key


@pytest.fixture(scope="module")
def trained(debug_run, tmp_path_factory):
    def train(name, *overrides):
        options = [f"store={debug_run.store}", "until=convert", DRAFTS[name], *overrides]
        return in_process(tmp_path_factory.mktemp(name), "+experiment=debug", *options).ok()

    return train


@pytest.fixture
def decode(debug_run, tiny):
    """Decode the held-out prompts, each with 3,000 tokens of the others before it."""
    requests = held_out_requests(debug_run, tiny)
    unrelated = ([token for request in requests for token in request.prompt] * 20)[:3000]
    requests = [replace(request, prompt=unrelated + request.prompt) for request in requests[:6]]

    def decode(engine, method, folder):
        load = EngineLoad(6, 3300, store=debug_run.store)
        with engine.open(tiny, Speculation(method, folder, Drafting(3)), load) as session:
            replies = session.complete_replies(requests, session.generate(requests))
        # Engines cut the last step at the limit in different ways.
        return [replace(reply, accepted=reply.accepted[:-1]) for reply in replies]

    return decode


def differing(replies, expected):
    pairs = zip(replies, expected, strict=True)
    return sum(
        (ours.tokens, ours.accepted) != (theirs.tokens, theirs.accepted) for ours, theirs in pairs
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", DRAFTS)
def test_vllm_takes_the_built_in_decoders_steps(name, trained, decode, tmp_path):
    method, folder = Eagle3(), trained(name).path("convert") / "speculators"
    expected = decode(Torch(), method, folder)
    # The steps would show an engine that took the target's theta, or ignored the window.
    rope = {"rope_type": "default", "rope_theta": 50000.0}
    plain = with_layers(
        folder, tmp_path / "plain", rope_parameters=rope, rope_theta=50000.0, layer_types=None
    )
    assert differing(decode(Torch(), method, plain), expected) >= 2
    assert differing(decode(Vllm(), method, folder), expected) == 0


@pytest.mark.exhaustive
def test_openvino_takes_the_built_in_decoders_steps(trained, decode):
    folder = trained("own_theta", "convert.formats=[openvino]").path("convert")
    expected = decode(Torch(), Eagle3(), folder / "speculators")
    replies = decode(OpenVino(), Eagle3(), folder / "openvino")
    assert differing(replies, expected) <= 1  # fp16 weights can flip a near-tie
    assert acceptance_length(replies) == pytest.approx(acceptance_length(expected), abs=0.03)


@pytest.mark.full
def test_llamacpp_takes_the_built_in_decoders_steps(trained, decode, eagle3_server, tiny_gguf):
    folder = trained("own_theta", "convert.formats=[gguf]").path("convert")
    expected = decode(Torch(), Eagle3(), folder / "speculators")
    engine = LlamaCpp(server=eagle3_server, target_gguf=str(tiny_gguf), args={"threads": 1})
    replies = decode(engine, Eagle3(), folder / "gguf")
    assert differing(replies, expected) <= 1  # its KV cache is in fp16
    assert acceptance_length(replies) == pytest.approx(acceptance_length(expected), abs=0.03)
