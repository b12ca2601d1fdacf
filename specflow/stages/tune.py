"""The `tune` stage, which finds the draft length that is fastest at each concurrency."""

from collections import defaultdict
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.data.template import ChatTemplate
from specflow.evaluation.measurement import acceptance_length, time_requests
from specflow.evaluation.tuning import Timings, Tuning, recommend, speedup_grid
from specflow.flow.stage import Context, Metrics
from specflow.stages.evaluate import EngineStage


class Tune(EngineStage):
    """Opens the engine once for each draft length in each repeat, and times every concurrency."""

    tune: Tuning

    def identity(self) -> dict[str, Any]:
        if self.eval.url:
            raise UserError("tune starts its own engines, and cannot use eval.url. Remove that.")
        identity = super().identity()
        for swept in ("num_draft_tokens", "concurrency"):
            del identity["eval"][swept]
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
        choices, advice = recommend(grid)
        # The serve command is for the lowest concurrency at which the draft pays.
        tokens = next((choice["draft_tokens"] for choice in choices if choice["draft_tokens"]), 0)
        return {
            "engine": self.engine.name,
            "engine_version": self.engine.version(),
            "speedup": max(cell["speedup"] for cell in grid),
            "pays": bool(tokens),
            "recommended": choices,
            "advice": advice,
            "grid": grid,
            **prompt_set.notices,
            "serve_command": self.serve_command(context, tokens, load),
        }
