"""Put a stage's metrics into words and tables, for the terminal and the report alike."""

from contextlib import suppress
from typing import Any

from specflow.base.files import human_size
from specflow.base.intervals import speedup_with_range, with_interval
from specflow.evaluation.suites import SUITES
from specflow.flow.stage import Metrics

Table = tuple[list[str], list[list[str]]]  # the header and the rows

# Stages can have any name, so a stage gets the first of these whose metrics it has.
_SUMMARIES = (
    "{samples} samples, {reply_tokens} reply tokens, {size}",
    "{rows} rows, {held_out_rows} held out, {skipped_rows} skipped{left_out}",
    "{train_rows} training rows, {earlier_rows} of them earlier ones",
    "{steps} steps, predicted acceptance length {acceptance}{replaced}",
    "{verdict}: {baseline_acceptance_length:.3f} before, {acceptance_length:.3f} after",
    "{suite_mean} in {engine}",
    "acceptance length {acceptance} in {engine}",
    "speed-up {speedup:.1f}x at best, in {engine}",
    "in {destinations}",
)
_LEFT_OUT = {"duplicate_rows": "duplicates dropped", "merged_rows": "merged into longer ones"}


def is_measurement(metrics: Metrics) -> bool:
    """Whether they are those of an `evaluate` stage."""
    return {"engine", "acceptance_by_position", "speedup", "warnings"} <= metrics.keys()


def is_suite(metrics: Metrics) -> bool:
    """Whether they are those of an `evaluate` stage with `eval.suite`."""
    return is_measurement(metrics) and "suite_departures" in metrics


def is_tuning(metrics: Metrics) -> bool:
    """Whether they are those of a `tune` stage."""
    return {"engine", "grid", "advice"} <= metrics.keys()


def is_gate(metrics: Metrics) -> bool:
    """Whether they are those of a `gate` stage."""
    return {"verdict", "difference", "baseline_acceptance_interval"} <= metrics.keys()


def _acceptance(metrics: Metrics, prefix: str = "") -> str:
    interval = metrics.get(f"{prefix}acceptance_interval")
    return with_interval(metrics[f"{prefix}acceptance_length"], interval)


def _speedup(metrics: Metrics) -> str:
    return speedup_with_range(metrics["speedup"], metrics.get("speedup_range"))


def one_line_summary(metrics: Metrics) -> str:
    """Any stage's result in one line. For an unknown kind of stage, its first few metrics."""
    fields = dict(metrics)
    if isinstance(metrics.get("bytes"), int):
        fields["size"] = human_size(metrics["bytes"])
    with suppress(KeyError, TypeError, ValueError):  # a user's stage may mean anything by these
        fields["acceptance"] = _acceptance(metrics)
    if is_suite(metrics):
        fields["suite_mean"] = ": ".join(_suite_facts(metrics)[0])
    if isinstance(metrics.get("published_to"), list):
        fields["destinations"] = " and ".join(map(str, metrics["published_to"]))
    replaced = metrics.get("replaced_tokens")
    fields["replaced"] = f", {replaced} new tokens in its vocabulary" if replaced else ""
    fields["left_out"] = "".join(
        f", {metrics[name]} {words}" for name, words in _LEFT_OUT.items() if metrics.get(name)
    )
    for summary in _SUMMARIES:
        try:
            return summary.format(**fields)
        except (KeyError, TypeError, ValueError):
            continue
    names = [name for name in metrics if name not in ("serve_command", "warnings")]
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
    facts = _suite_facts(metrics) if is_suite(metrics) else []
    return facts + _acceptance_facts(metrics) + _speed_facts(metrics) + _output_facts(metrics)


def _category_mean(metrics: Metrics) -> str:
    if metrics["category_mean"] is None:
        return "none, as some are missing"
    return with_interval(metrics["category_mean"], metrics["category_mean_interval"])


def _suite_facts(metrics: Metrics) -> list[tuple[str, str]]:
    """The mean bears the suite's name only if it was measured as the authors measure it."""
    if not metrics["suite_departures"]:
        return [(f"mean of {metrics['suite']}", _category_mean(metrics))]
    return [
        ("mean of the categories", _category_mean(metrics)),
        (f"not {metrics['suite']}'s, given", ", ".join(metrics["suite_departures"])),
    ]


def _acceptance_facts(metrics: Metrics) -> list[tuple[str, str]]:
    facts = [("acceptance length", _acceptance(metrics))]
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
            (f"in {name[:30]}", f"{_acceptance(group)}, {group['prompts']} prompts")
            for name, group in list(categories.items())[:20]
        ]
    if "repeated_ngrams" in metrics:
        facts.append(("repeated 4-grams", f"{metrics['repeated_ngrams']:.1%}"))
    return facts


def _speed_facts(metrics: Metrics) -> list[tuple[str, str]]:
    speed = f"{metrics['tokens_per_second']:.1f}"
    if metrics["speedup"] is not None:
        speed += f", against {metrics['baseline_tokens_per_second']:.1f} without the draft"
        speed += f": {_speedup(metrics)}"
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
    if differing := metrics.get("differing_outputs"):
        near_ties = metrics["near_ties"]
        text = f"{differing}, {'all' if near_ties == differing else near_ties} at near-ties"
        if near_ties:
            text += f" (logit margins up to {metrics['largest_logit_margin']:.2g})"
        if near_ties < differing:
            text += f", and {differing - near_ties} at unknown margins"
        facts.append(("replies that differ", text))
    if divergence := metrics.get("first_divergence"):
        text = "prompt {prompt}, token {token}"
        if divergence["logit_margin"] is not None:  # llama.cpp cannot always tell
            text += ", logit margin {logit_margin:.2g}"
        facts.append(("first divergence", text.format(**divergence)))
    return facts


def gate_conditions(metrics: Metrics) -> str:
    how = f"{metrics['engine']} {metrics['engine_version']}" if metrics["engine"] else "predicted"
    return f"{how}, {metrics['prompts']} prompts, {metrics['num_draft_tokens']} draft tokens"


def gate_facts(metrics: Metrics) -> list[tuple[str, str]]:
    """The acceptance length before and after, as (label, text). Worse categories come first."""
    share = metrics["difference"] / metrics["baseline_acceptance_length"]
    difference = with_interval(metrics["difference"], metrics["interval"], signed=True)
    facts = [
        ("before (the baseline)", _acceptance(metrics, prefix="baseline_")),
        ("after (the draft)", _acceptance(metrics)),
        ("difference", f"{difference}, or {share:+.1%}"),
        ("verdict", metrics["verdict"]),
    ]
    if metrics.get("more_prompts"):
        facts.append(("to decide it", f"about {metrics['more_prompts']} more prompts"))
    categories = sorted(
        metrics["by_category"].items(), key=lambda row: row[1]["verdict"] != "worse"
    )
    text = (
        "{verdict}: {baseline_acceptance_length:.3f} to {acceptance_length:.3f}, {prompts} prompts"
    )
    if len(categories) > 1:
        facts += [(f"in {name[:30]}", text.format(**group)) for name, group in categories[:20]]
    return facts


def suite_table(by_stage: dict[str, Metrics]) -> Table | None:
    """A job's measurements of one suite side by side, if it has several. Each has a column."""
    columns = {name: metrics for name, metrics in by_stage.items() if is_suite(metrics)}
    suites = {metrics["suite"] for metrics in columns.values()}
    if len(columns) < 2 or len(suites) > 1:
        return None
    (suite,), measured = suites, columns.values()
    groups = [metrics["acceptance_by_category"] for metrics in measured]
    rows = [
        [name, *(_acceptance(group[name]) if name in group else "" for group in groups)]
        for name in SUITES[suite].sizes
    ]
    rows += [
        ["mean", *map(_category_mean, measured)],
        ["by its protocol", *("no" if each["suite_departures"] else "yes" for each in measured)],
        ["speed-up", *map(_speedup, measured)],
    ]
    return [suite, *columns], rows


def engines_table(stage_metrics: list[Metrics]) -> Table | None:
    """A job's measurements side by side, if it has several."""
    rows = [
        [
            f"{metrics['engine']} {metrics['engine_version']}",
            _acceptance(metrics),
            f"{metrics['predicted_acceptance_length']:.3f}" if metrics.get("comparable") else "",
            f"{metrics['tokens_per_second']:.1f}",
            "" if metrics["speedup"] is None else _speedup(metrics),
            "" if metrics["identical_outputs"] is None else f"{metrics['identical_outputs']:.0%}",
        ]
        for metrics in filter(is_measurement, stage_metrics)
    ]
    header = ["engine", "acceptance", "predicted", "tokens/s", "speed-up", "identical"]
    return (header, rows) if len(rows) > 1 else None


def tuning_table(metrics: Metrics) -> Table:
    """A row for each concurrency and number of draft tokens that `tune` tried."""
    columns = {
        "concurrency": "{concurrency}",
        "draft tokens": "{draft_tokens}",
        "acceptance": "{acceptance_length:.2f}",
        "tokens/s": "{tokens_per_second:.1f}",
        "plain": "{baseline_tokens_per_second:.1f}",
    }
    rows = [
        [
            *(pattern.format(**cell) for pattern in columns.values()),
            speedup_with_range(cell["speedup"], [cell["speedup_min"], cell["speedup_max"]]),
        ]
        for cell in metrics["grid"]
    ]
    return [*columns, "speed-up"], rows
