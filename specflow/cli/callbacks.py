"""The callbacks that `conf/config.yaml` gives Hydra."""

import io
import sys
from collections.abc import Iterator
from contextlib import redirect_stderr, suppress
from pathlib import Path
from typing import Any

from hydra import compose
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from specflow.base.errors import UserError
from specflow.base.secrets import refuse_secrets
from specflow.base.settings import parse
from specflow.publishing.config import Publishing
from specflow.publishing.folder import previous_of


class BeforeSaving(Callback):
    """Refuses secrets before Hydra writes the config into a run's or a sweep's folder."""

    sweep_folder: Path | None = None  # noted for `main`, which ranks the jobs at the end

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        _exit_on_secrets([_saved_settings(config)])

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        all_settings = [_saved_settings(config), *_swept_settings(config)]
        _exit_on_secrets(all_settings)
        if any(map(_names_a_destination, all_settings)):
            _exit_if_jobs_publish_to_one_place(config)
        BeforeSaving.sweep_folder = Path(config.hydra.sweep.dir).absolute()


def _exit_on_secrets(all_settings: list[dict[str, Any]]) -> None:
    try:
        for settings in all_settings:
            refuse_secrets(settings)
    except UserError as error:
        sys.exit(f"Error: {error}")  # Hydra would turn an exception into a warning


def _names_a_destination(settings: dict[str, Any]) -> bool:
    publish = settings.get("publish") or {}
    return any(publish.get(key) or f"publish.{key}" in settings for key in ("path", "repo"))


def _exit_if_jobs_publish_to_one_place(config: DictConfig) -> None:
    """Each job would overwrite the one before, leaving the last draft and not the best.

    The first job is compared with each that differs from it in one choice.
    """
    choices = _sweep_choices(config)
    first = [values[0] for values in choices]
    jobs = [first]
    for index, values in enumerate(choices):
        jobs += [[*first[:index], value, *first[index + 1 :]] for value in values[1:]]
    taken: set[str] = set()
    for number, overrides in enumerate(jobs):
        places = _places_of_job(config, overrides, number)
        if places & taken:
            sys.exit(
                f"Error: several jobs of this sweep would publish to {min(places & taken)}. Sweep "
                "without publish, then run the winner alone with it: its stages are cached."
            )
        taken |= places


def _sweep_choices(config: DictConfig) -> list[list[str]]:
    """Return the overrides that each line of the sweep stands for. An interval gives its ends."""
    parser = OverridesParser.create(GlobalHydra.instance().config_loader())
    choices = {}  # by key, since the command line overrides the sweeper's own parameters
    for line in _sweep_lines(config):
        with suppress(HydraException):  # the sweeper reports a faulty override
            (override,) = parser.parse_overrides([line])
            key = override.get_key_element()
            value: Any = override.value()
            if override.is_interval_sweep():
                choices[key] = [f"{key}={value.start}", f"{key}={value.end}"]
            elif override.is_sweep_override():
                choices[key] = [f"{key}={choice}" for choice in override.sweep_string_iterator()]
            else:
                choices[key] = [line]
    return [values for values in choices.values() if values]


def _sweep_lines(config: DictConfig) -> list[str]:
    hydra_values: Any = OmegaConf.to_container(config.hydra)
    params = hydra_values["sweeper"].get("params") or {}
    return [*(f"{key}={params[key]}" for key in params), *hydra_values["overrides"]["task"]]


def _places_of_job(config: DictConfig, overrides: list[str], number: int) -> set[str]:
    """Return the folders and the repository that a job would write to."""
    with suppress(HydraException, OmegaConfBaseException, UserError):  # the job will report these
        job = GlobalHydra.instance().config_loader().load_sweep_config(config, overrides)
        with open_dict(job):  # as the launcher would, for interpolations
            job.hydra.job.num = job.hydra.job.id = number
            job.hydra.runtime.output_dir = "${hydra.sweep.dir}/${hydra.sweep.subdir}"
        HydraConfig.instance().set_config(job)
        settings = parse(Publishing, OmegaConf.to_container(job.publish, resolve=True))
        folder = settings.folder()
        places = [settings.repo, folder, folder and previous_of(folder)]
        return {str(place) for place in places if place}
    return set()


def _saved_settings(config: DictConfig) -> dict[str, Any]:
    """Return the config as Hydra saves it. Of Hydra's own part, that is what users fill in."""
    values: Any = OmegaConf.to_container(config)
    hydra_values = values["hydra"]
    user_parts = {name: hydra_values.get(name) for name in ("job", "launcher", "sweeper")}
    return dict(values) | {"hydra": user_parts}


def _swept_settings(config: DictConfig) -> Iterator[dict[str, Any]]:
    """Yield what each choice of a sweep sets, since `config` has none of them yet.

    Hydra saves a job's config before it calls anything of the job's, so that would be too late.
    """
    loader = GlobalHydra.instance().config_loader()
    parser = OverridesParser.create(loader)
    for line in _sweep_lines(config):
        with suppress(HydraException):  # the sweeper reports a faulty override
            (override,) = parser.parse_overrides([line])
            if override.is_range_sweep() or override.is_interval_sweep():
                continue  # numbers
            choices = [line]
            if override.is_sweep_override():
                key = override.get_key_element()
                choices = [f"{key}={choice}" for choice in override.sweep_string_iterator()]
            for choice in choices:
                yield {override.key_or_group: parser.parse_override(choice).value()}
                if loader.get_group_options(override.key_or_group):
                    yield from _settings_with(choice, config)


def _settings_with(group_choice: str, config: DictConfig) -> Iterator[dict[str, Any]]:
    """Yield the config that one option of a group gives, if it can be composed."""
    search_path = [line for line in config.hydra.overrides.hydra if "hydra.searchpath" in line]
    with suppress(HydraException):
        overrides = [*search_path, group_choice]
        yield _saved_settings(
            compose(config.hydra.job.config_name, overrides, return_hydra_config=True)
        )


class QuietFailures(Callback):
    """Keeps Hydra from adding "Error executing job with overrides" to a job's own message.

    A job has to raise for sweepers to count it as failed. Hydra prints that line when it raises
    the error again, and has no option against it.
    """

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **_: Any) -> None:
        if job_return.status == JobStatus.FAILED:
            job_return.__class__ = _QuietJobReturn  # a callback cannot replace the object


class _QuietJobReturn(JobReturn):
    @property  # type: ignore[misc]
    def return_value(self) -> Any:
        with redirect_stderr(io.StringIO()):
            return super().return_value
