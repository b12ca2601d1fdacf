"""Finds what a published draft's model card adds to an export's: its licence and its results."""

import re
from collections.abc import Iterable
from pathlib import Path

from specflow.flow.stage import Metrics
from specflow.reporting import figures
from specflow.reporting.precision import speedup_with_range, with_interval
from specflow.target.config import Target

UNKNOWN_LICENSE = "unknown"  # the hub's own word
LICENSE_FILES = ("LICENSE", "LICENSE.md", "LICENSE.txt", "NOTICE", "USE_POLICY.md")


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
    link = str(fields.get("license_link"))
    if link in license_files(target) or re.fullmatch(r"https?://[^\s@?]+", link):
        found["license_link"] = link
    return {"license": UNKNOWN_LICENSE} | found


def license_files(target: Target) -> dict[str, Path]:
    """The target's terms, which go with a draft because that holds some of the target's weights."""
    files = {name: target.repository().file(name) for name in LICENSE_FILES}
    return {name: file for name, file in files.items() if file}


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
