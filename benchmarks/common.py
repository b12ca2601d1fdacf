"""What the benchmarks share.

With SPECFLOW_BENCHMARK_TOY=1, those that import this run on the tiny target at a toy size. That
shows only that they still work, and is how the tests run them.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from specflow.base.decode_requests import Reply, Request
from specflow.base.processes import STAGE_ENV
from specflow.chat.messages import Chat, Message, reply_points
from specflow.chat.template import ChatTemplate
from specflow.data.config import sources_of
from specflow.data.readers import read_chats
from specflow.evaluation.measurement import acceptance_metrics
from specflow.runtime.cpu.linear import HalfLinear, PackedLinear
from specflow.target.config import Target

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
TOY = os.environ.get("SPECFLOW_BENCHMARK_TOY") == "1"
OPERATORS = {  # patterns for the names that torch's profiler gives them
    "linear layers": r"::(mm|addmm|_linear_pointwise|linear_dynamic_fp16)$",
    "attention": r"attention|sampled_addmm|embedding_bag|segment_reduce",
}
TOY_OVERRIDES: list[str] = []
if TOY:
    SMALL = LARGE = str(Target(path="builtin:tiny").resolve().path)
    TOY_OVERRIDES = [
        *("target.path=builtin:tiny", "data.max_samples=20", "trainer=single", "trainer.devices=1"),
        *("generate.max_new_tokens=8", "generate.held_out_tokens=8", "train.epochs=1"),
    ]


def run_as_stages_do() -> None:
    """Start again in the stages' environment, which then holds for both sides of a ratio."""
    if not STAGE_ENV.keys() <= os.environ.keys():
        os.execve(sys.executable, [sys.executable, *sys.argv], STAGE_ENV | os.environ)


def timed(work: Callable[[], object]) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else torch.cpu.synchronize
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started


def in_turns(works: list[Callable[[], object]], repeats: int) -> list[float]:
    """The median time of each, after a warm-up."""
    rounds = [[timed(work) for work in works] for _ in range(repeats + 1)][1:]
    return [median(own) for own in zip(*rounds, strict=True)]


@torch.inference_mode()
def matmul_peak(like: torch.Tensor) -> float:
    """FLOPS of the quickest kernel. On AMD's CPUs, torch's default is far from it."""
    size = 8192 if like.is_cuda else 256 if TOY else 2048
    square = like.new_ones(size, size)
    linear = torch.nn.Linear(size, size, bias=False, device=like.device, dtype=like.dtype)
    kernels = [linear]
    if like.is_cpu and like.dtype == torch.float32:
        kernels += [PackedLinear(linear), HalfLinear(linear)]
    return 2 * size**3 / min(in_turns([partial(kernel, square) for kernel in kernels] * 3, 3))


def time_shares(work: Callable[[], object]) -> str:
    """Say where a CPU's time goes. The profiler itself adds a little to the rest."""
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        total = timed(work)
    calls = profiler.key_averages()
    shares = {
        part: sum(call.self_cpu_time_total for call in calls if re.search(names, call.key))
        / (1e6 * total)
        for part, names in OPERATORS.items()
    }
    shares["the rest"] = 1 - sum(shares.values())
    return ", ".join(f"{part} {share:.0%}" for part, share in shares.items())


def first_request(chat: Chat) -> list[Message]:
    """Return the messages before the first reply."""
    return chat.messages[: reply_points(chat.messages)[0]]


def prompts(path: str, target: Target, count: int | None, tokens: int) -> list[Request]:
    """Greedy requests for the first turns of a file's rows."""
    template = ChatTemplate(target)
    chats = islice(read_chats(sources_of(path, "prompts"), 0), count)
    return [
        Request(template.prompt(first_request(chat)), tokens, template.stop_ids) for chat in chats
    ]


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print Markdown, a row at a time."""
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def results(*overrides: str, threads: int | None = None) -> list[dict[str, Any]]:
    """Run specflow as a sweep, and return each job's stages as `results.json` has them."""
    env = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "specflow", "-m", f"hydra.sweep.dir={folder}"]
        command += ["logger=csv", *TOY_OVERRIDES, *overrides]
        subprocess.run(command, check=True, stdout=sys.stderr, env=env)
        files = sorted(Path(folder).glob("*/results.json"), key=lambda file: int(file.parent.name))
        return [json.loads(file.read_text())["stages"] for file in files]


def stage_paths(*overrides: str) -> dict[str, Path]:
    """Run one job, and return its artifacts by stage."""
    (stages,) = results(*overrides)
    return {name: Path(stage["path"]) for name, stage in stages.items() if stage["path"]}


Generate = Callable[[list[Request]], list[Reply]]


DECODER_COLUMNS = ["Decoder", "Acceptance length", "Tokens/s", "Speed-up", "Identical replies"]


def compare(decoders: dict[str, Generate], requests: list[Request]) -> Iterator[list[str]]:
    """Yield a row of `DECODER_COLUMNS` for each, against the first. They take turns."""
    seconds: dict[str, float] = defaultdict(float)
    replies: dict[str, list[Reply]] = defaultdict(list)
    for generate in decoders.values():
        generate([replace(requests[0], max_new_tokens=8)])
    for request in requests:
        for name, generate in decoders.items():
            started = time.perf_counter()
            replies[name] += generate([request])
            seconds[name] += time.perf_counter() - started
    speeds = {
        name: sum(len(r.tokens) for r in own) / seconds[name] for name, own in replies.items()
    }
    first = next(iter(decoders))
    for name, own in replies.items():
        drafted = any(reply.accepted for reply in own)
        length = f"{acceptance_metrics(own, 0)['acceptance_length']:.2f}" if drafted else ""
        same = sum(a.tokens == b.tokens for a, b in zip(own, replies[first], strict=True))
        against_first = [f"{speeds[name] / speeds[first]:.2f}x", f"{same} of {len(own)}"]
        yield [name, length, f"{speeds[name]:.1f}", *(["", ""] if name == first else against_first)]
