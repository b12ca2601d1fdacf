"""Training and generation on a seeded target of Llama-3.1-8B's shape; on a CPU, of a small one.

These print their speeds, which no assertion depends on.
"""

import gc
import time
from contextlib import contextmanager
from itertools import chain

import pytest
import torch

from specflow.base.decode_requests import Request
from specflow.flow.stage import read_history
from specflow.generation.backends import Backends
from specflow.generation.config import Generation
from specflow.planning.config import Planning
from specflow.planning.costs import DraftCosts, target_flops
from specflow.target.config import Target
from tests.full_size import FullSizeRun, seeded_weights, write_target
from tests.gpu.device import DEVICE, ON_GPU, OVERRIDES, counted_waits, on_waits

MODEL = "llama3_8b" if ON_GPU else "small"
STEPS, FIRST_TIMED, LOG_EVERY = 30, 10, 10


@pytest.fixture(autouse=True)
def empty_device():
    yield
    on_waits("default")
    gc.collect()
    torch.cuda.empty_cache()


def test_thirty_steps_never_wait_and_take_the_planned_memory(tmp_path):
    overrides = ["+experiment=llama3_eagle3", *OVERRIDES, f"train.max_steps={STEPS}"]
    overrides += ["trainer.devices=1", *["train.batch_tokens=1024"] * (not ON_GPU)]
    run = FullSizeRun.make(tmp_path, MODEL, overrides, samples=2000, scale=1 if ON_GPU else 0.05)
    ended, graphs, timed_samples = {0: time.monotonic()}, {}, []

    @contextmanager
    def around_step_end(callback):
        step = callback.module.step
        if step % LOG_EVERY == 0 or step == 1:
            on_waits("default")
            torch.get_device_module(DEVICE).synchronize()
            ended[step] = time.monotonic()
            graphs[step] = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        if step == STEPS:
            timed_samples.extend(chain(*callback.data_module.epoch_batches(0)[FIRST_TIMED:STEPS]))
        yield
        if FIRST_TIMED <= step < STEPS:  # compiling waits, so the first steps may
            on_waits("error")

    run.train(around_step_end)
    curves = [point["values"] for point in read_history(run.context.folder)]
    assert curves[-1]["loss"] < curves[0]["loss"]
    assert graphs[FIRST_TIMED] == graphs[STEPS]

    stage, tokens, planned = run.stage, run.tokens(timed_samples), run.planned()
    costs = DraftCosts(stage.draft, stage.target, stage.train)
    flops = costs.flops(tokens) + target_flops(costs.shape, tokens)
    flops += (STEPS - FIRST_TIMED) * costs.optimizer_flops(ranks=1)
    seconds, gpu = ended[STEPS] - ended[FIRST_TIMED], Planning().device()
    peak_gb, planned_speed = curves[-1]["peak_memory_gb"], tokens.tokens * gpu.flops / flops
    print(
        f"\n{gpu.name if ON_GPU else 'CPU'}, torch {torch.__version__}, {graphs[STEPS]} graphs\n"
        f"Until the end of step 1: {ended[1] - ended[0]:.0f} s\n"
        f"Tokens/s: {tokens.tokens / seconds:,.0f}; planned {planned_speed:,.0f}\n"
        f"Share of peak FLOPs: {flops / seconds / gpu.tflops / 1e12:.0%}\n"
        f"Peak memory: {peak_gb:.1f} GB; planned {planned.memory.peak / 1e9:.1f} GB"
    )
    if ON_GPU:
        assert peak_gb == pytest.approx(planned.memory.peak / 1e9, rel=0.15)


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_generation_fits_its_cache_to_memory_and_waits_once_a_step(tmp_path, temperature):
    """One long prompt sizes every slot: 256 of them would take 170 GB at 8B."""
    target = Target(path=str(write_target(tmp_path / "target", MODEL)), device=DEVICE.type)
    count, longest, new_tokens = (256, 5000, 32) if ON_GPU else (8, 300, 4)
    prompts = [range(3, 3 + longest), *(range(4 + n, 40 + n) for n in range(count - 1))]
    requests = [
        Request([token % 300 for token in prompt], new_tokens, temperature=temperature, seed=n)
        for n, prompt in enumerate(prompts)
    ]
    with seeded_weights(), Backends(target, Generation(batch_size=count), 8192) as backends:
        writer, passes = backends.writer(), []
        writer._runner.model.get_decoder().register_forward_hook(lambda *_: passes.append(1))
        slots, started = writer._batch_size(requests), time.monotonic()
        with counted_waits() as waits:
            replies = writer.write(requests, lambda: None)
        seconds = time.monotonic() - started
    assert [len(reply.tokens) for reply in replies] == [new_tokens] * count
    print(
        f"\nGeneration at temperature {temperature}: {slots} slots, {len(passes)} passes of "
        f"{1000 * seconds / len(passes):.0f} ms, {len(waits)} waits"
    )
    if ON_GPU:
        assert slots < count
        assert 0 < len(waits) <= len(passes), set(waits)
