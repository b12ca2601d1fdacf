"""Measure the loop that keeps a draft fresh, on a real vLLM server with the plug-in.

    python benchmarks/maintain.py drift DRAFT prompts.jsonl --categories gsm8k mbpp dolly
    python benchmarks/maintain.py recording DRAFT prompts.jsonl

`drift` sends one category of prompts after another, and runs `pipeline=maintain` on each.
`recording` times two servers in turns, of which one has the plug-in and records.
DRAFT is that of `smollm2_documents`, as `convert` wrote it. Each row of the file has a `prompt` and
a `category`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean, stdev

import psutil

import specflow
from specflow.base.files import read_jsonl
from specflow.base.processes import free_port, spawn
from specflow.engines.endpoint import Endpoint, ServerSettings
from specflow.engines.vllm.plugin_client import DraftServer
from specflow.evaluation.counters import read_counters
from specflow.target.config import Target

AT_ONCE = 48
MAX_PROMPT_CHARACTERS = 600


@contextmanager
def serving(
    target: str, draft: Path, env: dict[str, str], log: Path
) -> Iterator[tuple[Endpoint, psutil.Process]]:
    port = free_port()
    speculation = {"method": "eagle3", "model": str(draft), "num_speculative_tokens": 3}
    # The CPU build of 0.32 has a `vllm serve` that does not start.
    command = [
        sys.executable,
        "-m",
        "vllm.entrypoints.launchers.api_server.entry",
        "--model",
        target,
    ]
    command += ["--speculative-config", json.dumps(speculation), "--dtype", "float32"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--max-model-len", "1024"]
    command += ["--max-num-seqs", str(AT_ONCE), "--kv-cache-memory-bytes", str(1 << 30)]
    command += ["--enforce-eager", "--generation-config", "vllm"]
    endpoint = Endpoint(ServerSettings(url=f"http://127.0.0.1:{port}"))
    with (
        log.open("w") as file,
        spawn(command, env, stdout=file, stderr=subprocess.STDOUT) as server,
    ):
        while server.poll() is None:
            with suppress(specflow.UserError):
                endpoint.model("model", retries=0)
                break
            time.sleep(1)
        else:
            sys.exit(log.read_text()[-3000:])
        yield endpoint, psutil.Process(server.pid)


def send(endpoint: Endpoint, prompts: list[str], tokens: int) -> float:
    """Send greedy chat requests, and return the acceptance length that the server counted."""
    body = {"model": endpoint.model("model", retries=0), "temperature": 0, "max_tokens": tokens}

    def ask(prompt: str) -> None:
        messages = [{"role": "user", "content": prompt}]
        endpoint.ask("chat/completions", body | {"messages": messages}, retries=0)

    before = read_counters(endpoint)
    with ThreadPoolExecutor(AT_ONCE) as pool:
        list(pool.map(ask, prompts))
    return read_counters(endpoint).since(before).acceptance_length


def drift(options: argparse.Namespace, rows: list[dict], folder: Path) -> None:
    common = [f"+experiment={options.experiment}", "logger=csv", f"store={folder / 'store'}"]
    common += [f"publish.path={folder / 'draft'}", f"hydra.run.dir={folder / 'run'}"]
    specflow.run([*common, "pipeline=convert", f"draft.path={options.draft}"])
    plugin = {"VLLM_PLUGINS": "specflow", "SPECFLOW_RECORD": str(folder / "logs")}
    with serving(options.target, folder / "draft", plugin, folder / "server.log") as (endpoint, _):
        server = DraftServer(endpoint.root)

        def traffic(prompts: Iterator[str], batches: int) -> tuple[float, list[bool]]:
            """Return the acceptance length, and whether the draft was stale after each batch."""
            before, stale = read_counters(endpoint), []
            for _ in range(batches):
                send(endpoint, list(islice(prompts, AT_ONCE)), options.tokens)
                stale.append(server.status().stale)
            return read_counters(endpoint).since(before).acceptance_length, stale

        for category, batches in zip(options.categories, cycle(options.batches)):
            prompts = (row["prompt"] for row in rows if row["category"] == category)
            before, stale_before = traffic(prompts, batches)
            places = [f"maintain.url={endpoint.root}", f"data.path={folder / 'logs'}"]
            least = f"maintain.min_requests={batches * AT_ONCE // 2}"
            run = specflow.run([*common, "pipeline=maintain", *places, least, "maintain.seconds=1"])
            after, stale_after = traffic(prompts, batches=2)
            stage = run.stages["maintain"]
            print(
                f"{category}: {before:.3f}, stale {stale_before}; {stage.metrics['action']} in "
                f"{stage.seconds:.0f} s; {after:.3f}, stale {stale_after}: {after / before:.2f}x",
                flush=True,
            )


def recording(options: argparse.Namespace, rows: list[dict], folder: Path) -> None:
    plugin = {"VLLM_PLUGINS": "specflow", "SPECFLOW_RECORD": str(folder / "logs")}
    prompts, turns = (row["prompt"] for row in rows), options.batches[0]
    with (
        serving(options.target, options.draft, {}, folder / "plain.log") as plain,
        serving(options.target, options.draft, plugin, folder / "recording.log") as recorded,
    ):
        ratios, plain_seconds, api_seconds = [], 0.0, {plain: 0.0, recorded: 0.0}
        for turn in range(turns + 1):
            batch, seconds = list(islice(prompts, AT_ONCE)), {}
            for server in [plain, recorded][:: 1 if turn % 2 else -1]:
                endpoint, process = server
                started, used = time.perf_counter(), sum(process.cpu_times()[:2])
                send(endpoint, batch, options.tokens)
                seconds[server] = time.perf_counter() - started
                api_seconds[server] += bool(turn) * (sum(process.cpu_times()[:2]) - used)
            ratios += [seconds[plain] / seconds[recorded]] if turn else []  # the first warms up
            plain_seconds += bool(turn) * seconds[plain]
        written = DraftServer(recorded[0].root).status().records
    error = stdev(ratios) / len(ratios) ** 0.5
    print(
        f"Throughput when recording: {fmean(ratios):.3f}x (standard error {error:.3f}); {written}"
    )
    each = [1000 * used / AT_ONCE / turns for used in api_seconds.values()]
    print(
        "The API server's CPU time for a request: {:.1f} ms without, {:.1f} ms with".format(*each)
    )
    added = (api_seconds[recorded] - api_seconds[plain]) / plain_seconds
    print(f"The difference is {added:.2%} of the time that serving took")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["drift", "recording"])
    parser.add_argument("draft", type=lambda path: Path(path).absolute())
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--categories", nargs="+", default=["gsm8k", "mbpp", "dolly"])
    batches = f"of {AT_ONCE} requests, for each category"
    parser.add_argument("--batches", type=int, nargs="+", default=[6, 6, 12], help=batches)
    parser.add_argument("--tokens", type=int, default=64, help="of a reply")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--experiment", default="smollm2_documents", help="that has this target")
    options = parser.parse_args()
    options.target = str(Target(path=options.target).resolve().path)
    os.environ["SPECFLOW_TOKEN"] = os.urandom(16).hex()
    rows = [
        row for row in read_jsonl(options.prompts) if len(row["prompt"]) < MAX_PROMPT_CHARACTERS
    ]
    with tempfile.TemporaryDirectory() as folder:
        {"drift": drift, "recording": recording}[options.part](options, rows, Path(folder))


if __name__ == "__main__":
    main()
