import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from specflow.base.decode_requests import Request, TargetInput
from specflow.drafts.mtp.config import Mtp
from specflow.evaluation.measurement import acceptance_metrics
from specflow.generation.backends import Backends
from specflow.generation.config import Generation
from specflow.target.config import Target
from specflow.target.head import load_head
from specflow.training import losses
from specflow.training.distillation import Distillation
from tests.drafts.mtp_targets import KINDS, make_mtp_target
from tests.drafts.support import document, pack, places_read
from tests.support import assert_same_training, cli, in_process, served_by_vllm, write_lines

HYBRIDS = [kind for kind in KINDS if kind != "mimo"]


@pytest.fixture(scope="module")
def targets(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("mtp")
    folders = {kind: make_mtp_target(kind, root / kind, tiny.path) for kind in KINDS}
    return {k: Target(path=str(v), trust_remote_code=k == "mimo") for k, v in folders.items()}


def options(target, folder, *more):
    data = write_lines(folder / "prompts.jsonl", [{"prompt": f"{i**3} q{i}"} for i in range(90)])
    target_options = [
        f"target.path={target.path}",
        f"target.trust_remote_code={target.trust_remote_code}",
    ]
    return [
        "+experiment=debug",
        "draft=mtp",
        f"data.path={data}",
        "data.max_length=256",
        *target_options,
        *more,
    ]


def distillation(target, **settings):
    algorithm = Mtp(**settings)
    header, weights = algorithm.read(target)
    draft = algorithm.build(header.architecture)
    draft.restore(weights)
    return Distillation(draft, load_head(target), losses.ce, 1.0, False)


def last_states(*documents):
    return pack([(*rest, states[:, -1:]) for *rest, states in documents], (1, 64))


def test_each_steps_label_and_context(targets):
    #                             012345          6789
    packed = last_states(document("...xx."), document(".xxx"))
    draft = distillation(targets["qwen3_5"]).draft
    assert dict(places_read(draft, packed, states="last")) == {
        (3, 0): [0, 1],
        (4, 0): [0, 1, 2],
        (8, 0): [6],
        (9, 0): [6, 7],
        (3, 1): [0],
        (4, 1): [0, 1],
        (9, 1): [6],
        (4, 2): [0],
    }
    assert draft(packed).weight.unique().tolist() == pytest.approx([0.36, 0.6, 1])


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("kind", HYBRIDS)
def test_loss_and_gradients_equal_speculators(targets, kind, steps):
    """Their later steps attend to other rows' later steps, which no engine has. So several steps
    are compared with the attention's output at zero."""
    from speculators.convert.mtp.converter import MTPConverter
    from speculators.models.mtp import MTPDraftModel

    target, packed = targets[kind], last_states(document(".....xxxxxxx.."))
    packed.tokens[1:] = load_head(target).logits(packed.last[:-1]).argmax(-1)  # their labels
    ours = distillation(target, ttt_steps=steps)
    theirs = MTPDraftModel.from_training_args(
        target.text_config(), num_speculative_steps=steps, verifier_name_or_path=target.path
    )
    for model in (ours.draft, theirs) if steps > 1 else ():
        model.layers[0].self_attn.o_proj.weight.requires_grad_(False).zero_()
    outcome = ours(packed)
    _, their_loss, _ = theirs(
        packed.tokens[None],
        ours.draft.target_norm(packed.last)[None],  # as vLLM gives it; their trainer does not
        loss_mask=packed.mask[None],
        step_weights=[1, 0.6, 0.36][:steps],
    )
    torch.testing.assert_close(outcome.loss / outcome.tokens, their_loss)
    (outcome.loss / outcome.tokens + their_loss).backward()
    for name, weight in ours.draft.named_parameters():
        if weight.requires_grad and name != "lm_head.weight":
            expected = theirs.get_parameter(MTPConverter._remap_key(f"mtp.{name}")).grad
            torch.testing.assert_close(weight.grad, expected, atol=1e-4, rtol=1e-4, msg=name)
    assert ours.draft.fc.weight.grad.abs().max() > 0.01


@pytest.mark.parametrize("kind", HYBRIDS)
def test_a_recurrent_targets_replies_and_states_equal_transformers(targets, kind):
    target = targets[kind]
    requests = [Request(list(range(10, 40)), 6), Request([7, 90, 33], 12)]
    model = AutoModelForCausalLM.from_pretrained(target.path).requires_grad_(False)
    with Backends(target, Generation(), 64) as backends:
        runner = backends.extractor([])
        for request, reply in zip(requests, runner.write(requests, lambda: None), strict=True):
            tokens = request.prompt + reply.tokens[:-1]
            expected = model(torch.tensor([tokens])).logits[0]
            assert expected[len(request.prompt) - 1 :].argmax(-1).tolist() == reply.tokens
            rebuilt = load_head(target).logits(
                next(runner.states([TargetInput(tokens)]))["states"][:, -1]
            )
            torch.testing.assert_close(rebuilt, expected, atol=1e-3, rtol=1e-3)


@pytest.fixture(scope="module")
def mimo(targets, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mimo")
    return in_process(folder, *options(targets["mimo"], folder, "train.epochs=6")).ok()


@pytest.mark.pipeline
def test_the_built_in_decoder_serves_a_dense_head_as_predicted(mimo):
    metrics = mimo.metrics("evaluate")
    assert metrics["identical_outputs"] == 1
    assert 1.3 < metrics["acceptance_length"] == metrics["predicted_acceptance_length"]
    assert metrics["serve_command"].startswith(f"vllm serve {mimo.path('convert')}/stitched ")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.pipeline
def test_stitching_changes_only_the_head_and_never_the_original(targets, tmp_path, kind):
    source = shutil.copytree(targets[kind].path, tmp_path / "target")
    before = {file.name: file.read_bytes() for file in source.iterdir()}
    target = targets[kind].model_copy(update={"path": str(source)})
    short = ["until=convert", "train.max_steps=2", "data.max_samples=20"]
    run = in_process(tmp_path, *options(target, tmp_path, *short)).ok()
    stitched = run.path("convert") / "stitched"
    assert {file.name: file.read_bytes() for file in source.iterdir()} == before
    assert (stitched / "first.safetensors").samefile(source / "first.safetensors")
    assert {n for n in before if (stitched / n).read_bytes() != before[n]} == {"last.safetensors"}
    old, new = (load_file(folder / "last.safetensors") for folder in (source, stitched))
    assert {k: (v.shape, v.dtype) for k, v in old.items()} == {
        k: (v.shape, v.dtype) for k, v in new.items()
    }
    assert [name for name in old if old[name].equal(new[name])] == ["lm_head.weight"]
    trained, back = (
        Mtp(path=str(folder)).read(target)[1] for folder in (run.path("train") / "draft", stitched)
    )
    torch.testing.assert_close(back, trained, atol=0, rtol=0)


def accepted_in_vllm(run, target, folder):
    return acceptance_metrics(served_by_vllm(run, target, folder, Mtp()), 3)["acceptance_length"]


@pytest.mark.full
def test_vllm_accepts_what_is_predicted_of_the_tuned_head(mimo, targets):
    accepted = accepted_in_vllm(mimo, targets["mimo"], mimo.path("convert") / "stitched")
    assert 1.3 < accepted == pytest.approx(mimo.metrics("train")["acceptance_length"], abs=0.03)


@pytest.mark.exhaustive
def test_vllm_accepts_more_from_a_tuned_qwen3_next_head(targets, tmp_path, record_property):
    target = targets["qwen3_next"]
    run = in_process(tmp_path, *options(target, tmp_path, "train.epochs=8", "until=convert")).ok()
    # The CPU build runs its layers only in bfloat16, which soon gives this target other replies.
    in_bfloat16 = target.model_copy(update={"dtype": "bfloat16"})
    before = accepted_in_vllm(run, in_bfloat16, target.repository().folder())
    after = accepted_in_vllm(run, in_bfloat16, run.path("convert") / "stitched")
    predicted = run.metrics("train")["acceptance_length"]
    record_property("acceptance", [before, after, predicted])
    assert before + 0.1 < after == pytest.approx(predicted, abs=0.15)


@pytest.mark.full
def test_two_fsdp_ranks_tune_a_head_with_experts_as_one_device_does(targets, tmp_path):
    short = ["until=train", "train.max_steps=6", "trainer.log_every=1", "train.optimizer=adamw"]
    shared = options(targets["qwen3_next"], tmp_path, *short, "train.lr=1e-3")
    two = cli(tmp_path, *shared, "logger=csv", "trainer=fsdp", "trainer.devices=2").ok()
    assert_same_training(two, in_process(tmp_path, *shared).ok())


def test_what_cannot_work_is_refused_by_name(targets, run, tmp_path):
    def refused(target, *overrides):
        done = in_process(tmp_path, *options(target, tmp_path, *overrides))
        assert done.ran == []
        return done.refused

    assert run("draft=mtp").refused("(llama) has no MTP head").ran == []
    refused(targets["qwen3_next"])("recurrent state", "engine=vllm")
    refused(targets["mimo"], "train.train_head=true")("train.train_head=false")
    refused(targets["mimo"], "generate.backend=vllm")("no hidden states of MiMo")
    refused(targets["mimo"], "convert.formats=[gguf]")("draft=mtp")

    folder = shutil.copytree(targets["qwen3_next"].path, tmp_path / "target")
    tensors, index = load_file(folder / "last.safetensors"), folder / "model.safetensors.index.json"
    del tensors["mtp.layers.0.mlp.experts.1.up_proj.weight"]
    save_file(tensors, folder / "last.safetensors")
    refused(Target(path=str(folder)), "until=train")("experts.1.up_proj")
    names = json.loads(index.read_text())["weight_map"]
    index.write_text(json.dumps({"weight_map": {k: v for k, v in names.items() if "mtp" not in k}}))
    refused(Target(path=str(folder)), "until=train")("saved without its mtp tensors")
