"""Reads a running server's acceptance length from its counters, over a stretch of traffic."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from specflow.engines.endpoint import PROBE_PROMPTS, Endpoint
from specflow.evaluation.counters import Counters, read_counters

_POLL_SECONDS = 0.5
_MIN_STEPS = 100  # with fewer, the server counts as idle
_PROBE_TOKENS = 64


@dataclass(frozen=True)
class Observation:
    """What the counters showed, on the server's own traffic or on the probe prompts."""

    counted: Counters
    is_probe: bool

    @property
    def acceptance_length(self) -> float:
        return self.counted.acceptance_length

    def __str__(self) -> str:
        traffic = f"{len(PROBE_PROMPTS)} probe prompts" if self.is_probe else "the server's traffic"
        return f"{self.acceptance_length:.3f}, over {self.counted.steps:.0f} steps of {traffic}"


def watch(endpoint: Endpoint, steps: int, seconds: float) -> Observation:
    """Wait for this many verification steps, or seconds. An idle server gets the probe prompts."""
    start, deadline = read_counters(endpoint), time.monotonic() + seconds
    counted = start.since(start)
    while counted.steps < steps and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        counted = read_counters(endpoint).since(start)
    if counted.steps < min(_MIN_STEPS, steps):
        return probe(endpoint)
    return Observation(counted, is_probe=False)


def probe(endpoint: Endpoint) -> Observation:
    model = endpoint.ask("models", None, retries=0)["data"][0]["id"]  # adapters come after it

    def send(prompt: str) -> None:
        body = {"model": model, "messages": [{"role": "user", "content": prompt}]}
        body |= {"temperature": 0, "max_tokens": _PROBE_TOKENS}
        endpoint.ask("chat/completions", body, retries=0)

    start = read_counters(endpoint)
    with ThreadPoolExecutor(len(PROBE_PROMPTS)) as pool:
        list(pool.map(send, PROBE_PROMPTS))
    return Observation(read_counters(endpoint).since(start), is_probe=True)
