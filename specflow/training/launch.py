"""Start a stage's ranks with torchrun."""

import os

from specflow.base.errors import Interrupted, StageCrash
from specflow.base.hardware import cores
from specflow.base.processes import PARENT_VARIABLE
from specflow.flow.stage import Context
from specflow.flow.stage_process import worker_command

_SECONDS_TO_CHECKPOINT = 120


def launch_ranks(context: Context, ranks: int) -> None:
    """Each rank calls the stage's `work`."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    os.environ[PARENT_VARIABLE] = str(os.getpid())
    os.environ.setdefault("OMP_NUM_THREADS", str(max(cores() // ranks, 1)))
    # Not as an argument, which older versions of torchrun would refuse.
    os.environ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = str(_SECONDS_TO_CHECKPOINT)
    node, arguments = context.node, [f"--nproc-per-node={ranks}"]
    if node.count == 1:  # port 0 is any free port, so that jobs on one machine do not meet
        arguments += [
            "--rdzv-backend=c10d",
            "--rdzv-endpoint=127.0.0.1:0",
            "--local-addr=127.0.0.1",
        ]
    else:
        arguments += [f"--nnodes={node.count}", f"--node-rank={node.rank}"]
        arguments += [f"--master-addr={node.address}", f"--master-port={node.port}"]
    try:
        torchrun.main([*arguments, *worker_command(context)[1:]])
    except SignalException:
        raise Interrupted from None
    except ChildFailedError as error:
        signals = [f.signal_name() for f in error.failures.values() if f.exitcode < 0]
        if "SIGKILL" in signals:
            raise StageCrash(
                "A rank was killed, most likely for lack of memory. Raise trainer.accumulate."
            ) from error
        raise StageCrash from error
