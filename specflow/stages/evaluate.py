"""The `evaluate` stage, which measures the draft in an engine against that engine without it."""

import uuid
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal

from specflow.base.errors import UserError
from specflow.base.files import read_json, read_jsonl, write_json, write_jsonl
from specflow.base.intervals import Counts, acceptance_interval, write_counts
from specflow.base.requests import Reply
from specflow.chat.template import ChatTemplate
from specflow.decoding.pieces import pieces
from specflow.engines.engine import EngineLoad, Session
from specflow.evaluation import measurement, verdict
from specflow.evaluation.agreement import compare_outputs, near_tie_margin
from specflow.evaluation.baselines import lookup_acceptance_length, share_outside
from specflow.evaluation.prompts import PromptSet
from specflow.evaluation.speedup import DEFAULT_REPEATS, compare_speed
from specflow.evaluation.suite_scores import departures, suite_metrics
from specflow.flow.stage import Context, Metrics
from specflow.stages.convert import VOCABULARY
from specflow.stages.engine_stage import EngineStage
from specflow.stages.live import EvaluateServer
from specflow.stages.sampled import SampledPrediction, method_to_serve, users_speculative_config
from specflow.stages.train import PREDICTIONS

_SAMPLE_COUNT = 6  # replies that the report shows
_MAX_SAMPLE_PROMPT = 600  # characters


class Evaluate(EngineStage):
    """Decodes the prompts with the draft and without it, and reports acceptance and speed-up.

    With `train` among its needs, it also compares its acceptance length with the predicted one.
    If the replies are sampled, it makes that prediction itself.
    With `eval.url`, it resolves to `EvaluateServer`.
    """

    version = 2

    from_path: bool | Literal["if_set"] = False  # as in `Convert`

    unkeyed = {*EngineStage.unkeyed, "from_path"}

    def uses(self, role: str) -> bool:
        if role == "train" and (self.from_path is True or (self.from_path and self.draft.path)):
            return False
        return super().uses(role) and (role == "prepare" or not self.eval.url)

    def resolve(self) -> Any:
        if self.eval.url:
            return EvaluateServer(eval=self.eval.resolve(), seed=self.seed, run_id=uuid.uuid4().hex)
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

    def check_prompts(self) -> None:
        if not self.eval.suite_chats():  # which refuses a faulty copy
            super().check_prompts()

    def cautions(self) -> list[str]:
        cautions, suite = super().cautions(), self.eval.protocol()
        if suite and (found := departures(suite, self.eval, self.target, self.eval.suite_chats())):
            cautions.append(f"The figures will not be those of {suite.title}: {', '.join(found)}.")
        return cautions

    def _sampled_prediction(self) -> SampledPrediction | None:
        """What predicts the acceptance in training's place, if a trained draft is sampled."""
        if not (self.eval.temperature and self.draft.is_trained):
            return None
        algorithm = self.draft.trained()
        return SampledPrediction(self.target, algorithm, self.engine, self.eval, self.generate)

    def _template(self) -> ChatTemplate:
        """The target's, with those of the suite's options that it reads and the user left open."""
        template, suite = ChatTemplate(self.target), self.eval.protocol()
        source = str(template.tokenizer.chat_template)
        wanted = suite.template_options if suite else {}
        options = {name: value for name, value in wanted.items() if name in source}
        if options.keys() <= template.options.keys():
            return template
        options |= template.options
        return ChatTemplate(self.target.model_copy(update={"template_options": options}))

    def run(self, context: Context) -> Metrics:
        settings, template = self.eval, self._template()
        about = self.about(context)
        prompt_set = self.prompt_set(context, template)
        requests = prompt_set.requests
        load = prompt_set.load(settings.concurrency, context.store)
        context.note(f"Measuring {len(requests)} prompts in {self.engine.name}.")

        tokens, sampled = settings.draft_tokens, self._sampled_prediction()

        def open_engine(has_draft: bool) -> AbstractContextManager[Session]:
            speculation = self.speculation(context, tokens if has_draft else 0)
            return self.engine.open(self.target, speculation, load)

        repeats = settings.repeats or DEFAULT_REPEATS
        with compare_speed(
            open_engine, requests, load.concurrency, repeats, context.progress
        ) as speed:
            replies, session = speed.drafted.replies, speed.baseline_session
            agreement: Metrics = {"identical_outputs": None}  # sampled replies differ by design
            if settings.temperature == 0:
                margin = settings.near_tie_margin or near_tie_margin(self.engine, self.target)
                expected = speed.baseline.replies
                agreement = compare_outputs(session, requests, expected, replies, margin)
            elif sampled:
                continued = sampled.continued(session, requests, replies, template.context)
        speed_metrics = speed.metrics()
        del speed, session  # a prediction needs the memory of the built-in decoder's target

        prompt_counts = prompt_set.prompt_counts([Counts.of(reply.accepted) for reply in replies])
        write_counts(context.folder, prompt_counts)
        _save_outputs(context.folder, prompt_set, replies, template)
        prompts = [request.prompt for request in requests]
        metrics: Metrics = {
            "engine": self.engine.name,
            "engine_version": self.engine.version(),
            "draft": self.draft.name,
            "prompts": len(requests),
            "constrained_prompts": prompt_set.constrained,
            "skipped_prompts": prompt_set.skipped,
            "max_new_tokens": prompt_set.max_new_tokens,
            "num_draft_tokens": tokens,
            "temperature": settings.temperature,
            "concurrency": settings.concurrency,
            **measurement.acceptance_metrics(replies, tokens),
            "acceptance_interval": acceptance_interval(prompt_counts, tokens),
            "acceptance_by_category": measurement.by_group(
                prompt_set, replies, prompt_set.categories, tokens
            ),
            "acceptance_by_prompt_length": measurement.by_prompt_length(
                prompt_set, replies, tokens
            ),
            "repeated_ngrams": measurement.repeated_ngrams(replies),
            "lookup_acceptance_length": lookup_acceptance_length(
                prompts, replies, tokens, not self.engine.counts_past_limit
            ),
            "outside_vocabulary": share_outside(_draft_vocabulary(context), replies),
            **speed_metrics,
            **agreement,
        }
        if suite := settings.protocol():
            by_category = metrics["acceptance_by_category"]
            metrics |= suite_metrics(suite, settings, self.target, prompt_set, replies, by_category)
        differences = self._differences_from_prediction(load)
        if sampled:
            metrics |= sampled.metrics(context, requests, continued, differences)
        if "train" in context.inputs and "comparable" not in metrics:
            metrics |= verdict.compare_with_prediction(
                predictions=read_jsonl(context.inputs["train"] / PREDICTIONS),
                requests=requests,
                measured=metrics,
                about=about,
                engine_differences=differences,
                cut_at_limit=not self.engine.counts_past_limit,
            )
        steps = sum(len(reply.accepted) for reply in replies)
        verdict.check_acceptance(metrics, self._recorded_acceptance(about), steps)
        as_measured = self.model_copy(update={"target": template.target})  # with a suite's options
        metrics |= as_measured._serving_metrics(context, load, metrics)
        longest = max(
            len(prompt) + len(reply.tokens) for prompt, reply in zip(prompts, replies, strict=True)
        )
        has_weights = self.draft.lookup() is None
        warnings = verdict.warnings(metrics, about, template.target, longest, has_weights)
        warnings += metrics.get("warnings", []) + prompt_set.notices["warnings"]
        return metrics | prompt_set.notices | {"warnings": warnings}

    def _recorded_acceptance(self, about: dict[str, Any]) -> float | None:
        """Training's figure. `convert` drops it if the target's name differs, as when published."""
        if self.draft.is_trained and self.draft.path and not self.uses("train"):
            about = self.draft.trained().header(self.target).about
        return about.get("acceptance_length")

    def _serving_metrics(self, context: Context, load: EngineLoad, metrics: Metrics) -> Metrics:
        """The serve command and, if replies are sampled, how it and the measurement draft."""
        method = method_to_serve(self.eval, metrics)
        settings = self.eval.model_copy(update={"draft_sample_method": method})
        served = self.model_copy(update={"eval": settings})
        serving = {"serve_command": served.serve_command(context, settings.draft_tokens, load)}
        if not settings.temperature:
            return serving
        # vLLM's own arguments have the last word, wherever vLLM runs.
        overridden = users_speculative_config(self.target, self.engine).get("draft_sample_method")
        measured = (self.engine.name == "vllm" and overridden) or self.eval.draft_sample_method
        return serving | {
            "draft_sample_method": measured or "greedy",
            "served_draft_sample_method": overridden or method,
        }

    def _differences_from_prediction(self, load: EngineLoad) -> set[str]:
        """Name whatever the engine does that the prediction does not model."""
        differences = {f"eval.{name}" for name in self.eval.drafting_options()}
        if load.grammars and (caveat := self.engine.grammar_caveat(self.eval)):
            differences.add(caveat)
        return differences


def _draft_vocabulary(context: Context) -> list[int] | None:
    """The target's tokens that the draft can propose, if `convert` has recorded them."""
    converted = context.inputs.get("convert")
    if converted and (converted / VOCABULARY).exists():
        return list(read_json(converted / VOCABULARY))
    return None


def _save_outputs(
    folder: Path, prompt_set: PromptSet, replies: list[Reply], template: ChatTemplate
) -> None:
    """Write every reply to outputs.jsonl, and a few, marked up for the report, to samples.json."""
    rows = list(zip(prompt_set.chats, prompt_set.requests, replies, strict=True))
    outputs = (
        {
            "messages": [*chat.messages, template.message(reply.tokens)],
            "category": chat.category,
            "prompt_tokens": len(request.prompt),
            "tokens": reply.tokens,
            "accepted": reply.accepted,
        }
        for chat, request, reply in rows
    )
    write_jsonl(folder / "outputs.jsonl", outputs)
    stride = max(len(rows) // _SAMPLE_COUNT, 1)
    samples = [
        {"prompt": _shorten(chat.messages[-1]["content"]), "pieces": pieces(reply, template)}
        for chat, _, reply in rows[::stride][:_SAMPLE_COUNT]
    ]
    write_json(folder / "samples.json", samples)


def _shorten(text: str) -> str:
    return text if len(text) <= _MAX_SAMPLE_PROMPT else f"{text[:_MAX_SAMPLE_PROMPT]}…"
