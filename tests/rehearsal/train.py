"""Run an experiment's `train` stage on a fake H100, and report what a step costs."""

from contextlib import contextmanager

from specflow.planning.config import Planning
from tests.full_size import FullSizeRun
from tests.rehearsal import stand_ins
from tests.rehearsal.builder import build_kernels
from tests.rehearsal.driver import graph_count
from tests.rehearsal.fake_device import Account, FakeDevice
from tests.rehearsal.gpus import GPUS

SAMPLES = 2000  # in an epoch
MEASURED_STEPS = (2, 3)  # the first also logs, and the last also validates


def balance(data_module):
    """Over a whole epoch: the share of passes that are fillers, and the busiest rank's load."""
    lengths = data_module.splits["train"].corpus.lengths
    steps = [data_module.shares("train", batch) for batch in data_module.epoch_batches(0)]
    passes = [samples for step in steps for rank in step for samples in rank]
    loads = [[sum(lengths[samples].sum() for samples in rank) for rank in step] for step in steps]
    return {
        "filler_share": sum(not samples for samples in passes) / len(passes),
        "busiest_rank": float(sum(map(max, loads)) / (sum(map(sum, loads)) / len(loads[0]))),
    }


def rehearse(folder, model, ranks, *overrides):
    """`model` is a target of tests/target_configs.py."""
    device, ranks, steps = FakeDevice(), int(ranks), MEASURED_STEPS[-1] + 1
    report = {"graphs": []}  # after each step, up to the last measured one

    @contextmanager
    def around_step_end(callback):
        if callback.module.step <= MEASURED_STEPS[-1]:
            report["graphs"].append(graph_count())
        yield
        if callback.module.step == MEASURED_STEPS[0] - 1:
            device.account = Account()
        if callback.module.step == MEASURED_STEPS[-1]:
            report.update(balance(callback.data_module))
            report["waits"] = dict(device.account.waits)
            report["step_tflop"] = device.account.flops / len(MEASURED_STEPS) / 1e12
            report["collective_gb"] = device.account.collective_bytes / len(MEASURED_STEPS) / 1e9

    with Planning(gpu="h100", gpus=ranks).assumed():
        overrides = [*overrides, f"train.max_steps={steps}", "dry_run=true", "plan.gpu=h100"]
        run = FullSizeRun.make(folder, model, overrides, SAMPLES)
        planned = run.planned()
        report["shared_memory"] = build_kernels(GPUS["h100"])
        stand_ins.fake_cuda(device, ranks)
        stand_ins.fake_causal_attention(device)
        stand_ins.count_flex_attention(device)
        stand_ins.no_values()
        if ranks > 1:
            stand_ins.fake_ranks(ranks)
            run.context.is_worker = True
        with device:
            run.train(around_step_end)
    return report | {
        "peak_gb": device.peak_bytes / 1e9,
        "planned_step_tflop": planned.flops / steps / ranks / 1e12,
        "planned_peak_gb": planned.memory.peak / 1e9,
    }
