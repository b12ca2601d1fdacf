"""The report's charts, drawn by Matplotlib as SVG.

Each takes plain data, and its picture is cached on disk under a hash of that data. Otherwise,
importing Matplotlib and drawing would take most of the time of a run whose stages are all cached.
"""

import base64
import io
import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

from specflow.base.files import atomic, digest, file_digest, user_cache

Series = dict[str, list[tuple[float, float]]]  # label -> (x, y) points
Band = tuple[int, float, float, float]  # x, y, and the ends of the range of y
Pictures = dict[str, str]  # title -> data URI
_STYLE = {
    "svg.fonttype": "none",  # the browser's fonts have scripts that Matplotlib's lack
    "text.parse_math": False,  # labels are users' text
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
}
P = ParamSpec("P")


def _chart(draw: Callable[Concatenate[Any, P], None]) -> Callable[Concatenate[str, P], Pictures]:
    """Turn a function that draws on axes into one that takes a title, and returns the picture."""

    def picture(title: str, /, *arguments: P.args, **options: P.kwargs) -> Pictures:
        key = repr([file_digest(Path(__file__)), draw.__name__, title, arguments, options])
        cached = user_cache() / "charts" / digest(key)
        try:
            svg = cached.read_bytes()
        except OSError:
            svg = _render(title, lambda axes: draw(axes, *arguments, **options))
            with suppress(OSError), atomic(cached) as temporary:
                temporary.write_bytes(svg)
        return {title: f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"}

    return picture


def _render(title: str, draw: Callable[[Any], None]) -> bytes:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
        figure, output = Figure(figsize=(5.2, 3.1), layout="constrained"), io.BytesIO()
        figure.suptitle(_label(title, 70), x=0.01, ha="left", fontsize=11)
        draw(figure.add_subplot())
        figure.savefig(output, format="svg", metadata={"Date": None, "Creator": None})
    return output.getvalue()


def _label(text: str, length: int = 44) -> str:
    """Shorten a text, and blank the control characters that XML forbids."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if len(text) <= length else f"{text[: length - 1]}…"


def _legend_below(axes: Any, columns: int, handles: list[Any], labels: list[str]) -> None:
    """Make room for the legend under the chart, where it covers nothing."""
    figure, rows = axes.figure, math.ceil(len(labels) / columns)
    figure.set_figheight(figure.get_figheight() + 0.18 * rows)
    figure.legend(handles, list(map(_label, labels)), loc="outside lower left", ncols=columns)


@_chart
def lines(axes: Any, series: Series) -> None:
    handles = []
    for points in series.values():
        xs, ys = zip(*points, strict=True)
        handles += axes.plot(xs, ys, marker="o" if len(points) < 15 else None, markersize=4)
    axes.set(xlabel="step")
    axes.xaxis.get_major_locator().set_params(integer=True)
    if len(series) > 1:
        _legend_below(axes, columns=1, handles=handles, labels=list(series))


@_chart
def bars(axes: Any, names: list[str], series: dict[str, list[float]]) -> None:
    """A group of bars for each name. They are horizontal, so that names of any length fit."""
    axes.figure.set_figheight(max(3.1, 0.8 + 0.24 * len(names) * len(series)))
    bar_height = 0.7 / len(series)
    for index, (label, values) in enumerate(series.items()):
        offset = (index - (len(series) - 1) / 2) * bar_height  # from the middle of the group
        ys = [row + offset for row in range(len(names))]
        container = axes.barh(ys, values, bar_height, label=label)
        axes.bar_label(container, fmt="%.2f", padding=3, fontsize=9)
    _name_rows(axes, names)
    if len(series) > 1:
        _legend_below(axes, len(series), *axes.get_legend_handles_labels())


@_chart
def estimates(
    axes: Any,
    names: list[str],
    values: list[float],
    intervals: list[list[float] | None],
    reference: float | None = None,
) -> None:
    """A dot for each name, on the line of its interval. `reference` is marked by a dotted line."""
    axes.figure.set_figheight(max(2.0, 0.9 + 0.34 * len(names)))
    for row, (value, interval) in enumerate(zip(values, intervals, strict=True)):
        if interval:
            axes.hlines(row, *interval, linewidth=2, alpha=0.5)
        axes.plot(value, row, marker="o", color="C0")
        above = {"xytext": (0, 5), "textcoords": "offset points", "ha": "center"}
        axes.annotate(f"{value:.2f}", (value, row), fontsize=8, **above)
    if reference is not None:
        axes.axvline(reference, color="grey", linewidth=1, linestyle=":")
    _name_rows(axes, names)


def _name_rows(axes: Any, names: list[str]) -> None:
    axes.set_yticks(range(len(names)), list(map(_label, names)))
    axes.set_ylim(len(names) - 0.5, -0.7)  # the first name is at the top
    axes.margins(x=0.15)


@_chart
def served_against_predicted(axes: Any, points: dict[str, tuple[float, float]]) -> None:
    """Each job's (predicted, served) acceptance length, with the diagonal on which they agree."""
    axes.scatter(*zip(*points.values(), strict=True), zorder=2)
    for job, point in points.items():
        axes.annotate(
            _label(job, 12), point, xytext=(5, -9), textcoords="offset points", fontsize=8
        )
    lowest = min(min(point) for point in points.values())
    axes.axline((lowest, lowest), slope=1, color="grey", linewidth=1, linestyle=":")
    axes.set(xlabel="predicted", ylabel="served")


@_chart
def speedups(axes: Any, x_name: str, series: dict[str, list[Band]], is_log: bool = False) -> None:
    """A line for each series, within the band of its range."""
    for label, points in series.items():
        xs, speedup, low, high = zip(*points, strict=True)
        axes.plot(xs, speedup, marker="o", label=label)
        axes.fill_between(xs, low, high, alpha=0.2)
    axes.axhline(1, color="grey", linewidth=1, linestyle=":")
    axes.set(xlabel=x_name, xscale="log" if is_log else "linear")
    ticks = sorted({point[0] for points in series.values() for point in points})
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.minorticks_off()
    if any(series):
        _legend_below(axes, 3, *axes.get_legend_handles_labels())
