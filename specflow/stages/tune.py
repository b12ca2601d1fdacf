"""The `tune` stage, which finds the fastest draft length for each load, and how to serve them."""

from typing import Any

from specflow.evaluation.config import Evaluation
from specflow.evaluation.tuning import TuneResult, Tuning, tune_draft
from specflow.flow.stage import Context
from specflow.stages.engine_stage import EngineStage


class Tune(EngineStage):
    """Times `tune`'s draft lengths and concurrencies, in the place of those of `eval`."""

    version = 3
    result_type = TuneResult

    tune: Tuning

    def resolve(self) -> Any:
        self.eval.refuse_suite("tune")
        return super().resolve()

    def identity(self) -> dict[str, Any]:
        identity = super().identity()
        for swept in ("num_draft_tokens", "concurrency"):
            del identity["eval"][swept]
        identity["eval"].pop("repeats", None)  # it has its own
        return identity

    def engine_settings(self) -> Evaluation:
        largest = {
            "num_draft_tokens": max(self.tune.draft_tokens),
            "concurrency": max(self.tune.concurrency),
        }
        return self.eval.model_copy(update=largest)

    def run(self, context: Context) -> TuneResult:
        return tune_draft(self.harness(context), self.tune)
