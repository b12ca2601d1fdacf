"""The training step against speculators', with the same weights, batch and loss.

    python benchmarks/training.py

With a GPU it takes an 8B target's shapes, bfloat16, FlexAttention and torch.compile on both sides.
On a CPU it takes SmolLM2-135M's and float32, and speculators runs its dense fallback. Weights and
states are random, but for the part that times reading the demo's.
"""

import argparse
import ctypes
import gc
import re
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import (
    TOY,
    in_turns,
    matmul_peak,
    run_as_stages_do,
    stage_paths,
    time_shares,
    timed,
)
from contests import (
    DEVICE,
    DTYPE,
    GPU,
    HEADS,
    HIDDEN,
    KV_HEADS,
    PACK,
    DSparkContest,
    Eagle3Contest,
    Step,
)
from torch.profiler import ProfilerActivity, profile

from specflow.drafts.nn.attention import attend_runs
from specflow.states.corpus import Corpus
from specflow.states.packing import batch_by_tokens
from specflow.states.sources import StoredStates
from specflow.training.data_module import Split

REPEATS = 1 if TOY else 20 if GPU else 3
SPEED_CASES = [  # the contest, the draft's vocabulary, and the supervised share of the tokens
    (Eagle3Contest, 8192, 0.25),
    (Eagle3Contest, 8192, 0.5),
    (Eagle3Contest, 8192, 0.9),
    (Eagle3Contest, 32000, 0.5),
    (DSparkContest, 8192, 0.9),
]


def memory(peak: bool = False) -> int:
    """Bytes in use, from which a new peak is counted; or that peak."""
    if not peak:
        gc.collect()
    if GPU:
        if not peak:
            torch.cuda.reset_peak_memory_stats()
        return torch.cuda.max_memory_allocated()
    if not peak:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def linear_flops(step: Step) -> int:
    """Count with torch's default kernel, because the profiler does not count oneDNN's."""
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        profile(activities=[ProfilerActivity.CPU], with_flops=True) as profiler,
    ):
        step()
    return sum(call.flops for call in profiler.key_averages() if call.key.endswith("mm"))


def speed(folder: str) -> None:
    """The ceiling is the ratio if our step were only its linear layers, at the matmul peak.

    A shared machine's speed drifts, so the peak is the best of those before and after each row.
    """
    peak_now = partial(matmul_peak, torch.empty(0, device=DEVICE, dtype=DTYPE))
    columns = "Draft | Vocabulary | Supervised | Speed | Of the peak | Ceiling | Losses | Profile"
    print(f"| {columns} |\n{'|---' * 8}|")
    for contest_class, size, share in SPEED_CASES:
        contest = contest_class(folder, size, share)
        our_step, their_step = contest.ours(), contest.theirs()
        peak_before = peak_now()
        ours, theirs = in_turns([our_step, their_step], REPEATS)
        peak = max(peak_before, peak_now())
        at_peak = linear_flops(our_step) / peak
        print(
            f"| {contest.method.name} | {size} | {share:.0%} | {theirs / ours:.2f}x "
            f"| {at_peak / ours:.0%} of {peak / 1e9:.0f} GFLOPS | {theirs / at_peak:.2f}x "
            f"| {our_step():.4f}, {their_step():.4f} "
            f"| {'' if GPU else time_shares(our_step)} |",
            flush=True,
        )


def peak_memory(folder: str) -> None:
    contest, peaks = Eagle3Contest(folder, 150_000), []
    for make in (contest.ours, contest.theirs):
        before, work = memory(), make()
        memory()
        work()
        peaks.append(memory(peak=True) - before)
        del work
    sizes = " and ".join(f"{peak / 1e9:.2f} GB" for peak in peaks)
    print(f"Peak memory with 150k tokens, weights included: {sizes}: {peaks[0] / peaks[1]:.2f}x")


def attention() -> None:
    """Of the third step of training-time test, on every row."""

    def attend(tokens: int, document: int) -> None:
        shapes = [(tokens, 1, HEADS), (2, tokens, KV_HEADS), (2, tokens, 2, KV_HEADS)]
        query, context, own = (
            torch.ones(*shape, HIDDEN // HEADS, device=DEVICE, dtype=DTYPE, requires_grad=True)
            for shape in shapes
        )
        lengths = [document] * (tokens // document)
        attend_runs(query, torch.arange(tokens), context, own, lengths).sum().backward()

    print("| Pack | Document | Time | Memory |\n|---|---|---|---|")
    found = []
    for sizes in [(2048, 512), (16384, 512), (16384, 4096), (16384, 16384)]:
        work = partial(attend, *sizes)
        seconds = in_turns([work], REPEATS)[0] if GPU or sizes[1] == 512 else None
        before, once = memory(), timed(work)
        found.append((seconds or once, memory(peak=True) - before))
        ratios = " | ".join(f"{a / b:.1f}x" for a, b in zip(found[-1], found[0], strict=True))
        print(f"| {sizes[0]} | {sizes[1]} | {ratios} |", flush=True)


def loading(folder: str, store: str) -> None:
    """Reading runs beside the step, so this is the most that it can cost."""
    states = stage_paths("+experiment=smollm2_chat", f"store={store}", "until=generate")
    corpus = Corpus(states["generate"], "train")
    split = Split(corpus, StoredStates(corpus), (4, 576))
    work = batch_by_tokens(np.random.RandomState(0).permutation(len(corpus)), corpus.lengths, PACK)
    reading = sum(timed(partial(split.read, batch.tolist())) for batch in work) / len(work)
    (stepping,) = in_turns([Eagle3Contest(folder, 8192).ours()], REPEATS)
    print(f"Reading a pack takes {reading / stepping:.1%} of a step")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="speed, memory, attention, loading; default: all")
    parser.add_argument("--store", default="outputs/store")
    options = parser.parse_args()
    run_as_stages_do()
    with tempfile.TemporaryDirectory() as folder:
        parts = {
            "speed": partial(speed, folder),
            "memory": partial(peak_memory, folder),
            "attention": attention,
            "loading": partial(loading, folder, options.store),
        }
        for name in options.parts or parts:
            parts[name]()


if __name__ == "__main__":
    main()
