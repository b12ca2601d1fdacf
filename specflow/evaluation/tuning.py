"""From repeated timings to advice on how to serve a draft."""

from dataclasses import dataclass, field
from statistics import median
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from specflow.base.settings import Settings

WORTHWHILE = 1.05  # a smaller speed-up does not pay for the draft's memory


class Tuning(Settings):
    draft_tokens: list[Annotated[int, Field(ge=1, le=32)]] = Field(
        default=[1, 2, 3, 5], min_length=1
    )
    concurrency: list[PositiveInt] = Field(default=[1, 4, 16], min_length=1)
    repeats: int = Field(default=3, ge=2)
    prompts: PositiveInt = 8  # in a timing; at least twice the concurrency

    def rounds(self) -> list[list[int]]:
        """The draft lengths to time in each repeat, with 0 for none.

        Each repeat starts at another, so that a drift in the machine's speed favours none.
        """
        order = [0, *sorted(set(self.draft_tokens))]
        starts = (repeat * max(len(order) // self.repeats, 1) for repeat in range(self.repeats))
        return [order[at % len(order) :] + order[: at % len(order)] for at in starts]


@dataclass
class Timings:
    """Of one draft length at one concurrency."""

    tokens_per_second: list[float] = field(default_factory=list)  # by repeat
    acceptance_length: float = 1.0


def speedup_grid(timings: dict[tuple[int, int], Timings]) -> list[dict[str, Any]]:
    """`timings` is by concurrency and draft tokens. A repeat is set against its own baseline."""
    grid = []
    for (concurrency, tokens), own in sorted(timings.items()):
        plain = timings[concurrency, 0].tokens_per_second
        ratios = [a / b for a, b in zip(own.tokens_per_second, plain, strict=True)]
        cell = {
            "concurrency": concurrency,
            "draft_tokens": tokens,
            "acceptance_length": own.acceptance_length,
            "tokens_per_second": median(own.tokens_per_second),
            "baseline_tokens_per_second": median(plain),
            "speedup": median(ratios),
            "speedup_min": min(ratios),
            "speedup_max": max(ratios),
        }
        grid += [cell] if tokens else []
    return grid


def recommend(grid: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], str]:
    """For each concurrency the draft length to use, which is 0 for none; and the same in words."""
    choices, sentences = [], []
    for concurrency in dict.fromkeys(cell["concurrency"] for cell in grid):
        cells = [cell for cell in grid if cell["concurrency"] == concurrency]
        paying = [c for c in cells if c["speedup"] >= WORTHWHILE and c["speedup_min"] > 1]
        best = max(paying or cells, key=lambda cell: cell["speedup"])
        tokens = best["draft_tokens"] if paying else 0
        choices.append({"concurrency": concurrency, "draft_tokens": tokens})
        figure = "{speedup:.2f}x, from {speedup_min:.2f} to {speedup_max:.2f}".format(**best)
        if paying:
            verdict = f"use {tokens} draft token{'s' * (tokens > 1)} ({figure})"
        elif best["speedup"] >= WORTHWHILE:
            verdict = f"the repeats disagree on any gain ({figure}); raise tune.prompts"
        else:
            verdict = f"speculation does not pay (at best {figure})"
        sentences.append(f"At concurrency {concurrency}, {verdict}.")
    if max(cell["speedup"] for cell in grid) < WORTHWHILE:
        sentences = ["Speculation does not pay on this hardware. Serve without this draft."]
    return choices, " ".join(sentences)
