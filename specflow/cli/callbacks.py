"""The callbacks that `conf/config.yaml` gives Hydra."""

import io
import sys
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from specflow.base.errors import UserError
from specflow.base.secrets import refuse_secrets


class BeforeSaving(Callback):
    """Refuses secrets before Hydra writes the config into a run's or a sweep's folder."""

    sweep_folder: Path | None = None  # noted for `main`, which ranks the jobs at the end

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        values: Any = OmegaConf.to_container(config)
        try:
            refuse_secrets({name: value for name, value in values.items() if name != "hydra"})
        except UserError as error:
            sys.exit(f"Error: {error}")  # Hydra would turn an exception into a warning

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        self.on_run_start(config)
        BeforeSaving.sweep_folder = Path(config.hydra.sweep.dir).absolute()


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
