"""Reads the counters of speculation from a running vLLM server, once or over some traffic."""

import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from specflow.base.errors import UserError
from specflow.engines.endpoint import PROBE_PROMPTS, Endpoint

_PREFIX = "vllm:spec_decode_num_"
_POLL_SECONDS = 0.5
_MIN_STEPS = 100  # with fewer, the server counts as idle
_PROBE_TOKENS = 64

Prompts = Sequence[dict[str, Any]]  # each has token ids as its "prompt", or else "messages"


@dataclass(frozen=True)
class Counters:
    """Totals since the server started, or since an earlier reading."""

    requests: float  # that it has finished
    steps: float  # verification steps that had a draft
    accepted: float  # draft tokens
    by_position: list[float]  # accepted draft tokens, by their position in the draft
    tokens: float = 0  # that it has generated
    is_probe: bool = False  # whether they are of the probe prompts, and not of its own traffic

    @property
    def acceptance_length(self) -> float:
        return 1 + self.accepted / max(self.steps, 1)

    def __str__(self) -> str:
        traffic = "the probe prompts" if self.is_probe else "the server's traffic"
        return f"{self.acceptance_length:.3f}, over {self.steps:.0f} steps of {traffic}"

    def since(self, before: "Counters") -> "Counters":
        if self.steps < before.steps or len(self.by_position) != len(before.by_position):
            raise UserError("The server restarted while it was measured. Run the command again.")
        positions = zip(self.by_position, before.by_position, strict=True)
        return Counters(
            requests=self.requests - before.requests,
            steps=self.steps - before.steps,
            accepted=self.accepted - before.accepted,
            by_position=[now - then for now, then in positions],
            tokens=self.tokens - before.tokens,
        )

    def with_draftless_steps(self) -> "Counters":
        """Also count steps whose draft was empty or trimmed away by a grammar, as vLLM does not.

        Each step gives one token of the target's, and so does each finished request's prefill.
        """
        return replace(self, steps=max(self.steps, self.tokens - self.accepted - self.requests))


def read_counters(endpoint: Endpoint) -> Counters:
    """Fetch /metrics, and sum each counter over the server's data-parallel engines."""
    from prometheus_client.parser import text_string_to_metric_families

    totals: Counter[str] = Counter()
    positions: Counter[int] = Counter()
    text = endpoint.fetch(f"{endpoint.root}/metrics").decode(errors="replace")
    lines = [line for line in text.splitlines() if line.startswith("vllm:")]
    for family in text_string_to_metric_families("\n".join(lines)):
        for sample in family.samples:
            if sample.name == f"{_PREFIX}accepted_tokens_per_pos_total":
                positions[int(sample.labels["position"])] += int(sample.value)
            elif sample.name.endswith("_total"):
                totals[sample.name] += int(sample.value)
    if f"{_PREFIX}drafts_total" not in totals:
        raise UserError(
            f"{endpoint.root}/metrics has no counters of speculation. Start vLLM with "
            "--speculative-config, and without --disable-log-stats."
        )
    return Counters(
        requests=totals["vllm:request_success_total"],
        steps=totals[f"{_PREFIX}drafts_total"],
        accepted=totals[f"{_PREFIX}accepted_tokens_total"],
        by_position=[positions[position] for position in sorted(positions)],
        tokens=totals["vllm:generation_tokens_total"],
    )


def watch(endpoint: Endpoint, steps: int, seconds: float, prompts: Prompts = ()) -> Counters:
    """Wait for this many verification steps, or seconds. An idle server gets the probe prompts."""
    start, deadline = read_counters(endpoint), time.monotonic() + seconds
    counted = start.since(start)
    while counted.steps < steps and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        counted = read_counters(endpoint).since(start)
    return probe(endpoint, prompts) if counted.steps < min(_MIN_STEPS, steps) else counted


def probe(endpoint: Endpoint, prompts: Prompts = ()) -> Counters:
    """Count the acceptance on greedy replies to these prompts, or else to some general ones."""
    model = endpoint.ask("models", None, retries=0)["data"][0]["id"]  # adapters come after it
    body = {"model": model, "temperature": 0, "max_tokens": _PROBE_TOKENS}
    general = [{"messages": [{"role": "user", "content": text}]} for text in PROBE_PROMPTS]

    def send(prompt: dict[str, Any]) -> None:
        route = "chat/completions" if "messages" in prompt else "completions"
        endpoint.ask(route, body | prompt, retries=0)

    start = read_counters(endpoint)
    with ThreadPoolExecutor(len(PROBE_PROMPTS)) as pool:
        list(pool.map(send, prompts or general))
    return replace(read_counters(endpoint).since(start), is_probe=True)
