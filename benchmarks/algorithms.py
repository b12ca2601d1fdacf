"""The acceptance length of every algorithm on the demo's data, after about equal training time.

    python benchmarks/algorithms.py

Further overrides go to every run. Each run trains on one core, and is scored on the held-out rows.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from common import SMALL, results

from specflow.base.acceptance import greedy_steps
from specflow.base.files import read_json
from specflow.base.hardware import cores
from specflow.base.hub import Repository
from specflow.base.intervals import acceptance_interval, counts_by_prompt, length_of
from specflow.drafts.builtin import METHODS
from specflow.formats import read_header
from specflow.states.config import DESCRIPTION
from specflow.states.corpus import Corpus
from specflow.states.packing import Pack
from specflow.states.sources import StoredStates
from specflow.target.config import Target
from specflow.target.head import load_head
from specflow.training.data_module import Split
from specflow.training.distillation import Distillation
from specflow.training.losses import kl
from specflow.training.validation import predict

SHARED = ["+experiment=smollm2_documents", "until=train"]
SHARED += ["train.join_tokens=null", "train.text_share=null"]
RUNS = [  # The epochs, and the presets' shares of anchors, make the times about equal.
    "draft=eagle3_copying train.epochs=3",
    "draft=peagle draft.copy_range=1500 train.epochs=3",
    "draft=dspark_copying",
    "draft=dflash_copying",
    "draft=dflash2_copying",
]
DRAFT_TOKENS = (3, 7)
MEASURED_TOKENS = 48  # of each reply, as in the experiment


def held_out_pack(states: Path, hidden_size: int) -> Pack:
    corpus = Corpus(states, "held_out")
    width = (len(read_json(states / DESCRIPTION)["layers"]) + 1, hidden_size)
    split = Split(corpus, StoredStates(corpus), width)
    return split.read(range(len(corpus))).to(torch.device("cpu"))


def acceptance_cells(job: dict[str, Any], target: Target) -> list[str]:
    """Predict the acceptance length with its interval, for each number of draft tokens."""
    folder, head = Repository(f"{job['train']['path']}/draft"), load_head(target)
    algorithm = METHODS[read_header(folder).algorithm]().trained()
    header, weights = algorithm.read(target, folder)
    draft = algorithm.build(header.architecture)
    draft.restore(weights)
    distillation = Distillation(draft, head, kl, temperature=1.0, bf16=False)
    pack = held_out_pack(Path(job["generate"]["path"]), head.config.hidden_size)

    cells = []
    for tokens in DRAFT_TOKENS:
        _, rows = predict(distillation, [pack], tokens, MEASURED_TOKENS, bf16=False)
        counts = [greedy_steps(row.runs, tokens).counts for row in rows]
        prompt_counts = counts_by_prompt([row.prompt for row in rows], counts)
        low, high = acceptance_interval(prompt_counts, tokens)
        cells.append(f"{length_of(prompt_counts):.3f} ({low:.2f} to {high:.2f})")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    overrides = parser.parse_args().overrides

    def train(run: str) -> dict[str, Any]:
        (job,) = results(*SHARED, *run.split(), *overrides, threads=1)
        return job

    results(*SHARED, *overrides, "until=generate")
    with ThreadPoolExecutor(cores()) as pool:
        jobs = list(pool.map(train, RUNS))
    # A cached stage reports no time, but its manifest keeps the time that it took.
    seconds = [read_json(Path(job["train"]["path"], "manifest.json"))["seconds"] for job in jobs]

    target = Target(path=SMALL).resolve()
    print(f"The first run took {seconds[0]:.0f} s")
    print("| Overrides | Time | 3 draft tokens | 7 draft tokens |\n|---|---|---|---|")
    for run, job, run_seconds in zip(RUNS, jobs, seconds, strict=True):
        cells = " | ".join(acceptance_cells(job, target))
        print(f"| `{run}` | {run_seconds / seconds[0]:.2f}x | {cells} |", flush=True)


if __name__ == "__main__":
    main()
