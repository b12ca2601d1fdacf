import json
import os
import signal
import time
from pathlib import Path

from specflow import Stage, UserError
from specflow.base.errors import Interrupted

WAITING = ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY", "KMP_BLOCKTIME")


class Number(Stage):
    """Adds its value to its inputs', and notes each time that it runs."""

    isolated = False
    value: int = 0
    file: Path | None = None
    tally: str | None = None
    fail: bool = False
    seconds: float = 0

    def run(self, context):
        if self.tally:
            with Path(self.tally).open("a") as file:
                file.write("x")
        total = self.value + sum(int((p / "n").read_text()) for p in context.inputs.values())
        (context.folder / "n").write_text(str(total))
        time.sleep(self.seconds)
        if self.fail:
            raise UserError("told to fail")
        return {"total": total, "pid": os.getpid()}


class Apart(Number):
    isolated = True


class Product(Number):
    """Differs each time that it is made if `tally` is set, as a draft trained on GPUs may."""

    is_product = True

    def run(self, context):
        super().run(context)
        made = Path(self.tally).read_text() if self.tally else ""
        (context.folder / "n").write_text(str(len(made)))
        return {"serve_command": ["serve", str(context.destination / "n")]}


class Reports(Stage):
    isolated = False
    metrics: dict

    def run(self, context):
        return self.metrics


class Steps(Stage):
    """Takes three steps, and resumes. If the file `stop` exists, the second is interrupted."""

    isolated = False
    resumable = True
    stop: str

    def run(self, context):
        first_step = len(list(context.folder.glob("step-*")))
        for step in range(first_step, 3):
            if step == 1 and Path(self.stop).exists():
                Path(self.stop).unlink()
                raise Interrupted
            (context.folder / f"step-{step}").touch()
        (context.folder / "n").write_text("3")
        return {"first_step": first_step}


class ChangesItsInput(Stage):
    isolated = False
    resumable = True
    file: Path
    then: str

    def run(self, context):
        self.file.write_text("second")
        (context.folder / "shard").write_text(self.file.read_text())
        if self.then != "finish":
            raise Interrupted if self.then == "interrupt" else UserError("told to fail")


class Repeats(Stage):
    isolated = False

    def run(self, context):
        return {"seen": context.metrics_of("draft")}


class Rejects(Number):
    def rejection(self, metrics):
        return "not good enough"


class SlowReader(Stage):
    """Reads its input before and after the file `until` appears, and fails if that changed."""

    isolated = False
    until: str
    path: str | None = None  # of a folder to read in the place of an input

    def run(self, context):
        (source,) = context.inputs.values() or [Path(self.path)]
        before = (source / "n").read_text()
        Path(f"{self.until}.waiting").touch()
        while not Path(self.until).exists():
            time.sleep(0.02)
        if (source / "n").read_text() != before:
            raise UserError("the input changed")


class NeedsLeft(Number):
    inputs = ("left",)


class Crash(Stage):
    how: str

    def run(self, context):
        print("last words", flush=True)
        if self.how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.how == "exit":
            os._exit(0)
        return {"ratio": 1 / 0}


class Leak(Stage):
    def run(self, context):
        print("using", os.environ["HF_TOKEN"])
        raise ValueError(f"bad token {os.environ['HF_TOKEN']}")


class OnEveryNode(Stage):
    """Leaves a file for its node. If one rank fails, the others hang, as in a collective."""

    distributed = True
    failing_rank: int | None = None

    def run(self, context):
        rank = context.node.rank
        (context.folder / f"node-{rank}").touch()
        if rank == self.failing_rank:
            raise UserError("told to fail")
        if self.failing_rank is not None:
            time.sleep(600)
        return {"rank": rank}


class SlowToSave(Stage):
    """Works until it is stopped, takes a while to save a checkpoint, and then resumes from it."""

    distributed = True
    resumable = True

    def run(self, context):
        checkpoint = context.folder / f"{context.node.rank}.ckpt"
        if checkpoint.exists():
            return {"resumed_from_step": 1}
        try:
            (context.folder / "history.jsonl").write_text("\n")
            time.sleep(600)
        except Interrupted:
            time.sleep(0.5)
            checkpoint.touch()
            raise


class TwoRanks(Stage):
    """Reports the addresses on which it and its ranks listen, once they have a process group."""

    distributed = True

    def run(self, context):
        from specflow.training.launch import launch_ranks

        launch_ranks(context, 2, None)
        return json.loads((context.folder / "seen.json").read_text())

    def work(self, context, _):
        import psutil
        import torch

        torch.distributed.init_process_group("gloo")
        torch.distributed.barrier()
        if torch.distributed.get_rank() == 0:
            stage = psutil.Process().parent()
            sockets = [s for p in [stage, *stage.children()] for s in p.net_connections("tcp")]
            seen = {
                "addresses": [each.laddr.ip for each in sockets if each.status == "LISTEN"],
                "interfaces": [os.environ[f"{name}_SOCKET_IFNAME"] for name in ("GLOO", "NCCL")],
            }
            (context.folder / "seen.json").write_text(json.dumps(seen))
        torch.distributed.barrier()


class Threads(Stage):
    def run(self, context):
        import torch

        waiting = {name: os.environ[name] for name in WAITING}
        return {"threads": torch.get_num_threads(), **waiting}
