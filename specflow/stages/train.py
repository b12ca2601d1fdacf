"""The third stage: train a draft on the hidden states, and predict its acceptance length."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field

from specflow.base.acceptance import PREDICTED_DEPTH
from specflow.base.devices import cpu, installed_device
from specflow.base.errors import UserError
from specflow.base.files import read_json
from specflow.base.intervals import Interval, with_interval
from specflow.base.processes import environment
from specflow.data.config import Data
from specflow.drafts.config import Method
from specflow.evaluation.roofline import Roofline, Traffic
from specflow.flow.metrics import ABSENT, Result
from specflow.flow.nodes import Node, this_node
from specflow.flow.stage import Context, Stage
from specflow.generation.backends import Backends, check_backend
from specflow.generation.config import Generation
from specflow.generation.placement import Placement, place_target
from specflow.publishing.config import Publishing
from specflow.states.config import DESCRIPTION
from specflow.target.checks import check_machine
from specflow.target.config import Target
from specflow.training.config import CHECKPOINTS, METRICS, TrainerSettings, Training
from specflow.training.launch import launch_ranks
from specflow.training.record import earlier_trainings, fingerprint

if TYPE_CHECKING:
    from specflow.states.corpus import Corpus

_SPLITS = ("validation", "train", "held_out")  # in the order in which they are worth caching


@dataclass(kw_only=True)
class TrainResult(Result):
    """The acceptance figures are predictions for the held-out rows, each sampled as it asks."""

    acceptance_length: float
    acceptance_by_position: list[float]
    acceptance_interval: Interval = ABSENT
    num_draft_tokens: int = ABSENT
    acceptance_by_draft_tokens: dict[str, float] = ABSENT
    held_out_prompts: int
    training_acceptance_length: float = ABSENT  # on as many of the rows that it has learned
    val_acceptance_length: float
    vocab_size: int = ABSENT  # that it is served with, and that the predictions are for
    best_step: int
    steps: int
    epochs: int = ABSENT  # that it has begun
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

    def resolve(self) -> Self:
        stage = super().resolve()
        if stage.draft.path or stage.draft.in_target:  # it has read text already
            settings = stage.train.model_copy(update={"text_share": None})
            return stage.model_copy(update={"train": settings})
        return stage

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

    def forecast_speedup(self, vocab_size: int, acceptance_length: float) -> float:
        """For one request at a time on this machine, if the draft had so many tokens."""
        draft = self.draft.model_copy(update={"vocab_size": vocab_size})
        device = installed_device() if self.target.on_gpu() else cpu()
        roofline = Roofline(self.target, draft, device, Traffic())
        return roofline.speedup(1, draft.draft_tokens(self.target), acceptance_length)

    def run(self, context: Context) -> TrainResult | None:
        stored = read_json(context.inputs["generate"] / DESCRIPTION)
        for name, value in self.generate.description(self.target, self._layers()).items():
            if stored[name] != value:
                raise UserError(
                    f"The hidden states are for {name} {stored[name]}, and training is for "
                    f"{value}. Give the generate and train stages the same settings."
                )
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
        return TrainResult(**read_json(context.folder / METRICS))

    def _layers(self) -> list[int]:
        return self.draft.trained().layers(self.target)

    def _predicted_tokens(self, held_out_tokens: int) -> int:
        """How many tokens of a held-out reply are predicted, and so by default measured.

        An engine's last step verifies a whole draft past its limit, and the replies run only 8
        tokens past theirs. So for 512 `held_out_tokens` and a draft of 15, this is 505.
        """
        return held_out_tokens - max(self.draft.draft_tokens(self.target) - PREDICTED_DEPTH, 0)

    def _refuse_repeated_refresh(self, states: Path) -> None:
        """Stop the retry of a refresh in place, which would lose the draft in `DIR.previous`."""
        publish = self.publish or Publishing()
        if not self.draft.path or self.draft.path not in (str(publish.folder()), publish.repo):
            return
        refreshes = earlier_trainings(self.draft.trained(), self.target)[1:]
        if refreshes and refreshes[-1].get("fingerprint") == fingerprint(states):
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
        has_images = any(corpus.has_images for corpus in corpora)
        with Backends(self.target, self.generate, max_length, has_images) as backends:
            extractor = backends.extractor(self._layers())
            context.check_inputs()
            serve(extractor.states, listener)

    def work(self, context: Context, addresses: Sequence[str] = ()) -> None:
        """Be one training rank. `addresses` are those of this node's state servers."""
        from specflow.states.sources import open_sources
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
            fit(self, rank, splits, held_out_tokens, context)
