"""Where the tests of this folder run: on a GPU for `make test-gpu`, and otherwise on the CPU."""

import os
import warnings
from contextlib import contextmanager

import torch

DEVICE = torch.device(os.environ.get("SPECFLOW_TEST_DEVICE", "cpu"))
ON_GPU = DEVICE.type == "cuda"
COMPILES = os.environ.get("TORCHDYNAMO_DISABLE") != "1"
OVERRIDES = [f"target.device={DEVICE}", f"trainer.accelerator={DEVICE}", "logger=csv"]
assert not ON_GPU or torch.cuda.is_available(), "`make test-gpu` needs a GPU that torch can use."


def on_waits(action):
    """What torch does when the host waits for the GPU: "default", "warn" or "error"."""
    if ON_GPU:
        torch.cuda.set_sync_debug_mode(action)


@contextmanager
def counted_waits():
    """Yields a list, which gets an entry for each wait once the block has ended."""
    waits = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        on_waits("warn")
        try:
            yield waits
        finally:
            on_waits("default")
    waits += [f"{w.filename}:{w.lineno}" for w in caught if "synchronizing" in str(w.message)]
