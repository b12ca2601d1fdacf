"""The third stage: train a draft on the hidden states, and predict its acceptance length."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field

from specflow.base.acceptance import PREDICTED_DEPTH
from specflow.base.errors import UserError
from specflow.base.files import digest, read_json, write_json, write_jsonl
from specflow.base.intervals import Interval, with_interval, write_counts
from specflow.base.processes import environment
from specflow.data.config import Data
from specflow.data.same_prompt import TRAINED_PROMPTS, Prompts
from specflow.drafts.checkpoints import token_ids_record
from specflow.drafts.config import Method
from specflow.flow.metrics import ABSENT, Result
from specflow.flow.nodes import Node, this_node
from specflow.flow.stage import Context, Metrics, Stage
from specflow.formats.checkpoint import DraftHeader
from specflow.formats.format import Export
from specflow.formats.native import NativeFormat
from specflow.generation.backends import Backends, check_backend
from specflow.generation.config import Generation
from specflow.generation.placement import Placement, place_target
from specflow.grammars.source import read_grammar
from specflow.publishing.config import Publishing
from specflow.stages.generate import DESCRIPTION, describe_states
from specflow.target.checks import check_machine
from specflow.target.config import Target
from specflow.training.config import CHECKPOINTS, TrainerSettings, Training
from specflow.training.fine_tuning import earlier_trainings
from specflow.training.launch import launch_ranks

if TYPE_CHECKING:
    from specflow.states.corpus import Corpus

DRAFT = "draft"  # the folder with the trained checkpoint
PREDICTIONS = "predictions.jsonl"  # for the held-out rows, which `evaluate` compares with
_METRICS = "metrics.json"  # carries the metrics from rank 0 to the process that launched it
_SPLITS = ("validation", "train", "held_out")  # in the order in which they are worth caching


@dataclass(kw_only=True)
class TrainResult(Result):
    """The acceptance figures are predictions for the held-out rows."""

    acceptance_length: float
    acceptance_by_position: list[float]
    acceptance_interval: Interval = ABSENT
    num_draft_tokens: int = ABSENT
    held_out_prompts: int
    val_acceptance_length: float
    best_step: int
    steps: int
    loss: float
    lr: float = ABSENT
    tokens_seen: int = ABSENT
    skipped_samples: int
    replaced_tokens: int = ABSENT  # of the vocabulary, in a refresh
    precision: str
    world_size: int
    resumed_from_step: int

    def summary(self) -> str:
        length = with_interval(self.acceptance_length, self.acceptance_interval)
        text = f"{self.steps} steps, predicted acceptance length {length}"
        if self.replaced_tokens:
            text += f", {self.replaced_tokens} new tokens in its vocabulary"
        return text


class Train(Stage):
    """Trains the draft on one or more ranks.

    `run` starts the processes. Each rank then calls `work`, and each process that runs the target
    for them, if the hidden states are not stored, calls `serve_states`.
    """

    version = 2
    inputs = ("generate",)
    resumable = True
    distributed = True
    disposable_entries = (CHECKPOINTS,)
    result_type = TrainResult

    target: Target
    draft: Method
    generate: Generation
    train: Training
    trainer: TrainerSettings
    seed: int = Field(default=0, ge=0, lt=2**32)
    new_tokens: float | None = Field(default=None, ge=0, le=1)  # `refresh.new_tokens`
    data: Data | None = None  # only to record what kind it was
    publish: Publishing | None = None  # only to tell whether a refresh replaces its own source

    unkeyed = {"trainer", "publish", "generate", "data"}  # the last two are in the input's key

    def identity(self) -> dict[str, Any]:
        return super().identity() | self.draft.derived(self.target)

    def check(self, store: Path) -> None:
        if self.generate.mode != "stored":
            check_machine(self.target)
        if self.placement().servers:
            check_backend(self.target, self.generate)
        self.ranks(this_node())  # raises if the devices do not add up
        self.draft.check(self.target)
        if self._predicted_tokens(self.generate.measured_tokens()) < 2:
            raise UserError(
                "The held-out replies are shorter than the draft's block. Raise "
                "generate.held_out_tokens, or lower draft.block_size."
            )
        if self.train.train_head and self.draft.in_target:
            raise UserError(
                f"draft={self.draft.name} shares the target's head, which must stay as it is. "
                "Use train.train_head=false."
            )

    def cautions(self) -> list[str]:
        return self.draft.trained().warnings(self.target)

    def placement(self) -> Placement:
        """How this node's GPUs are divided between the target and the trainer."""
        return place_target(self.target, self.generate, self.trainer.on_gpu())

    def ranks(self, node: Node) -> int:
        """The number of training processes on this node."""
        return self.trainer.ranks(len(self.placement().trainer_gpus), node)

    def run(self, context: Context) -> TrainResult | None:
        self._check_states(context.inputs["generate"])
        self._refuse_repeated_refresh(context.inputs["generate"])
        ranks, placement = self.ranks(context.node), self.placement()
        with ExitStack() as stack:
            addresses = []
            if placement.servers:
                from specflow.states.servers import state_servers

                addresses = stack.enter_context(state_servers(context, placement.servers))
                visible = ",".join(placement.trainer_gpus)
                stack.enter_context(environment({"CUDA_VISIBLE_DEVICES": visible}))
            if not os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}:
                # Every pass has new shapes, which would fragment a GPU's memory. This comes after
                # the servers have started, since vLLM refuses it beside a KV connector.
                stack.enter_context(environment({"PYTORCH_ALLOC_CONF": "expandable_segments:True"}))
            if ranks * context.node.count == 1:
                self.work(context, addresses)
            else:
                launch_ranks(context, ranks, addresses)
        if context.node.rank > 0:
            return None
        return TrainResult(**read_json(context.folder / _METRICS))

    def _layers(self) -> list[int]:
        return self.draft.trained().layers(self.target)

    def _predicted_tokens(self, held_out_tokens: int) -> int:
        """How many tokens of a held-out reply are predicted, and so by default measured.

        An engine's last step verifies a whole draft past its limit, and the replies run only 8
        tokens past theirs. So for 512 `held_out_tokens` and a draft of 15, this is 505.
        """
        return held_out_tokens - max(self.draft.draft_tokens(self.target) - PREDICTED_DEPTH, 0)

    def _check_states(self, folder: Path) -> None:
        """Refuse hidden states that a pipeline generated with other settings."""
        stored = read_json(folder / DESCRIPTION)
        for name, value in describe_states(self.target, self._layers(), self.generate).items():
            if stored[name] != value:
                raise UserError(
                    f"The hidden states are for {name} {stored[name]}, and training is for "
                    f"{value}. Give the generate and train stages the same settings."
                )

    def _refuse_repeated_refresh(self, states: Path) -> None:
        """Stop the retry of a refresh in place, which would lose the draft in `DIR.previous`."""
        publish = self.publish or Publishing()
        if not self.draft.path or self.draft.path not in (str(publish.folder()), publish.repo):
            return
        refreshes = earlier_trainings(self.draft.trained(), self.target)[1:]
        if refreshes and refreshes[-1].get("fingerprint") == _fingerprint(states):
            raise UserError(
                f"{self.draft.path} has already been refreshed on these rows, and stays as it is. "
                "Set data.path to newer data or, to train on them again, publish elsewhere."
            )

    def _corpora(self, context: Context) -> dict[str, "Corpus"]:
        from specflow.states.corpus import Corpus

        return {split: Corpus(context.inputs["generate"], split) for split in _SPLITS}

    def serve_states(self, context: Context, listener: int) -> None:
        """Be a state server: load the target, and compute hidden states as the ranks ask."""
        from specflow.states.servers import serve

        corpora = self._corpora(context).values()
        max_length = max(int(corpus.lengths.max(initial=0)) for corpus in corpora)
        with Backends(self.target, self.generate, max_length) as backends:
            extractor = backends.extractor(self._layers())
            context.check_inputs()
            serve(extractor.states, listener)

    def work(self, context: Context, addresses: Sequence[str] = ()) -> None:
        """Be one training rank. Rank 0 then writes the draft, its predictions and the metrics."""
        from specflow.states.sources import open_sources
        from specflow.training.checkpoints import keep_latest
        from specflow.training.data_module import Split
        from specflow.training.distributed import join_ranks
        from specflow.training.fit import fit

        corpora = self._corpora(context)
        stored = read_json(context.inputs["generate"] / DESCRIPTION)
        held_out_tokens = self._predicted_tokens(stored["held_out_tokens"])
        layers, compiles = self._layers(), self.trainer.compiles()
        state_shape = (len(layers) + 1, self.target.shape().hidden_size)  # of one token
        rank = join_ranks(self.trainer.on_gpu(), context.is_worker, self.generate.timeout)
        with open_sources(
            corpora, self.generate, self.target, layers, rank.device, compiles, addresses, context
        ) as states:
            splits = {name: Split(corpora[name], states[name], state_shape) for name in corpora}
            trained = fit(
                target=self.target,
                algorithm=self.draft.trained(),
                settings=self.train,
                trainer_settings=self.trainer,
                seed=self.seed,
                rank=rank,
                splits=splits,
                measured_tokens=held_out_tokens,
                context=context,
                new_tokens=self.new_tokens,
            )
        if trained is None:  # on every rank but 0
            return

        states_folder, source = context.inputs["generate"], self.draft.checkpoint()
        about = self._about_draft(corpora["train"], trained.metrics, held_out_tokens, states_folder)
        header = DraftHeader(self.draft.name, trained.architecture, about)
        export = Export(self.draft.trained(), header, trained.weights, self.target)
        NativeFormat().write(context.folder / DRAFT, export)
        learned_before = source.file(TRAINED_PROMPTS) if source else None
        Prompts.read(learned_before, states_folder / TRAINED_PROMPTS).write(context.folder / DRAFT)
        write_jsonl(context.folder / PREDICTIONS, map(vars, trained.predictions))
        write_counts(context.folder, trained.prompt_counts)
        write_json(context.folder / _METRICS, trained.metrics)
        keep_latest(context.folder / CHECKPOINTS, 1)

    def _about_draft(
        self, train_corpus: "Corpus", metrics: Metrics, held_out_tokens: int, states: Path
    ) -> dict[str, Any]:
        """What the checkpoint records about its training, for whoever loads it later."""
        this_training = {
            "prompts": self.data and self.data.public_description(),
            "replies": self.generate.replies,
            "samples": len(train_corpus),
            "tokens": int(train_corpus.lengths.sum()),
            "tokens_seen": metrics["tokens_seen"],
            "fingerprint": _fingerprint(states),
        }
        about = {
            "target": self.target.path,
            "target_revision": self.target.revision,
            "architectures": [self.target.shape().architecture],
            "template_options": self.target.template_options,
            "trained_length": int(train_corpus.lengths.max()),
            "acceptance_length": round(metrics["acceptance_length"], 3),
            "num_draft_tokens": metrics["num_draft_tokens"],
            "held_out_tokens": held_out_tokens,
            "trainings": [*earlier_trainings(self.draft.trained(), self.target), this_training],
            **token_ids_record(self.target),
        }
        grammar = read_grammar(self.generate.grammar, "generate.grammar")
        return about | ({"grammar": grammar} if grammar else {})


def _fingerprint(states: Path) -> str:
    """A hash of the prompts and the target that these hidden states are for."""
    prompts = Prompts.read(states / TRAINED_PROMPTS).hashes.tobytes().hex()
    return digest([prompts, read_json(states / DESCRIPTION)["target"]])[:16]
