"""Measure the bytes per second from two state servers to two ranks, against the first release.

    python benchmarks/state_servers.py
    python benchmarks/state_servers.py --tokens 16 --repeats 1    # a toy size

The states have an 8B target's width, and are ready-made on the servers' device, so this times
everything between the target's last layer and a rank's reader: not the target, and not vLLM.

The servers and ranks are this same file, started with --role under either version's package. So its
top level imports nothing of specflow, whose modules have other names in the first release.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).parent.parent
FIRST_RELEASE = "081a037"
LAYERS, HIDDEN_SIZE = 4, 4096
SAMPLES_IN_PACK = 6
PACKS = 8  # that each rank reads in one timed round
SERVERS = RANKS = 2


def is_first_release() -> bool:
    return find_spec("specflow.base") is None


def server(tokens: int, storage: str, tally: str) -> None:
    """Serve the same states for every sample, and add a byte to the file `tally` for each."""
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    states = torch.randn(tokens - 1, LAYERS, HIDDEN_SIZE, device=device).bfloat16()

    def count(sequences: list) -> None:
        with Path(tally).open("a") as file:
            file.write("." * len(sequences))

    if is_first_release():  # whose server encodes the states itself
        serve = import_module("specflow.generation.online").serve

        def plain_states(sequences: list) -> list:
            count(sequences)
            return [states.cpu() for _ in sequences]

        serve(SimpleNamespace(states=plain_states), storage)
    else:
        from specflow.states.files import encode_states
        from specflow.states.servers import serve

        def encoded_states(sequences: list) -> Iterator:
            count(sequences)
            return (encode_states(states, storage) for _ in sequences)

        serve(encoded_states, int(os.environ["SPECFLOW_STATES_LISTENER"]))


def rank(tokens: int) -> None:
    """Read some packs, as training's readers do, for each line that arrives on stdin."""
    import numpy as np
    import torch

    class Corpus:
        lengths = np.full(SAMPLES_IN_PACK, tokens)

        def sample(self, index: int) -> tuple:
            return torch.zeros(tokens, dtype=torch.long), None

    if torch.cuda.is_available():
        torch.cuda.init()  # so that it reads into pinned memory
    if is_first_release():  # which reads the addresses from the environment itself
        states = import_module("specflow.generation.online").OnlineStates(Corpus(), timeout=600)
    else:
        from specflow.states.sources import OnlineStates

        addresses = json.loads(os.environ["SPECFLOW_STATES_ADDRESSES"])
        states = OnlineStates(Corpus(), addresses, timeout=600)
    with ThreadPoolExecutor(1 if is_first_release() else 2) as readers:
        for _ in sys.stdin:
            list(readers.map(lambda _: len(states.read(range(SAMPLES_IN_PACK))), range(PACKS)))
            print("done", flush=True)


class Cluster:
    """The running servers and ranks of one version."""

    def __init__(self, checkout: Path, storage: str, tokens: int, folder: Path) -> None:
        from specflow.base.processes import STAGE_ENV

        folder.mkdir()
        self.tallies = [folder / f"{index}.tally" for index in range(SERVERS)]
        addresses = [str(folder / str(index)) for index in range(SERVERS)]
        paths = os.pathsep.join([str(checkout), os.environ.get("PYTHONPATH", "")])
        env = STAGE_ENV | os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
        command = [sys.executable, __file__, f"--tokens={tokens}", "--role"]
        self.servers, self.ranks = [], []
        for address, tally in zip(addresses, self.tallies, strict=True):
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(address)
                listener.listen()
                process = subprocess.Popen(
                    [*command, "server", storage, tally],
                    env=env | {"SPECFLOW_STATES_LISTENER": str(listener.fileno())},
                    pass_fds=[listener.fileno()],
                )
                self.servers.append(process)
        env["SPECFLOW_STATES_ADDRESSES"] = json.dumps(addresses)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        for index in range(RANKS):
            variables = env | {"LOCAL_RANK": str(index)}
            self.ranks.append(subprocess.Popen([*command, "rank"], env=variables, **pipes))

    def time_round(self) -> float:
        """Return the seconds that the ranks take to read their packs, side by side."""
        started = time.perf_counter()
        for process in self.ranks:
            process.stdin.write("go\n")
        for process in self.ranks:
            assert process.stdout.readline() == "done\n"
        return time.perf_counter() - started

    def close(self) -> None:
        for process in self.ranks + self.servers:
            process.kill()
            process.wait()


def compare(baseline: Path, storage: str, tokens: int, repeats: int, folder: Path) -> None:
    """Time the two versions by turns, and print their medians."""
    with (
        closing(Cluster(baseline, storage, tokens, folder / f"old-{storage}")) as first_release,
        closing(Cluster(ROOT, storage, tokens, folder / f"new-{storage}")) as current,
    ):
        rounds = [(first_release.time_round(), current.time_round()) for _ in range(1 + repeats)]
    old, new = map(statistics.median, zip(*rounds[1:], strict=True))  # the first round warms up
    values = RANKS * PACKS * SAMPLES_IN_PACK * (tokens - 1) * LAYERS * HIDDEN_SIZE
    gigabytes = values * (1 if storage == "fp8" else 2) / 1e9
    served = " and ".join(str(tally.stat().st_size) for tally in current.tallies)
    print(
        f"{storage}: {gigabytes / new:.2f} GB/s against {gigabytes / old:.2f}: {old / new:.1f}x. "
        f"The copies served {served} samples."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="the first release; default: from git")
    parser.add_argument("--storage", nargs="+", default=["bfloat16"], choices=["bfloat16", "fp8"])
    parser.add_argument("--tokens", type=int, default=1320, help="in each sample")
    parser.add_argument("--repeats", type=int, default=3, help="timed rounds, after a warm-up")
    parser.add_argument("--role", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.role:
        role, *arguments = options.role
        {"server": server, "rank": rank}[role](options.tokens, *arguments)
        return
    with tempfile.TemporaryDirectory() as folder:
        if not options.baseline:
            archive = subprocess.check_output(["git", "archive", FIRST_RELEASE], cwd=ROOT)
            subprocess.run(["tar", "x", "-C", folder, "specflow"], input=archive, check=True)
        baseline = (options.baseline or Path(folder)).absolute()
        for storage in options.storage:
            compare(baseline, storage, options.tokens, options.repeats, Path(folder))


if __name__ == "__main__":
    main()
