"""A running vLLM server's Prometheus counters of speculation."""

from collections import Counter
from dataclasses import dataclass

from specflow.base.errors import UserError
from specflow.engines.endpoint import Endpoint

_PREFIX = "vllm:spec_decode_num_"


@dataclass(frozen=True)
class Counters:
    requests: float
    steps: float
    accepted: float
    by_position: list[float]

    def since(self, before: "Counters") -> "Counters":
        if self.steps < before.steps or len(self.by_position) != len(before.by_position):
            raise UserError("The server restarted while it was measured. Run the command again.")
        return Counters(
            self.requests - before.requests,
            self.steps - before.steps,
            self.accepted - before.accepted,
            [now - then for now, then in zip(self.by_position, before.by_position, strict=True)],
        )


def read_counters(endpoint: Endpoint) -> Counters:
    """Summed over the server's engines."""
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
        totals["vllm:request_success_total"],
        totals[f"{_PREFIX}drafts_total"],
        totals[f"{_PREFIX}accepted_tokens_total"],
        [positions[position] for position in sorted(positions)],
    )
