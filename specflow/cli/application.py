"""The entry point: it runs a subcommand, or hands the command line to Hydra to run jobs."""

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
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from specflow.base.errors import Interrupted, UserError
from specflow.base.files import write_json
from specflow.base.processes import interrupt, on_stop_signal, switch_off_telemetry
from specflow.base.secrets import refuse_secrets
from specflow.base.versions import VERSION
from specflow.cli.callbacks import BeforeSaving, JobFailed, JobRejected
from specflow.cli.config import packaged_folder, register_defaults
from specflow.cli.job import run_job
from specflow.cli.mistakes import reword, unknown_command
from specflow.cli.sweep_devices import gpus_needed, reserve_devices, stop_with_launcher
from specflow.flow.nodes import this_node
from specflow.flow.results import REJECTED_STATUS, Job, Results
from specflow.reporting.figures import serve_command
from specflow.reporting.ranking import rank
from specflow.reporting.report import write_sweep_report
from specflow.reporting.terminal import print_table, say

# Each subcommand's module, which has a `main(arguments)`.
_COMMANDS = {
    "store": "specflow.cli.store_command",
    "stream": "specflow.cli.stream_command",
    "swap": "specflow.cli.swap_command",
    "dashboard": "specflow.reporting.dashboard",
}
# An invocation is one command line with all its jobs, named "PID-RANDOM". The name travels in the
# environment, which launchers hand on to their jobs.
_INVOCATION_VARIABLE = "SPECFLOW_INVOCATION"


def main() -> None:
    """Run the command line, and exit with its status."""
    switch_off_telemetry()
    register_defaults()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that Hydra raises its errors, to be worded here
    invocation = f"{os.getpid()}-{uuid.uuid4().hex[:12]}"
    os.environ[_INVOCATION_VARIABLE] = invocation
    status = 0
    try:
        with on_stop_signal(interrupt):
            _dispatch(sys.argv[1:])
    except JobFailed as failure:
        status = failure.exit_status
    except Interrupted:
        status = 130
    except (UserError, HydraException, OmegaConfBaseException, YAMLError, OSError) as error:
        say(f"Error: {reword(error)}", "red", stderr=True)
        status = 1
    except ValueError as error:
        # Optuna raises this when it looks for the best of trials that have all failed.
        if not (BeforeSaving.sweep_folder and "No trials are completed" in str(error)):
            raise
        status = 1
    finally:
        if BeforeSaving.sweep_folder and this_node().is_leader:
            sweep_status = _close_sweep(BeforeSaving.sweep_folder, invocation)
            status = status or sweep_status
    sys.exit(status)


def _dispatch(arguments: list[str]) -> None:
    if arguments and arguments[0] in _COMMANDS:
        import_module(_COMMANDS[arguments[0]]).main(arguments[1:])
        return
    if "--version" in arguments:  # Hydra would print its own
        say(f"specflow {VERSION}")
        return
    # Hydra takes options (-m), overrides (a=1) and deletions (~a).
    if arguments and not ("=" in arguments[0] or arguments[0].startswith(("-", "+", "~"))):
        raise UserError(unknown_command(arguments[0], _COMMANDS))
    # Hydra quotes a faulty override in its errors, so secrets are refused before it sees them.
    for key, _, value in (argument.partition("=") for argument in arguments):
        refuse_secrets({key.lstrip("+~"): value})
    hydra.main(str(packaged_folder("conf")), "config", version_base="1.3")(_hydra_task)()


def _hydra_task(config: DictConfig) -> float | None:
    """Run one job, alone or in a sweep, and return its objective for sweepers that search."""
    for library in ("httpx", "httpx2"):  # Hydra's logging would show each request to the hub
        logging.getLogger(library).setLevel(logging.WARNING)
    hydra_config: Any = HydraConfig.get()
    invocation = os.environ.get(_INVOCATION_VARIABLE, "")
    # The overrides are kept as they were typed: resolved, they could hold a secret.
    overrides: Any = OmegaConf.to_container(hydra_config.overrides.task)
    results = Results(invocation=invocation, overrides=overrides)
    job = Job(Path(hydra_config.runtime.output_dir), results)
    with ExitStack() as stack:
        if hydra_config.mode == RunMode.MULTIRUN:
            job.sweep = Path(hydra_config.sweep.dir).absolute()
            launcher = hydra_config.launcher._target_.rpartition(".")[2]
            job.parallel = launcher in ("JoblibLauncher", "LocalLauncher")
            if job.parallel:
                jobs_at_once = max(hydra_config.launcher.get("n_jobs", 0), 0)
                stack.enter_context(reserve_devices(job.sweep, jobs_at_once, gpus_needed(config)))
            if launcher == "JoblibLauncher":
                stop_with_launcher(int(invocation.partition("-")[0]))
        run_job(config, job)
    if results.status != "ok":
        raise (JobRejected if results.rejected else JobFailed)(results.error)
    return results.objective["value"] if results.objective else None


def _close_sweep(folder: Path, invocation: str) -> int:
    """Summarise the sweep in `folder`, and return the exit status that its jobs call for."""
    ranking = rank(folder, invocation)
    if not ranking.entries:  # no job got as far as writing its results
        return 1
    print_table(*ranking.table())
    for note in ranking.notes():
        say(note)
    for entry in ranking.failed:
        reason = (entry.results.error or "").partition("\n")[0]
        say(f"Job {entry.job} failed: {reason}", "red", stderr=True)
    winner = ranking.winner
    if winner and (command := serve_command(winner.results)):
        say(f"\nServe the winner, job {winner.job}: {command}")
    write_json(folder / "ranking.json", ranking.as_json())
    say(f"Report: {write_sweep_report(folder, ranking)}")
    if not ranking.failed:
        return 0
    return REJECTED_STATUS if all(entry.results.rejected for entry in ranking.failed) else 1
