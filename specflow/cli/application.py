"""The entry point: it runs a subcommand, or hands the command line to Hydra to run jobs."""

import os
import sys
from pathlib import Path
from pkgutil import resolve_name

import hydra
from omegaconf import DictConfig

from specflow.base.errors import Interrupted, UserError
from specflow.base.files import write_json
from specflow.base.processes import interrupt, on_stop_signal, switch_off_telemetry
from specflow.base.versions import VERSION
from specflow.cli.callbacks import BeforeSaving, JobFailed, JobRejected
from specflow.cli.config import packaged_folder, register_defaults
from specflow.cli.mistakes import reword, unknown_command
from specflow.cli.running import HYDRA_ERRORS, new_invocation, refuse_secret_overrides, run_in_hydra
from specflow.flow.nodes import this_node
from specflow.flow.results import REJECTED_STATUS
from specflow.reporting.figures import serve_command
from specflow.reporting.ranking import rank
from specflow.reporting.report import write_sweep_report
from specflow.reporting.terminal import print_table, say

_COMMANDS = {
    "status": "specflow.cli.server_commands:show_status",
    "store": "specflow.cli.store_command:main",
    "stream": "specflow.cli.stream_command:main",
    "swap": "specflow.cli.server_commands:swap_draft",
    "dashboard": "specflow.reporting.dashboard:main",
}


def main() -> None:
    """Run the command line, and exit with its status."""
    switch_off_telemetry()
    register_defaults()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that Hydra raises its errors, to be worded here
    invocation = new_invocation()
    status = 0
    try:
        with on_stop_signal(interrupt):
            _dispatch(sys.argv[1:], invocation)
    except JobFailed as failure:
        status = failure.exit_status
    except Interrupted:
        status = 130
    except (UserError, OSError, *HYDRA_ERRORS) as error:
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


def _dispatch(arguments: list[str], invocation: str) -> None:
    if arguments and arguments[0] in _COMMANDS:
        resolve_name(_COMMANDS[arguments[0]])(arguments[1:])
        return
    if "--version" in arguments:  # Hydra would print its own
        say(f"specflow {VERSION}")
        return
    # Hydra takes options (-m), overrides (a=1) and deletions (~a).
    if arguments and not ("=" in arguments[0] or arguments[0].startswith(("-", "+", "~"))):
        raise UserError(unknown_command(arguments[0], _COMMANDS))
    refuse_secret_overrides(arguments)

    @hydra.main(str(packaged_folder("conf")), "config", version_base="1.3")
    def task(config: DictConfig) -> float | None:
        """Run one job, alone or in a sweep, and return its objective for sweepers that search."""
        run = run_in_hydra(config, invocation)
        if run.status != "ok":
            raise (JobRejected if run.rejected else JobFailed)(run.error)
        return run.objective["value"] if run.objective else None

    task()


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
