"""The base of the stages that start an engine with a draft."""

from pathlib import Path
from typing import Any, ClassVar

from specflow.base.errors import UserError
from specflow.base.files import read_json
from specflow.base.hardware import describe_hardware
from specflow.data.config import Data
from specflow.drafts.config import Method
from specflow.engines.auto import Auto
from specflow.engines.builtin import Torch
from specflow.engines.engine import Engine
from specflow.evaluation.config import Evaluation
from specflow.evaluation.harness import Harness
from specflow.flow.stage import Context, Stage
from specflow.generation.config import Generation
from specflow.grammars.source import read_grammar
from specflow.stages.convert import ABOUT
from specflow.target.checks import check_machine
from specflow.target.config import Target


class EngineStage(Stage):
    """The base of `Evaluate`, `Tune` and `Gate`, which all start an engine with a draft."""

    inputs: ClassVar[tuple[str, ...]] = ("convert", "prepare")

    target: Target
    draft: Method
    engine: Engine
    eval: Evaluation
    seed: int = 0
    generate: Generation | None = None  # how held-out replies are written
    data: Data | None = None  # which the held-out rows are from

    unkeyed = {"generate", "data"}

    _engine_warning: str | None = None  # why engine=auto passed over vLLM

    def resolve(self) -> Any:
        if self.eval.url:
            name = type(self).__name__.lower()
            raise UserError(f"{name} starts its own engines, and cannot use eval.url. Remove that.")
        stage = super().resolve()
        stage = stage.model_copy(update={"eval": stage.eval.for_draft(stage.draft, stage.target)})
        if not isinstance(self.engine, Auto):
            return stage
        obstacles = (self.engine.why_not_vllm(stage.target, draft) for draft in stage.drafts())
        if obstacle := next(filter(None, obstacles), None):
            stage = stage.model_copy(update={"engine": Torch()})
            stage._engine_warning = f"{obstacle} So engine=auto measures the draft in torch."
        return stage

    def drafts(self) -> list[Method]:
        """All the drafts that the engine has to run."""
        return [self.draft]

    def uses(self, role: str) -> bool:
        if role == "prepare":
            return not self.eval.sources()
        return self.draft.is_trained or role not in ("convert", "train")

    def identity(self) -> dict[str, Any]:
        identity = super().identity()
        if self.draft.is_trained:
            del identity["draft"]  # it is in convert's key
        else:
            identity["held_out"] = self._untrained_metadata()
        return identity | {
            "engine_version": self.engine.version(),
            "engine_inputs": self.engine.input_digests(self.target),
            "hardware": describe_hardware(),
            "target.device": "cuda" if self.target.on_gpu() else "cpu",
            "target.device_map": self.target.device_map,
            "target.vllm_args": self.target.vllm_args,
        }

    def engine_settings(self) -> Evaluation:
        """The `eval` settings that ask the most of the engine, of all that it will be given."""
        return self.eval

    def check(self, store: Path) -> None:
        self.eval.check()
        check_machine(self.target)
        settings = self.engine_settings().with_sampling(self.eval.sampling())
        # Held-out rows are measured under the grammar that their replies were written with.
        if settings.grammar is None and not settings.sources() and self.generate:
            settings = settings.model_copy(update={"grammar": self.generate.grammar})
        for draft in self.drafts():
            draft.check(self.target)
            self.engine.check(self.target, draft, settings)
            if self._has_images():
                self.engine.check_images(self.target, draft)

    def _has_images(self) -> bool:
        rows = self.eval if self.eval.sources() else self.data
        return bool(rows and rows.has_images())

    def cautions(self) -> list[str]:
        return [*filter(None, [self._engine_warning]), *self.engine.cautions()]

    def _untrained_metadata(self) -> dict[str, Any]:
        """Metadata for an untrained draft, so that it is measured on a trained one's requests."""
        if self.generate is None:
            return {}
        grammar = read_grammar(self.generate.grammar, "generate.grammar")
        return {"held_out_tokens": self.generate.measured_tokens(), "grammar": grammar}

    def harness(self, context: Context) -> Harness:
        converted = context.inputs.get("convert")
        return Harness(
            target=self.target,
            draft=self.draft,
            converted=converted,
            metadata=read_json(converted / ABOUT) if converted else self._untrained_metadata(),
            engine=self.engine,
            settings=self.eval,
            generation=self.generate,
            seed=self.seed,
            context=context,
        )
