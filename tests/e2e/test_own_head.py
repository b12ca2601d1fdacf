"""examples/own_head adds a head to DFlash from outside the package."""

import ast
import shutil

import pytest
from safetensors.torch import load

import specflow
from tests.support import ROOT, assert_same_training, cli, sample_of

EXAMPLE = ROOT / "examples/own_head"
TWO_RANKS = ["trainer.accelerator=cpu", "trainer.devices=2", "trainer.accumulate=2"]


@pytest.fixture
def markov(store, tmp_path):
    """Run the debug experiment with the example's draft, from a copy of its folder."""
    folder = shutil.copytree(EXAMPLE, tmp_path / "mine")
    options = ["--config-dir", "conf", "+experiment=debug", "draft=markov", "logger=csv"]
    return lambda *overrides, store=store: cli(folder, *options, f"store={store}", *overrides)


def test_it_uses_only_public_names():
    for file in EXAMPLE.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("specflow"):
                assert node.module == "specflow"
                assert {alias.name for alias in node.names} <= set(specflow.__all__)


@pytest.mark.full
def test_it_trains_and_decodes_as_predicted(markov):
    done = markov("eval.concurrency=5").ok()
    assert load(done.weights())["to_bias.weight"].any()
    measured = done.metrics("evaluate")
    assert measured["comparable"] and measured["identical_outputs"] == 1
    assert 1.15 < measured["acceptance_length"] == measured["predicted_acceptance_length"]

    assert done.metrics("convert") == {"formats": ["specflow"]}
    markov("engine=vllm").refused("vLLM cannot run draft=markov")


@pytest.mark.parametrize("strategy", sample_of(["fsdp", "ddp"], in_full=["fsdp"]))
def test_two_ranks_train_it_as_one_device_does(markov, store, tmp_path, strategy):
    """It starts from random weights, because those fitted to the target magnify rounding.

    From those, one device that only splits its batches is 0.7% off in `grad_norm` within 8 steps.
    From random ones, it is 0.001% off.
    """
    short = ["until=train", "train.max_steps=8", "trainer.log_every=1", "train.batch_tokens=230"]
    short.append("draft.init_from_target=false")
    other_store = shutil.copytree(store, tmp_path / "other")
    two_ranks = markov(*short, f"trainer={strategy}", *TWO_RANKS, store=other_store).ok()
    assert two_ranks.metrics("train")["world_size"] == 2
    assert_same_training(two_ranks, markov(*short, "trainer.accelerator=cpu").ok())
