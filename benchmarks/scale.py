"""How time and peak memory grow with ten times the data.

    python benchmarks/scale.py prepare
    python benchmarks/scale.py train --store outputs/store    # after the demo, or it is run first

Both sizes are measured in one run, and `prepare` gets distinct prompts. Time is the stage's
wall-clock time and the run's CPU time, start-up included. Memory is the peak of all the run's
processes together, sampled five times a second. A page that several share counts once (PSS).
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from specflow import Context, Stage

DEMO = ["+experiment=smollm2_chat", "logger=csv"]
# A narrow draft and one step, so that reading the states weighs more than it does in the demo.
LIGHT = ["draft.intermediate_size=64", "draft.vocab_size=256", "draft.ttt_steps=1"]
LIGHT += ["train.optimizer=adamw", "train.epochs=1"]
PIPELINE = """
extends: train
stages:
  repeat: {_target_: scale.Repeat, needs: [generate], settings: {times: "${extra.times}"}}
  train: {needs: {generate: repeat}}
"""


class Repeat(Stage):
    """A store of states with each training shard in it several times, as separate files."""

    inputs = ("generate",)
    times: int

    def run(self, context: Context) -> None:
        source, folder = context.inputs["generate"], context.folder
        shutil.copytree(source, folder, dirs_exist_ok=True)
        for copy in range(1, self.times):
            for file in source.glob("*/train-*"):
                to = folder / file.parent.name / file.name.replace("train-", f"train-{copy}x")
                if file.parent.name == "shards":
                    to.write_text(file.read_text().replace("train-", f"train-{copy}x"))
                else:
                    shutil.copyfile(file, to)


def memory_mb(process: psutil.Process) -> float:
    """Return the memory of a process and all its descendants."""
    total = 0
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.Error):  # it has just ended
            total += member.memory_full_info().pss
    return total / 1e6


def measure(stage: str, work: Path, *overrides: str) -> dict[str, float]:
    folder = tempfile.mkdtemp(dir=work)
    command = [sys.executable, "-m", "specflow", *DEMO, *overrides, f"hydra.run.dir={folder}"]
    paths = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    before, peak_mb = os.times(), 0.0
    process = psutil.Popen([*command, f"until={stage}"], env=env, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        peak_mb = max(peak_mb, memory_mb(process))
        time.sleep(0.2)
    if process.returncode:
        sys.exit(f"{stage} failed")
    after = os.times()
    cpu_seconds = after.children_user + after.children_system
    cpu_seconds -= before.children_user + before.children_system
    result = json.loads(Path(folder, "results.json").read_text())["stages"][stage]
    return {"seconds": result["seconds"], "CPU seconds": cpu_seconds, "peak MB": peak_mb}


def prepare(work: Path, rows: int) -> dict[str, float]:
    chance, data = random.Random(0), work / f"{rows}.jsonl"
    words = Path(__file__).read_text().split()
    with data.open("w") as file:
        for row in range(rows):
            question, reply = (" ".join(chance.choices(words, k=count)) for count in (15, 80))
            turns = [("user", f"{row}: {question}"), ("assistant", reply)]
            messages = [{"role": role, "content": content} for role, content in turns]
            file.write(json.dumps({"messages": messages}) + "\n")
    return measure("prepare", work, f"data.path={data}", "data.max_samples=null", f"store={work}/s")


def train(work: Path, times: int, store: Path) -> dict[str, float]:
    measure("generate", work, f"store={store}")
    for kind in ("prepare", "generate"):  # linked, so that nothing is left in the demo's store
        (work / "s").mkdir(exist_ok=True)
        if not (work / "s" / kind).exists():
            (work / "s" / kind).symlink_to(store.resolve() / kind)
    (work / "repeated.yaml").write_text(PIPELINE)
    overrides = [
        f"pipeline={work}/repeated.yaml",
        f"+extra.times={times}",
        f"store={work}/s",
        *LIGHT,
    ]
    measure("repeat", work, *overrides)
    return measure("train", work, *overrides)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=["prepare", "train"])
    parser.add_argument("--store", type=Path, default="outputs/store")
    parser.add_argument("--rows", type=int, default=10_000, help="of the smaller data set")
    parser.add_argument("--target", help="in the place of the demo's")
    options = parser.parse_args()
    if options.target:
        DEMO.append(f"target.path={options.target}")
    with tempfile.TemporaryDirectory() as name:
        if options.stage == "prepare":
            small, large = (prepare(Path(name), times * options.rows) for times in (1, 10))
        else:
            small, large = (train(Path(name), times, options.store) for times in (1, 10))
    for key in small:
        print(f"{key:12} {small[key]:8.0f} {large[key]:8.0f} {large[key] / small[key]:6.2f}x")


if __name__ == "__main__":
    main()
