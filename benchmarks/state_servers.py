"""Bytes per second from two state servers to two ranks, against the first release's.

    python benchmarks/state_servers.py

The states have an 8B target's width, and are ready-made on the servers' device, so this times
everything between the target's last layer and a rank's reader: not the target, and not vLLM.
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
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from specflow.base.processes import ALLOCATOR

ROOT = Path(__file__).parent.parent
FIRST_RELEASE = "081a037"
TOKENS, WIDTH, SAMPLES_IN_PACK = 1320, (4, 4096), 6
COPIES = RANKS = 2
PACKS, REPEATS = 8, 3


def is_first_release() -> bool:
    from specflow.generation import online

    return not hasattr(online, "has_servers")


def server(storage: str, tally: str) -> None:
    import torch

    from specflow.generation.online import serve
    from specflow.states.files import encode_states

    device = "cuda" if torch.cuda.is_available() else "cpu"
    states, old = torch.randn(TOKENS - 1, *WIDTH, device=device).bfloat16(), is_first_release()

    class ReadyMade:
        def states(self, sequences: list) -> object:
            with Path(tally).open("a") as file:
                file.write("." * len(sequences))
            if old:
                return [states.cpu() for _ in sequences]
            return (encode_states(states, storage) for _ in sequences)

    serve(ReadyMade(), storage) if old else serve(ReadyMade())


def rank() -> None:
    """Reads some packs each time that it is told to, as training's readers do."""
    import numpy as np
    import torch

    from specflow.generation.online import OnlineStates

    class Corpus:
        lengths = np.full(SAMPLES_IN_PACK, TOKENS)

        def sample(self, index: int) -> tuple:
            return torch.zeros(TOKENS, dtype=torch.long), None

    if torch.cuda.is_available():
        torch.cuda.init()  # so that it reads into pinned memory
    states = OnlineStates(Corpus())
    with ThreadPoolExecutor(1 if is_first_release() else 2) as readers:
        for _ in sys.stdin:
            list(readers.map(lambda _: len(states.read(range(SAMPLES_IN_PACK))), range(PACKS)))
            print("done", flush=True)


class Side:
    """One version's servers and ranks."""

    def __init__(self, checkout: Path, storage: str, folder: Path) -> None:
        folder.mkdir()
        self.tallies = [folder / f"{copy}.tally" for copy in range(COPIES)]
        addresses = [str(folder / str(copy)) for copy in range(COPIES)]
        paths = os.pathsep.join([str(checkout), os.environ.get("PYTHONPATH", "")])
        env = ALLOCATOR | os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
        command, self.servers, self.ranks = [sys.executable, __file__, "--role"], [], []
        for address, tally in zip(addresses, self.tallies, strict=True):
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(address)
                listener.listen()
                started = subprocess.Popen(
                    [*command, "server", storage, tally],
                    env=env | {"SPECFLOW_STATES_LISTENER": str(listener.fileno())},
                    pass_fds=[listener.fileno()],
                )
                self.servers.append(started)
        env["SPECFLOW_STATES_ADDRESSES"] = json.dumps(addresses)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        for index in range(RANKS):
            variables = env | {"LOCAL_RANK": str(index)}
            self.ranks.append(subprocess.Popen([*command, "rank"], env=variables, **pipes))

    def seconds(self) -> float:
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


def compare(baseline: Path, storage: str, folder: Path) -> None:
    checkouts = {"old": baseline, "new": ROOT}
    sides = [Side(path, storage, folder / f"{name}-{storage}") for name, path in checkouts.items()]
    try:
        rounds = [[side.seconds() for side in sides] for _ in range(1 + REPEATS)][1:]
    finally:
        for side in sides:
            side.close()
    old, new = map(statistics.median, zip(*rounds, strict=True))
    values = RANKS * PACKS * SAMPLES_IN_PACK * (TOKENS - 1) * WIDTH[0] * WIDTH[1]
    gigabytes = values * (1 if storage == "fp8" else 2) / 1e9
    served = " and ".join(str(tally.stat().st_size) for tally in sides[1].tallies)
    print(
        f"{storage}: {gigabytes / new:.2f} GB/s against {gigabytes / old:.2f}: {old / new:.1f}x. "
        f"The copies served {served} samples."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="the first release; default: from git")
    parser.add_argument("--storage", nargs="+", default=["bfloat16"], choices=["bfloat16", "fp8"])
    parser.add_argument("--role", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.role:
        return {"server": server, "rank": rank}[options.role[0]](*options.role[1:])
    with tempfile.TemporaryDirectory() as folder:
        if not options.baseline:
            archive = subprocess.check_output(["git", "archive", FIRST_RELEASE], cwd=ROOT)
            subprocess.run(["tar", "x", "-C", folder, "specflow"], input=archive, check=True)
        for storage in options.storage:
            compare((options.baseline or Path(folder)).absolute(), storage, Path(folder))
    return None


if __name__ == "__main__":
    main()
