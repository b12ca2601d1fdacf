"""Run one job from its overrides, and read a finished one. The command line builds on this."""

import logging
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.callbacks import Callbacks
from hydra.core import utils as hydra_utils
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from specflow.base.caches import clear_caches
from specflow.base.errors import Interrupted, UserError
from specflow.base.processes import switch_off_telemetry
from specflow.base.secrets import refuse_secrets
from specflow.cli.callbacks import refuse_saved_secrets
from specflow.cli.config import packaged_folder, register_defaults
from specflow.cli.job import run_job
from specflow.cli.mistakes import reword
from specflow.cli.sweep_devices import gpus_needed, reserve_devices, stop_with_launcher
from specflow.flow.results import FILE, Job, Results

HYDRA_ERRORS = (HydraException, OmegaConfBaseException, YAMLError)


@dataclass(kw_only=True)
class Run(Results):
    """The outcome of a run, as its `results.json` has it, and the folder that holds that file."""

    folder: Path


def run(overrides: Sequence[str]) -> Run:
    """Run what `python -m specflow` would with these overrides, and return the outcome.

    A mistake, or a stage that fails, raises `UserError`. A draft that a gate rejects is neither:
    its run has `status="failed"` and `rejected=True`.
    """
    if isinstance(overrides, str) or not all(isinstance(each, str) for each in overrides):
        raise UserError('Give the overrides as a list of strings, such as ["+experiment=debug"].')
    switch_off_telemetry()
    clear_caches()
    refuse_secret_overrides(overrides)
    try:
        with _own_hydra() as context:
            config = hydra.compose("config", list(overrides), return_hydra_config=True)
            if config.hydra.mode == RunMode.MULTIRUN:
                raise UserError("specflow.run runs one job. Call it in a loop, or use specflow -m.")
            refuse_saved_secrets(config)
            returned = hydra_utils.run_job(
                task_function=lambda job_config: run_in_hydra(job_config, new_invocation()),
                config=config,
                job_dir_key="hydra.run.dir",
                job_subdir_key=None,
                hydra_context=context,
                configure_logging=False,
            )
    except HYDRA_ERRORS as error:
        raise UserError(reword(error)) from None
    except Interrupted:
        raise KeyboardInterrupt from None
    outcome: Run = returned.return_value  # this raises what the job has raised
    if outcome.status != "ok" and not outcome.rejected:
        raise UserError(outcome.error)
    return outcome


def read_run(folder: str | Path) -> Run:
    """Read the outcome of the run, or of the sweep's job, in this folder."""
    folder = Path(folder).expanduser().absolute()
    try:
        return Run(**vars(Results.load(folder)), folder=folder)
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(
            f"{folder} has no {FILE} of a run. Give a folder in outputs/runs, or one job's folder "
            "in a sweep."
        ) from None


def new_invocation() -> str:
    """Name one command line or call, with all its jobs, as "PID-RANDOM"."""
    return f"{os.getpid()}-{uuid.uuid4().hex[:12]}"


def refuse_secret_overrides(overrides: Sequence[str]) -> None:
    """Hydra quotes a faulty override in its errors, so secrets are refused before it sees them."""
    for key, _, value in (override.partition("=") for override in overrides):
        refuse_secrets({key.lstrip("+~"): value})


@contextmanager
def _own_hydra() -> Iterator[HydraContext]:
    """Set Hydra up for specflow's configs, even within a Hydra application of the user's."""
    theirs = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    register_defaults()
    try:
        with hydra.initialize_config_dir(str(packaged_folder("conf")), version_base="1.3"):
            yield HydraContext(GlobalHydra.instance().config_loader(), Callbacks())
    finally:
        GlobalHydra.instance().hydra = theirs


def run_in_hydra(config: DictConfig, invocation: str) -> Run:
    """Run the job that Hydra has composed and made a folder for, alone or in a sweep."""
    for library in ("httpx", "httpx2"):  # Hydra's logging would show each request to the hub
        logging.getLogger(library).setLevel(logging.WARNING)
    hydra_config: Any = HydraConfig.get()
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
    return Run(**vars(results), folder=job.folder)
