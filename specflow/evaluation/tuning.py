"""Has the `tune` settings, and turns repeated timings into advice on how to serve a draft."""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import cycle, groupby, islice
from statistics import median
from typing import Annotated, Any, NamedTuple

from pydantic import Field, PositiveInt

from specflow.base.settings import Settings
from specflow.chat.template import ChatTemplate
from specflow.engines.engine import Command
from specflow.evaluation.harness import Harness
from specflow.evaluation.measurement import acceptance_length
from specflow.evaluation.prompts import make_prompt_set
from specflow.evaluation.speedup import time_requests, tokens_per_second
from specflow.flow.metrics import ABSENT, Result

MIN_SPEEDUP = 1.05  # a smaller speed-up does not pay for the draft's memory
Setting = tuple[int, int]  # the concurrency, and the draft tokens; 0 of those is the baseline


class Tuning(Settings):
    """The draft lengths and concurrencies to time, in every combination."""

    draft_tokens: list[Annotated[int, Field(ge=1, le=32)]] = Field(
        default=[1, 2, 3, 5], min_length=1
    )
    concurrency: list[PositiveInt] = Field(default=[1, 4, 16], min_length=1)
    repeats: int = Field(default=3, ge=2)
    prompts: PositiveInt = 8  # in a timing; at least twice the concurrency

    def rounds(self) -> list[list[int]]:
        """The draft lengths to time in each repeat, with 0 for none.

        Each repeat starts at another length, so that a drift in the machine's speed favours none.
        """
        order = [0, *sorted(set(self.draft_tokens))]
        stride = max(len(order) // self.repeats, 1)
        starts = [repeat * stride % len(order) for repeat in range(self.repeats)]
        return [order[start:] + order[:start] for start in starts]


@dataclass(kw_only=True)
class TuneResult(Result):
    """The best draft length for each load, and the one command that comes closest to them."""

    engine: str
    engine_version: str
    ignored_turns: int = ABSENT
    trained_prompts: int = ABSENT
    grid: list[dict[str, Any]]  # see `speedup_grid`
    speedup: float  # the best in the grid
    pays: bool
    recommended: list[dict[str, Any]]
    schedule: list[list[int]] = ABSENT  # each entry is a `LoadRange`
    advice: str
    serve_command: Command | None

    def summary(self) -> str:
        return f"speed-up {self.speedup:.1f}x at best, in {self.engine}"


def tune_draft(harness: Harness, tuning: Tuning) -> TuneResult:
    """Open the engine once for each draft length in each repeat, and time every concurrency."""
    engine, context = harness.engine, harness.context
    prompt_set = make_prompt_set(harness, ChatTemplate(harness.target))
    harness.check_engine(prompt_set.chats)
    load = harness.load(prompt_set.requests, max(tuning.concurrency))
    draft_lengths = [tokens for repeat in tuning.rounds() for tokens in repeat]
    speeds: dict[Setting, list[float]] = defaultdict(list)
    accepted: dict[Setting, float] = {}
    for done, tokens in enumerate(draft_lengths):
        context.progress(f"{tokens} draft tokens", done, len(draft_lengths))
        with engine.open(harness.target, harness.speculation(tokens), load) as session:
            for concurrency in sorted(set(tuning.concurrency)):
                count = max(tuning.prompts, 2 * concurrency)
                requests = list(islice(cycle(prompt_set.requests), count))
                timed = time_requests(session, requests, concurrency)
                speeds[concurrency, tokens].append(tokens_per_second(timed))
                accepted[concurrency, tokens] = acceptance_length(timed.replies)

    grid = speedup_grid(speeds, accepted)
    choices, advice = recommend(grid)
    schedule, obstacle = draft_schedule(choices), engine.schedule_obstacle(harness.target)
    lengths = [loads.draft_tokens for loads in schedule if loads.draft_tokens]
    speculation = harness.speculation(max(lengths, default=0))
    if speculation and obstacle:
        speculation = harness.speculation(lengths[0])  # for the lowest load at which the draft pays
    elif speculation and len(schedule) > 1:
        speculation = replace(speculation, schedule=schedule)
    command = harness.serve_command(speculation, load)
    if speculation and command:
        advice += f" {describe_command(schedule, obstacle)}"
        if engine.name == "torch":
            advice += (
                " The command is vLLM's, and these timings are the built-in decoder's. Tune with "
                "engine=vllm before you rely on it."
            )
    return TuneResult(
        engine=engine.name,
        engine_version=engine.version(),
        **prompt_set.omissions,
        grid=grid,
        speedup=max(cell["speedup"] for cell in grid),
        pays=bool(lengths),
        recommended=choices,
        schedule=list(map(list, schedule)),
        advice=advice,
        serve_command=command,
    )


def speedup_grid(
    speeds: dict[Setting, list[float]], acceptance_lengths: dict[Setting, float]
) -> list[dict[str, Any]]:
    """Return a cell for each setting. Each repeat's speed is divided by its own baseline's."""
    grid = []
    for (concurrency, tokens), drafted in sorted(speeds.items()):
        if tokens == 0:
            continue
        baseline = speeds[concurrency, 0]
        ratios = [ours / theirs for ours, theirs in zip(drafted, baseline, strict=True)]
        cell = {
            "concurrency": concurrency,
            "draft_tokens": tokens,
            "acceptance_length": acceptance_lengths[concurrency, tokens],
            "tokens_per_second": median(drafted),
            "baseline_tokens_per_second": median(baseline),
            "speedup": median(ratios),
            "speedup_min": min(ratios),
            "speedup_max": max(ratios),
        }
        grid.append(cell)
    return grid


def recommend(grid: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], str]:
    """Return the best draft length for each concurrency (0 for no draft), and the same in words."""
    choices, sentences = [], []
    for concurrency in dict.fromkeys(cell["concurrency"] for cell in grid):
        cells = [cell for cell in grid if cell["concurrency"] == concurrency]
        faster = [cell for cell in cells if cell["speedup"] >= MIN_SPEEDUP]
        paying = [cell for cell in faster if cell["speedup_min"] > 1]  # in every repeat
        best = max(paying or cells, key=lambda cell: cell["speedup"])
        tokens = best["draft_tokens"] if paying else 0
        choices.append({"concurrency": concurrency, "draft_tokens": tokens})
        figure = "{speedup:.2f}x, from {speedup_min:.2f} to {speedup_max:.2f}".format(**best)
        if paying:
            verdict = f"use {_count(tokens)} ({figure})"
        elif faster:
            verdict = f"the repeats disagree on any gain ({figure}); raise tune.prompts"
        else:
            verdict = f"speculation does not pay (at best {figure})"
        sentences.append(f"At concurrency {concurrency}, {verdict}.")
    if max(cell["speedup"] for cell in grid) < MIN_SPEEDUP:
        sentences = ["Speculation does not pay on this hardware. Serve without this draft."]
    return choices, " ".join(sentences)


class LoadRange(NamedTuple):
    """The draft length for every number of requests at once from `first` to `last`."""

    first: int
    last: int
    draft_tokens: int


def draft_schedule(choices: list[dict[str, Any]]) -> list[LoadRange]:
    """Give a draft length to every load up to the highest measured one, from `recommend`'s choices.

    A load between two measured ones gets the shorter of their lengths. So speculation is off from
    just above the last load at which it was seen to pay.
    """
    best = {choice["concurrency"]: choice["draft_tokens"] for choice in choices}

    def tokens_at(load: int) -> int:
        above = min(measured for measured in best if measured >= load)
        below = max((measured for measured in best if measured <= load), default=above)
        return min(best[below], best[above])

    schedule = []
    for tokens, neighbours in groupby(range(1, max(best) + 1), key=tokens_at):
        loads = list(neighbours)
        schedule.append(LoadRange(loads[0], loads[-1], tokens))
    return schedule


def describe_command(schedule: list[LoadRange], obstacle: str | None) -> str:
    """Say what the serve command does at each load, for a schedule that drafts at some.

    `obstacle` says why the command cannot follow the schedule, if it cannot.
    """
    highest = schedule[-1]
    steps = []
    for loads in schedule:
        span = f"{loads.first} to {loads.last}" if loads.last > loads.first else str(loads.first)
        if loads is highest:
            span = f"{loads.first} or more"
        steps.append(f"{_count(loads.draft_tokens)} at concurrency {span}")
    if len(schedule) == 1:
        sentences = [f"The serve command uses {_count(highest.draft_tokens)} at every load."]
    elif obstacle:
        first = next(loads for loads in schedule if loads.draft_tokens)
        sentences = [
            f"{obstacle} The serve command always uses {_count(first.draft_tokens)}.",
            f"Set that for your usual load: {', '.join(steps)}.",
        ]
    else:
        sentences = [f"The serve command follows the load: {', '.join(steps)}."]
    if highest.draft_tokens:
        sentences.append(
            f"No load above {highest.last} was measured. To find where speculation stops paying, "
            "add higher ones to tune.concurrency."
        )
    return " ".join(sentences)


def _count(tokens: int) -> str:
    return f"{tokens} draft token{'s' if tokens > 1 else ''}" if tokens else "no draft"
