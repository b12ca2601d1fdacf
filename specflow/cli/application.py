"""The Hydra application, and the commands beside it."""

import logging
import os
import sys
import uuid
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from specflow.base.errors import Interrupted, UserError
from specflow.base.processes import interrupt, on_stop_signal
from specflow.base.secrets import refuse_secrets
from specflow.base.versions import VERSION
from specflow.cli.config import register_defaults, shipped
from specflow.cli.job import run_job
from specflow.cli.mistakes import reword
from specflow.cli.sweep_devices import gpus_needed, reserve_devices, stop_with
from specflow.flow.nodes import this_node
from specflow.flow.results import Results
from specflow.reporting.logger import Job
from specflow.reporting.sweep_summary import close_sweep
from specflow.reporting.terminal import say

_COMMANDS = {
    "store": "specflow.cli.store_command",
    "stream": "specflow.cli.stream_command",
    "dashboard": "specflow.reporting.dashboard",
}
# In the environment, which launchers hand on to their jobs.
_INVOCATION = "SPECFLOW_INVOCATION"


class JobFailed(Exception):
    """The job has already said why."""


class BeforeSaving(Callback):
    """Hydra calls this before it writes anything to a run's or a sweep's folder."""

    sweep: Path | None = None

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        values: Any = OmegaConf.to_container(config)
        try:
            refuse_secrets({name: value for name, value in values.items() if name != "hydra"})
        except UserError as error:
            sys.exit(f"Error: {error}")  # Hydra would turn an exception into a warning

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        self.on_run_start(config)
        BeforeSaving.sweep = Path(config.hydra.sweep.dir).absolute()


def _job(config: DictConfig) -> float | None:
    """Returns the objective, for sweepers that search."""
    for chatty in ("httpx", "httpx2"):  # Hydra's logging would show each request to the hub
        logging.getLogger(chatty).setLevel(logging.WARNING)
    state: Any = HydraConfig.get()
    invocation = os.environ.get(_INVOCATION, "")
    job = Job(Path(state.runtime.output_dir), Results(invocation=invocation))
    typed: Any = OmegaConf.to_container(state.overrides.task)  # resolved, they could hold a secret
    job.results.overrides = typed
    with ExitStack() as stack:
        if state.mode == RunMode.MULTIRUN:
            job.sweep = Path(state.sweep.dir).absolute()
            launcher = state.launcher._target_.rpartition(".")[2]
            job.parallel = launcher in ("JoblibLauncher", "LocalLauncher")
            if job.parallel:
                at_once = max(state.launcher.get("n_jobs", 0), 0)
                stack.enter_context(reserve_devices(job.sweep, at_once, gpus_needed(config)))
            if launcher == "JoblibLauncher":
                stop_with(int(invocation.partition("-")[0]))
        run_job(config, job)
    if job.results.status != "ok":
        raise JobFailed(job.results.error)
    return job.results.objective["value"] if job.results.objective else None


def main() -> None:
    register_defaults()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that Hydra raises its errors, to be worded here
    invocation = os.environ[_INVOCATION] = f"{os.getpid()}-{uuid.uuid4().hex[:12]}"
    status = 0
    try:
        with on_stop_signal(interrupt):
            _dispatch(sys.argv[1:])
    except JobFailed:
        status = 1
    except Interrupted:
        status = 130
    except (UserError, HydraException, OmegaConfBaseException, YAMLError, OSError) as error:
        say(f"Error: {reword(error)}", "red", stderr=True)
        status = 1
    finally:
        node = this_node()
        if BeforeSaving.sweep and not (node.rank or node.process):
            all_succeeded = close_sweep(BeforeSaving.sweep, invocation)
            status = status or int(not all_succeeded)
    sys.exit(status)


def _dispatch(arguments: list[str]) -> None:
    if arguments and arguments[0] in _COMMANDS:
        import_module(_COMMANDS[arguments[0]]).main(arguments[1:])
        return
    if "--version" in arguments:  # Hydra would print its own
        say(f"specflow {VERSION}")
        return
    pairs = (argument.partition("=") for argument in arguments)
    refuse_secrets({key.lstrip("+"): value for key, is_set, value in pairs if is_set})
    hydra.main(str(shipped("conf")), "config", version_base="1.3")(_job)()
