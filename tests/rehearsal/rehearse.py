"""Run an experiment's `train` stage on fake CUDA tensors, and print what a step costs.

    python -m tests.rehearsal.rehearse llama3_8b 8 +experiment=llama3_eagle3

It checks no values, no kernel, no NCCL behaviour and no fragmentation.
"""

import argparse
import ctypes
import json
import os
import subprocess
import tempfile
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

SAMPLES = 2000  # in an epoch
MEASURED_STEPS = (2, 3)  # the first also logs, and the last also validates


def load_cuda_guard(folder):
    """This has to come before torch is imported."""
    torch_folder = Path(find_spec("torch").origin).parent
    library = Path(os.environ.get("SPECFLOW_TEST_BUILD", folder)) / "cuda_guard.so"
    if not library.exists():
        source, libraries = Path(__file__).with_name("cuda_guard.cpp"), torch_folder / "lib"
        command = ["g++", "-std=c++20", "-shared", "-fPIC", source, "-o", library]
        command += [f"-I{torch_folder / 'include'}", f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
        subprocess.run([*command, "-lc10", "-ltorch_cpu"], check=True)
    ctypes.CDLL(str(library))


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


def rehearse(folder, model, ranks, overrides):
    from specflow.planning.config import Planning
    from tests.full_size import FullSizeRun
    from tests.rehearsal import stand_ins
    from tests.rehearsal.fake_device import Account, FakeDevice

    device, steps = FakeDevice(), MEASURED_STEPS[-1] + 1
    report = {}

    @contextmanager
    def around_step_end(callback):
        yield
        if callback.module.step == MEASURED_STEPS[0] - 1:
            device.account = Account()
        if callback.module.step == MEASURED_STEPS[-1]:
            report.update(balance(callback.data_module))
            report["waits"] = dict(device.account.waits)
            report["step_tflop"] = device.account.flops / len(MEASURED_STEPS) / 1e12
            report["collective_gb"] = device.account.collective_bytes / len(MEASURED_STEPS) / 1e9

    with Planning(gpu="h100", gpus=ranks).assumed():
        # Compiled kernels cannot run on fake tensors, so memory is that of the uncompiled ones.
        overrides = [
            *overrides,
            f"train.max_steps={steps}",
            "trainer.compile=false",
            "dry_run=true",
        ]
        run = FullSizeRun.make(folder, model, [*overrides, "plan.gpu=h100"], SAMPLES)
        planned = run.planned()
        stand_ins.fake_cuda(device, ranks)
        stand_ins.fake_attention(device)
        stand_ins.no_values()
        if ranks > 1:
            stand_ins.fake_ranks(ranks)
            run.context.is_worker = True
        with device:
            run.train(around_step_end)
    return report | {
        "peak_gb": device.peak_bytes / 1e9,
        "planned_step_tflop": planned.flops / steps / ranks / 1e12,
        "planned_peak_gb": planned.gpu_memory_gb,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a target of tests/target_configs.py")
    parser.add_argument("ranks", type=int)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        load_cuda_guard(folder)
        print(json.dumps(rehearse(folder, options.model, options.ranks, options.overrides)))


if __name__ == "__main__":
    main()
