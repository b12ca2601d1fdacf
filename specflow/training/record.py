"""Save a trained draft with a record of its trainings, and set a fine-tune's learning rate by it.

The longer a draft has trained, the more a high rate undoes. docs/releases.md has the measurements.
"""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from specflow.base.files import digest, read_json
from specflow.data.config import Data
from specflow.data.same_prompt import TRAINED_PROMPTS, Prompts
from specflow.drafts.checkpoints import OF_ANOTHER_TOOL, token_ids_record
from specflow.drafts.config import Algorithm, Method
from specflow.flow.stage import Context, Metrics
from specflow.formats.checkpoint import DraftHeader, Weights
from specflow.formats.format import Export
from specflow.formats.native import NativeFormat
from specflow.generation.config import Generation
from specflow.grammars.source import read_grammar
from specflow.states.config import DESCRIPTION
from specflow.target.config import Target
from specflow.training.config import DRAFT, TrainerSettings, Training

if TYPE_CHECKING:
    from specflow.states.corpus import Corpus

Trainings = list[dict[str, Any]]  # the oldest first, as a checkpoint's `about` has them

_LOWEST_RATE_SHARE = 0.05  # also for others' drafts, which are trained on far more than a refresh


class TrainingJob(Protocol):
    """The settings of the `train` stage."""

    target: Target
    draft: Method
    data: Data | None
    generate: Generation
    train: Training
    trainer: TrainerSettings
    seed: int
    new_tokens: float | None  # as in `starting_draft`

    def forecast_speedup(self, vocab_size: int, acceptance_length: float) -> float: ...


def earlier_trainings(algorithm: Algorithm, target: Target) -> Trainings:
    """What the draft that is fine-tuned has been through. It is empty for a new draft."""
    if not algorithm.source(target):
        return []
    about = algorithm.header(target).about
    unrecorded = {} if "trained_length" in about else OF_ANOTHER_TOOL
    return list(about.get("trainings", [unrecorded]))


def rate_share(earlier: Trainings, tokens_seen: int) -> float:
    """The share of a new draft's learning rate for a run over so many tokens, epochs included."""
    if not all("tokens_seen" in training for training in earlier):
        return _LOWEST_RATE_SHARE
    seen_before = sum(training["tokens_seen"] for training in earlier)
    return max(math.sqrt(tokens_seen / (tokens_seen + seen_before)), _LOWEST_RATE_SHARE)


def fingerprint(states: Path) -> str:
    """A hash of the prompts and the target that these hidden states are for."""
    prompts = Prompts.read(states / TRAINED_PROMPTS).hashes.tobytes().hex()
    return digest([prompts, read_json(states / DESCRIPTION)["target"]])[:16]


def save_draft(
    job: TrainingJob,
    architecture: dict[str, Any],
    weights: Weights,
    corpus: "Corpus",
    metrics: Metrics,
    held_out_tokens: int,
    context: Context,
) -> None:
    """Write the draft, for whoever loads it later. `corpus` has its training samples."""
    states, lengths = context.inputs["generate"], corpus.lengths
    this_training = {
        "prompts": job.data and job.data.public_description(),
        "replies": job.generate.replies,
        "samples": len(lengths),
        "tokens": int(lengths.sum()),
        "tokens_seen": metrics["tokens_seen"],
        "fingerprint": fingerprint(states),
    }
    about = {
        "target": job.target.path,
        "target_revision": job.target.revision,
        "architectures": [job.target.shape().architecture],
        "template_options": job.target.template_options,
        "trained_length": int(lengths.max()),
        "acceptance_length": round(metrics["acceptance_length"], 3),
        "acceptance_interval": [round(end, 3) for end in metrics["acceptance_interval"]],
        "acceptance_by_draft_tokens": {
            str(tokens): round(length, 3)
            for tokens, length in metrics["acceptance_by_draft_tokens"].items()
        },
        "num_draft_tokens": metrics["num_draft_tokens"],
        "held_out_tokens": held_out_tokens,
        "trainings": [*earlier_trainings(job.draft.trained(), job.target), this_training],
        **token_ids_record(job.target),
    }
    if corpus.has_images:
        about["trained_on_images"] = True
    grammar = read_grammar(job.generate.grammar, "generate.grammar")
    if grammar:
        about["grammar"] = grammar

    header = DraftHeader(job.draft.name, architecture, about)
    export = Export(job.draft.trained(), header, weights, job.target)
    NativeFormat().write(context.folder / DRAFT, export)
    source = job.draft.checkpoint()
    learned_before = source.file(TRAINED_PROMPTS) if source else None
    Prompts.read(learned_before, states / TRAINED_PROMPTS).write(context.folder / DRAFT)
