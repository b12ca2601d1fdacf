"""The README's forecast, and the demo with its draft, run as a user runs them.

    python benchmarks/demo.py forecast
    python benchmarks/demo.py stages
    python benchmarks/demo.py vllm
    python benchmarks/demo.py unseen --prompts mt_bench.jsonl
    python benchmarks/demo.py refresh --prompts prompts.jsonl
    python benchmarks/demo.py shared

Further overrides go to every run. `stages` runs them all again, and the other parts take what they
need from the store. For `refresh`, each row of the file has a `prompt` and a `category`.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common import SMALL, TOY, print_table, prompts, results, run_as_stages_do
from forecast import write_target

from specflow.base.files import read_jsonl, write_jsonl
from specflow.base.intervals import with_interval
from specflow.chat.template import ChatTemplate
from specflow.decoding.loop import Decoder
from specflow.runtime.runner import TargetRunner
from specflow.target.config import Target

Stages = dict[str, Any]  # as in results.json
Run = Callable[..., Stages]
REQUESTS, REPLY_TOKENS = (20, 8) if TOY else (300, 128)  # of the traffic for a refresh


def seconds_of(stages: Stages) -> float:
    return sum(stage["seconds"] for stage in stages.values())


def forecast(*_: object) -> None:
    """The command of docs/guides/worth-it.md, for a model with Llama-3.1-8B's sizes."""
    with tempfile.TemporaryDirectory() as folder:
        target = write_target(Path(folder), "Llama-3.1-8B")
        command = [sys.executable, "-m", "specflow", "+experiment=llama3_eagle3", "dry_run=true"]
        command += [f"target.path={target}", "data.path=null", "plan.gpu=h100", "plan.gpus=8"]
        command += ["plan.prompt_tokens=1000", "plan.reply_tokens=300", "plan.acceptance=2.2"]
        command += ["plan.concurrency=[1,64]"]
        printed = subprocess.check_output(command, cwd=folder, text=True)
    table = printed[printed.index("\nload ") :].strip().partition("\n\n")[0]
    lines = [line.rstrip() for line in table.splitlines() if "─" not in line]
    print("```text", *lines, "```", sep="\n")


def stage_times(run: Run, _: str) -> None:
    stages = run("engine=torch", "force=[prepare]")
    times = [f"{stage['seconds']:.0f} s" for stage in stages.values()]
    columns = [*(f"`{name}`" for name in stages), "In all"]
    print_table(columns, [[*times, f"{seconds_of(stages) / 60:.1f} minutes"]])


def in_vllm(run: Run, _: str) -> None:
    found = run("engine=vllm")["evaluate"]["metrics"]
    speeds = f"{found['tokens_per_second']:.1f}, against {found['baseline_tokens_per_second']:.1f}"
    lowest, highest = found["speedup_range"]
    speedup = f"{found['speedup']:.2f}x ({lowest:.2f} to {highest:.2f})"
    lines = {
        "acceptance length": with_interval(
            found["acceptance_length"], found["acceptance_interval"]
        ),
        "predicted in training": f"{found['predicted_acceptance_length']:.3f}",
        "n-gram lookup would get": f"{found['lookup_acceptance_length']:.3f}",
        "tokens/s": f"{speeds} without the draft: {speedup}",
        "identical outputs": f"{found['identical_outputs']:.1%}",
    }
    print("```text", *(f"{name:26}{value}" for name, value in lines.items()), "```", sep="\n")


def unseen(run: Run, file: str) -> None:
    """Only the acceptance counts here, so the prompts run many at a time."""
    many_at_once = ["engine=torch", "eval.concurrency=40", "eval.repeats=1"]
    stages = run(f"eval.prompts={file}", f"eval.max_new_tokens={REPLY_TOKENS}", *many_at_once)
    found = stages["evaluate"]["metrics"]
    length, lookup = found["acceptance_length"], found["lookup_acceptance_length"]
    row = [
        found["prompts"],
        with_interval(length, found["acceptance_interval"]),
        f"{lookup:.3f}",
        f"{length / lookup:.2f}x",
        f"{found['outside_vocabulary']:.1%}",
    ]
    columns = ["Prompts", "Acceptance length", "N-gram lookup", "Against lookup"]
    print_table([*columns, "Tokens outside its vocabulary"], [row])


def write_traffic(path: Path, file: str) -> None:
    """Write questions of one category with the target's own replies, as a server logs them."""
    rows = [row for row in read_jsonl(Path(file)) if row["category"] == "gsm8k"][:REQUESTS]
    write_jsonl(path, rows)
    target = Target(path=SMALL).resolve()
    requests = prompts(str(path), target, REQUESTS, REPLY_TOKENS)
    replies = Decoder(TargetRunner(target), batch_size=150).decode(requests)
    template = ChatTemplate(target)
    texts = [template.decode(reply.tokens, special=False) for reply in replies]
    chats = [
        [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": text}]
        for row, text in zip(rows, texts, strict=True)
    ]
    write_jsonl(path, [{"messages": messages} for messages in chats])


def refresh(run: Run, file: str) -> None:
    draft = Path(run("until=train")["train"]["path"]) / "draft"
    with tempfile.TemporaryDirectory() as folder:
        traffic = Path(folder, "traffic.jsonl")
        write_traffic(traffic, file)
        common = ["pipeline=refresh", f"draft.path={draft}", f"data.path={traffic}", "until=gate"]
        runs = {
            replies: run(*common, f"generate.replies={replies}", f"store={folder}/{replies}")
            for replies in ("target", "auto")
        }
    rows = []
    for replies, stages in runs.items():
        gate, seconds = stages["gate"]["metrics"], seconds_of(stages)
        lengths = f"{gate['baseline_acceptance_length']:.2f} to {gate['acceptance_length']:.2f}"
        times = [f"{stages[name]['seconds']:.0f} s" for name in ("generate", "train", "gate")]
        share = f"{seconds / 60:.1f} minutes, {seconds / seconds_of(runs['target']):.2f}x"
        rows.append([f"`{replies}`", lengths, *times, share])
    columns = ["`generate.replies`", "Acceptance length", "`generate`", "`train`", "`gate`"]
    print_table([*columns, "In all"], rows)


def shared(run: Run, _: str) -> None:
    def prepare_seconds() -> float:
        with tempfile.TemporaryDirectory() as store:
            return seconds_of(run("until=prepare", f"store={store}"))

    alone = prepare_seconds()
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            beside = prepare_seconds()
        finally:
            busy.kill()
    row = [f"{alone:.0f} s", f"{beside:.0f} s, {beside / alone:.2f}x"]
    print_table(["`prepare` alone", "Beside a busy process"], [row])


def main() -> None:
    parts = {
        "forecast": forecast,
        "stages": stage_times,
        "vllm": in_vllm,
        "unseen": unseen,
        "refresh": refresh,
        "shared": shared,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--prompts")
    options = parser.parse_intermixed_args()
    run_as_stages_do()

    def run(*overrides: str) -> Stages:
        (stages,) = results("+experiment=smollm2_eagle3", *options.overrides, *overrides)
        return stages

    parts[options.part](run, options.prompts)


if __name__ == "__main__":
    main()
