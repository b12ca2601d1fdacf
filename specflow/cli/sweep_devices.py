"""Give each of the jobs that run side by side on one machine its own devices."""

import os
import signal
import threading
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
from specflow.base.hardware import cores, gpus
from specflow.base.processes import environment
from specflow.base.settings import parse
from specflow.generation.config import Generation
from specflow.generation.placement import place_target
from specflow.target.config import Target


def gpus_needed(config: DictConfig) -> int:
    """The fewest that a job can run on."""
    with suppress(OmegaConfBaseException, TypeError, ValueError):  # the job names bad settings
        target = int(config.target.vllm_args.get("tensor_parallel_size", 1))
        trainer = 1 if config.trainer.devices == "auto" else int(config.trainer.devices)
        if config.generate.mode == "stored":
            return max(target, trainer)
        online = config.generate.online_devices
        if online == "auto":
            online = 0 if config.generate.mode == "online" and _can_share_gpu(config) else target
        return trainer + int(online)
    return 1


def _can_share_gpu(config: DictConfig) -> bool:
    with suppress(UserError):
        target = parse(Target, OmegaConf.to_container(config.target, resolve=True))
        settings = parse(Generation, OmegaConf.to_container(config.generate, resolve=True))
        return place_target(target, settings, config.trainer.accelerator != "cpu").colocated
    return False


@contextmanager
def reserve_devices(sweep: Path, jobs_at_once: int, at_least: int) -> Iterator[None]:
    """Wait for a free share of the GPUs, and hide the others.

    `jobs_at_once` is 0 where the launcher sets no limit; `at_least` is the GPUs that a job needs.
    Without GPUs, jobs share the cores.
    """
    ids = [gpu.id for gpu in gpus()]
    if not ids:
        threads = max(cores() // jobs_at_once, 1) if jobs_at_once else 1
        with environment({"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads))}):
            yield
        return
    each = min(max(len(ids) // (jobs_at_once or len(ids)), at_least), len(ids))
    for share in cycle(range(len(ids) // each)):
        mine = ids[share * each : (share + 1) * each]
        locks = [FileLock(sweep / ".devices" / str(ids.index(gpu))) for gpu in mine]
        try:
            for lock in locks:  # one for each GPU, as jobs may differ in how many they need
                lock.acquire(blocking=False)
        except Timeout:
            time.sleep(0.05)
        else:
            with environment({"CUDA_VISIBLE_DEVICES": ",".join(mine)}):
                yield
            return
        finally:
            for lock in locks:
                lock.release()


@cache
def stop_with(launcher: int) -> None:
    """joblib's workers outlive a sweep that is killed. Make this one checkpoint and end."""

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGTERM)
        while True:  # once the job has ended, the worker would wait for another
            time.sleep(0.2)
            if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
                os.kill(os.getpid(), signal.SIGTERM)

    if os.getppid() == launcher:
        threading.Thread(target=watch, daemon=True).start()
