"""The `gate` stage, which judges a draft against a baseline, such as the one in service."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.base.files import file_digest
from specflow.base.intervals import Counts, write_counts
from specflow.base.requests import Request
from specflow.chat.template import ChatTemplate
from specflow.drafts.config import Method
from specflow.engines.auto import Auto
from specflow.engines.engine import EngineLoad, Speculation
from specflow.evaluation.gating import (
    Gating,
    before_and_after,
    gate_metrics,
    gate_rejection,
    gate_warnings,
    is_clear_loss,
)
from specflow.flow.stage import Context, Metrics
from specflow.generation.backends import check_backend
from specflow.generation.config import Generation
from specflow.stages.engine_stage import EngineStage, draft_folder


@dataclass(frozen=True)
class _Contender:
    """One of the two drafts."""

    label: str
    method: Method
    converted: Path | None  # the artifact of its `convert` stage, if it is trained

    def weights(self) -> Any:
        """What two drafts have in common if one is a copy of the other."""
        if self.converted is None:
            return self.method.identity()
        return sorted(map(file_digest, self.converted.glob("*/*.safetensors")))


class Gate(EngineStage):
    """Counts what both drafts get accepted on the same prompts, in the engine or by prediction.

    The inputs `convert` and `baseline` hold the two. A verdict of `worse` or `inconclusive` rejects
    the run. With `on_earlier_data`, only a clear loss does, and `eval.prompts` is not used.
    """

    version = 2
    inputs = (*EngineStage.inputs, "baseline")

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
        if self.eval.url:
            raise UserError(
                "A gate loads both drafts itself, and cannot use eval.url. Remove that."
            )
        if self.on_earlier_data and self.eval.prompts:
            held_out = self.eval.model_copy(update={"prompts": None})
            return self.model_copy(update={"eval": held_out}).resolve()
        stage = super().resolve()
        if self.gate.by != "auto":
            return stage
        has_no_engine = isinstance(self.engine, Auto) and stage.engine.name == "torch"
        by = "prediction" if has_no_engine and not self._obstacle_to_prediction() else "engine"
        return stage.model_copy(update={"gate": stage.gate.model_copy(update={"by": by})})

    def _obstacle_to_prediction(self) -> str | None:
        for method in self.drafts():
            if not method.is_trained:
                return f"draft={method.name}"
        return next((f"eval.{name}" for name in sorted(self.eval.drafting_options())), None)

    def _concurrency(self) -> int:
        """Acceptance does not depend on it. Not every engine can batch trees."""
        most = 1 if self.eval.tree_width > 1 else self.engine.untimed_concurrency
        return self.gate.concurrency or max(self.eval.concurrency, most)

    def check(self, store: Path) -> None:
        if self.gate.by == "engine":
            settings = self.eval.model_copy(update={"concurrency": self._concurrency()})
            for method in self.drafts():
                stage = self.model_copy(update={"draft": method, "eval": settings})
                EngineStage.check(stage, store)
            return
        if obstacle := self._obstacle_to_prediction():
            raise UserError(f"Nothing can be predicted with {obstacle}. Use gate.by=engine.")
        self.check_prompts_and_target()
        backend = self.generate.backend if self.generate else Generation().backend
        check_backend(self.target, Generation(backend=backend))

    def cautions(self) -> list[str]:
        return super().cautions() if self.gate.by == "engine" else []

    def rejection(self, metrics: Metrics) -> str | None:
        if not self.on_earlier_data:
            return gate_rejection(metrics)
        if not is_clear_loss(metrics):
            return None
        return (
            f"The draft has forgotten too much of the earlier data: {before_and_after(metrics)}. "
            "Raise refresh.earlier_share or, if that traffic is gone, remove refresh.earlier."
        )

    def run(self, context: Context) -> Metrics:
        prompt_set = self.prompt_set(context, ChatTemplate(self.target))
        if len(set(prompt_set.chat_keys)) < 2:
            raise UserError(
                "A gate needs at least two different prompts, and 50 or more to see small changes. "
                "Give more, with eval.prompts or data.held_out."
            )
        requests, tokens = prompt_set.requests, self.eval.draft_tokens
        load = prompt_set.load(self._concurrency(), context.store)
        contenders = [
            _Contender("the draft", self.draft, context.inputs.get("convert")),
            _Contender("the baseline", self.baseline, context.inputs.get("baseline")),
        ]
        in_engine = self.gate.by == "engine"
        how = f"in {self.engine.name}" if in_engine else "by prediction"
        context.note(f"Comparing two drafts on {len(requests)} prompts, {how}.")
        if in_engine:
            counts = [self._measure(context, draft, requests, load) for draft in contenders]
        else:
            counts = self._predict(context, contenders, requests)
        write_counts(context.folder, prompt_set.prompt_counts(counts[0]))

        is_copy = counts[0] == counts[1] and contenders[0].weights() == contenders[1].weights()
        metrics = gate_metrics(prompt_set, counts[0], counts[1], tokens, is_copy) | {
            "by": self.gate.by,
            "engine": self.engine.name if in_engine else None,
            "engine_version": self.engine.version() if in_engine else None,
            "draft": self.draft.name,
            "baseline_draft": self.baseline.name,
            "prompts": len(requests),
            "skipped_prompts": prompt_set.skipped,
            "max_new_tokens": prompt_set.max_new_tokens,
            "num_draft_tokens": tokens,
            "temperature": self.eval.temperature,
            "serve_command": self.serve_command(context, tokens, load),
        }
        warnings = gate_warnings(metrics) + prompt_set.notices["warnings"]
        return metrics | prompt_set.notices | {"warnings": warnings}

    def _measure(
        self, context: Context, draft: _Contender, requests: Sequence[Request], load: EngineLoad
    ) -> list[Counts]:
        drafting = self.eval.drafting(draft.method)
        folder = draft_folder(draft.method, draft.converted, self.engine.format)
        speculation = Speculation(draft.method, folder, drafting)
        progress, done = partial(context.progress, draft.label, total=len(requests)), count(1)
        progress(0)
        with self.engine.open(self.target, speculation, load) as session:
            replies = session.generate(requests, lambda: progress(next(done)), load.concurrency)
            replies = session.complete_replies(requests, replies)
        if refusal := next(filter(None, (reply.refusal for reply in replies)), None):
            raise UserError(f"With {draft.label}, a prompt got no whole reply: {refusal}.")
        return [Counts.of(reply.accepted) for reply in replies]

    def _predict(
        self, context: Context, contenders: list[_Contender], requests: Sequence[Request]
    ) -> list[list[Counts]]:
        """The target writes its replies once, and both drafts are scored on them."""
        from specflow.evaluation.prediction import predict_acceptance, write_replies

        folders = [
            draft_folder(draft.method, draft.converted, "speculators") for draft in contenders
        ]
        if not all(folder and folder.is_dir() for folder in folders):
            raise UserError("gate.by=prediction needs speculators among convert.formats. Add it.")
        tokens = self.eval.draft_tokens
        context.progress("writing replies", 0, len(requests))
        replies = write_replies(self.target, requests, tokens, self.generate)
        counts = []
        for draft, folder in zip(contenders, folders, strict=True):
            predictions = predict_acceptance(
                self.target,
                draft.method.trained(),
                folder,
                requests,
                tokens,
                replies=replies,
                generation=self.generate,
                progress=partial(context.progress, draft.label, total=len(requests)),
            )
            expected = predictions[self.eval.draft_sample_method or "greedy"]
            counts.append([row.counts for row in expected])
        return counts
