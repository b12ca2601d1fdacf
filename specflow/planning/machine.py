"""Check that this machine can run the stages, before the first of them starts.

The trials run in `machine_trials.py`: one process for each GPU or rank, and one for each vLLM.
"""

import json
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen
from tempfile import TemporaryDirectory
from typing import Any

from specflow.base.errors import StageCrash, UserError
from specflow.base.files import free_bytes, human_size, read_jsonl
from specflow.base.processes import loopback_env, spawn
from specflow.engines.process import find_program, tied_to_parent
from specflow.flow.node_group import NodeGroup
from specflow.flow.nodes import Node
from specflow.flow.plan import Plan
from specflow.flow.stage import Context, Metrics, Stage
from specflow.planning.budget import Budget
from specflow.planning.needs import Needs
from specflow.reporting.terminal import say
from specflow.stages import Generate, Prepare, Train
from specflow.stages.engine_stage import EngineStage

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


class MachineCheck(Stage):
    """Raises `UserError` with every fault of a node. As a stage, it runs on all of them."""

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
        needs, problems = self.needs(context.node), []
        if needs.linked_gpus and free_bytes(_SHARED_MEMORY) < _LEAST_SHARED_BYTES:
            problems.append(
                f"{_SHARED_MEMORY} has {human_size(free_bytes(_SHARED_MEMORY))} free, and GPUs "
                "need more shared memory to work together. Start the container with "
                "--shm-size=8g or --ipc=host. In Kubernetes, mount an emptyDir with medium: Memory."
            )
            needs.linked_gpus.clear()  # they would only crash
        problems += _run_trials(needs, context)
        if problems:
            raise UserError("\n".join(dict.fromkeys(problems)))
        return {}


def check_machine(plan: Plan, budget: Budget, node_group: NodeGroup, logs: Path) -> None:
    """Try what the built-in stages that have to run need, and raise `UserError` if it is amiss."""
    to_run = {name: step.stage for name, step in plan.items() if step.action == "run"}
    engines = {stage.engine.name for stage in to_run.values() if isinstance(stage, EngineStage)}
    # Where engines are compared, one that fails must not stop the others.
    built_in = (Prepare, Generate, Train) + (EngineStage,) * (len(engines) == 1)
    check = MachineCheck(
        stages={name: stage for name, stage in to_run.items() if isinstance(stage, built_in)},
        least_gb={name: estimate.least_gpu_memory_gb for name, estimate in budget.stages.items()},
    )
    if not check.needs(node_group.node).trials():
        return
    say("Checking this machine.")
    context = Context(logs, inputs={}, store=logs, stamp="", emit=lambda note: say(note["text"]))
    try:
        node_group.run(check, context, logs)
    except StageCrash as error:  # as which another node's problems arrive
        raise UserError(str(error)) from None


@dataclass
class _TrialProcess:
    process: Popen[bytes]
    report: Path

    def events(self) -> list[dict[str, Any]]:
        return list(read_jsonl(self.report))

    def current(self) -> dict[str, Any]:
        """The trial that it has started last, and when."""
        started = [event for event in self.events() if "trial" in event]
        return started[-1] if started else {"trial": "import", "time": time.time()}

    def problems(self) -> list[str]:
        problems = [event["problem"] for event in self.events() if "problem" in event]
        if status := self.process.poll():
            problems.append(
                f"The check of this machine crashed in its trial '{self.current()['trial']}', with "
                f"status {status}. Its log is in the run's folder, under logs/machine."
            )
        return problems


def _run_trials(needs: Needs, context: Context) -> list[str]:
    """Run the processes side by side, and return the problems that they find."""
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
            problems = [problem for each in started for problem in each.problems()]
            # Ranks would wait in vain for one that has failed.
            are_waiting = all(current["trial"] == "reduce" for current in unfinished)
            if not unfinished or (problems and are_waiting):
                return problems
            if time.monotonic() > deadline:
                break
            time.sleep(0.1)

    stuck = [each["trial"] for each in unfinished if time.time() - each["time"] > _HUNG_SECONDS]
    if "gpu" in stuck:
        problems.append(_HUNG["gpu"])
    elif stuck.count("reduce") == len(needs.linked_gpus) + needs.cpu_ranks > 0:
        problems.append(_HUNG["reduce"])
    elif not problems:
        context.note("The check found no fault, but this machine is too slow for it to finish.")
    return problems
