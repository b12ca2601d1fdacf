"""The report's charts, drawn by Matplotlib as SVG.

Each takes plain data, and its picture is cached on disk under a hash of that data. Otherwise,
importing Matplotlib and drawing would take most of the time of a run whose stages are all cached.
"""

import base64
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, ParamSpec

from specflow.base.files import atomic, digest, file_digest, user_cache

Series = dict[str, Sequence[Sequence[float]]]  # label -> (x, y) points
_STATUS_COLOURS = {"ran": "#c9e9d2", "cached": "#cfe3f7", "failed": "#f7cfcf", "skipped": "#ececec"}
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
        cached = user_cache() / "charts" / digest(key)
        with suppress(OSError):
            return _data_uri(cached.read_bytes())
        import matplotlib
        from matplotlib.figure import Figure

        with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
            figure = Figure(figsize=(5.2, 3.1), layout="constrained")
            output = io.BytesIO()
            draw(figure.add_subplot(), *arguments, **options)
            figure.savefig(output, format="svg", metadata={"Date": None, "Creator": None})
        with suppress(OSError), atomic(cached) as temporary:
            temporary.write_bytes(output.getvalue())
        return _data_uri(output.getvalue())

    return picture


def _data_uri(svg: bytes) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"


def _label(text: str, length: int = 44) -> str:
    """Shorten a text, and blank the control characters that XML forbids."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if len(text) <= length else f"{text[: length - 1]}…"


@_chart
def lines(axes: Any, title: str, x_name: str, series: Series) -> None:
    handles = []
    for points in series.values():
        xs, ys = zip(*points, strict=True)
        handles += axes.plot(xs, ys, marker="o" if len(points) < 15 else None, markersize=4)
    axes.set(title=_label(title, 70), xlabel=x_name)
    axes.xaxis.get_major_locator().set_params(integer=True)
    if len(series) > 1:
        axes.legend(handles, list(map(_label, series)))


@_chart
def bars(
    axes: Any, title: str, names: list[str], series: dict[str, list[float]], digits: int = 2
) -> None:
    """A group of bars for each name. They are horizontal, so that names of any length fit."""
    axes.figure.set_figheight(max(3.1, 0.8 + 0.24 * len(names) * len(series)))
    bar_height = 0.7 / len(series)
    for index, (label, values) in enumerate(series.items()):
        offset = (index - (len(series) - 1) / 2) * bar_height  # from the middle of the group
        ys = [row + offset for row in range(len(names))]
        container = axes.barh(ys, values, bar_height, label=label)
        axes.bar_label(container, fmt=f"%.{digits}f", padding=3, fontsize=9)
    axes.set_yticks(range(len(names)), list(map(_label, names)))
    # The first name is at the top. A lone bar gets a wider margin, lest it fill the chart.
    margin = 1.0 if len(names) == 1 else 0.5
    axes.set_ylim(len(names) - 1 + margin, -margin)
    axes.margins(x=0.15)
    axes.figure.suptitle(_label(title, 70), x=0.01, ha="left", fontsize=11)
    if len(series) > 1:
        axes.legend(loc="lower right")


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
    axes.set(title="Served against predicted, by job", xlabel="predicted", ylabel="served")


@_chart
def speedups(axes: Any, grid: list[dict[str, Any]]) -> None:
    """The `tune` stage's speed-up by number of draft tokens, with a line for each concurrency."""
    for concurrency in dict.fromkeys(cell["concurrency"] for cell in grid):
        cells = [cell for cell in grid if cell["concurrency"] == concurrency]
        draft_tokens, median, low, high = (
            [cell[name] for cell in cells]
            for name in ("draft_tokens", "speedup", "speedup_min", "speedup_max")
        )
        axes.plot(draft_tokens, median, marker="o", label=f"concurrency {concurrency}")
        axes.fill_between(draft_tokens, low, high, alpha=0.2)
    axes.axhline(1, color="grey", linewidth=1, linestyle=":")
    axes.set(title="Speed-up: median and range", xlabel="draft tokens")
    axes.set_xticks(sorted({cell["draft_tokens"] for cell in grid}))
    axes.legend()


class StageBox(NamedTuple):
    """What the graph of stages shows of one stage."""

    status: str
    duration: str  # follows the status, such as " in 12 s"
    needs: list[str]


@_chart
def stage_graph(axes: Any, stages: Mapping[str, StageBox]) -> None:
    """The stages as boxes and arrows. `stages` has to be in an order in which they can run."""
    positions = _lay_out(stages)
    columns = max(x for x, _ in positions.values()) + 1
    rows = max(-y for _, y in positions.values()) + 1
    axes.figure.set_size_inches(max(10.6, 1.6 * columns), 0.7 + 0.8 * rows)
    axes.set(xlim=(-0.5, max(columns, 5) - 0.5), ylim=(0.6 - rows, 1.1))
    axes.axis("off")

    direct_needs = _direct_needs(stages)
    patches = {}
    for name, stage in stages.items():
        colour = _STATUS_COLOURS[stage.status]
        style = {"boxstyle": "round,pad=0.6", "facecolor": colour, "edgecolor": "#777"}
        text = f"{_label(name, 20)}\n{stage.status}{stage.duration}"
        box = axes.text(*positions[name], text, ha="center", va="center", bbox=style)
        patches[name] = box.get_bbox_patch()
        for need in direct_needs[name]:
            columns_apart = positions[name][0] - positions[need][0]
            bend = -min(0.2, 0.55 / columns_apart) if columns_apart > 1 else 0  # over other boxes
            arrow = {
                "arrowstyle": "-|>",
                "color": "#777",
                "connectionstyle": f"arc3,rad={bend}",
                "patchA": patches[need],
                "patchB": patches[name],
            }
            axes.annotate("", positions[name], positions[need], arrowprops=arrow, zorder=4)


def _lay_out(stages: Mapping[str, StageBox]) -> dict[str, tuple[int, int]]:
    """Each stage's (x, y): one column to the right of its needs, and below any already there."""
    positions: dict[str, tuple[int, int]] = {}
    for name, stage in stages.items():
        column = max((positions[need][0] + 1 for need in stage.needs), default=0)
        stages_above = sum(x == column for x, _ in positions.values())
        positions[name] = (column, -stages_above)
    return positions


def _direct_needs(stages: Mapping[str, StageBox]) -> dict[str, list[str]]:
    """Each stage's needs, less those that another implies, whose arrows would cross boxes."""
    implied: dict[str, set[str]] = {}
    for name, stage in stages.items():
        implied[name] = set()
        for need in stage.needs:
            implied[name].update(stages[need].needs, implied[need])
    return {
        name: [need for need in stage.needs if need not in implied[name]]
        for name, stage in stages.items()
    }
