"""Real OpenVINO GenAI. Where it is missing these fail; they never skip."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from specflow import UserError
from specflow.base.decode_requests import Drafting
from specflow.drafts.eagle3.config import Eagle3
from specflow.drafts.model.config import Model
from specflow.drafts.ngram.config import Ngram
from specflow.engines.engine import EngineLoad, Speculation
from specflow.engines.openvino import OpenVino
from specflow.evaluation.measurement import acceptance_metrics
from tests.support import held_out_requests, in_process, steps_of


@pytest.fixture(scope="module")
def served(debug_run, tmp_path_factory):
    options = [f"store={debug_run.store}", "engine=openvino"]
    return in_process(tmp_path_factory.mktemp("openvino"), "+experiment=debug", *options).ok()


def replies(served, tiny, method, folder, drafting, concurrency=4, **changes):
    requests = [replace(request, **changes) for request in held_out_requests(served, tiny)]
    load = EngineLoad(concurrency, 256, "grammar" in changes, served.store)
    with OpenVino().open(tiny, Speculation(method, folder, drafting), load) as session:
        return session.generate(requests, concurrency=concurrency)


def length(found):
    return acceptance_metrics(found, 3)["acceptance_length"]


def test_it_takes_the_steps_that_training_predicted(served, debug_run):
    metrics = served.metrics("evaluate")
    assert served.ran == ["convert", "evaluate"]
    assert (metrics["engine"], metrics["identical_outputs"]) == ("openvino", 1)
    predicted = metrics["predicted_acceptance_length"]
    assert 2 < metrics["acceptance_length"] == pytest.approx(predicted, abs=0.03)
    pairs = zip(steps_of(served), steps_of(debug_run), strict=True)
    assert sum(ours != theirs for ours, theirs in pairs) <= 1  # fp16 weights can flip a near-tie


def assert_the_serve_command_runs(served):
    command = served.metrics("evaluate")["serve_command"].replace("python", sys.executable, 1)
    done = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and len(done.stdout) > 60, done.stderr


def test_the_serve_command_runs(served):
    assert_the_serve_command_runs(served)


def test_batches_and_trees(served, tiny):
    folder, expected = served.path("convert") / "openvino", steps_of(served)
    batched = replies(served, tiny, Eagle3(), folder, Drafting(3))
    assert [reply.tokens for reply in batched] == [tokens for tokens, _ in expected]
    assert length(batched) == pytest.approx(
        served.metrics("evaluate")["acceptance_length"], abs=0.05
    )
    tree = replies(served, tiny, Eagle3(), folder, Drafting(3, tree_width=3), 1)
    assert [reply.tokens for reply in tree] == [tokens for tokens, _ in expected]
    assert length(tree) > length(batched) + 0.2


def test_a_chain_has_as_many_tokens_as_is_reported(served, tiny):
    """`tree_tokens` picks among the guesses, and cannot make the chain longer."""
    folder = served.path("convert") / "openvino"
    found = replies(served, tiny, Eagle3(), folder, Drafting(2, tree_tokens=10), 1)
    assert max(count for reply in found for count in reply.accepted) == 2


@pytest.mark.parametrize(("mistake", "drop"), [("layers", 0.02), ("absolute ids", 0.05)])
def test_a_mistake_in_the_export_would_show(served, tiny, tmp_path, mistake, drop):
    import numpy as np
    import openvino as ov

    folder = shutil.copytree(served.path("convert") / "openvino", tmp_path / "copy")
    model = ov.Core().read_model(served.path("convert") / "openvino/draft/openvino_model.xml")
    assert model.get_rt_info("hidden_layers_list").astype(str) == "0 4 6"
    if mistake == "layers":
        model.set_rt_info("1 5 7", "hidden_layers_list")
    else:
        result = model.output("d2t").get_node()
        offsets = result.input_value(0).get_node().get_data()
        wrong = ov.opset13.constant(offsets + np.arange(len(offsets)), name="d2t")
        result.input(0).replace_source_output(wrong.output(0))
    ov.save_model(model, folder / "draft/openvino_model.xml")
    got = length(replies(served, tiny, Eagle3(), folder, Drafting(3), 1))
    assert got < served.metrics("evaluate")["acceptance_length"] - drop


def test_classic_and_lookup_drafts(served, tiny):
    expected = [tokens for tokens, _ in steps_of(served)]
    itself = replies(served, tiny, Model(path=tiny.path), None, Drafting(3))
    looked_up = replies(served, tiny, Ngram(), None, Drafting(3, lookup=(2, 4)))
    assert [r.tokens for r in itself] == [r.tokens for r in looked_up] == expected
    assert length(itself) > 3.5 and length(looked_up) > 1.1
    yes = {"grammar": 'root ::= "yes"'}
    held = replies(served, tiny, Ngram(), None, Drafting(3, lookup=(2, 4)), **yes)
    assert {len(reply.tokens) for reply in held} == {4}
    with pytest.raises(UserError, match="breaks a grammar"):
        replies(served, tiny, Model(path=tiny.path), None, Drafting(3), **yes)


def test_the_margin_equals_the_built_in_decoders(served, tiny):
    from specflow.engines.builtin import Torch

    margins = []
    for engine in (OpenVino(), Torch()):
        with engine.open(tiny, None, EngineLoad(1, 64, store=served.store)) as session:
            margins.append(session.logit_margin([1, 40, 5]))
    assert margins[0] == pytest.approx(margins[1], abs=0.02)


@pytest.mark.full
def test_int8(run, served):
    done = run("engine=openvino", "convert.openvino_weights=int8", "eval.repeats=1").ok()
    for part in ("target", "draft"):
        small, large = (
            r.path("convert") / f"openvino/{part}/openvino_model.bin" for r in (done, served)
        )
        assert small.stat().st_size < 0.7 * large.stat().st_size
    assert done.metrics("evaluate")["acceptance_length"] > 1.9


def test_a_target_that_is_already_exported(run, served, tmp_path):
    folder = shutil.copytree(served.path("convert") / "openvino/target", tmp_path / "ir")
    options = [f"draft.path={served.path('convert') / 'speculators'}", "pipeline=evaluate"]
    options += ["engine=openvino", f"target.openvino_path={folder}"]
    done = run(*options).ok()
    assert steps_of(done) == steps_of(served)
    assert not (done.store / "exports").exists()
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"hidden_size": 32}))
    run(*options).refused("target.openvino_path", "hidden_size 32")
    (folder / "openvino_tokenizer.xml").unlink()
    run(*options).refused("has no openvino_tokenizer.xml")


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("eval.temperature=0.7", "samples with EAGLE-3"),
        ("eval.grammar={type:object}", "reduced draft vocabulary"),
        ("generate.grammar={type:object}", "reduced draft vocabulary"),
        ("draft.fc_norm=true", "draft.fc_norm=true"),
        ("draft.norm_output=true", "draft.norm_output=true"),
        ("draft.layer_ids=[0,2,4]", "0 among"),
        ("draft.layer_ids=[2,4]", "three"),
        ("eval.tree_width=2 eval.concurrency=2", "crashes on trees"),
        ("eval.tree_width=2 pipeline=tune", "tune.concurrency=[1]"),
        ("draft=dspark", "draft=dspark"),
        ("draft=dflash eval.concurrency=2", "one request at a time"),
        ("draft=dflash eval.tree_width=2", "trees only with EAGLE-3"),
        ("draft=dflash draft.sliding_window=8", "draft.sliding_window"),
        ("draft.num_layers=2", "draft.num_layers"),
        ("eval.min_lead=2", "eval.min_lead"),
        ("engine.python=/no/python", "engine.python"),
    ],
)
def test_what_it_cannot_run_is_refused_before_training(run, option, words):
    assert run("engine=openvino", *option.split()).refused(words).ran == []


@pytest.mark.full
def test_dflash_accepts_what_training_predicted(run):
    done = run("draft=dflash", "engine=openvino", "eval.repeats=1").ok()
    assert_the_serve_command_runs(done)
    metrics = done.metrics("evaluate")
    assert metrics["comparable"] and metrics["identical_outputs"] == 1
    predicted = metrics["predicted_acceptance_length"]
    assert 1.3 < metrics["acceptance_length"] == pytest.approx(predicted, abs=0.05)
