"""How the work on a row grows with ten times its length, or ten times its turns.

    python benchmarks/long_rows.py
    python benchmarks/long_rows.py --target Qwen/Qwen3-0.6B --max-length 32768

`prepare` reads, checks and splits the rows. `replies=data` is what `generate` does with them before
the target runs. Each figure is from a fresh process, and leaves out its start: CPU time, and the
peak memory that is added to what it held before. It needs Linux.
"""

import argparse
import ctypes
import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from specflow.chat.replies import data_replies
from specflow.chat.template import ChatTemplate
from specflow.data.readers import Source, read_chats
from specflow.data.screening import RowFilter
from specflow.data.split import SPLITS, read_split, write_splits
from specflow.target.config import Target

SENTENCE = "The quick brown fox jumps over the lazy dog. "


def long_prompt(characters: int) -> list[list[str]]:
    """One row that is skipped for its length, and two that are not."""
    return [[SENTENCE * (characters // len(SENTENCE)), "Yes."], ["One?", "1."], ["Two?", "2."]]


def long_reply(characters: int) -> list[list[str]]:
    return [row[::-1] for row in long_prompt(characters)]


def many_turns(turns: int) -> list[list[str]]:
    return [
        [text for turn in range(turns) for text in (f"{row} + {turn}?", f"{row + turn}.")]
        for row in range(10)
    ]


def memory_mb(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 1024


def run_step(step: str, template: ChatTemplate, folder: Path, limit: int) -> None:
    if step == "prepare":
        rows = read_chats([Source(path=str(folder / "rows.jsonl"))], seed=0)
        row_filter = RowFilter(template, limit - 1, 1, folder / "skipped.jsonl")
        write_splits(row_filter.usable(rows), folder, held_out=1, validation=0, seed=0)
    else:
        chats = [chat for split in SPLITS for chat in read_split(folder, split)]
        assert not any(row.error for row in data_replies(chats, template, limit))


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


def write_rows(folder: Path, rows: list[list[str]]) -> Path:
    folder.mkdir()
    roles = ["user", "assistant"]
    with (folder / "rows.jsonl").open("w") as file:
        for texts in rows:
            messages = [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)]
            file.write(json.dumps({"messages": messages}) + "\n")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--characters", type=int, default=1_500_000, help="of the shorter row")
    parser.add_argument("--turns", type=int, default=40, help="of the shorter chats")
    parser.add_argument("--max-length", type=int, default=8192)
    options = parser.parse_args()
    template, limit = ChatTemplate(Target(path=options.target).resolve()), options.max_length
    sizes = {long_prompt: options.characters, long_reply: options.characters}
    with tempfile.TemporaryDirectory() as name:
        warm_up = write_rows(Path(name, "warm-up"), many_turns(1))
        for step in ("prepare", "replies=data"):
            run_step(step, template, warm_up, limit)
        for make_rows, size in (sizes | {many_turns: options.turns}).items():
            folders = [
                write_rows(Path(name, f"{make_rows.__name__}-{times}"), make_rows(times * size))
                for times in (1, 10)
            ]
            for step in ("prepare", "replies=data"):
                works = (partial(run_step, step, template, folder, limit) for folder in folders)
                small, large = map(in_fork, works)
                print(
                    f"{make_rows.__name__:12} {step:13}"
                    f"{small[0]:7.3f} s {large[0]:7.3f} s {large[0] / small[0]:6.1f}x  "
                    f"{small[1]:6.0f} MB {large[1]:6.0f} MB {large[1] / small[1]:6.1f}x"
                )


if __name__ == "__main__":
    main()
