"""The `tune` stage, which finds the fastest draft length for each load, and how to serve them."""

from collections import defaultdict
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.chat.template import ChatTemplate
from specflow.engines.builtin import Torch
from specflow.engines.engine import EngineLoad
from specflow.evaluation.measurement import acceptance_length, time_requests
from specflow.evaluation.tuning import (
    Timings,
    Tuning,
    describe_command,
    draft_schedule,
    recommend,
    speedup_grid,
)
from specflow.flow.stage import Context, Metrics
from specflow.stages.engine_stage import EngineStage


class Tune(EngineStage):
    """Opens the engine once for each draft length in each repeat, and times every concurrency."""

    version = 2

    tune: Tuning

    def resolve(self) -> Any:
        self.eval.refuse_suite("tune")
        return super().resolve()

    def identity(self) -> dict[str, Any]:
        if self.eval.url:
            raise UserError("tune starts its own engines, and cannot use eval.url. Remove that.")
        identity = super().identity()
        for swept in ("num_draft_tokens", "concurrency"):
            del identity["eval"][swept]
        identity["eval"].pop("repeats", None)  # it has its own
        return identity

    def check(self, store: Path) -> None:
        """Check what will be timed, in the place of the two `eval` settings that it replaces."""
        largest = {
            "num_draft_tokens": max(self.tune.draft_tokens),
            "concurrency": max(self.tune.concurrency),
        }
        stage = self.model_copy(update={"eval": self.eval.model_copy(update=largest)})
        EngineStage.check(stage, store)

    def run(self, context: Context) -> Metrics:
        prompt_set = self.prompt_set(context, ChatTemplate(self.target))
        concurrencies = sorted(set(self.tune.concurrency))
        load = prompt_set.load(max(concurrencies), context.store)
        draft_lengths = [tokens for repeat in self.tune.rounds() for tokens in repeat]
        timings: dict[tuple[int, int], Timings] = defaultdict(Timings)
        for done, tokens in enumerate(draft_lengths):
            context.progress(f"{tokens} draft tokens", done, len(draft_lengths))
            speculation = self.speculation(context, tokens)
            with self.engine.open(self.target, speculation, load) as session:
                for concurrency in concurrencies:
                    count = max(self.tune.prompts, 2 * concurrency)
                    requests = list(islice(cycle(prompt_set.requests), count))
                    result = time_requests(session, requests, concurrency)
                    timing = timings[concurrency, tokens]
                    timing.tokens_per_second.append(result.tokens_per_second)
                    timing.acceptance_length = acceptance_length(result.replies)
        grid = speedup_grid(timings)
        return {
            "engine": self.engine.name,
            "engine_version": self.engine.version(),
            "speedup": max(cell["speedup"] for cell in grid),
            "grid": grid,
            **prompt_set.notices,
            **self._serving_plan(context, grid, load),
        }

    def _serving_plan(
        self, context: Context, grid: list[dict[str, Any]], load: EngineLoad
    ) -> Metrics:
        """The best draft length for each load, and the one command that comes closest to them."""
        choices, advice = recommend(grid)
        schedule, obstacle = draft_schedule(choices), self.engine.schedule_obstacle(self.target)
        lengths = [loads.draft_tokens for loads in schedule if loads.draft_tokens]
        if not lengths:
            speculation = None
        elif obstacle or len(schedule) == 1:  # for the lowest load at which the draft pays
            speculation = self.speculation(context, lengths[0])
        else:
            longest = self.speculation(context, max(lengths))
            speculation = longest and replace(longest, schedule=schedule)
        command = self.command_for(context, speculation, load)
        if speculation and command:
            advice += f" {describe_command(schedule, obstacle)}"
            if isinstance(self.engine, Torch):
                advice += (
                    " The command is vLLM's, and these timings are the built-in decoder's. Tune "
                    "with engine=vllm before you rely on it."
                )
        return {
            "pays": bool(lengths),
            "recommended": choices,
            "schedule": list(map(list, schedule)),
            "advice": advice,
            "serve_command": command,
        }
