"""Start a stage's ranks with torchrun."""

import os
import socket
from ipaddress import ip_address
from typing import TYPE_CHECKING

from specflow.base.errors import Interrupted, StageCrash
from specflow.base.hardware import threads_each
from specflow.base.processes import PARENT_VARIABLE, loopback_env
from specflow.flow.nodes import Node, listening_address
from specflow.flow.stage import Context
from specflow.flow.stage_process import worker_command

if TYPE_CHECKING:
    from torch.distributed import TCPStore

_SECONDS_TO_CHECKPOINT = 120  # that ranks get after a signal, before torchrun kills them


def launch_ranks(context: Context, ranks: int, argument: object) -> None:
    """Run `ranks` processes on this node, each of which calls `work(context, argument)`."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    os.environ[PARENT_VARIABLE] = str(os.getpid())
    os.environ["OMP_NUM_THREADS"] = threads_each(ranks)
    # Not as an argument, which older versions of torchrun would refuse.
    os.environ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = str(_SECONDS_TO_CHECKPOINT)
    node = context.node
    if ip_address(listening_address(node)).is_loopback:  # all the ranks are on this machine
        os.environ.update(loopback_env())
    rendezvous = _open_rendezvous(node) if node.rank == 0 else None
    options = [
        f"--nproc-per-node={ranks}",
        f"--nnodes={node.count}",
        f"--node-rank={node.rank}",
        f"--master-addr={node.address}",
        f"--master-port={rendezvous.port if rendezvous else node.port}",
    ]
    command = worker_command(context, "work", argument)[1:]  # torchrun adds the interpreter itself
    try:
        torchrun.main([*options, *command])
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


def _open_rendezvous(node: Node) -> "TCPStore":
    """Start the store through which the ranks find each other, on the first node's address only.

    torchrun's own would listen on every interface, whatever address it is given. It uses this one
    instead, because the `multi_tenant` stores of a process share the server of their port.
    """
    from torch.distributed import TCPStore

    listener = socket.create_server((listening_address(node), node.port))
    return TCPStore(
        node.address,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )
