"""The training step against speculators', with the same weights, batch and loss.

    python benchmarks/training.py

With a GPU it takes an 8B target's shapes, bfloat16, FlexAttention and torch.compile on both sides.
On a CPU it takes SmolLM2-135M's and float32, and speculators runs its dense fallback. Weights and
states are random.
"""

import argparse
import math
import tempfile
from collections.abc import Iterator

import torch
from common import TOY, in_turns, matmul_peak, print_table, run_as_stages_do
from contests import DEVICE, DTYPE, GPU, DSparkContest, Eagle3Contest, Step
from torch.profiler import ProfilerActivity, profile

REPEATS = 1 if TOY else 20 if GPU else 2
VOCAB_SIZE = 8192
# The contest, and the supervised share of the tokens.
CASES = [(Eagle3Contest, 0.5), (Eagle3Contest, 0.9), (DSparkContest, 0.9)]


def linear_flops(step: Step) -> int:
    """Count with torch's default kernel, because the profiler does not count oneDNN's."""
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        profile(activities=[ProfilerActivity.CPU], with_flops=True) as profiler,
    ):
        step()
    return sum(call.flops for call in profiler.key_averages() if call.key.endswith("mm"))


def speeds(folder: str) -> Iterator[list[str]]:
    peak = matmul_peak(torch.empty(0, device=DEVICE, dtype=DTYPE))
    for contest_class, share in CASES:
        contest = contest_class(folder, VOCAB_SIZE, share)
        our_step, their_step = contest.ours(), contest.theirs()
        if not math.isclose(our_step(), their_step(), rel_tol=0.02):
            raise SystemExit(f"The two steps of {contest.method.name} have different losses.")
        ours, theirs = in_turns([our_step, their_step], REPEATS)
        share_of_peak = linear_flops(our_step) / ours / peak
        name = f"`{contest.method.name}`"
        yield [name, f"{share:.0%}", f"{theirs / ours:.2f}x", f"{share_of_peak:.0%}"]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    run_as_stages_do()
    columns = ["Draft", "Tokens supervised", "Against speculators", "Share of the matmul peak"]
    with tempfile.TemporaryDirectory() as folder:
        print_table(columns, speeds(folder))


if __name__ == "__main__":
    main()
