"""What training on long prompts with short replies costs, against the target's prefill of them.

    python benchmarks/long_prompts.py
    python benchmarks/long_prompts.py --tokens 4000 --drafts eagle3 -- generate.replies=data

The prefill is Transformers' forward pass over each prompt, with its fused causal attention, no
cache and no logits. Against it stand the whole `generate` and `train` stages, on one training, one
validation and one held-out row, for the tiny target. `train` takes three steps on its one row, so
that it makes as many training passes as there are prefills, and validates on top of that. Each
figure is from a fresh process with one thread, and leaves out its imports: CPU time, and the peak
memory that it adds. It needs Linux.
"""

import argparse
import ctypes
import multiprocessing
import random
import re
import string
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Any

import hydra
import torch
from common import run_as_stages_do
from transformers import AutoModelForCausalLM

from specflow import Stage
from specflow.base.files import write_jsonl
from specflow.cli.config import packaged_folder, register_defaults
from specflow.cli.job import run_job
from specflow.flow.results import Job, Results
from specflow.target.tiny import tiny_target

ROWS = 3


def memory_mb(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 1024


def measure(work: Callable[[], object]) -> tuple[float, float]:
    """Return the CPU seconds and the added megabytes."""
    held, started = memory_mb("VmRSS"), time.process_time()
    work()
    return time.process_time() - started, memory_mb("VmHWM") - held


def in_fork(work: Callable[[], object]) -> tuple[float, float]:
    """`measure` the work in a process of its own."""
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be used again, and not be counted
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(measure(work)))
    process.start()
    sender.close()
    process.join()
    seconds, megabytes = receiver.recv()
    return seconds, megabytes


def write_prompts(folder: Path, tokens: int) -> Path:
    """The tiny target has a token for each letter."""
    chance = random.Random(0)
    prompts = ["".join(chance.choices(string.ascii_letters, k=tokens)) for _ in range(ROWS)]
    folder.mkdir()
    rows = ({"prompt": prompt, "response": "A short reply. " * 4} for prompt in prompts)
    write_jsonl(folder / "rows.jsonl", rows)
    return folder


@torch.inference_mode()
def prefill(tokens: int) -> None:
    model = AutoModelForCausalLM.from_pretrained(tiny_target(), attn_implementation="sdpa").model
    for _ in range(ROWS):
        model(torch.randint(model.config.vocab_size, (1, tokens)), use_cache=False)


def run_until(stage: str, folder: Path, overrides: list[str]) -> dict[str, Any]:
    """Run a stage in this process, after any that it needs and that are not stored yet."""
    overrides = [
        *("+experiment=debug", "logger=csv", f"store={folder}/store", f"until={stage}"),
        *(f"data.path={folder}/rows.jsonl", "data.held_out=1", "data.validation=1"),
        *("data.max_length=32768", f"train.epochs={ROWS}", *overrides),
    ]
    with hydra.initialize_config_dir(str(packaged_folder("conf")), version_base="1.3"):
        config = hydra.compose("config", overrides)
    job = Job(Path(tempfile.mkdtemp(dir=folder)), Results(invocation=stage, overrides=overrides))
    with redirect_stdout(StringIO()):
        run_job(config, job)
    assert job.results.status == "ok", job.results.error
    return job.results.stages[stage].metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32_000, help="of each prompt")
    parser.add_argument("--reply-tokens", type=int, default=128)
    parser.add_argument("--drafts", nargs="+", default=["eagle3", "dflash"])
    parser.add_argument("overrides", nargs="*", help="for specflow")
    options = parser.parse_args()
    run_as_stages_do()
    torch.set_num_threads(1)
    register_defaults()
    Stage.isolated = False
    overrides = [f"generate.max_new_tokens={options.reply_tokens}", "generate.replies=target"]
    overrides += options.overrides
    by_draft = {draft: [f"draft={draft}", *overrides] for draft in options.drafts}

    with tempfile.TemporaryDirectory() as name:
        warm_up = write_prompts(Path(name, "warm-up"), 16)
        for settings in by_draft.values():
            run_until("train", warm_up, [*settings, "generate.max_new_tokens=8"])
        folder = write_prompts(Path(name, "long"), options.tokens)
        first = by_draft[options.drafts[0]]
        assert run_until("prepare", folder, first)["rows"] == ROWS  # none was too long
        works = {
            "prefill": partial(prefill, options.tokens),
            "generate": partial(run_until, "generate", folder, first),
            **{
                f"train {draft}": partial(run_until, "train", folder, settings)
                for draft, settings in by_draft.items()
            },
        }
        costs = {}
        for label, work in works.items():
            seconds, megabytes = costs[label] = in_fork(work)
            ratio = seconds / costs["prefill"][0]
            print(f"{label:14}{seconds:7.1f} s {ratio:6.2f}x {megabytes:6.0f} MB", flush=True)
        stored = run_until("generate", folder, first)
        print(f"{stored['tokens']} tokens, of which {stored['reply_tokens']} are in replies")


if __name__ == "__main__":
    main()
