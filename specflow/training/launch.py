"""Start a stage's ranks with torchrun."""

import os

from specflow.base.errors import Interrupted, StageCrash
from specflow.base.hardware import cores
from specflow.base.processes import PARENT_VARIABLE
from specflow.flow.nodes import Node
from specflow.flow.stage import Context
from specflow.flow.stage_process import worker_command

_SECONDS_TO_CHECKPOINT = 120  # that ranks get after a signal, before torchrun kills them


def launch_ranks(context: Context, ranks: int) -> None:
    """Run `ranks` processes on this node, each of which calls the stage's `work`, to their end."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    os.environ[PARENT_VARIABLE] = str(os.getpid())
    os.environ.setdefault("OMP_NUM_THREADS", str(max(cores() // ranks, 1)))
    # Not as an argument, which older versions of torchrun would refuse.
    os.environ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = str(_SECONDS_TO_CHECKPOINT)
    command = worker_command(context)[1:]  # torchrun adds the Python interpreter itself
    try:
        torchrun.main([f"--nproc-per-node={ranks}", *_rendezvous_options(context.node), *command])
    except SignalException:
        raise Interrupted from None
    except ChildFailedError as error:
        failures = error.failures.values()
        signals = [failure.signal_name() for failure in failures if failure.exitcode < 0]
        if "SIGKILL" in signals:
            raise StageCrash(
                "A rank was killed, most likely for lack of memory. Raise trainer.accumulate."
            ) from error
        raise StageCrash from error


def _rendezvous_options(node: Node) -> list[str]:
    """Return the torchrun options by which the ranks find each other."""
    if node.count == 1:
        # Port 0 is any free port, so that two jobs on one machine do not join each other.
        return ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [
        f"--nnodes={node.count}",
        f"--node-rank={node.rank}",
        f"--master-addr={node.address}",
        f"--master-port={node.port}",
    ]
