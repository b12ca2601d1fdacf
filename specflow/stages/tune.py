"""Measure the speed-up over draft length and concurrency, and recommend a setting."""

from collections import defaultdict
from itertools import cycle, islice
from typing import Any

from specflow.base.errors import UserError
from specflow.data.template import ChatTemplate
from specflow.engines.engine import EngineLoad
from specflow.evaluation.measurement import accepted_in, timed
from specflow.evaluation.prompts import make_prompt_set
from specflow.evaluation.tuning import Timings, Tuning, recommend, speedup_grid
from specflow.flow.stage import Context, Metrics
from specflow.stages.evaluate import EngineStage


class Tune(EngineStage):
    tune: Tuning

    def identity(self) -> dict[str, Any]:
        if self.eval.url:
            raise UserError("tune starts its own engines, and cannot use eval.url. Remove that.")
        identity = super().identity()
        for swept in ("num_draft_tokens", "concurrency"):
            del identity["eval"][swept]
        return identity

    def run(self, context: Context) -> Metrics:
        about = self.about(context)
        prompt_set = make_prompt_set(
            self.eval, ChatTemplate(self.target), about, context, self.seed
        )
        levels = sorted(set(self.tune.concurrency))
        load = EngineLoad(
            levels[-1], prompt_set.max_length, prompt_set.constrained > 0, context.store
        )
        order = [tokens for repeat in self.tune.rounds() for tokens in repeat]
        timings: dict[tuple[int, int], Timings] = defaultdict(Timings)
        for done, tokens in enumerate(order):
            context.progress(f"{tokens} draft tokens", done, len(order))
            speculation = self.speculation(context, tokens)
            with self.engine.open(self.target, speculation, load) as session:
                for level in levels:
                    count = max(self.tune.prompts, 2 * level)
                    result = timed(session, list(islice(cycle(prompt_set.requests), count)), level)
                    own = timings[level, tokens]
                    own.tokens_per_second.append(result.tokens_per_second)
                    own.acceptance_length = accepted_in(result.replies, 0)["acceptance_length"]
        grid = speedup_grid(timings)
        choices, advice = recommend(grid)
        # For the lowest concurrency at which it pays.
        tokens = next((choice["draft_tokens"] for choice in choices if choice["draft_tokens"]), 0)
        return {
            "engine": self.engine.name,
            "engine_version": self.engine.version(),
            "speedup": max(cell["speedup"] for cell in grid),
            "pays": bool(tokens),
            "recommended": choices,
            "advice": advice,
            "grid": grid,
            "serve_command": self.serve_command(context, tokens, load),
        }
