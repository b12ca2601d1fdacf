"""Forecast what serving a draft gains at each load and draft length. Imports no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from pydantic import BaseModel

from specflow.base.acceptance import length_with
from specflow.evaluation.roofline import ERROR_RANGE, Roofline

PLAN_FILE = "plan.json"
MAX_LOAD = 1024  # vLLM's default limit on the requests in a batch


@dataclass(frozen=True)
class Acceptance:
    """What is known of a draft's acceptance length."""

    lengths: Mapping[int, float]  # by the number of draft tokens
    source: str  # in words
    # The ends of its range, in the same form, if it is not taken as exact.
    lowest: Mapping[int, float] | None = None
    highest: Mapping[int, float] | None = None

    @classmethod
    def between(cls, draft_tokens: int, lowest: float, highest: float, source: str) -> Self:
        middle = (lowest * highest) ** 0.5
        return cls({draft_tokens: middle}, source, {draft_tokens: lowest}, {draft_tokens: highest})


class Cell(BaseModel):
    """The forecast for one load and draft length. docs/forecast.md defines the fields."""

    concurrency: int
    draft_tokens: int
    acceptance_length: float
    speedup: float
    speedup_range: tuple[float, float]
    tokens_per_second: float
    baseline_tokens_per_second: float
    break_even_acceptance: float | None
    verdict: str
    # With a price:
    saving_per_million_tokens: float | None = None
    tokens_to_pay_back: float | None = None


class Forecast(BaseModel):
    """The part of plan.json that is about serving."""

    serving: list[Cell]
    best: list[Cell]  # the fastest for each load
    turn_off_above: int | None  # the highest load at which drafting gains; None if it always does
    algorithms: dict[str, list[Cell]]  # `best`, for the published draft of each algorithm
    serving_gpus: int
    serving_assumptions: list[str]
    run_cost: float | None = None

    def conclusion(self) -> str:
        if self.turn_off_above is None:
            return f"Drafting is forecast to gain at every load up to {MAX_LOAD}."
        if not self.turn_off_above:
            return "Drafting is forecast to gain nothing, even for one request at a time."
        return f"Turn drafting off above {self.turn_off_above} requests at once."


def forecast_cell(roofline: Roofline, acceptance: Acceptance, load: int, draft_tokens: int) -> Cell:
    """The range has the model's own error, on top of that of the acceptance length."""
    known = (acceptance.lowest, acceptance.lengths, acceptance.highest)
    lengths = [length_with(draft_tokens, each or acceptance.lengths) for each in known]
    lowest, speedup, highest = (roofline.speedup(load, draft_tokens, each) for each in lengths)
    lowest, highest = lowest * ERROR_RANGE[0], highest * ERROR_RANGE[1]
    baseline = roofline.tokens_per_second(load)
    return Cell(
        concurrency=load,
        draft_tokens=draft_tokens,
        acceptance_length=lengths[1],
        speedup=speedup,
        speedup_range=(lowest, highest),
        tokens_per_second=speedup * baseline,
        baseline_tokens_per_second=baseline,
        break_even_acceptance=roofline.break_even(load, draft_tokens),
        verdict="helps" if lowest > 1 else "may not help" if highest >= 1 else "slows down",
    )


def fastest(cells: Sequence[Cell]) -> list[Cell]:
    """Return the best cell of each load."""
    return [
        max((cell for cell in cells if cell.concurrency == load), key=lambda cell: cell.speedup)
        for load in sorted({cell.concurrency for cell in cells})
    ]


def last_gaining_load(roofline: Roofline, lengths: Mapping[int, float]) -> int | None:
    """Return the load past which none of these draft lengths gains, or None if there is none."""
    for load in range(1, MAX_LOAD + 1):
        if not any(roofline.speedup(load, *draft) > 1 for draft in lengths.items()):
            return load - 1
    return None
