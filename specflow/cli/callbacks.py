"""The callbacks that `conf/config.yaml` gives Hydra."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from specflow.base.errors import UserError
from specflow.base.secrets import refuse_secrets
from specflow.base.settings import parse
from specflow.cli.mistakes import reword
from specflow.flow.nodes import this_node
from specflow.flow.results import REJECTED_STATUS
from specflow.publishing.config import Publishing
from specflow.publishing.folder import previous_of


class BeforeSaving(Callback):
    """Refuses secrets before Hydra saves a config, and sweeps whose jobs overwrite one another.

    It stops with `sys.exit`, since Hydra would turn an exception into a warning.
    """

    sweep_folder: Path | None = None  # noted for `main`, which ranks the jobs at the end

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        try:
            refuse_saved_secrets(config)
        except UserError as error:
            sys.exit(f"Error: {error}")

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        try:
            refuse_saved_secrets(config)
            _check_jobs(config)
        except (UserError, HydraException) as error:
            sys.exit(f"Error: {reword(error)}")
        BeforeSaving.sweep_folder = Path(config.hydra.sweep.dir).absolute()


def refuse_saved_secrets(config: DictConfig) -> None:
    """Check the config as Hydra saves it. Of Hydra's own part, check what users fill in."""
    values: Any = OmegaConf.to_container(config)
    values["hydra"] = {name: values["hydra"].get(name) for name in ("job", "launcher", "sweeper")}
    refuse_secrets(values)


def _check_jobs(sweep: DictConfig) -> None:
    """Hydra saves a job's config before it calls anything of the job's, which is too late."""
    taken: set[str] = set()
    for number, job in enumerate(list(_sample_jobs(sweep))):
        refuse_saved_secrets(job)
        destinations = _destinations(job, number)
        if destinations & taken:  # which would leave the last draft there, and not the best
            raise UserError(
                f"several jobs of this sweep would publish to {min(destinations & taken)}. Sweep "
                "without publish, then run the winner alone with it: its stages are cached."
            )
        taken |= destinations


def _sample_jobs(config: DictConfig) -> Iterator[DictConfig]:
    """Compose the sweep's first job, and each that differs from it in one choice.

    Two values stand for a range or an interval.
    """
    loader = GlobalHydra.instance().config_loader()
    hydra_values: Any = OmegaConf.to_container(config.hydra)
    params = hydra_values["sweeper"].get("params") or {}
    lines = [*(f"{key}={params[key]}" for key in params), *hydra_values["overrides"]["task"]]
    choices = {}  # by key, since the command line overrides the sweeper's own parameters
    for override in OverridesParser.create(loader).parse_overrides(lines):
        key = override.get_key_element()
        value: Any = override.value()
        if override.is_interval_sweep():
            choices[key] = [f"{key}={value.start}", f"{key}={value.end}"]
        elif override.is_sweep_override():
            limit = 2 if override.is_range_sweep() else None
            choices[key] = [f"{key}={v}" for v in islice(override.sweep_string_iterator(), limit)]
        else:
            choices[key] = [str(override.input_line)]

    first = {key: options[0] for key, options in choices.items() if options}
    yield loader.load_sweep_config(config, list(first.values()))
    for key, options in choices.items():
        for option in options[1:]:
            yield loader.load_sweep_config(config, list((first | {key: option}).values()))


def _destinations(job: DictConfig, number: int) -> set[str]:
    """Return the folders and the repository that a job would publish to."""
    with suppress(OmegaConfBaseException, UserError):  # the job will report these
        with open_dict(job):  # as the launcher would, for interpolations
            job.hydra.job.num = job.hydra.job.id = number
            job.hydra.runtime.output_dir = "${hydra.sweep.dir}/${hydra.sweep.subdir}"
        HydraConfig.instance().set_config(job)
        settings = parse(Publishing, OmegaConf.to_container(job.publish, resolve=True))
        folder = settings.folder()
        names = [settings.repo, folder, folder and previous_of(folder)]
        return {str(name) for name in names if name}
    return set()


class JobFailed(Exception):
    """Tells Hydra that a job has failed. The job has already told the user why."""

    exit_status = 1


class JobRejected(JobFailed):
    """The job worked, and a gate rejected its draft."""

    exit_status = REJECTED_STATUS


class QuietFailures(Callback):
    """Keeps Hydra from adding "Error executing job with overrides" to a job's own message.

    A single run exits here. A job of a sweep returns its error, which to a sweeper is a failed
    trial, and the leading node takes the sweep's exit status from the jobs' results.
    """

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **_: Any) -> None:
        status, job_return.status = job_return.status, JobStatus.COMPLETED
        outcome = job_return.return_value  # under the status FAILED, this would print and raise
        if isinstance(outcome, JobFailed) and config.hydra.mode == RunMode.RUN:
            sys.exit(outcome.exit_status)
        if not (isinstance(outcome, JobFailed) and this_node().is_leader):
            job_return.status = status
