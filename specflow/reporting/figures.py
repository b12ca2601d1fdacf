"""A stage's metrics in words, for the terminal and the report alike."""

from typing import Any

from specflow.base.files import human_size
from specflow.flow.stage import Metrics

_GISTS = (
    "{samples} samples, {reply_tokens} reply tokens, {size}",
    "{rows} rows, {held_out_rows} held out, {skipped_rows} skipped",
    "{steps} steps, predicted acceptance length {acceptance_length:.3f}",
    "acceptance length {acceptance_length:.3f} in {engine}",
    "speed-up {speedup:.2f}x at best, in {engine}",
)


def is_measurement(metrics: Metrics) -> bool:
    return {"engine", "acceptance_by_position", "speedup", "warnings"} <= metrics.keys()


def is_tuning(metrics: Metrics) -> bool:
    return {"engine", "grid", "advice"} <= metrics.keys()


def gist(metrics: Metrics) -> str:
    size = {"size": human_size(metrics["bytes"])} if isinstance(metrics.get("bytes"), int) else {}
    for phrase in _GISTS:
        try:
            return phrase.format(**metrics | size)
        except (KeyError, TypeError, ValueError):
            continue
    shown = {name: value for name, value in metrics.items() if name != "serve_command"}
    return ", ".join(f"{name} {_short(value)}" for name, value in list(shown.items())[:4])


def _short(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_short, value[:8]))
    return f"{value:.4g}" if isinstance(value, float) else str(value)[:40]


def setting(m: Metrics) -> str:
    return (
        f"{m['engine']} {m['engine_version']}, {m['prompts']} prompts, "
        f"{m['num_draft_tokens']} draft tokens, concurrency {m['concurrency']}"
    )


def facts(m: Metrics) -> list[tuple[str, str]]:
    """Of a measurement."""
    lines = [("acceptance length", f"{m['acceptance_length']:.3f}")]
    if "comparable" in m:
        caveat = "" if m["comparable"] else f" (not comparable: {m['not_comparable_because']})"
        lines.append(("predicted in training", f"{m['predicted_acceptance_length']:.3f}{caveat}"))
    lines.append(("by position", "  ".join(f"{x:.3f}" for x in m["acceptance_by_position"])))
    if len(categories := m.get("acceptance_by_category", {})) > 1:
        lines += [
            (f"in {name[:30]}", f"{group['acceptance_length']:.3f} ({group['prompts']} prompts)")
            for name, group in list(categories.items())[:20]
        ]
    if "repeated_ngrams" in m:
        lines.append(("repeated 4-grams", f"{m['repeated_ngrams']:.1%}"))
    speed = f"{m['tokens_per_second']:.1f}"
    if m["speedup"] is not None:
        speed += f", against {m['baseline_tokens_per_second']:.1f} without the draft"
        speed += f": {m['speedup']:.2f}x"
    lines.append(("tokens/s", speed))
    for name in ("time_to_first_token", "inter_token_latency"):
        if times := m.get(f"{name}_ms"):
            text = "{median:.1f} ms median, {p95:.1f} ms at p95".format(**times)
            lines.append((name.replace("_", " "), text))
    if m["identical_outputs"] is not None:
        lines.append(("identical outputs", f"{m['identical_outputs']:.1%}"))
    if first := m.get("first_divergence"):
        text = "prompt {prompt}, token {token}, logit margin {logit_margin:.2g}".format(**first)
        lines.append(("first divergence", text))
    return lines


def side_by_side(stages: dict[str, Metrics]) -> tuple[list[str], list[list[str]]] | None:
    """A table of a job's measurements, if it has several."""
    columns = {
        "acceptance": ("acceptance_length", "{:.3f}"),
        "predicted": ("predicted_acceptance_length", "{:.3f}"),
        "tokens/s": ("tokens_per_second", "{:.1f}"),
        "speed-up": ("speedup", "{:.2f}x"),
        "identical": ("identical_outputs", "{:.0%}"),
    }
    rows = []
    for m in filter(is_measurement, stages.values()):
        shown = m if m.get("comparable") else m | {"predicted_acceptance_length": None}
        cells = ["" if shown[key] is None else f.format(shown[key]) for key, f in columns.values()]
        rows.append([f"{m['engine']} {m['engine_version']}", *cells])
    return (["engine", *columns], rows) if len(rows) > 1 else None


def grid(metrics: Metrics) -> tuple[list[str], list[list[str]]]:
    """Of a tuning."""
    columns = {
        "concurrency": "{concurrency}",
        "draft tokens": "{draft_tokens}",
        "acceptance": "{acceptance_length:.2f}",
        "tokens/s": "{tokens_per_second:.1f}",
        "plain": "{baseline_tokens_per_second:.1f}",
        "speed-up": "{speedup:.2f}x",
        "range": "{speedup_min:.2f}-{speedup_max:.2f}",
    }
    return list(columns), [[c.format(**cell) for c in columns.values()] for cell in metrics["grid"]]
