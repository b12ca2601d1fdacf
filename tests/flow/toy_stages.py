import os
import signal
import time
from pathlib import Path

from specflow import Stage, UserError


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
