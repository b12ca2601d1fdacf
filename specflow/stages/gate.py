"""The `gate` stage, which judges a draft against a baseline, such as the one in service."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.drafts.config import Method
from specflow.engines.auto import Auto
from specflow.evaluation.config import Evaluation
from specflow.evaluation.gating import GateResult, Gating, compare_drafts, gate_rejection
from specflow.flow.stage import Context, Metrics
from specflow.generation.backends import check_backend
from specflow.generation.config import Generation
from specflow.stages.engine_stage import EngineStage
from specflow.target.checks import check_machine


class Gate(EngineStage):
    """Counts what both drafts get accepted on the same prompts, in the engine or by prediction.

    The inputs `convert` and `baseline` hold the two. A verdict of `worse` or `inconclusive` rejects
    the run. With `on_earlier_data`, only a clear loss does, and `eval.prompts` is not used.
    """

    version = 3
    inputs = (*EngineStage.inputs, "baseline")
    result_type = GateResult

    gate: Gating
    on_earlier_data: bool = False

    unkeyed = {*EngineStage.unkeyed, "on_earlier_data"}

    @property
    def baseline(self) -> Method:
        if self.gate.baseline_draft is None:
            raise UserError("A gate needs a draft to compare with. Set gate.baseline=OLD_DRAFT.")
        return self.gate.baseline_draft

    def drafts(self) -> list[Method]:
        return [self.draft, self.baseline]

    def uses(self, role: str) -> bool:
        if role == "prepare" and self.on_earlier_data:
            return True
        return self.baseline.is_trained if role == "baseline" else super().uses(role)

    def resolve(self) -> Any:
        self.eval.refuse_suite("A gate")
        if self.on_earlier_data and self.eval.prompts:
            held_out = self.eval.model_copy(update={"prompts": None})
            return self.model_copy(update={"eval": held_out}).resolve()
        stage = super().resolve()
        if self.gate.by != "auto":
            return stage
        has_no_engine = isinstance(self.engine, Auto) and stage.engine.name == "torch"
        by = "prediction" if has_no_engine and not self._unpredictable_setting() else "engine"
        return stage.model_copy(update={"gate": stage.gate.model_copy(update={"by": by})})

    def _unpredictable_setting(self) -> str | None:
        for method in self.drafts():
            if not method.is_trained:
                return f"draft={method.name}"
        return next((f"eval.{name}" for name in sorted(self.eval.drafting_options())), None)

    def engine_settings(self) -> Evaluation:
        """Acceptance does not depend on the concurrency. Not every engine can batch trees."""
        most = 1 if self.eval.tree_width > 1 else self.engine.untimed_concurrency
        concurrency = self.gate.concurrency or max(self.eval.concurrency, most)
        return self.eval.model_copy(update={"concurrency": concurrency})

    def check(self, store: Path) -> None:
        if self.gate.by == "engine":
            super().check(store)
            return
        if setting := self._unpredictable_setting():
            raise UserError(f"Nothing can be predicted with {setting}. Use gate.by=engine.")
        self.eval.check()
        check_machine(self.target)
        backend = self.generate.backend if self.generate else Generation().backend
        check_backend(self.target, Generation(backend=backend))

    def cautions(self) -> list[str]:
        return super().cautions() if self.gate.by == "engine" else []

    def rejection(self, metrics: Metrics) -> str | None:
        return gate_rejection(metrics, self.on_earlier_data)

    def run(self, context: Context) -> GateResult:
        draft = self.harness(context)
        baseline = replace(draft, draft=self.baseline, converted=context.inputs.get("baseline"))
        return compare_drafts(draft, baseline, self.gate.by, self.engine_settings().concurrency)
