"""Measure the draft in an engine, against the same engine without it."""

import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from specflow.base.files import read_json, read_jsonl, write_json, write_jsonl
from specflow.base.hardware import describe_hardware
from specflow.base.requests import Reply
from specflow.data.screening import check_first_rows
from specflow.data.template import ChatTemplate, first_request
from specflow.decoding.pieces import pieces
from specflow.drafts.config import Method
from specflow.engines.engine import Engine, EngineLoad, Speculation
from specflow.evaluation import measurement, verdict
from specflow.evaluation.config import Evaluation
from specflow.evaluation.prompts import PromptSet, make_prompt_set
from specflow.flow.stage import Context, Metrics, Stage
from specflow.flow.store import is_from_first_release
from specflow.formats import find_format
from specflow.generation.config import Generation
from specflow.grammars.source import check_grammar, read_grammar
from specflow.stages.convert import ABOUT
from specflow.stages.live import EvaluateServer
from specflow.stages.train import PREDICTIONS
from specflow.target.config import Target, refuse

_SAMPLES = 6
_SHOWN_PROMPT = 600  # characters


class EngineStage(Stage):
    """What the stages that start an engine share."""

    inputs = ("convert", "prepare")

    target: Target
    draft: Method
    engine: Engine
    eval: Evaluation
    seed: int = 0
    generate: Generation | None = None  # how held-out replies are written

    unkeyed = {"generate"}

    def uses(self, role: str) -> bool:
        if role == "prepare":
            return not self.eval.sources()
        return self.draft.is_trained or role not in ("convert", "train")

    def identity(self) -> dict[str, Any]:
        identity = super().identity()
        if self.draft.is_trained:
            del identity["draft"]  # it is in convert's key
        else:
            identity["held_out"] = self._as_if_trained()
        return identity | {
            "engine_version": self.engine.version(),
            "engine_inputs": self.engine.input_digests(self.target),
            "hardware": describe_hardware(),
            "placement": [self.target.on_gpu(), self.target.device_map, self.target.vllm_args],
        }

    def check(self, store: Path) -> None:
        check_first_rows(self.eval.sources(), "eval.prompts")
        check_grammar(self.eval.grammar, "eval.grammar")
        refuse(self.target.problems())
        self.draft.check(self.target)
        settings = self.eval
        if settings.grammar is None and not settings.sources() and self.generate:
            settings = settings.model_copy(update={"grammar": self.generate.grammar})
        self.engine.check(self.target, self.draft, settings)

    def cautions(self) -> list[str]:
        return self.engine.cautions()

    def outdated_because(self, manifest: dict[str, Any]) -> str | None:
        if not is_from_first_release(manifest):
            return None
        if self.engine.name == "torch" and self.eval.drafting(self.draft).lookup:
            return "its n-gram lookup had another rule than vLLM's"
        if self.target.revision or self.target.vllm_args or self.engine.args:
            return "its serve command may lack the revision or arguments that were measured"
        return None

    def _as_if_trained(self) -> dict[str, Any]:
        """So that a baseline is measured on the same replies as a trained draft."""
        if self.generate is None:
            return {}
        grammar = read_grammar(self.generate.grammar, "generate.grammar")
        return {"held_out_tokens": self.generate.measured_tokens(), "grammar": grammar}

    def about(self, context: Context) -> dict[str, Any]:
        """What a trained draft says of itself."""
        if not self.uses("convert"):
            return self._as_if_trained()
        return dict(read_json(context.inputs["convert"] / ABOUT))

    def speculation(self, context: Context, tokens: int) -> Speculation | None:
        folder = context.inputs.get("convert")
        folder = (
            folder
            and folder / find_format(self.draft.trained().format_for(self.engine.format)).name
        )
        drafting = replace(self.eval.drafting(self.draft), tokens=tokens)
        return Speculation(self.draft, folder, drafting) if tokens else None

    def serve_command(self, context: Context, tokens: int, load: EngineLoad) -> str | None:
        speculation = self.speculation(context, tokens)
        return self.engine.serve_command(self.target, speculation, load, self.about(context))


class Evaluate(EngineStage):
    """With `train` among its needs, it also compares its figure with the predicted one."""

    from_path: Literal[False, "if_set"] = False  # as in `Convert`

    unkeyed = {*EngineStage.unkeyed, "from_path"}

    def uses(self, role: str) -> bool:
        if role == "train" and self.from_path and self.draft.path:
            return False
        return super().uses(role) and (role == "prepare" or not self.eval.url)

    def resolve(self) -> Any:
        if self.eval.url:
            return EvaluateServer(eval=self.eval.resolve(), seed=self.seed, run_id=uuid.uuid4().hex)
        return super().resolve()

    def run(self, context: Context) -> Metrics:
        settings, template = self.eval, ChatTemplate(self.target)
        about = self.about(context)
        prompt_set = make_prompt_set(settings, template, about, context, self.seed)
        requests = prompt_set.requests
        load = EngineLoad(
            settings.concurrency, prompt_set.max_length, prompt_set.constrained > 0, context.store
        )
        context.note(f"Measuring {len(requests)} prompts in {self.engine.name}.")

        def bar(label: str) -> Callable[[int], None]:
            context.progress(f"starting {label}", 0, len(requests))
            return partial(context.progress, label, total=len(requests))

        speculation = self.speculation(context, settings.num_draft_tokens)
        progress = bar("with the draft")
        with self.engine.open(self.target, speculation, load) as session:
            drafted = measurement.timed(session, requests, load.concurrency, progress)
        replies, progress = drafted.replies, bar("without the draft")
        with self.engine.open(self.target, None, load) as session:
            plain = measurement.timed(session, requests, load.concurrency, progress)
            same: Metrics = {"identical_outputs": None}  # sampled replies differ by design
            if settings.temperature == 0:
                same = measurement.compare_outputs(session, requests, plain.replies, replies)

        _save_outputs(context.folder, prompt_set, replies, template)
        prompts = [request.prompt for request in requests]
        categories = [chat.category or "uncategorised" for chat in prompt_set.chats]
        metrics = {
            "engine": self.engine.name,
            "engine_version": self.engine.version(),
            "draft": self.draft.name,
            "prompts": len(requests),
            "constrained_prompts": prompt_set.constrained,
            "skipped_prompts": prompt_set.skipped,
            "max_new_tokens": prompt_set.max_new_tokens,
            "num_draft_tokens": settings.num_draft_tokens,
            "temperature": settings.temperature,
            "concurrency": settings.concurrency,
            **measurement.accepted_in(replies, settings.num_draft_tokens),
            "acceptance_by_category": measurement.by_group(replies, categories),
            "acceptance_by_prompt_length": measurement.by_prompt_length(replies, prompts),
            "repeated_ngrams": measurement.repeated_ngrams(replies),
            "tokens_per_second": drafted.tokens_per_second,
            "baseline_tokens_per_second": plain.tokens_per_second,
            "speedup": drafted.tokens_per_second / plain.tokens_per_second,
            **same,
            "serve_command": self.serve_command(context, settings.num_draft_tokens, load),
        }
        if "train" in context.inputs:
            predictions = read_jsonl(context.inputs["train"] / PREDICTIONS)
            options = {f"eval.{name}" for name in settings.drafting_options()}
            if load.grammars and (caveat := self.engine.grammar_caveat(settings)):
                options.add(caveat)
            cut = not self.engine.counts_past_limit
            metrics |= verdict.predicted(predictions, requests, metrics, about, options, cut)
        longest = max(len(p) + len(r.tokens) for p, r in zip(prompts, replies, strict=True))
        has_weights = self.draft.lookup() is None
        warnings = verdict.warnings(metrics, about, self.target, longest, has_weights)
        return metrics | {"warnings": warnings}


def _save_outputs(
    folder: Path, prompt_set: PromptSet, replies: list[Reply], template: ChatTemplate
) -> None:
    rows = list(zip(prompt_set.chats, prompt_set.requests, replies, strict=True))
    outputs = (
        {
            "messages": [*first_request(chat), template.message(reply.tokens)],
            "category": chat.category,
            "prompt_tokens": len(request.prompt),
            "tokens": reply.tokens,
            "accepted": reply.accepted,
        }
        for chat, request, reply in rows
    )
    write_jsonl(folder / "outputs.jsonl", outputs)
    samples = [
        {"prompt": _cut(first_request(chat)[-1]["content"]), "pieces": pieces(reply, template)}
        for chat, _, reply in rows[:: max(len(rows) // _SAMPLES, 1)][:_SAMPLES]
    ]
    write_json(folder / "samples.json", samples)


def _cut(text: str) -> str:
    return text if len(text) <= _SHOWN_PROMPT else f"{text[:_SHOWN_PROMPT]}…"
