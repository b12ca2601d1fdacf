"""Reads the Prometheus counters of speculative decoding from a running vLLM server."""

from collections import Counter
from dataclasses import dataclass, replace

from specflow.base.errors import UserError
from specflow.engines.endpoint import Endpoint

_PREFIX = "vllm:spec_decode_num_"


@dataclass(frozen=True)
class Counters:
    """Totals since the server started, or since an earlier reading."""

    requests: float  # that it has finished
    steps: float  # verification steps that had a draft
    accepted: float  # draft tokens
    by_position: list[float]  # accepted draft tokens, by their position in the draft
    engines: int = 1  # that are summed: several with data parallelism
    tokens: float = 0  # that it has generated

    @property
    def acceptance_length(self) -> float:
        return 1 + self.accepted / max(self.steps, 1)

    def since(self, before: "Counters") -> "Counters":
        if self.steps < before.steps or len(self.by_position) != len(before.by_position):
            raise UserError("The server restarted while it was measured. Run the command again.")
        positions = zip(self.by_position, before.by_position, strict=True)
        return Counters(
            requests=self.requests - before.requests,
            steps=self.steps - before.steps,
            accepted=self.accepted - before.accepted,
            by_position=[now - then for now, then in positions],
            engines=self.engines,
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
    engines = set()
    text = endpoint.fetch(f"{endpoint.root}/metrics").decode(errors="replace")
    lines = [line for line in text.splitlines() if line.startswith("vllm:")]
    for family in text_string_to_metric_families("\n".join(lines)):
        for sample in family.samples:
            if sample.name == f"{_PREFIX}accepted_tokens_per_pos_total":
                positions[int(sample.labels["position"])] += int(sample.value)
                engines.add(sample.labels.get("engine"))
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
        engines=len(engines),
        tokens=totals["vllm:generation_tokens_total"],
    )
