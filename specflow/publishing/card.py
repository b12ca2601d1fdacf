"""Finds what a published draft's model card adds to an export's: its licence and its results."""

from collections.abc import Iterable

from specflow.flow.stage import Metrics
from specflow.reporting import figures
from specflow.reporting.precision import speedup_with_range, with_interval
from specflow.target.config import Target

UNKNOWN_LICENSE = "unknown"  # the hub's own word


def target_license(target: Target) -> dict[str, str]:
    """The licence fields of the target's model card."""
    from huggingface_hub import metadata_load
    from yaml import YAMLError

    card = target.repository().file("README.md")
    try:
        fields = (card and metadata_load(card)) or {}
    except (ValueError, YAMLError):
        fields = {}
    found = {name: fields[name] for name in ("license", "license_name") if fields.get(name)}
    return {"license": UNKNOWN_LICENSE} | found


def result_lines(stage_metrics: Iterable[tuple[str, Metrics]]) -> list[str]:
    """Word each measurement and gate of the run. Categories are the user's text, and stay out."""
    lines = []
    for stage, metrics in stage_metrics:
        if figures.is_measurement(metrics):
            conditions = figures.measurement_conditions(metrics)
        elif figures.is_gate(metrics):
            conditions = figures.gate_conditions(metrics)
        else:
            continue
        length = with_interval(metrics["acceptance_length"], metrics.get("acceptance_interval"))
        lines += [
            f"{stage}: {conditions}, temperature {metrics['temperature']:g}",
            f"  acceptance length: {length}",
        ]
        if metrics.get("speedup"):
            speedup = speedup_with_range(metrics["speedup"], metrics.get("speedup_range"))
            lines.append(f"  speed-up: {speedup}")
        if figures.is_gate(metrics):
            difference = with_interval(metrics["difference"], metrics["interval"], signed=True)
            lines.append(f"  against the earlier draft: {difference}, {metrics['verdict']}")
    return lines
