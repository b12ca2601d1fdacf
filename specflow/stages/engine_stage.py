"""The base of the stages that start an engine with a draft."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from specflow.base.files import read_json
from specflow.base.hardware import describe_hardware
from specflow.chat.template import ChatTemplate
from specflow.data.screening import check_first_rows
from specflow.drafts.config import Method
from specflow.engines.auto import Auto
from specflow.engines.builtin import Torch
from specflow.engines.engine import Engine, EngineLoad, Speculation
from specflow.evaluation.config import Evaluation
from specflow.evaluation.prompts import PromptSet, make_prompt_set
from specflow.flow.stage import Context, Stage
from specflow.formats import find_format
from specflow.generation.config import Generation
from specflow.grammars.source import check_grammar, read_grammar
from specflow.stages.convert import ABOUT
from specflow.target.checks import check_machine
from specflow.target.config import Target


def draft_folder(draft: Method, converted: Path | None, format_name: str) -> Path | None:
    """Where the artifact of a `convert` stage has the draft in this format. None if untrained."""
    if converted is None:
        return None
    return converted / find_format(draft.trained().format_for(format_name)).name


class EngineStage(Stage):
    """The base of `Evaluate`, `Tune` and `Gate`, which all start an engine with a draft."""

    inputs: ClassVar[tuple[str, ...]] = ("convert", "prepare")

    target: Target
    draft: Method
    engine: Engine
    eval: Evaluation
    seed: int = 0
    generate: Generation | None = None  # how held-out replies are written

    unkeyed = {"generate"}

    _engine_caution: str | None = None  # why engine=auto passed over vLLM

    def resolve(self) -> Any:
        stage = super().resolve()
        stage = stage.model_copy(update={"eval": stage.eval.for_draft(stage.draft, stage.target)})
        if not isinstance(self.engine, Auto):
            return stage
        obstacles = (self.engine.why_not_vllm(stage.target, draft) for draft in stage.drafts())
        if obstacle := next(filter(None, obstacles), None):
            stage = stage.model_copy(update={"engine": Torch()})
            stage._engine_caution = f"{obstacle} So engine=auto measures the draft in torch."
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
            identity["held_out"] = self._untrained_about()
        return identity | {
            "engine_version": self.engine.version(),
            "engine_inputs": self.engine.input_digests(self.target),
            "hardware": describe_hardware(),
            "target.device": "cuda" if self.target.on_gpu() else "cpu",
            "target.device_map": self.target.device_map,
            "target.vllm_args": self.target.vllm_args,
        }

    def check_prompts(self) -> None:
        check_first_rows(self.eval.sources(), "eval.prompts")

    def check_prompts_and_target(self) -> None:
        self.check_prompts()
        check_grammar(self.eval.grammar, "eval.grammar")
        check_machine(self.target)

    def check(self, store: Path) -> None:
        self.check_prompts_and_target()
        self.draft.check(self.target)
        settings = self.eval
        # Held-out rows are measured under the grammar that their replies were written with.
        if settings.grammar is None and not settings.sources() and self.generate:
            settings = settings.model_copy(update={"grammar": self.generate.grammar})
        self.engine.check(self.target, self.draft, settings)

    def cautions(self) -> list[str]:
        return [*filter(None, [self._engine_caution]), *self.engine.cautions()]

    def _untrained_about(self) -> dict[str, Any]:
        """Metadata for an untrained draft, so that it is measured on a trained one's requests."""
        if self.generate is None:
            return {}
        grammar = read_grammar(self.generate.grammar, "generate.grammar")
        return {"held_out_tokens": self.generate.measured_tokens(), "grammar": grammar}

    def about(self, context: Context) -> dict[str, Any]:
        """The draft's metadata, such as the length and grammar of its held-out replies."""
        if not self.uses("convert"):
            return self._untrained_about()
        return dict(read_json(context.inputs["convert"] / ABOUT))

    def prompt_set(self, context: Context, template: ChatTemplate) -> PromptSet:
        """The requests to measure."""
        open_target = partial(self.engine.open, self.target, None)
        about = self.about(context)
        return make_prompt_set(self.eval, template, about, context, self.seed, open_target)

    def speculation(self, context: Context, tokens: int) -> Speculation | None:
        """What to open the engine with for this many draft tokens. With 0, it is the baseline."""
        if not tokens:
            return None
        folder = draft_folder(self.draft, context.inputs.get("convert"), self.engine.format)
        drafting = replace(self.eval.drafting(self.draft), tokens=tokens)
        return Speculation(self.draft, folder, drafting)

    def serve_command(self, context: Context, tokens: int, load: EngineLoad) -> str | None:
        return self.command_for(context, self.speculation(context, tokens), load)

    def command_for(
        self, context: Context, speculation: Speculation | None, load: EngineLoad
    ) -> str | None:
        """The serve command for any way of drafting, with the sampling that is measured."""
        load = replace(load, sampling=self.eval.sampling())
        return self.engine.serve_command(self.target, speculation, load, self.about(context))
