"""The report's charts, drawn by Matplotlib as SVG.

Each takes plain data, by which it is remembered: importing Matplotlib and drawing would take most
of the time of a run that is all cached.
"""

import base64
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

from specflow.base.files import atomic, digest, file_digest, user_cache

Series = dict[str, Sequence[Sequence[float]]]  # label -> (x, y) points
_STATUS = {"ran": "#c9e9d2", "cached": "#cfe3f7", "failed": "#f7cfcf", "skipped": "#ececec"}
_STYLE = {
    "svg.fonttype": "none",  # the browser's fonts have scripts that Matplotlib's lack
    "text.parse_math": False,  # labels are users' text
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "legend.frameon": False,
    "legend.fontsize": 8,
}
P = ParamSpec("P")


def _chart(draw: Callable[Concatenate[Any, P], None]) -> Callable[P, str]:
    """Turn a function that draws on axes into one that returns the picture as a data URI."""

    @wraps(draw)
    def picture(*arguments: P.args, **options: P.kwargs) -> str:
        key = repr([file_digest(Path(__file__)), draw.__name__, arguments, options])
        memo = user_cache() / "charts" / digest(key)
        with suppress(OSError):
            return _data_uri(memo.read_bytes())
        import matplotlib
        from matplotlib.figure import Figure

        with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
            figure, output = Figure((5.2, 3.1), layout="constrained"), io.BytesIO()
            draw(figure.add_subplot(), *arguments, **options)
            figure.savefig(output, format="svg", metadata={"Date": None, "Creator": None})
        with suppress(OSError), atomic(memo) as temporary:
            temporary.write_bytes(output.getvalue())
        return _data_uri(output.getvalue())

    return picture


def _data_uri(svg: bytes) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"


def _label(text: str, length: int = 44) -> str:
    """Short, and without the control characters that XML forbids."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if len(text) <= length else f"{text[: length - 1]}…"


@_chart
def lines(axes: Any, title: str, x_name: str, series: Series) -> None:
    drawn = [
        axes.plot(*zip(*points, strict=True), marker="o" if len(points) < 15 else None, ms=4)[0]
        for points in series.values()
    ]
    axes.set(title=_label(title, 70), xlabel=x_name)
    axes.xaxis.get_major_locator().set_params(integer=True)
    if len(series) > 1:
        axes.legend(drawn, list(map(_label, series)))


@_chart
def bars(
    axes: Any, title: str, names: list[str], series: dict[str, list[float]], digits: int = 2
) -> None:
    """Horizontal, so that names of any length fit."""
    axes.figure.set_figheight(max(3.1, 0.8 + 0.24 * len(names) * len(series)))
    height = 0.7 / len(series)
    for index, (label, values) in enumerate(series.items()):
        places = [row + (index - (len(series) - 1) / 2) * height for row in range(len(names))]
        drawn = axes.barh(places, values, height, label=label)
        axes.bar_label(drawn, fmt=f"%.{digits}f", padding=3, fontsize=9)
    axes.set_yticks(range(len(names)), list(map(_label, names)))
    axes.set_ylim(max(len(names), 2) - 0.5 - (len(names) == 1) / 2, -0.5 - (len(names) == 1) / 2)
    axes.margins(x=0.15)
    axes.figure.suptitle(_label(title, 70), x=0.01, ha="left", fontsize=11)
    if len(series) > 1:
        axes.legend(loc="lower right")


@_chart
def agreement(axes: Any, points: dict[str, tuple[float, float]]) -> None:
    axes.scatter(*zip(*points.values(), strict=True), zorder=2)
    for job, point in points.items():
        axes.annotate(
            _label(job, 12), point, xytext=(5, -9), textcoords="offset points", fontsize=8
        )
    low = min(min(point) for point in points.values())
    axes.axline((low, low), slope=1, color="grey", linewidth=1, linestyle=":")
    axes.set(title="Served against predicted, by job", xlabel="predicted", ylabel="served")


@_chart
def speedups(axes: Any, grid: list[dict[str, Any]]) -> None:
    for concurrency in dict.fromkeys(cell["concurrency"] for cell in grid):
        cells = [cell for cell in grid if cell["concurrency"] == concurrency]
        x, y, low, high = (
            [cell[name] for cell in cells]
            for name in ("draft_tokens", "speedup", "speedup_min", "speedup_max")
        )
        axes.plot(x, y, marker="o", label=f"concurrency {concurrency}")
        axes.fill_between(x, low, high, alpha=0.2)
    axes.axhline(1, color="grey", linewidth=1, linestyle=":")
    axes.set(title="Speed-up: median and range", xlabel="draft tokens")
    axes.set_xticks(sorted({cell["draft_tokens"] for cell in grid}))
    axes.legend()


@_chart
def graph(axes: Any, stages: Mapping[str, tuple[str, str, list[str]]]) -> None:
    """`stages` has each one's status, time and needs, in an order that can be run.

    A need that another need implies gets no arrow, which would cross the boxes between.
    """
    places: dict[str, tuple[int, int]] = {}
    implied: dict[str, set[str]] = {}
    for name, (_, _, needs) in stages.items():
        implied[name] = {far for need in needs for far in (*stages[need][2], *implied[need])}
        column = max((places[need][0] + 1 for need in needs), default=0)
        places[name] = (column, -sum(x == column for x, _ in places.values()))
    columns, rows = (max(abs(place[axis]) for place in places.values()) + 1 for axis in (0, 1))
    axes.figure.set_size_inches(max(10.6, 1.6 * columns), 0.7 + 0.8 * rows)
    axes.set(xlim=(-0.5, max(columns, 5) - 0.5), ylim=(0.6 - rows, 1.1))
    axes.axis("off")
    boxes = {}
    for name, (status, time, needs) in stages.items():
        style = {"boxstyle": "round,pad=0.6", "facecolor": _STATUS[status], "edgecolor": "#777"}
        text = f"{_label(name, 20)}\n{status}{time}"
        boxes[name] = axes.text(*places[name], text, ha="center", va="center", bbox=style)
        for need in (need for need in needs if need not in implied[name]):
            span = places[name][0] - places[need][0]
            arrow = {"arrowstyle": "-|>", "color": "#777"}
            arrow["connectionstyle"] = f"arc3,rad={-min(0.2, 0.55 / span) if span > 1 else 0}"
            ends = {"patchA": boxes[need].get_bbox_patch(), "patchB": boxes[name].get_bbox_patch()}
            axes.annotate("", places[name], places[need], arrowprops=arrow | ends, zorder=4)
