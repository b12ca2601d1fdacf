"""Put a stage's metrics into words and tables, for the terminal and the report alike."""

from typing import Any

from specflow.base.files import human_size
from specflow.flow.stage import Metrics

Table = tuple[list[str], list[list[str]]]  # the header and the rows

# Stages can have any name, so a stage gets the first of these whose metrics it has.
_SUMMARIES = (
    "{samples} samples, {reply_tokens} reply tokens, {size}",
    "{rows} rows, {held_out_rows} held out, {skipped_rows} skipped{left_out}",
    "{steps} steps, predicted acceptance length {acceptance_length:.3f}",
    "acceptance length {acceptance_length:.3f} in {engine}",
    "speed-up {speedup:.2f}x at best, in {engine}",
)
_LEFT_OUT = {"duplicate_rows": "duplicates dropped", "merged_rows": "merged into longer ones"}


def is_measurement(metrics: Metrics) -> bool:
    """Whether they are those of an `evaluate` stage."""
    return {"engine", "acceptance_by_position", "speedup", "warnings"} <= metrics.keys()


def is_tuning(metrics: Metrics) -> bool:
    """Whether they are those of a `tune` stage."""
    return {"engine", "grid", "advice"} <= metrics.keys()


def one_line_summary(metrics: Metrics) -> str:
    """Any stage's result in one line. For an unknown kind of stage, its first few metrics."""
    fields = dict(metrics)
    if isinstance(metrics.get("bytes"), int):
        fields["size"] = human_size(metrics["bytes"])
    fields["left_out"] = "".join(
        f", {metrics[name]} {words}" for name, words in _LEFT_OUT.items() if metrics.get(name)
    )
    for summary in _SUMMARIES:
        try:
            return summary.format(**fields)
        except (KeyError, TypeError, ValueError):
            continue
    names = [name for name in metrics if name != "serve_command"]
    return ", ".join(f"{name} {_abbreviate(metrics[name])}" for name in names[:4])


def _abbreviate(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_abbreviate, value[:8]))
    return f"{value:.4g}" if isinstance(value, float) else str(value)[:40]


def measurement_conditions(metrics: Metrics) -> str:
    return (
        f"{metrics['engine']} {metrics['engine_version']}, {metrics['prompts']} prompts, "
        f"{metrics['num_draft_tokens']} draft tokens, concurrency {metrics['concurrency']}"
    )


def measurement_facts(metrics: Metrics) -> list[tuple[str, str]]:
    """A measurement's results, as (label, text)."""
    return [*_acceptance_facts(metrics), *_speed_facts(metrics), *_output_facts(metrics)]


def _acceptance_facts(metrics: Metrics) -> list[tuple[str, str]]:
    facts = [("acceptance length", f"{metrics['acceptance_length']:.3f}")]
    if "comparable" in metrics:
        predicted = f"{metrics['predicted_acceptance_length']:.3f}"
        if not metrics["comparable"]:
            predicted += f" (not comparable: {metrics['not_comparable_because']})"
        is_sampled = "predicted_by_draft_sample_method" in metrics
        facts.append(("predicted" if is_sampled else "predicted in training", predicted))
    for method, length in metrics.get("predicted_by_draft_sample_method", {}).items():
        uses = {
            "measured above": metrics["draft_sample_method"],
            "in the serve command": metrics["served_draft_sample_method"],
        }
        notes = "".join(f"; {use}" for use, used in uses.items() if used == method)
        facts.append((f"{method} drafting", f"{length:.3f} predicted{notes}"))
    if "lookup_acceptance_length" in metrics:
        facts.append(("n-gram lookup would get", f"{metrics['lookup_acceptance_length']:.3f}"))
    if metrics.get("outside_vocabulary") is not None:
        share = f"{metrics['outside_vocabulary']:.1%} of the replies' tokens"
        facts.append(("outside its vocabulary", share))
    by_position = "  ".join(f"{share:.3f}" for share in metrics["acceptance_by_position"])
    facts.append(("by position", by_position))
    categories = metrics.get("acceptance_by_category", {})
    if len(categories) > 1:
        facts += [
            (f"in {name[:30]}", f"{group['acceptance_length']:.3f} ({group['prompts']} prompts)")
            for name, group in list(categories.items())[:20]
        ]
    if "repeated_ngrams" in metrics:
        facts.append(("repeated 4-grams", f"{metrics['repeated_ngrams']:.1%}"))
    return facts


def _speed_facts(metrics: Metrics) -> list[tuple[str, str]]:
    speed = f"{metrics['tokens_per_second']:.1f}"
    if metrics["speedup"] is not None:
        speed += f", against {metrics['baseline_tokens_per_second']:.1f} without the draft"
        speed += f": {metrics['speedup']:.2f}x"
    facts = [("tokens/s", speed)]
    for name in ("time_to_first_token", "inter_token_latency"):
        if latency := metrics.get(f"{name}_ms"):
            text = "{median:.1f} ms median, {p95:.1f} ms at p95".format(**latency)
            facts.append((name.replace("_", " "), text))
    return facts


def _output_facts(metrics: Metrics) -> list[tuple[str, str]]:
    facts = []
    if metrics["identical_outputs"] is not None:
        facts.append(("identical outputs", f"{metrics['identical_outputs']:.1%}"))
    if divergence := metrics.get("first_divergence"):
        text = "prompt {prompt}, token {token}"
        if divergence["logit_margin"] is not None:  # llama.cpp cannot always tell
            text += ", logit margin {logit_margin:.2g}"
        facts.append(("first divergence", text.format(**divergence)))
    return facts


def engines_table(stage_metrics: list[Metrics]) -> Table | None:
    """A job's measurements side by side, if it has several."""
    columns = {
        "acceptance": ("acceptance_length", "{:.3f}"),
        "predicted": ("predicted_acceptance_length", "{:.3f}"),
        "tokens/s": ("tokens_per_second", "{:.1f}"),
        "speed-up": ("speedup", "{:.2f}x"),
        "identical": ("identical_outputs", "{:.0%}"),
    }
    rows = []
    for metrics in filter(is_measurement, stage_metrics):
        if not metrics.get("comparable"):
            metrics = metrics | {"predicted_acceptance_length": None}
        cells = [
            "" if metrics[name] is None else pattern.format(metrics[name])
            for name, pattern in columns.values()
        ]
        rows.append([f"{metrics['engine']} {metrics['engine_version']}", *cells])
    return (["engine", *columns], rows) if len(rows) > 1 else None


def tuning_table(metrics: Metrics) -> Table:
    """A row for each concurrency and number of draft tokens that `tune` tried."""
    columns = {
        "concurrency": "{concurrency}",
        "draft tokens": "{draft_tokens}",
        "acceptance": "{acceptance_length:.2f}",
        "tokens/s": "{tokens_per_second:.1f}",
        "plain": "{baseline_tokens_per_second:.1f}",
        "speed-up": "{speedup:.2f}x",
        "range": "{speedup_min:.2f}-{speedup_max:.2f}",
    }
    rows = [[pattern.format(**cell) for pattern in columns.values()] for cell in metrics["grid"]]
    return list(columns), rows
