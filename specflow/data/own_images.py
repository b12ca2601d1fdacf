"""Draws charts and pages of text, and asks about them, for runs without a data set.

Each prompt has an image of its own, so that no held-out prompt shows an image that is trained on.
The questions ask for long replies, since a small target answers a plain question with one word.
"""

import io
import random
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

from specflow.base.images import data_url
from specflow.chat.messages import Chat

if TYPE_CHECKING:
    from matplotlib.axes import Axes

IMAGE_SIZE = (512, 512)
_DPI = 128  # at which matplotlib's usual letters are 18 pixels high, which a small target can read
_KINDS = ("bar chart", "line chart", "pie chart", "scatter plot", "table", "page", "page")
_QUESTIONS = (
    "Describe this image in detail.",
    "Describe this {kind} for someone who cannot see it.",
    "Write a detailed summary of this {kind}.",
    "Give a detailed explanation of this {kind}.",
)
_CHART_QUESTIONS = (
    "Analyze this {kind}, and describe its main findings.",
    "Describe this {kind} in detail, from its largest value to its smallest.",
)
_PAGE_QUESTIONS = ("Transcribe all the text on this page.", "Read this page out, word for word.")

_QUANTITIES = ("Sales", "Visitors", "Costs", "Orders", "Exports", "Profits", "Repairs", "Members")
_LABELS = {
    "country": ("France", "Japan", "Brazil", "Kenya", "India", "Spain", "Chile", "Italy"),
    "city": ("Paris", "Tokyo", "Lima", "Cairo", "Oslo", "Delhi", "Rome", "Seoul"),
    "product": ("Tea", "Rice", "Books", "Shoes", "Toys", "Bikes", "Paper", "Fruit"),
    "team": ("North", "South", "East", "West", "Coast", "Valley", "Harbor", "Hills"),
}
_COLORS = ("royalblue", "orange", "green", "red", "purple", "brown", "teal", "gray")
_WORDS = {
    "who": ("The council", "Our team", "A local school", "The museum", "The company", "A farmer"),
    "did": ("opened", "repaired", "sold", "planned", "inspected", "painted", "bought", "closed"),
    "what": ("a library", "the old bridge", "two shops", "a garden", "the station", "a factory"),
    "when": ("last spring", "on Monday", "in March", "after the storm", "this year", "in June"),
    "city": _LABELS["city"],
    "number": range(2, 100),
}
_SENTENCES = (
    "{who} {did} {what} in {city} {when}.",
    "{who} {did} {what}, which took {number} days.",
    "About {number} people came to {city} {when}.",
    "{who} said that prices rose by {number} percent {when}.",
    "Nobody knows who {did} {what} {when}.",
)


def image_prompts(count: int, seed: int) -> Iterator[Chat]:
    """Yield `count` prompts, each of which is an image and then a question."""
    chance = random.Random(seed)
    for index in range(count):
        kind = _KINDS[index % len(_KINDS)]
        questions = _QUESTIONS + (_PAGE_QUESTIONS if kind == "page" else _CHART_QUESTIONS)
        message = {
            "role": "user",
            "content": chance.choice(questions).format(kind=kind),
            "images": [{"offset": 0, "url": data_url(_draw(kind, chance))}],
        }
        yield Chat([message], origin=f"own image {index + 1}")


def _draw(kind: str, chance: random.Random) -> bytes:
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context("default"):  # whatever the user's matplotlibrc says
        width, height = IMAGE_SIZE
        figure = Figure(figsize=(width / _DPI, height / _DPI), dpi=_DPI)
        if kind == "page":
            figure.text(0.06, 0.94, _page_text(chance), va="top", size=12, linespacing=1.5)
        else:
            _draw_chart(figure.add_axes((0.16, 0.14, 0.78, 0.75)), kind, chance)
        content = io.BytesIO()
        figure.savefig(content, format="png")
    return content.getvalue()


def _page_text(chance: random.Random) -> str:
    sentences = []
    for pattern in chance.sample(_SENTENCES, chance.randint(4, 5)):
        words = {slot: chance.choice(choices) for slot, choices in _WORDS.items()}
        sentences.append(pattern.format(**words))
    return textwrap.fill(" ".join(sentences), width=38)


def _draw_chart(axes: "Axes", kind: str, chance: random.Random) -> None:
    quantity, group = chance.choice(_QUANTITIES), chance.choice(list(_LABELS))
    count, year = chance.randint(3, 5), chance.randint(1990, 2020)
    labels, colors = chance.sample(_LABELS[group], count), chance.sample(_COLORS, count)
    values = chance.sample(range(10, 100), count)
    axes.set(title=f"{quantity} by {group} in {year}", ylabel=quantity)
    if kind == "bar chart":
        axes.bar_label(axes.bar(labels, values, color=colors))
        axes.margins(y=0.1)
    elif kind == "line chart":
        years = range(year, year + count)
        axes.plot(years, values, "o-", color=colors[0])
        axes.set(title=f"{quantity} per year: {labels[0]}", xlabel="Year", xticks=years)
    elif kind == "pie chart":
        axes.pie(values, labels=labels, colors=colors, autopct="%.0f%%")
        axes.set(ylabel="")
    elif kind == "scatter plot":
        for label, value, color in zip(labels, values, colors, strict=True):
            axes.scatter(chance.randrange(100), value, s=80, color=color, label=label)
        axes.set(xlabel="Staff")
        axes.legend()
    else:
        rows = [[label, str(value)] for label, value in zip(labels, values, strict=True)]
        axes.table(rows, colLabels=[group.title(), quantity], loc="center").scale(1, 2.5)
        axes.set_axis_off()
