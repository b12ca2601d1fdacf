"""Decodes the prompts with the draft and without it, and works out the result of `evaluate`."""

from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from specflow.base.decode_requests import DraftSampleMethod, Reply
from specflow.base.files import read_jsonl, write_json, write_jsonl
from specflow.base.intervals import Counts, acceptance_interval, write_counts
from specflow.chat.messages import Message
from specflow.chat.template import ChatTemplate
from specflow.decoding.pieces import pieces
from specflow.engines.engine import EngineLoad, Session
from specflow.evaluation import measurement, verdict
from specflow.evaluation.advice import Measured, TrainingRun, advise
from specflow.evaluation.agreement import compare_outputs, near_tie_margin
from specflow.evaluation.config import Evaluation
from specflow.evaluation.diagnosis import checked_guesses, diagnose
from specflow.evaluation.harness import Harness
from specflow.evaluation.prompts import PromptSet, make_prompt_set
from specflow.evaluation.results import EvaluateResult
from specflow.evaluation.roofline import Traffic
from specflow.evaluation.speedup import DEFAULT_REPEATS, compare_speed
from specflow.training.config import DRAFT, PREDICTIONS

SAMPLES = "samples.json"
_SAMPLE_COUNT = 6  # replies that the report shows
_MAX_SAMPLE_PROMPT = 600  # characters


def evaluate_draft(
    harness: Harness,
    vocabulary: list[int] | None,
    training: TrainingRun | None,
    recorded_acceptance: float | None,
) -> EvaluateResult:
    """Measure a draft, and compare that with what is predicted.

    `vocabulary` has the target's tokens that the draft can propose, if they are not all. `training`
    is the draft's, if this run trained it. `recorded_acceptance` is in the draft's metadata.
    """
    template = _template(harness)
    harness = replace(harness, target=template.target)
    settings, engine, context = harness.settings, harness.engine, harness.context
    prompt_set = make_prompt_set(harness, template)
    harness.check_engine(prompt_set.chats)
    requests, tokens = prompt_set.requests, settings.draft_tokens
    load = harness.load(requests, settings.concurrency)
    context.note(f"Measuring {len(requests)} prompts in {engine.name}.")

    def open_engine(has_draft: bool) -> AbstractContextManager[Session]:
        return engine.open(harness.target, harness.speculation(tokens if has_draft else 0), load)

    repeats = settings.repeats or DEFAULT_REPEATS
    # Training's prediction is from other replies if these are sampled, or if its own were.
    row_temperatures = [chat.sampling.get("temperature") for chat in prompt_set.chats]
    is_sampled = any(request.temperature for request in requests) or any(row_temperatures)
    continued = None
    with compare_speed(open_engine, requests, load.concurrency, repeats, context.progress) as speed:
        replies, session, speed_metrics = speed.replies, speed.baseline_session, speed.metrics
        margin = settings.near_tie_margin or near_tie_margin(engine, harness.target)
        agreement = compare_outputs(session, requests, speed.baseline_replies, replies, margin)
        if harness.draft.is_trained and is_sampled:
            continued = verdict.continue_replies(
                session, requests, replies, engine, tokens, template.context
            )
    del speed, session  # a prediction needs the memory of the built-in decoder's target

    counts = prompt_set.prompt_counts([Counts.of(reply.accepted) for reply in replies])
    write_counts(context.folder, counts)
    messages = [
        template.for_chat(chat).message(reply.tokens)
        for chat, reply in zip(prompt_set.chats, replies, strict=True)
    ]
    _save_outputs(context.folder, prompt_set, replies, messages, template)
    prompts = [request.prompt for request in requests]
    result = EvaluateResult(
        engine=engine.name,
        engine_version=engine.version(),
        draft=harness.draft.name,
        num_draft_tokens=tokens,
        concurrency=settings.concurrency,
        constrained_prompts=sum(bool(request.grammar) for request in requests),
        **prompt_set.metrics(),
        **measurement.acceptance_metrics(replies, tokens),
        acceptance_interval=acceptance_interval(counts, tokens),
        acceptance_by_category=measurement.by_group(
            prompt_set, replies, prompt_set.categories, tokens
        ),
        acceptance_by_prompt_length=measurement.by_prompt_length(prompt_set, replies, tokens),
        repeated_ngrams=measurement.repeated_ngrams(replies),
        lookup_acceptance_length=measurement.lookup_acceptance_length(
            prompts, replies, tokens, cut=not engine.counts_past_limit
        ),
        outside_vocabulary=measurement.share_outside(vocabulary, replies),
        **speed_metrics,
        **agreement,
    )
    if groups := prompt_set.image_groups:
        result.acceptance_by_images = measurement.by_group(prompt_set, replies, groups, tokens)
    if suite := settings.protocol():
        result.suite = str(settings.suite)
        result.suite_departures = suite.departures(settings, harness.target, prompt_set.chats)
        result.suite_departures += _incomplete(prompt_set, replies)
        suite.add_mean(result)
    if continued:
        checkpoint = training.folder / DRAFT if training else None
        verdict.add_sampled_prediction(result, harness, requests, continued, checkpoint)
    predictions = list(read_jsonl(training.folder / PREDICTIONS)) if training else []
    if training and not result.predicted_acceptance_length:
        verdict.add_greedy_prediction(result, harness, requests, predictions, is_sampled)
    steps = sum(len(reply.accepted) for reply in replies)
    verdict.check_acceptance(result, recorded_acceptance, steps)
    _add_serve_command(result, harness, load)

    guesses = list(checked_guesses(requests, replies, tokens, vocabulary))
    result.diagnosis = diagnose(guesses, prompt_set, replies, messages, template, predictions)
    if training and (learned := training.metrics.get("training_acceptance_length")):
        result.diagnosis["training_gap"] = learned - training.metrics["acceptance_length"]
    traffic = Traffic(fmean(map(len, prompts)), fmean(len(reply.tokens) for reply in replies))
    result.advice = advise(Measured(harness, result, guesses, traffic), training)

    pairs = zip(prompts, replies, strict=True)
    longest = max(len(prompt) + len(reply.tokens) for prompt, reply in pairs)
    has_weights = harness.draft.lookup() is None
    warnings = verdict.warnings(result, harness.metadata, harness.target, longest, has_weights)
    return replace(result, warnings=warnings + result.warnings)


def _template(harness: Harness) -> ChatTemplate:
    """The target's, with those of the suite's options that it reads and the user left open."""
    template, suite = ChatTemplate(harness.target), harness.settings.protocol()
    source = str(template.tokenizer.chat_template)
    wanted = suite.template_options if suite else {}
    options = {name: value for name, value in wanted.items() if name in source}
    if options.keys() <= template.target.template_options.keys():
        return template
    options |= template.target.template_options
    return ChatTemplate(harness.target.model_copy(update={"template_options": options}))


def _incomplete(prompt_set: PromptSet, replies: list[Reply]) -> list[str]:
    """Count what was not measured in full."""
    counts = {
        "skipped prompts": prompt_set.skipped,
        "failed replies": sum(bool(reply.refusal) for reply in replies),
        "replies that the target's context cut short": sum(
            request.max_new_tokens <= len(reply.tokens) < prompt_set.max_new_tokens
            for request, reply in zip(prompt_set.requests, replies, strict=True)
        ),
    }
    return [f"{count} {what}" for what, count in counts.items() if count]


def method_to_serve(settings: Evaluation, result: EvaluateResult) -> DraftSampleMethod:
    """The way of drafting that the user chose, or else the one that is predicted to accept more."""
    lengths = result.predicted_by_draft_sample_method or {}
    return settings.draft_sample_method or max(lengths, key=lengths.__getitem__, default="greedy")


def _add_serve_command(result: EvaluateResult, harness: Harness, load: EngineLoad) -> None:
    """If replies are sampled, also say how the command and the measurement draft."""
    settings, method = harness.settings, method_to_serve(harness.settings, result)
    served = replace(harness, settings=settings.model_copy(update={"draft_sample_method": method}))
    result.serve_command = served.serve_command(served.speculation(settings.draft_tokens), load)
    if result.temperature != 0:
        # vLLM's own arguments have the last word, wherever vLLM runs.
        overridden = verdict.users_speculative_config(harness).get("draft_sample_method")
        measured = (result.engine == "vllm" and overridden) or settings.draft_sample_method
        result.draft_sample_method = measured or "greedy"
        result.served_draft_sample_method = overridden or method


def _save_outputs(
    folder: Path,
    prompt_set: PromptSet,
    replies: list[Reply],
    messages: list[Message],
    template: ChatTemplate,
) -> None:
    """Write every reply to outputs.jsonl, and a few, marked up for the report, to samples.json."""
    rows = list(zip(prompt_set.chats, prompt_set.requests, replies, messages, strict=True))
    outputs = (
        {
            "messages": [*chat.messages, message],
            "category": chat.category,
            "prompt_tokens": len(request.prompt),
            "tokens": reply.tokens,
            "accepted": reply.accepted,
        }
        for chat, request, reply, message in rows
    )
    write_jsonl(folder / "outputs.jsonl", outputs)
    stride = max(len(rows) // _SAMPLE_COUNT, 1)
    samples = []
    for chat, _, reply, _ in rows[::stride][:_SAMPLE_COUNT]:
        prompt = chat.messages[-1]["content"]
        if len(prompt) > _MAX_SAMPLE_PROMPT:
            prompt = f"{prompt[:_MAX_SAMPLE_PROMPT]}…"
        samples.append({"prompt": prompt, "pieces": pieces(reply, template)})
    write_json(folder / SAMPLES, samples)
