"""How a node's GPUs are shared between copies of the target and the trainer."""

import pytest

from specflow.base.errors import UserError
from specflow.base.hardware import Gpu
from specflow.cli.sweep_devices import gpus_needed
from specflow.generation import placement
from specflow.generation.config import Generation
from specflow.target.config import Target
from tests.support import compose


@pytest.mark.parametrize(
    ("target", "settings", "generating", "online", "trainer"),
    [
        ({}, {}, list("01234567"), [], "01234567"),
        ({}, {"mode": "hybrid"}, list("01234567"), ["7"], "0123456"),
        ({"vllm_args": {"quantization": "fp8"}}, {}, list("01234567"), ["7"], "0123456"),
        ({}, {"devices": 2, "online_devices": 3}, ["0", "1"], ["5", "6", "7"], "01234"),
        ({"device_map": "auto"}, {}, ["0,1,2,3,4,5,6,7"], ["4,5,6,7"], "0123"),
        (
            {"vllm_args": {"tensor_parallel_size": 4}},
            {"backend": "vllm"},
            ["0,1,2,3", "4,5,6,7"],
            ["4,5,6,7"],
            "0123",
        ),
    ],
)
def test_which_gpus_the_target_and_the_trainer_get(
    monkeypatch, tiny, target, settings, generating, online, trainer
):
    monkeypatch.setattr(placement, "gpus", lambda: [Gpu(str(i), "GPU") for i in range(8)])
    target = Target(path=tiny.path, device="cuda", **target)
    settings = Generation(**{"mode": "online"} | settings)

    def visible(copies):
        return [copy["CUDA_VISIBLE_DEVICES"] for copy in copies]

    assert visible(placement.generating_copies(target, settings)) == generating
    placed = placement.place_target(target, settings, trainer_on_gpu=True)
    assert (visible(placed.servers), placed.trainer_gpus) == (online, list(trainer))
    assert placed.colocated == (not online)
    with pytest.raises(UserError, match="8 are visible"):
        placement.generating_copies(target, settings.model_copy(update={"devices": 9}))


@pytest.mark.parametrize(("mode", "needed"), [("stored", 6), ("online", 7), ("hybrid", 7)])
def test_a_sweeps_job_gets_the_gpus_that_a_copy_of_its_target_spans(mode, needed):
    overrides = ["+experiment=debug", "generate.backend=vllm", f"generate.mode={mode}"]
    overrides += ["+target.vllm_args={tensor_parallel_size:2,pipeline_parallel_size:3}"]
    assert gpus_needed(compose(*overrides)) == needed
