"""Decides from a run's measurements whether to publish its draft, and words them for the card."""

from collections.abc import Iterable

from specflow.base.intervals import with_interval
from specflow.evaluation.gating import GateResult
from specflow.evaluation.results import EvaluateResult, Measurement
from specflow.flow.metrics import Result
from specflow.flow.stage import Metrics

MIN_ACCEPTANCE_LENGTH = 1.05  # one draft token accepted in twenty steps


def reason_to_reject(stage: str, metrics: Metrics, allow_slower: bool) -> str | None:
    """Judge one stage's metrics. Of the many settings that `tune` times, the best one counts."""
    cells = metrics.get("grid") or [metrics]
    accepted = max(cell.get("acceptance_length", float("inf")) for cell in cells)
    if accepted < MIN_ACCEPTANCE_LENGTH:
        return (
            f"The draft is not published, because {stage} measured an acceptance length of "
            f"{accepted:.3f}, which is next to nothing. Train it for longer, on prompts like these."
        )
    speedups = [cell.get(name) for cell in cells for name in ("speedup", "speedup_max")]
    speedups += metrics.get("speedup_range") or []
    fastest = max(filter(None, speedups), default=float("inf"))  # if nothing was timed
    if fastest < 1 and not allow_slower:
        return (
            f"The draft is not published, because {stage} measured it as slower than no draft, "
            f"with a speed-up of {fastest:.2f} at most. If you serve it where it is faster, add "
            "publish.allow_slower=true."
        )
    return None


def result_lines(results: Iterable[tuple[str, Result]]) -> list[str]:
    """Word each measurement and gate of the run. Categories are the user's text, and stay out."""
    lines = []
    for stage, result in results:
        if isinstance(result, Measurement):
            temperature = "by request" if result.temperature is None else f"{result.temperature:g}"
            lines.append(f"{stage}: {result.conditions()}, temperature {temperature}")
            lines.append(f"  acceptance length: {result.acceptance()}")
        if isinstance(result, EvaluateResult) and result.speedup:
            lines.append(f"  speed-up: {result.speedup_text()}")
        if isinstance(result, GateResult):
            difference = with_interval(result.difference, result.interval, signed=True)
            lines.append(f"  against the earlier draft: {difference}, {result.verdict}")
    return lines
