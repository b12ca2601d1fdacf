"""What each choice of the recipe is worth, and how much training it saves against speculators'.

    python benchmarks/recipe.py sweeps data.path=prompts.jsonl
    python benchmarks/recipe.py lengths data.path=prompts.jsonl
    python benchmarks/recipe.py larger data.path=prompts.jsonl
    python benchmarks/recipe.py blocks data.path=prompts.jsonl
    python benchmarks/recipe.py race

Further overrides go to every run. Each run trains on one core, and is judged on held-out prompts.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from common import LARGE, results

from specflow.base.acceptance import expected_acceptance, greedy_steps
from specflow.base.files import read_jsonl
from specflow.base.hardware import cores
from specflow.training.config import PREDICTIONS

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
# Each has as many slots in a step as DSpark's default, which is a quarter of the anchors with 8.
BLOCK_SWEEPS = [
    "seed=0",
    "draft.block_size=4 draft.anchor_share=0.5",
    "draft.block_size=3 draft.anchor_share=0.67",
    "draft.slot_decay=1.5",
    "draft.slot_weights=dpace",
    "train.lr=3.5e-3",
]
# The defaults of speculators 0.9, where they differ from ours.
THEIRS = [
    *("draft.init_from_target=false", "draft.step_decay=1", "draft.depth_share=1"),
    *(f"draft.{flag}=true" for flag in ("norm_before_residual", "norm_before_fc", "norm_output")),
    *("train.loss=kl", "train.teacher_temperature=1", "train.momentum=0.95"),
    *("train.weight_decay=0.1", "train.warmup=0.01"),
]


def train(overrides: list[str]) -> list[dict[str, Any]]:
    jobs = results(*overrides, "until=train", threads=1)
    return [
        stage["metrics"] | {"seconds": stage["seconds"]} | with_three_draft_tokens(stage["path"])
        for stage in (job["train"] for job in jobs)
    ]


def with_three_draft_tokens(folder: str) -> dict[str, Any]:
    """A block draft's own figure is for its whole block, so two sizes would not compare."""
    rows = read_jsonl(Path(folder) / PREDICTIONS)
    runs = [row["runs"] for row in rows if row.get("draft_tokens") in (None, 3)]
    return expected_acceptance([greedy_steps(row, 3) for row in runs])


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
        "speculators": [*THEIRS, "train.lr=1e-3"],
        "specflow": ["train.max_steps=15,20,30"],
        "speculators, at our rate": [*THEIRS, "train.max_steps=30"],
    }
    found = list(pool.map(train, [[*shared, "force=[train]", *own] for own in runs.values()]))
    print("| Recipe | Steps | Acceptance length | Less time |\n|---|---|---|---|")
    for name, jobs in zip(runs, found, strict=True):
        for job in jobs:
            saved = found[0][0]["seconds"] / job["seconds"]
            print(f"| {name} | {job['steps']} | {job['acceptance_length']:.3f} | {saved:.1f}x |")


def main() -> None:
    search = "+experiment=smollm2_search"
    parts = {
        "sweeps": (partial(sweeps, SWEEPS), [search]),
        "lengths": (lengths, [search, *MORE_DATA]),
        "larger": (partial(sweeps, LARGER_SWEEPS), [search, *LARGER_TARGET]),
        "blocks": (partial(sweeps, BLOCK_SWEEPS), [search, *MORE_DATA, "draft=dspark"]),
        "race": (race, ["+experiment=smollm2_chat"]),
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
