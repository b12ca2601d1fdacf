"""Check that this machine can run the stages, before the first of them starts.

The trials run in `machine_trials.py`: one process for each GPU or rank, and one for each vLLM.
"""

import json
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import Popen
from tempfile import TemporaryDirectory
from typing import Any

from specflow.base.errors import StageCrash, UserError
from specflow.base.files import free_bytes, human_size, read_jsonl
from specflow.base.hardware import gpus
from specflow.base.processes import loopback_env, spawn
from specflow.engines.builtin import Torch
from specflow.engines.process import find_program, tied_to_parent
from specflow.engines.vllm import Vllm
from specflow.engines.vllm.client import required_memory_share
from specflow.flow.node_group import NodeGroup
from specflow.flow.nodes import Node
from specflow.flow.plan import Plan
from specflow.flow.stage import Context, Metrics, Stage
from specflow.generation.placement import Environment, generating_copies, gpus_per_copy
from specflow.planning.budget import Budget
from specflow.reporting.terminal import say
from specflow.stages import Generate, Prepare, Train
from specflow.stages.engine_stage import EngineStage
from specflow.target.config import Target

_TRIALS = Path(__file__).with_name("machine_trials.py")
_SECONDS = 55  # for all the trials. What is still importing or compiling by then is only slow.
_HUNG_SECONDS = 40  # for a trial that only waits for a GPU, or for the other ranks
_HUNG = {
    "gpu": "A GPU does not answer. Find it with nvidia-smi, and leave it out of "
    "CUDA_VISIBLE_DEVICES.",
    "reduce": "The ranks hang when they add up a tensor. NCCL_DEBUG=INFO shows where. In a virtual "
    "machine, NCCL_P2P_DISABLE=1 often helps.",
}
_SHARED_MEMORY = Path("/dev/shm")
_LEAST_SHARED_BYTES = 512e6  # Docker gives 64 MB, and one of vLLM's queues takes over 160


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
            if stage.data.target_writes_prompts():
                self._add_target(stage.target, stage.generate.backend, least_gb)
        elif isinstance(stage, Generate):
            copies = generating_copies(stage.target, stage.generate)
            self._add_target(stage.target, stage.generate.backend, least_gb, copies)
        elif isinstance(stage, Train):
            self._add_training(stage, least_gb, node)
        elif isinstance(stage, EngineStage) and isinstance(stage.engine, Torch | Vllm):
            python = stage.engine.python if isinstance(stage.engine, Vllm) else None
            target = stage.engine.served_target(stage.target)
            self._add_target(target, stage.engine.name, least_gb, python=python)

    def _add_training(self, stage: Train, least_gb: float, node: Node) -> None:
        ranks, placement = stage.ranks(node), stage.placement()
        if placement.servers:
            # The estimate is for the fullest GPU, which may be a server's or a rank's.
            least_gb = 0
            self._add_target(stage.target, stage.generate.backend, least_gb, placement.servers)
        if stage.trainer.on_gpu():
            self._add_gpus(placement.trainer_gpus[:ranks], least_gb)
            self.triton = True  # for FlexAttention, even with trainer.compile=false
        elif ranks > 1:
            self.cpu_ranks = ranks

    def _add_target(
        self,
        target: Target,
        backend: str,
        least_gb: float,
        copies: list[Environment] | None = None,
        python: str | None = None,
    ) -> None:
        """Without `copies`, there is one, on the first GPUs."""
        in_vllm = backend == "vllm"
        if in_vllm:
            self.vllm_pythons[python] = target.on_gpu()
        if not target.on_gpu():
            return
        self.triton |= in_vllm
        share = required_memory_share(target.vllm_args, python) if in_vllm else 0
        first_gpus = [gpu.id for gpu in gpus()[: gpus_per_copy(target, backend, len(gpus()))]]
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


class MachineCheck(Stage):
    """Raises `UserError` with every error of a node. As a stage, it runs on all of them."""

    distributed = True

    stages: dict[str, Stage]  # those that are to run
    least_gb: dict[str, float]  # of a GPU's memory, for those that the plan estimates

    def needs(self, node: Node) -> Needs:
        needs = Needs()
        for name, stage in self.stages.items():
            if node.rank == 0 or stage.distributed:
                needs.add(stage, self.least_gb.get(name, 0), node)
        return needs

    def run(self, context: Context) -> Metrics:
        needs, errors = self.needs(context.node), []
        if needs.linked_gpus and free_bytes(_SHARED_MEMORY) < _LEAST_SHARED_BYTES:
            errors.append(
                f"{_SHARED_MEMORY} has {human_size(free_bytes(_SHARED_MEMORY))} free, and GPUs "
                "need more shared memory to work together. Start the container with "
                "--shm-size=8g or --ipc=host. In Kubernetes, mount an emptyDir with medium: Memory."
            )
            needs.linked_gpus.clear()  # they would only crash
        errors += _run_trials(needs, context)
        if errors:
            raise UserError("\n".join(dict.fromkeys(errors)))
        return {}


def check_machine(plan: Plan, budget: Budget, node_group: NodeGroup, logs: Path) -> None:
    """Try what the built-in stages that have to run need, and raise `UserError` if it is amiss."""
    to_run = {name: step.stage for name, step in plan.items() if step.action == "run"}
    engines = {stage.engine.name for stage in to_run.values() if isinstance(stage, EngineStage)}
    # Where engines are compared, one that fails must not stop the others.
    built_in = (Prepare, Generate, Train) + (EngineStage,) * (len(engines) == 1)
    check = MachineCheck(
        stages={name: stage for name, stage in to_run.items() if isinstance(stage, built_in)},
        least_gb={name: estimate.memory.certain / 1e9 for name, estimate in budget.stages.items()},
    )
    if not check.needs(node_group.node).trials():
        return
    say("Checking this machine.")
    context = Context(logs, inputs={}, store=logs, stamp="", emit=lambda note: say(note["text"]))
    try:
        node_group.run(check, context, logs)
    except StageCrash as error:  # as which another node's errors arrive
        raise UserError(str(error)) from None


@dataclass
class _TrialProcess:
    process: Popen[bytes]
    report: Path

    def current(self) -> dict[str, Any]:
        """The trial that it has started last, and when."""
        started = [event for event in read_jsonl(self.report) if "trial" in event]
        return started[-1] if started else {"trial": "import", "time": time.time()}

    def errors(self) -> list[str]:
        errors = [event["error"] for event in read_jsonl(self.report) if "error" in event]
        status = self.process.poll()
        if status:
            errors.append(
                f"The check of this machine crashed in its trial '{self.current()['trial']}', with "
                f"status {status}. Its log is in the run's folder, under logs/machine."
            )
        return errors


def _run_trials(needs: Needs, context: Context) -> list[str]:
    """Run the processes side by side, and return the errors that they find."""
    deadline = time.monotonic() + _SECONDS
    with TemporaryDirectory(prefix="specflow-") as folder, ExitStack() as stack:
        started = []
        for number, (python, trials) in enumerate(needs.trials()):
            report = Path(folder) / f"{number}.jsonl"
            report.touch()
            interpreter = (python and find_program(python)) or sys.executable
            command = [interpreter, str(_TRIALS), str(report), json.dumps(trials)]
            env = {
                "PYTHONSAFEPATH": "1",  # so that the modules beside the script hide no library's
                "TRITON_CACHE_DIR": f"{folder}/triton-{number}",  # empty, so that it has to compile
                **loopback_env(),
            }
            process = stack.enter_context(spawn(tied_to_parent(command), env))
            started.append(_TrialProcess(process, report))

        while True:
            unfinished = [each.current() for each in started if each.process.poll() is None]
            errors = [error for each in started for error in each.errors()]
            # Ranks would wait in vain for one that has failed.
            are_waiting = all(current["trial"] == "reduce" for current in unfinished)
            if not unfinished or (errors and are_waiting):
                return errors
            if time.monotonic() > deadline:
                break
            time.sleep(0.1)

    stuck = [each["trial"] for each in unfinished if time.time() - each["time"] > _HUNG_SECONDS]
    if "gpu" in stuck:
        errors.append(_HUNG["gpu"])
    elif stuck.count("reduce") == len(needs.linked_gpus) + needs.cpu_ranks > 0:
        errors.append(_HUNG["reduce"])
    elif not errors:
        context.note("The check found no error, but this machine is too slow for it to finish.")
    return errors
