"""The debug experiment on the device."""

import shutil

import pytest
import torch

from specflow.training import distributed
from tests.gpu.device import ON_GPU, OVERRIDES
from tests.support import STAGES, Started, assert_all_end, cli, family, free_port, in_process

DEBUG = ["+experiment=debug", *OVERRIDES]
TRAIN = [*DEBUG, "until=train", "train.epochs=1", "trainer.log_every=1"]


def repeats_another_test(test):
    """Leave a test to `make test-exhaustive` on a CPU, where tests/e2e shows the same."""
    return test if ON_GPU else pytest.mark.exhaustive(test)


def assert_same_losses(run, reference, share):
    assert run.curve("loss") == pytest.approx(reference.curve("loss"), rel=share)


@pytest.mark.skipif(not ON_GPU, reason="tests/planning tries it with the CPU in a GPU's place")
def test_the_machine_passes_its_check(tmp_path):
    """With several GPUs, this is the one test in which NCCL adds up between them."""
    run = cli(tmp_path, *TRAIN, "trainer=fsdp", "train.max_steps=2", "generate.devices=1").ok()
    assert "Checking this machine" in run.output and "too slow" not in run.output


def test_every_stage_with_the_target_beside_the_trainer(tmp_path):
    run = in_process(tmp_path, *DEBUG, "generate.mode=online").ok()
    assert run.ran == STAGES
    served = run.metrics("evaluate")
    assert served["identical_outputs"] == 1 and served["acceptance_length"] > 2
    predicted = served["predicted_acceptance_length"]
    assert served["acceptance_length"] == pytest.approx(predicted, abs=0.01)


@repeats_another_test
@pytest.mark.parametrize("draft", ["dspark", "dflash2"])
def test_a_block_draft_is_served_as_predicted(tmp_path, draft):
    served = in_process(tmp_path, *DEBUG, f"draft={draft}").ok().metrics("evaluate")
    assert served["identical_outputs"] == 1 and served["acceptance_length"] > 1.5
    predicted = served["predicted_acceptance_length"]
    assert served["acceptance_length"] == pytest.approx(predicted, abs=0.01)


def test_stored_and_served_states_give_the_same_losses(tmp_path):
    """One GPU cannot hold both a state server and a trainer, so each has its turn on it."""
    common = [*TRAIN, "generate.storage=fp8", "train.input_noise=0", f"store={tmp_path / 'store'}"]
    stored = in_process(tmp_path, *common).ok()
    assert_same_losses(in_process(tmp_path, *common, "generate.mode=online").ok(), stored, 1e-2)
    if ON_GPU:
        for on_cpu in ("trainer.accelerator=cpu", "target.device=cpu"):
            served = cli(tmp_path, *common, "generate.mode=hybrid", on_cpu, "force=[train]").ok()
            assert_same_losses(served, stored, 1e-2)


@pytest.mark.parametrize("strategy", ["fsdp", "ddp"])
def test_a_process_group_of_one_in_bfloat16(tmp_path, monkeypatch, strategy):
    """As much of the distributed code as one device can run."""
    common = [*TRAIN, "train.precision=bfloat16", "trainer.accumulate=2", "train.max_steps=5"]
    common += ["train.input_noise=0.05", "data.own_prompts=60"]
    alone = in_process(tmp_path, *common).ok()
    ranks = {"RANK": 0, "LOCAL_RANK": 0, "GROUP_RANK": 0, "WORLD_SIZE": 1, "LOCAL_WORLD_SIZE": 1}
    for name, value in (ranks | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}).items():
        monkeypatch.setenv(name, str(value))
    join = distributed.join_ranks
    monkeypatch.setattr(distributed, "join_ranks", lambda on_gpu, *_: join(on_gpu, True))
    expected = alone.curve("loss")
    try:
        grouped = in_process(tmp_path, *common, f"trainer={strategy}", "force=[train]").ok()
    finally:
        torch.distributed.destroy_process_group()
    assert grouped.curve("loss") == pytest.approx(expected, rel=3e-2)


@repeats_another_test
def test_a_killed_run_resumes(tmp_path):
    common = [*TRAIN, "generate.mode=online", "train.epochs=6", "trainer.checkpoint_steps=3"]
    in_process(tmp_path, *common, "until=generate").ok()
    other = shutil.copytree(tmp_path / "store", tmp_path / "other")
    started = Started(tmp_path, *common, f"store={tmp_path / 'store'}")
    started.wait_for(lambda: any(tmp_path.glob("store/train/*.partial/checkpoints/*.ckpt")))
    processes = family(started)
    started.process.kill()
    assert_all_end(processes)
    resumed = in_process(tmp_path, *common).ok()
    assert 0 < resumed.metrics("train")["resumed_from_step"] < resumed.metrics("train")["steps"]
    unbroken = in_process(tmp_path, *common, f"store={other}").ok()
    assert_same_losses(resumed, unbroken, 2e-2 if ON_GPU else 0)  # a GPU adds in any order
