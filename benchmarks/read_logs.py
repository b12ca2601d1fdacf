"""Measure the time and the memory that reading a log takes, by its form and its length.

    python benchmarks/read_logs.py --requests 100000

Each figure is from a fresh process. A batch's results are in reverse order, and the table has all
its questions before all its replies, so that neither can be put together as it streams by.
"""

import argparse
import json
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from specflow.chat.messages import Chat
from specflow.data.readers import Source, read_chats

REPLY = {"role": "assistant", "content": "Let me look that up. " * 20}
RESPONSE = {"object": "chat.completion", "choices": [{"message": REPLY}]}


def question(number: int) -> dict[str, Any]:
    return {"role": "user", "content": f"Where is order {number}? " * 20}


def write_log(folder: Path, form: str, count: int) -> None:
    def write(name: str, rows: Iterable[dict[str, Any]]) -> None:
        with (folder / name).open("a") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)

    numbers = range(count)
    bodies = ({"model": "m", "messages": [question(number)]} for number in numbers)
    if form == "gateway":
        write("log.jsonl", ({"request": body, "response": RESPONSE} for body in bodies))
    elif form == "batch":
        write("input.jsonl", ({"custom_id": n, "body": body} for n, body in enumerate(bodies)))
        results = ({"custom_id": n, "response": {"body": RESPONSE}} for n in reversed(numbers))
        write("output.jsonl", results)
    else:
        write("table.jsonl", ({"chat_id": number, **question(number)} for number in numbers))
        write("table.jsonl", ({"chat_id": number, **REPLY} for number in numbers))


def measure(form: str, count: int) -> tuple[float, float]:
    """Return the seconds of CPU time, and the process's peak memory in MB."""
    with tempfile.TemporaryDirectory() as folder:
        write_log(Path(folder), form, count)
        started = time.process_time()
        rows = read_chats([Source(path=folder)], seed=0)
        chats = sum(isinstance(row, Chat) and row.messages[-1] == REPLY for row in rows)
        seconds = time.process_time() - started
    assert chats == count
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    count = parser.parse_args().requests
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for form in ("gateway", "batch", "table"):
            short_seconds, short_mb = pool.apply(measure, (form, count // 10))
            seconds, peak_mb = pool.apply(measure, (form, count))
            print(
                f"{form}: {seconds:.1f} s and {peak_mb:.0f} MB for {count} requests, which is "
                f"{seconds / short_seconds:.2f}x the time and {peak_mb / short_mb:.2f}x the memory "
                "of a tenth of them"
            )


if __name__ == "__main__":
    main()
