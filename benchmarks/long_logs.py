"""Measure the time and the memory that splitting a log into conversations takes, by its length.

    python benchmarks/long_logs.py 10000 100000

Every conversation opens with "hi", and the log has each of its four requests.
"""

import argparse
import resource
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from specflow.chat.messages import Chat
from specflow.data.split import write_splits

TURNS = 4


def logged_requests(count: int) -> Iterator[Chat]:
    for index in range(count):
        conversation, last_turn = divmod(index, TURNS)
        messages = [{"role": "system", "content": "You answer questions about orders. " * 10}]
        for turn in range(last_turn + 1):
            question = f"What about item {turn} of order {conversation}?" if turn else "hi"
            messages.append({"role": "user", "content": question})
            messages.append({"role": "assistant", "content": "Let me look that up. " * 10})
        yield Chat(messages, is_logged=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requests", type=int, nargs="+")
    times = []
    for count in sorted(parser.parse_args().requests):
        started = time.process_time()
        with tempfile.TemporaryDirectory() as folder:
            rows = write_splits(logged_requests(count), Path(folder), 128, 128, seed=0)
        seconds = time.process_time() - started
        times.append(seconds)
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{count} requests: {seconds:.1f} s of CPU, {peak_mb:.0f} MB at the peak, {rows}")
    print(f"The longest log took {times[-1] / times[0]:.1f}x the time of the shortest")


if __name__ == "__main__":
    main()
