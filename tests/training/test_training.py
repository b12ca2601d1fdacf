import shutil

import pytest
import torch
from safetensors.torch import load_file

from specflow.training import callback
from specflow.training.config import Training
from specflow.training.module import DraftModule
from specflow.training.optimizers import Muon, schedule
from tests.drafts.mtp_targets import make_mtp_target
from tests.support import USERS_TORCH_ENV, assert_same_training, cli

SHORT = ["until=train", "train.max_steps=14", "trainer.log_every=1", "train.input_noise=0.1"]


@pytest.mark.parametrize("strategy", ["fsdp", "ddp"])
def test_two_ranks_train_as_one_device_does(run, store, tmp_path, strategy):
    # About two samples a batch, over four passes: ranks often have nothing to learn from.
    shared = [*SHORT, "train.batch_tokens=230", "train.train_head=true", "trainer.accelerator=cpu"]
    other = shutil.copytree(store, tmp_path / "other")
    ranks = [f"trainer={strategy}", "trainer.devices=2", "trainer.accumulate=2", f"store={other}"]
    two = cli(
        tmp_path, "+experiment=debug", "logger=csv", *shared, *ranks, env=USERS_TORCH_ENV
    ).ok()
    assert two.metrics("train")["world_size"] == 2
    assert "cpu" not in two.results["versions"]["torch"]  # it is the one that users get
    assert_same_training(two, run(*shared).ok())


def test_accumulation_changes_nothing(run, store, tmp_path):
    other = shutil.copytree(store, tmp_path / "other")
    assert_same_training(run(*SHORT, "trainer.accumulate=3", f"store={other}"), run(*SHORT))


@pytest.mark.parametrize(
    ("option", "step"),
    [
        ("draft=eagle3", 4),
        ("train.optimizer=adamw", 12),
        ("draft=eagle3", 14),
        ("draft=dflash", 8),
        ("draft=peagle", 12),
        pytest.param("draft=mtp", 8, marks=pytest.mark.exhaustive),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(
    run, store, tiny, tmp_path, monkeypatch, option, step
):
    overrides = [*SHORT, option, "trainer.checkpoint_steps=2"]
    if option == "draft=mtp":
        target = make_mtp_target("qwen3_next", tmp_path / "target", tiny.path)
        overrides += [f"target.path={target}", "data.max_length=256", "data.own_prompts=80"]
    unbroken = run(*overrides, f"store={shutil.copytree(store, tmp_path / 'other')}").ok()
    save = callback.TrainingCallback._checkpoint

    def save_and_fail(self, trainer):
        save(self, trainer)
        if self.module.step == step:
            raise RuntimeError("power cut")

    with monkeypatch.context() as patch:
        patch.setattr(callback.TrainingCallback, "_checkpoint", save_and_fail)
        run(*overrides).refused("power cut")
    resumed = run(*overrides).ok()
    assert resumed.metrics("train")["resumed_from_step"] == step
    assert resumed.weights() == unbroken.weights()
    assert resumed.curve("loss") == unbroken.curve("loss")


def test_bf16_trains_with_float32_weights_and_optimizer_state(run):
    half = run("until=train", "train.precision=bfloat16").ok()
    full = run("until=train", "train.precision=float32").ok()
    assert half.metrics("train")["acceptance_length"] > 2
    assert half.curve("loss")[0] != full.curve("loss")[0]
    assert half.curve("loss")[0] == pytest.approx(full.curve("loss")[0], rel=0.02)
    (checkpoint,) = half.path("train").rglob("*.ckpt")
    tensors = load_file(checkpoint)
    assert {name.rpartition("/")[2] for name in tensors} >= {"momentum", "exp_avg", "exp_avg_sq"}
    assert {t.dtype for t in tensors.values() if t.is_floating_point()} == {torch.float32}


def test_the_best_validated_step_is_kept(run):
    # A constant, large rate keeps the score moving.
    noisy = ["until=train", "train.schedule=constant", "train.warmup=0", "train.lr=0.5"]
    whole = run(*noisy, "train.validate_every=1").ok()
    metrics, scores = whole.metrics("train"), whole.curve("val_acceptance_length")
    assert scores[metrics["best_step"] - 1] == max(scores) > scores[-1]
    assert run(*noisy, f"train.max_steps={metrics['best_step']}").weights() == whole.weights()


def test_training_reads_no_layer_of_the_target(tiny, tmp_path):
    from safetensors.torch import save_file

    from specflow.target.config import Target
    from specflow.target.head import load_head

    folder = shutil.copytree(tiny.path, tmp_path / "target")
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    ends = {name: w for name, w in weights.items() if ".layers." not in name}
    save_file(ends, folder / "ends.safetensors")
    files = {name: "ends.safetensors" if name in ends else "absent" for name in weights}
    (folder / "model.safetensors.index.json").write_text(
        str({"weight_map": files}).replace("'", '"')
    )
    assert load_head(Target(path=str(folder))).head.equal(weights["lm_head.weight"])


def test_muon_steps_as_torchs_does():
    torch.manual_seed(0)
    ours, theirs = (torch.nn.Parameter(torch.ones(48, 16)) for _ in range(2))
    optimizers = [
        Muon([{"params": [ours], "muon": True, "momentum": 0.95}], lr=0.1, weight_decay=0.1),
        torch.optim.Muon([theirs], lr=0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(3):
        ours.grad = torch.randn(48, 16)
        theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, atol=5e-3, rtol=0)  # theirs iterates in bfloat16


@pytest.mark.parametrize(
    ("shape", "expected"),
    [("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]), ("cosine", [0.5, 1, 1, 0.854, 0.5, 0.146])],
)
def test_schedules(shape, expected):
    settings = Training(warmup=0.3, schedule=shape)
    assert [schedule(settings, step, 6) for step in range(6)] == pytest.approx(expected, abs=1e-3)


def test_the_default_rate_falls_with_width_and_is_low_for_trained_weights():
    assert [Training().peak_lr(size) for size in (64, 1000, 8000)] == [8e-3, 4e-3, 5e-4]
    assert Training().peak_lr(64, rate_share=0.25) == 2e-3
    assert Training(optimizer="adamw").peak_lr(64) == 1e-3
    assert Training(lr=0.5).peak_lr(8000) == 0.5


def test_figures_that_are_read_late_as_on_a_gpu_are_the_same(run, store, tmp_path, monkeypatch):
    sparse = [*SHORT, "trainer.log_every=6"]
    other = shutil.copytree(store, tmp_path / "other")
    at_once, reads, read = run(*sparse, f"store={other}").ok(), [], DraftModule.read_steps
    monkeypatch.setattr(callback, "_READ_EVERY", {"cpu": 10})
    monkeypatch.setattr(DraftModule, "read_steps", lambda m: reads.append(m.step) or read(m))
    late = run(*sparse).ok()
    assert {1, 6, 10, 12, 14} <= set(reads) and len(reads) < 9
    assert late.curve("loss") == at_once.curve("loss") and late.weights() == at_once.weights()
