"""Train a draft on the hidden states, and predict its acceptance length."""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import Field

from specflow.base.errors import UserError
from specflow.base.files import read_json, write_json, write_jsonl
from specflow.base.hardware import gpus
from specflow.base.processes import environment
from specflow.drafts.checkpoints import DraftHeader
from specflow.drafts.config import Method
from specflow.flow.nodes import Node, this_node
from specflow.flow.stage import Context, Metrics, Stage
from specflow.flow.store import shared_folder
from specflow.formats.format import Export
from specflow.formats.native import NativeFormat
from specflow.generation import disk
from specflow.generation.backends import Backends, check_backend
from specflow.generation.config import Generation
from specflow.generation.placement import Placement, place_target
from specflow.grammars.source import read_grammar
from specflow.stages.generate import DESCRIPTION
from specflow.target.config import Target, refuse
from specflow.training.config import TrainerSettings, Training
from specflow.training.launch import launch_ranks

if TYPE_CHECKING:
    from specflow.states.corpus import Corpus, States
    from specflow.training.distributed import Rank

DRAFT = "draft"
PREDICTIONS = "predictions.jsonl"
_METRICS = "metrics.json"
_SPLITS = ("validation", "train", "held_out")  # in the order in which they are worth caching


class Train(Stage):
    version = 2
    inputs = ("generate",)
    resumable = True
    distributed = True

    target: Target
    draft: Method
    generate: Generation
    train: Training
    trainer: TrainerSettings
    seed: int = Field(default=0, ge=0, lt=2**32)

    unkeyed = {"trainer", "generate"}  # the second is in the input's key

    def check(self, store: Path) -> None:
        if self.generate.mode != "stored":
            refuse(self.target.problems())
        if self.placement().servers:
            check_backend(self.target, self.generate)
        self.ranks(this_node())
        self.draft.check(self.target)
        if self.train.train_head and self.draft.in_target:
            raise UserError(
                f"draft={self.draft.name} shares the target's head, which must stay as it is. "
                "Use train.train_head=false."
            )

    def cautions(self) -> list[str]:
        return self.draft.trained().cautions(self.target)

    def placement(self) -> Placement:
        return place_target(self.target, self.generate, self.trainer.on_gpu())

    def ranks(self, node: Node) -> int:
        """Training processes on this node."""
        placement = self.placement()
        if self.trainer.on_gpu() and placement.servers and not placement.trainer_gpus:
            raise UserError(
                f"generate.mode={self.generate.mode} gives all {len(gpus())} GPUs to the target, "
                f"and leaves none for the trainer. {self._with_fewer_gpus()}"
            )
        return self.trainer.ranks(len(placement.trainer_gpus), node)

    def _with_fewer_gpus(self) -> str:
        online = self.generate.model_copy(update={"mode": "online", "online_devices": "auto"})
        if place_target(self.target, online, trainer_on_gpu=True).colocated:
            return "Use generate.mode=online generate.online_devices=auto, to let them share."
        return (
            "They do not fit on one together. Add a GPU, or use generate.mode=stored with as many "
            "samples as the disk holds."
        )

    def run(self, context: Context) -> Metrics | None:
        self._check_states(context.inputs["generate"])
        ranks, placement = self.ranks(context.node), self.placement()
        with ExitStack() as stack:
            if placement.servers:
                from specflow.generation.online import state_servers

                stack.enter_context(state_servers(context, placement.servers))
                visible = ",".join(placement.trainer_gpus)
                stack.enter_context(environment({"CUDA_VISIBLE_DEVICES": visible}))
            if ranks * context.node.count == 1:
                self.work(context)
            else:
                launch_ranks(context, ranks)
        return dict(read_json(context.folder / _METRICS)) if context.node.rank == 0 else None

    def _check_states(self, folder: Path) -> None:
        stored = read_json(folder / DESCRIPTION)
        wanted = {
            "target": self.target.identity()["model"],
            "layers": self.draft.trained().layers(self.target),
            "mode": self.generate.mode,
        }
        for name, value in wanted.items():
            if stored[name] != value:
                raise UserError(
                    f"The hidden states are for {name} {stored[name]}, and training is for "
                    f"{value}. Give the generate and train stages the same settings."
                )

    def _corpora(self, context: Context) -> dict[str, "Corpus"]:
        from specflow.states.corpus import Corpus

        return {split: Corpus(context.inputs["generate"], split) for split in _SPLITS}

    def serve_states(self, context: Context) -> None:
        from specflow.generation.online import serve

        longest = max(int(c.lengths.max(initial=0)) for c in self._corpora(context).values())
        with Backends(self.target, self.generate, longest) as backends:
            serve(backends.extractor(self.draft.trained().layers(self.target)))

    def _states(
        self, corpora: dict[str, "Corpus"], rank: "Rank", context: Context, stack: ExitStack
    ) -> dict[str, "States"]:
        from specflow.generation.colocated import ColocatedStates
        from specflow.generation.hybrid import HybridStates, admitted
        from specflow.generation.online import OnlineStates, has_servers
        from specflow.runtime.runner import TargetRunner
        from specflow.states.corpus import StoredStates

        layers = self.draft.trained().layers(self.target)
        if self.generate.mode == "stored":
            return {split: StoredStates(corpus) for split, corpus in corpora.items()}
        if not has_servers():
            runner = TargetRunner(self.target, layers, rank.device)
            stack.callback(runner.close)
            if self.trainer.compiles() and rank.device.type == "cuda":
                runner.compile_parts()
            return dict.fromkeys(corpora, ColocatedStates(runner, self.generate.storage))
        if self.generate.mode == "online":
            return {split: OnlineStates(corpus) for split, corpus in corpora.items()}
        source = context.inputs["generate"]
        # By its tokens too: an artifact that was pruned and made again may have other replies.
        key = [source.name, *(corpus.digest() for corpus in corpora.values())]
        folder = stack.enter_context(shared_folder(context.store, "cache", key))
        size = disk.bytes_per_token(self.target, self.generate, len(layers))
        counts = admitted(corpora, size, self.generate.cache_gb * 1e9)
        return {split: HybridStates(c, folder, counts[split]) for split, c in corpora.items()}

    def work(self, context: Context) -> None:
        from specflow.training.callback import CHECKPOINTS
        from specflow.training.checkpoints import keep_latest
        from specflow.training.data_module import Split
        from specflow.training.distributed import join_ranks
        from specflow.training.fit import fit

        shape, corpora = self.target.shape(), self._corpora(context)
        measured = read_json(context.inputs["generate"] / DESCRIPTION)["held_out_tokens"]
        width = (len(self.draft.trained().layers(self.target)) + 1, shape.hidden_size)
        rank = join_ranks(self.trainer.on_gpu(), under_torchrun=context.is_worker)
        with ExitStack() as stack:
            states = self._states(corpora, rank, context, stack)
            trained = fit(
                target=self.target,
                algorithm=self.draft.trained(),
                settings=self.train,
                devices=self.trainer,
                seed=self.seed,
                rank=rank,
                splits={
                    name: Split(corpus, states[name], width) for name, corpus in corpora.items()
                },
                measured_tokens=measured,
                context=context,
            )
        if trained is None:
            return
        about = {
            "target": self.target.path,
            "target_revision": self.target.revision,
            "architectures": [shape.architecture],
            "template_options": self.target.template_options,
            "trained_length": int(corpora["train"].lengths.max()),
            "acceptance_length": round(trained.metrics["acceptance_length"], 3),
            "held_out_tokens": measured,
        }
        if grammar := read_grammar(self.generate.grammar, "generate.grammar"):
            about["grammar"] = grammar
        header = DraftHeader(self.draft.name, trained.architecture, about)
        export = Export(self.draft.trained(), header, trained.weights, self.target)
        NativeFormat().write(context.folder / DRAFT, export)
        write_jsonl(context.folder / PREDICTIONS, map(vars, trained.predictions))
        write_json(context.folder / _METRICS, trained.metrics)
        keep_latest(context.folder / CHECKPOINTS, 1)
