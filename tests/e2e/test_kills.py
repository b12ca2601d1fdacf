import os
import random
import shutil
import signal
import subprocess
import time

import pytest

from tests.support import (
    STAGES,
    Started,
    assert_all_end,
    assert_same_training,
    cli,
    family,
    in_process,
)

LONG = ["+experiment=debug", "logger=csv", "until=train", "train.epochs=12"]


def training(store):
    return lambda: any(file.stat().st_size for file in store.glob("train/*.partial/history.jsonl"))


@pytest.mark.parametrize(
    "number",
    [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.exhaustive)],
    ids=lambda number: number.name,
)
def test_a_stop_signal_checkpoints_and_the_run_goes_on_to_the_same_bits(store, tmp_path, number):
    other = shutil.copytree(store, tmp_path / "other")
    started = Started(tmp_path, *LONG, f"store={store}")
    started.wait_for(training(store))
    started.process.send_signal(number)
    stopped = started.wait().refused("Saved a checkpoint at step", "Interrupted")
    assert stopped.statuses["train"] == "failed"
    resumed = in_process(tmp_path, *LONG, f"store={store}").ok()
    assert f"at step {resumed.metrics('train')['resumed_from_step']}." in stopped.output
    assert resumed.weights() == in_process(tmp_path, *LONG, f"store={other}").weights()


@pytest.mark.full
def test_resuming_with_another_number_of_ranks(store, tmp_path):
    common = [*LONG, "train.epochs=4", "trainer.accelerator=cpu"]
    reference = in_process(tmp_path, *common, f"store={shutil.copytree(store, tmp_path / 'other')}")
    started = Started(tmp_path, *common, f"store={store}", "trainer=fsdp", "trainer.devices=2")
    started.wait_for(training(store))
    started.process.terminate()
    started.wait().refused("Saved a checkpoint")
    resumed = in_process(tmp_path, *common, f"store={store}").ok()
    assert 0 < resumed.metrics("train")["resumed_from_step"] < resumed.metrics("train")["steps"]
    assert_same_training(resumed, reference)


@pytest.mark.full
def test_no_process_outlives_a_killed_run(store, tmp_path, vllm_v1):
    """It has the older vLLM, as the interpreted runner would take minutes over the replies."""
    busy = [
        "trainer=ddp",
        "trainer.devices=2",
        "generate.mode=online",
        "generate.online_devices=1",
        "generate.backend=vllm",
    ]
    started = Started(tmp_path, *LONG, f"store={store}", *busy)
    started.wait_for(training(store))
    processes = family(started)
    assert len(processes) >= 4  # the stage, its ranks, and the target's
    started.process.kill()
    assert_all_end(processes)


@pytest.mark.full
def test_kills_in_every_stage_end_in_the_same_bits(tmp_path):
    settings = ["+experiment=debug", "logger=csv", "data.own_prompts=300", "generate.shard_rows=6"]
    settings += ["trainer.checkpoint_steps=1", "train.input_noise=0.05", "generate.temperature=0.7"]
    reference = cli(tmp_path, *settings, f"store={tmp_path / 'unbroken'}").ok()
    store, chance = tmp_path / "store", random.Random(0)

    def progress(stage):
        pattern = {"generate": "shards/*.json", "train": "checkpoints/*.ckpt"}.get(stage)
        return set(store.glob(f"{stage}/*.partial/{pattern}")) if pattern else None

    killed = []
    for stage, kills in zip(STAGES, [1, 2, 2, 1, 1], strict=True):
        for _ in range(kills):
            before, started = progress(stage), Started(tmp_path, *settings, f"store={store}")
            if before is None:
                started.wait_for((started.folder / "logs" / stage / "job.json").exists)
                time.sleep(chance.uniform(0.1, 0.6) * reference.results["stages"][stage]["seconds"])
            else:  # most of these stages' time here is start-up, so wait until they are at work
                started.wait_for(lambda: progress(stage) - before)  # noqa: B023
                time.sleep(chance.uniform(0, 0.25))
            processes = family(started)
            started.process.kill()
            assert_all_end(processes)
            killed.append(started.wait().code)
            if stage == "train" and not (published := list(store.glob("train/*/manifest.json"))):
                step = max(int(path.stem.split("-")[1]) for path in progress(stage))
    assert killed == [-signal.SIGKILL] * 7
    assert not published

    final = cli(tmp_path, *settings, f"store={store}").ok()
    assert final.metrics("generate")["resumed_shards"] >= 2
    assert final.metrics("train")["resumed_from_step"] == step >= 2
    assert final.weights() == reference.weights()
    assert final.curve("loss") == reference.curve("loss")
    for name in ("acceptance_by_position", "identical_outputs"):
        assert final.metrics("evaluate")[name] == reference.metrics("evaluate")[name]
    assert not list(store.glob("*/*.partial"))


@pytest.mark.full
def test_a_truncated_shard_is_named_and_then_rebuilt_alone(run):
    sharded = ["generate.shard_rows=30", "until=train"]
    first = run(*sharded).ok()
    damaged, *others = sorted(first.path("generate").glob("states/train-*"))
    times = [file.stat().st_mtime_ns for file in others]
    os.truncate(damaged, 5000)
    run(*sharded, "train.lr=0.02").refused(damaged.name, "truncated", "again")
    mended = run(*sharded, "force=[train]").ok()
    assert mended.ran == ["generate", "train"]
    assert [file.stat().st_mtime_ns for file in others] == times
    assert_same_training(mended, run(*sharded, f"store={first.folder / 'store'}"))


def test_a_truncated_checkpoint_gives_way_to_the_one_before(run, store, monkeypatch):
    from specflow.formats.native import NativeFormat

    with monkeypatch.context() as patch:
        patch.setattr(NativeFormat, "write", None)  # so that it fails with its checkpoints in place
        run("until=train").refused()
    earlier, latest = sorted(store.rglob("*.ckpt"))
    os.truncate(latest, 1000)
    resumed = run("until=train").ok()
    assert resumed.metrics("train")["resumed_from_step"] == int(earlier.stem.split("-")[1])


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=40m", "tmpfs", disk]).returncode:
        pytest.skip("mounting a small file system takes root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize(("stage", "room"), [("generate", 10_000_000), ("train", 1_000_000)])
@pytest.mark.full
def test_a_full_disk_is_named_and_the_run_goes_on_once_there_is_room(
    store, small_disk, tmp_path, stage, room
):
    for kind in ["prepare"] if stage == "generate" else ["prepare", "generate"]:
        shutil.copytree(store / kind, small_disk / kind)
    command = ["+experiment=debug", f"store={small_disk}", "until=train"]
    command += ["plan.disk_gb=1"]  # as if it had filled up after the run's own check
    command += ["generate.shard_rows=20"] * (stage == "generate")
    filler = small_disk / "filler"
    filler.write_bytes(bytes(shutil.disk_usage(small_disk).free - room))
    full = cli(tmp_path, *command, "logger=csv").refused(f"{stage}: The disk is full", "again")
    assert not list(small_disk.glob(f"{stage}/*/manifest.json"))
    assert full.statuses[stage] == "failed"
    filler.unlink()
    done = in_process(tmp_path, *command).ok()
    assert done.metrics(stage)["resumed_shards" if stage == "generate" else "resumed_from_step"] > 0
