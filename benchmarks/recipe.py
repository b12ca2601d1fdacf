"""What each choice of the recipe is worth, and how much training it saves against speculators'.

    python benchmarks/recipe.py sweeps data.path=prompts.jsonl
    python benchmarks/recipe.py lengths data.path=prompts.jsonl
    python benchmarks/recipe.py larger data.path=prompts.jsonl
    python benchmarks/recipe.py race

Further overrides go to every run. Each run trains on one core, and is judged on held-out prompts.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from common import LARGE, print_table, results

from specflow.base.hardware import cores

SWEEPS = [
    "seed=0,1",
    "train.teacher_temperature=0.25,1",
    "draft.vocab_size=2048,8192",
    "train.loss=lk,lk_hybrid",
    "train.loss=lk seed=1",
    "draft.init_from_target=false",
    "draft.layer_ids=[2,15,27]",
    "draft.depth_share=0.5",
    "draft.scale_inputs=false",
    "train.optimizer=adamw train.lr=2e-3",
    "train.momentum=0.95",
    "train.lr=1e-3",
]
# These are tried in a short run and in one ten times as long, on more data.
CHANGES_BY_LENGTH = [
    "seed=0",
    "draft.init_from_target=false",
    "train.momentum=0.95",
    "train.lr=3.5e-3",
    "train.teacher_temperature=1",
    "draft.ttt_steps=2",
    "draft.layer_ids=[2,15,27]",
]
MORE_DATA = ["data.max_samples=1800", "data.held_out=128", "train.lr=auto"]
# The same choices for SmolLM2-360M, whose `auto` rate is 4.2e-3.
LARGER_SWEEPS = [
    "seed=0",
    "draft.init_from_target=false",
    "train.momentum=0.95",
    "train.lr=2.1e-3,8.4e-3",
    "train.teacher_temperature=1",
    "draft.ttt_steps=2",
    "draft.layer_ids=[2,16,29]",
]
LARGER_TARGET = [
    f"target.path={LARGE}",
    "data.max_samples=448",
    "train.batch_tokens=1024",
    "train.lr=auto",
]
# The race has the demo's data, and none of its settings for copying.
PLAIN_EAGLE3 = ["draft=eagle3", "draft.vocab_size=4096", "train.join_tokens=null"]
PLAIN_EAGLE3 += ["train.text_share=null", "train.batch_tokens=1536"]
# The defaults of speculators 0.9, where they differ from ours.
THEIRS = [
    *("draft.init_from_target=false", "draft.step_decay=1", "draft.depth_share=1"),
    *(f"draft.{flag}=true" for flag in ("norm_before_residual", "norm_before_fc", "norm_output")),
    *("train.loss=kl", "train.teacher_temperature=1", "train.momentum=0.95"),
    *("train.weight_decay=0.1", "train.warmup=0.01"),
]


def train(overrides: list[str]) -> list[dict[str, Any]]:
    jobs = results(*overrides, "until=train", threads=1)
    return [job["train"]["metrics"] | {"seconds": job["train"]["seconds"]} for job in jobs]


def sweeps(changes: list[str], shared: list[str], pool: ThreadPoolExecutor) -> None:
    found = list(pool.map(train, [[*shared, *sweep.split()] for sweep in changes]))
    print("| Sweep | Acceptance length | Time |\n|---|---|---|")
    for sweep, jobs in zip(changes, found, strict=True):
        lengths = ", ".join(f"{job['acceptance_length']:.3f}" for job in jobs)
        times = ", ".join(f"{job['seconds'] / found[0][0]['seconds']:.2f}x" for job in jobs)
        print(f"| `{sweep}` | {lengths} | {times} |")


def lengths(shared: list[str], pool: ThreadPoolExecutor) -> None:
    runs = [[*shared, change, "train.max_steps=40,400"] for change in CHANGES_BY_LENGTH]
    print("| Change | 40 steps | 400 steps |\n|---|---|---|")
    for change, (short, long) in zip(CHANGES_BY_LENGTH, pool.map(train, runs), strict=True):
        print(
            f"| `{change}` | {short['acceptance_length']:.3f} | {long['acceptance_length']:.3f} |"
        )


def race(shared: list[str], pool: ThreadPoolExecutor) -> None:
    """Both run in this trainer, on the same states and batches, so only the recipe differs."""
    runs = {
        "speculators 0.9": [*THEIRS, "train.lr=1e-3", "train.max_steps=100"],
        "specflow": ["train.max_steps=20,30"],
        "speculators 0.9, at specflow's learning rate": [*THEIRS, "train.max_steps=30"],
    }
    found = list(pool.map(train, [[*shared, "force=[train]", *own] for own in runs.values()]))
    theirs = found[0][0]["seconds"]
    rows = [
        [name, job["steps"], f"{job['acceptance_length']:.3f}", f"{job['seconds'] / theirs:.2f}x"]
        for name, jobs in zip(runs, found, strict=True)
        for job in jobs
    ]
    print_table(["Recipe", "Steps", "Acceptance length", "Training time"], rows)


def main() -> None:
    search = "+experiment=smollm2_search"
    parts = {
        "sweeps": (partial(sweeps, SWEEPS), [search]),
        "lengths": (lengths, [search, *MORE_DATA]),
        "larger": (partial(sweeps, LARGER_SWEEPS), [search, *LARGER_TARGET]),
        "race": (race, ["+experiment=smollm2_eagle3", *PLAIN_EAGLE3]),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    measure, experiment = parts[options.part]
    shared = [*experiment, *options.overrides]
    results(*shared, "until=generate")
    with ThreadPoolExecutor(cores()) as pool:
        measure(shared, pool)


if __name__ == "__main__":
    main()
