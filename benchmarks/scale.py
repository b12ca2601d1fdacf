"""How the time and the peak memory of `prepare` grow with ten times the data.

    python benchmarks/scale.py

Memory is that of all the run's processes together, sampled five times a second. A page that several
share counts once (PSS).
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from common import SMALL, print_table


def memory_mb(process: psutil.Process) -> float:
    """Return the memory of a process and all its descendants."""
    total = 0
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.Error):  # it has just ended
            total += member.memory_full_info().pss
    return total / 1e6


def prepare(work: Path, rows: int) -> tuple[float, float]:
    """Return the seconds and the peak MB for so many distinct chats."""
    chance, data = random.Random(0), work / f"{rows}.jsonl"
    words = Path(__file__).read_text().split()
    with data.open("w") as file:
        for row in range(rows):
            question, reply = (" ".join(chance.choices(words, k=count)) for count in (15, 80))
            turns = [("user", f"{row}: {question}"), ("assistant", reply)]
            messages = [{"role": role, "content": content} for role, content in turns]
            file.write(json.dumps({"messages": messages}) + "\n")
    folder = work / f"run-{rows}"
    command = [sys.executable, "-m", "specflow", "+experiment=smollm2_chat", "until=prepare"]
    command += [f"target.path={SMALL}", f"data.path={data}", "data.max_samples=null"]
    command += ["logger=csv", f"store={work}/store", f"hydra.run.dir={folder}"]
    process, peak_mb = psutil.Popen(command, stdout=subprocess.DEVNULL), 0.0
    while process.poll() is None:
        peak_mb = max(peak_mb, memory_mb(process))
        time.sleep(0.2)
    if process.returncode:
        sys.exit("prepare failed")
    stages = json.loads((folder / "results.json").read_text())["stages"]
    return stages["prepare"]["seconds"], peak_mb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000, help="of the smaller data set")
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as folder:
        seconds, megabytes = prepare(Path(folder), rows)
        more_seconds, more_megabytes = prepare(Path(folder), 10 * rows)
    small = [f"{rows:,}", f"{seconds:.0f} s", f"{megabytes:.0f} MB"]
    large = [
        f"{10 * rows:,}",
        f"{more_seconds:.0f} s, {more_seconds / seconds:.1f}x",
        f"{more_megabytes:.0f} MB, {more_megabytes / megabytes:.2f}x",
    ]
    print_table(["Chats", "Time", "Peak memory"], [small, large])


if __name__ == "__main__":
    main()
