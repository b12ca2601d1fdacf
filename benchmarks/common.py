"""What the benchmarks share."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from specflow.decoding.loop import Decoder
from specflow.decoding.request import Reply, Request
from specflow.engines.measurement import accepted_in


def results(*overrides: str, threads: int | None = None) -> list[dict[str, Any]]:
    """Run specflow as a sweep, and return each job's stages as `results.json` has them."""
    env = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "specflow", "-m", f"hydra.sweep.dir={folder}"]
        subprocess.run([*command, "logger=csv", *overrides], check=True, stdout=sys.stderr, env=env)
        files = sorted(Path(folder).glob("*/results.json"), key=lambda file: int(file.parent.name))
        return [json.loads(file.read_text())["stages"] for file in files]


def stage_paths(*overrides: str) -> dict[str, Path]:
    """Run one job, and return its artifacts by stage."""
    (stages,) = results(*overrides)
    return {name: Path(stage["path"]) for name, stage in stages.items() if stage["path"]}


def compare(decoders: dict[str, Decoder], requests: list[Request]) -> None:
    """Print a table of the decoders against the first. They take turns on each request."""
    seconds: dict[str, float] = defaultdict(float)
    replies: dict[str, list[Reply]] = defaultdict(list)
    for decoder in decoders.values():
        decoder.decode([Request(requests[0].prompt, 8, grammar=requests[0].grammar)])
    for request in requests:
        for name, decoder in decoders.items():
            started = time.perf_counter()
            replies[name] += decoder.decode([request])
            seconds[name] += time.perf_counter() - started
    first = next(iter(decoders))
    count = sum(len(reply.tokens) for reply in replies[first])
    print(
        f"{len(requests)} prompts, {count} tokens; {first}: {count / seconds[first]:.1f} tokens/s"
    )
    print("| Drafter | Acceptance length | Speed | Identical |\n|---|---|---|---|")
    for name, own in replies.items():
        length = accepted_in(own, 0)["acceptance_length"]
        same = sum(a.tokens == b.tokens for a, b in zip(own, replies[first], strict=True))
        print(f"| {name} | {length:.2f} | {seconds[first] / seconds[name]:.2f}x | {same} |")
