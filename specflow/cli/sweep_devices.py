"""Give each of the jobs that run side by side on one machine its own devices."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import cycle
from pathlib import Path

from filelock import FileLock, Timeout
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from specflow.base.errors import UserError
from specflow.base.hardware import cores, gpus, threads_each
from specflow.base.processes import environment
from specflow.base.settings import parse
from specflow.base.standalone.specflow_parent import watch_parent
from specflow.generation.config import Generation
from specflow.generation.placement import should_colocate, vllm_gpus
from specflow.target.config import Target


def gpus_needed(config: DictConfig) -> int:
    """Return the fewest GPUs that a job can run on."""
    # The settings are not validated yet. If they are bad, the job itself will say so.
    with suppress(OmegaConfBaseException, TypeError, ValueError):
        target_gpus = vllm_gpus(config.target.vllm_args)
        trainer_gpus = 1 if config.trainer.devices == "auto" else int(config.trainer.devices)
        if config.generate.mode == "stored":  # the target and the trainer take turns
            return max(target_gpus, trainer_gpus)
        if config.generate.online_devices != "auto":
            return trainer_gpus + int(config.generate.online_devices)
        if config.generate.mode == "online" and _target_fits_beside_trainer(config):
            return trainer_gpus
        return trainer_gpus + target_gpus
    return 1


def _target_fits_beside_trainer(config: DictConfig) -> bool:
    with suppress(UserError):
        target = parse(Target, OmegaConf.to_container(config.target, resolve=True))
        generation = parse(Generation, OmegaConf.to_container(config.generate, resolve=True))
        return should_colocate(target, generation, config.trainer.accelerator != "cpu")
    return False


@contextmanager
def reserve_devices(sweep_folder: Path, jobs_at_once: int, min_gpus: int) -> Iterator[None]:
    """Wait for a free share of the GPUs, and hide the others until the block ends.

    `jobs_at_once` is 0 where the launcher sets no limit. Without GPUs, jobs share the cores.
    """
    gpu_ids = [gpu.id for gpu in gpus()]
    if not gpu_ids:
        with environment({"OMP_NUM_THREADS": threads_each(jobs_at_once or cores())}):
            yield
        return
    fair_share = len(gpu_ids) // jobs_at_once if jobs_at_once else 1
    share_size = min(max(fair_share, min_gpus), len(gpu_ids))
    share_starts = range(0, len(gpu_ids) - share_size + 1, share_size)
    for start in cycle(share_starts):
        share = gpu_ids[start : start + share_size]
        # There is a lock for each GPU, not for each share, as jobs may differ in what they need.
        locks = [FileLock(sweep_folder / ".devices" / str(gpu_ids.index(gpu))) for gpu in share]
        try:
            for lock in locks:
                lock.acquire(blocking=False)
        except Timeout:
            time.sleep(0.05)
        else:
            with environment({"CUDA_VISIBLE_DEVICES": ",".join(share)}):
                yield
            return
        finally:
            for lock in locks:
                lock.release()


@cache  # a worker runs many jobs, and needs one watcher
def stop_with_launcher(launcher_pid: int) -> None:
    """Make this joblib worker checkpoint and end if the sweep is killed, which it would outlive."""
    if os.getppid() == launcher_pid:  # with n_jobs=1, the job runs in the launcher itself
        watch_parent(launcher_pid, _stop_job_and_exit)


def _stop_job_and_exit() -> None:
    os.kill(os.getpid(), signal.SIGTERM)
    # The job handles that signal. Once it has ended and taken its handler away, a second one ends
    # the worker, which would otherwise wait for another job.
    while True:
        time.sleep(0.2)
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            os.kill(os.getpid(), signal.SIGTERM)
