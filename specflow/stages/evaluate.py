"""The `evaluate` stage, which measures the draft in an engine against that engine without it."""

import uuid
from pathlib import Path
from typing import Any, Literal

from specflow.base.errors import UserError
from specflow.base.files import read_json
from specflow.evaluation.advice import TrainingRun
from specflow.evaluation.config import Evaluation
from specflow.evaluation.evaluating import evaluate_draft
from specflow.evaluation.live import check_server, evaluate_server
from specflow.evaluation.results import EvaluateResult
from specflow.flow.stage import Context, Stage
from specflow.stages.convert import VOCABULARY
from specflow.stages.engine_stage import EngineStage
from specflow.training.config import Training


class Evaluate(EngineStage):
    """Decodes the prompts with the draft and without it, and reports acceptance and speed-up.

    With `train` among its needs, it also compares its acceptance length with the predicted one.
    If the replies are sampled, it makes that prediction itself.
    With `eval.url`, it resolves to `EvaluateServer`.
    """

    version = 4
    result_type = EvaluateResult

    from_path: bool | Literal["if_set"] = False  # as in `Convert`
    train: Training | None = None  # only for the advice; it is in the key of the input `train`

    unkeyed = {*EngineStage.unkeyed, "from_path", "train"}

    def uses(self, role: str) -> bool:
        if role == "train" and (self.from_path is True or (self.from_path and self.draft.path)):
            return False
        return super().uses(role) and (role == "prepare" or not self.eval.url)

    def resolve(self) -> Any:
        if self.eval.url:
            return EvaluateServer(
                eval=self.eval.resolve().for_stage(self),
                forced_options=self.target.forced_options(),
                seed=self.seed,
                run_id=uuid.uuid4().hex,
            )
        return super().resolve()

    def check(self, store: Path) -> None:
        suite = self.eval.protocol()
        can_draw = self.engine.samples_drafts and not self.draft.lookup()
        if suite and self.eval.draft_sample_method == "probabilistic" and not can_draw:
            raise UserError(
                f"draft={self.draft.name} in engine={self.engine.name} cannot draw its guesses by "
                f"their probabilities. For {suite.title}, set eval.draft_sample_method=greedy."
            )
        super().check(store)

    def cautions(self) -> list[str]:
        warnings, suite = super().cautions(), self.eval.protocol()
        found = suite and suite.departures(self.eval, self.target, self.eval.suite_chats())
        if suite and found:
            warnings.append(f"The figures will not be those of {suite.title}: {', '.join(found)}.")
        return warnings

    def run(self, context: Context) -> EvaluateResult:
        harness, trained = self.harness(context), context.inputs.get("train")
        metadata = harness.metadata
        if self.draft.is_trained and self.draft.path and not self.uses("train"):
            # `convert` drops training's figure if the target's name differs, as when published.
            metadata = self.draft.trained().header(self.target).about
        vocabulary = harness.converted and harness.converted / VOCABULARY
        return evaluate_draft(
            harness,
            vocabulary=read_json(vocabulary) if vocabulary and vocabulary.exists() else None,
            training=TrainingRun(trained, self.data, self.train) if trained else None,
            recorded_acceptance=metadata.get("acceptance_length"),
        )


class EvaluateServer(Stage):
    """Measures the vLLM server at `eval.url`."""

    result_type = EvaluateResult

    eval: Evaluation
    forced_options: dict[str, Any]  # of the chat template
    seed: int
    run_id: str  # a server can change at any time, so no result of it is ever taken as cached

    def check(self, store: Path) -> None:
        check_server(self.eval)

    def run(self, context: Context) -> EvaluateResult:
        return evaluate_server(self.eval, self.forced_options, context, self.seed)
