"""Work out what the built-in stages need of a machine, and which trials show that it has it."""

from dataclasses import dataclass, field
from typing import Any

from specflow.base.hardware import gpus
from specflow.engines.builtin import Torch
from specflow.engines.vllm import Vllm
from specflow.engines.vllm.client import required_memory_share
from specflow.flow.nodes import Node
from specflow.flow.stage import Stage
from specflow.generation.config import Generation
from specflow.generation.placement import Environment, generating_copies, gpus_per_copy
from specflow.stages import Generate, Prepare, Train
from specflow.stages.engine_stage import EngineStage
from specflow.target.config import Target


@dataclass
class Needs:
    """What some stages need of one node. A GPU is known by its index among the visible ones."""

    free_gb: dict[int, float] = field(default_factory=dict)  # on each GPU that is used
    free_share: dict[int, float] = field(default_factory=dict)  # of a GPU's memory, for a vLLM
    triton: bool = False
    linked_gpus: set[int] = field(default_factory=set)  # which exchange tensors with each other
    cpu_ranks: int = 0
    vllm_pythons: dict[str | None, bool] = field(default_factory=dict)  # whether each uses a GPU

    def add(self, stage: Stage, least_gb: float, node: Node) -> None:
        if isinstance(stage, Prepare):
            if not stage.data.sources():
                self._add_target(stage.target, stage.generate, least_gb)
        elif isinstance(stage, Generate):
            copies = generating_copies(stage.target, stage.generate)
            self._add_target(stage.target, stage.generate, least_gb, copies)
        elif isinstance(stage, Train):
            self._add_training(stage, least_gb, node)
        elif isinstance(stage, EngineStage) and isinstance(stage.engine, Torch):
            self._add_target(stage.target, Generation(), least_gb)
        elif isinstance(stage, EngineStage) and isinstance(stage.engine, Vllm):
            arguments = stage.target.vllm_args | stage.engine.args
            target = stage.target.model_copy(update={"vllm_args": arguments})
            python = stage.engine.python
            self._add_target(target, Generation(backend="vllm"), least_gb, python=python)

    def _add_training(self, stage: Train, least_gb: float, node: Node) -> None:
        ranks, placement = stage.ranks(node), stage.placement()
        if placement.servers:
            # The estimate is for the fullest GPU, which may be a server's or a rank's.
            least_gb = 0
            self._add_target(stage.target, stage.generate, least_gb, placement.servers)
        if stage.trainer.on_gpu():
            self._add_gpus(placement.trainer_gpus[:ranks], least_gb)
            self.triton = True  # for FlexAttention, even with trainer.compile=false
        elif ranks > 1:
            self.cpu_ranks = ranks

    def _add_target(
        self,
        target: Target,
        settings: Generation,
        least_gb: float,
        copies: list[Environment] | None = None,
        python: str | None = None,
    ) -> None:
        """Without `copies`, there is one, on the first GPUs."""
        in_vllm = settings.backend == "vllm"
        if in_vllm:
            self.vllm_pythons[python] = target.on_gpu()
        if not target.on_gpu():
            return
        self.triton |= in_vllm
        share = required_memory_share(target.vllm_args, python) if in_vllm else 0
        first_gpus = [gpu.id for gpu in gpus()[: gpus_per_copy(target, settings, len(gpus()))]]
        for ids in [env["CUDA_VISIBLE_DEVICES"].split(",") for env in copies or []] or [first_gpus]:
            self._add_gpus(ids, least_gb, share, are_linked=in_vllm)

    def _add_gpus(
        self, ids: list[str], least_gb: float, share: float = 0, are_linked: bool = True
    ) -> None:
        indices = [index for index, gpu in enumerate(gpus()) if gpu.id in ids]
        for index in indices:
            self.free_gb[index] = max(self.free_gb.get(index, 0), least_gb)
            self.free_share[index] = max(self.free_share.get(index, 0), share)
        if are_linked and len(indices) > 1:
            self.linked_gpus.update(indices)

    def trials(self) -> list[tuple[str | None, dict[str, Any]]]:
        """Return each process's interpreter, and its trials with their arguments."""
        processes: list[tuple[str | None, dict[str, Any]]] = []
        linked = sorted(self.linked_gpus)
        for index, least_gb in self.free_gb.items():
            trials: dict[str, Any] = {"compiler": []} if self.triton else {}
            trials |= {"gpu": [index], "memory": [index, least_gb, self.free_share[index]]}
            if self.triton:
                trials["triton"] = []
            if index in linked:
                trials["reduce"] = ["nccl", linked.index(index), len(linked)]
            processes.append((None, trials))
        for rank in range(self.cpu_ranks):
            processes.append((None, {"reduce": ["gloo", rank, self.cpu_ranks]}))
        for python, on_gpu in self.vllm_pythons.items():
            # Another environment has its own torch, Triton and headers.
            own = {"compiler": [], "gpu": [0], "triton": []} if python and on_gpu else {}
            processes.append((python, own | {"vllm": []}))
        return processes
