"""Checks that vLLM can run a target here, and starts it in a worker process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.base.hardware import gpus, is_another_machine
from specflow.base.sockets import socket_folder
from specflow.engines.engine import EngineLoad
from specflow.engines.process import WorkerClient, start_worker
from specflow.engines.vllm.architectures import architecture_obstacle
from specflow.engines.vllm.quantisation import engine_dtype, quantisation_obstacle
from specflow.engines.vllm.serve import GRAMMAR_ARGUMENTS, NO_MODEL_DEFAULTS, with_user_arguments
from specflow.engines.vllm.versions import (
    MEMORY_SHARE_IS_A_CAP,
    Installation,
    installed_version,
    is_cpu_build,
    release_of,
)
from specflow.target.config import Target

GPU_MEMORY_SHARE = 0.9  # vLLM's own default leaves a GPU no room for our connector, or for others
# The KV cache on a CPU takes at most 8 times the float32 weights, or 512 MiB if that is more.
_CPU_CACHE_IN_WEIGHTS = 8
_LEAST_CPU_CACHE_LIMIT = 512 << 20


def check_usable(
    target: Target,
    alternative: str,
    needs_states: bool,
    python: str | None = None,
    engine_args: dict[str, Any] | None = None,
) -> None:
    """Raise `UserError` unless vLLM can run the target. The message suggests `alternative`."""
    if not is_another_machine():
        _check_installation(alternative, python)
    if obstacle := target_obstacle(target, needs_states, python, engine_args):
        raise UserError(f"{obstacle} Use {alternative}.")


def target_obstacle(
    target: Target,
    needs_states: bool,
    python: str | None = None,
    engine_args: dict[str, Any] | None = None,
) -> str | None:
    """Say why vLLM cannot run the target, or not with the hidden states that a draft reads."""
    installation, arguments = Installation.find(python), target.vllm_args | (engine_args or {})
    obstacle = architecture_obstacle(target, installation, arguments, needs_states)
    return obstacle or quantisation_obstacle(target, installation, arguments)


def _check_installation(alternative: str, python: str | None) -> None:
    if installed_version(python) is None:
        raise UserError(
            f"vLLM is not installed{f' for {python}' if python else ''}. Install specflow's "
            f"'vllm' extra, or use {alternative}."
        )
    # /dev/kfd is the driver of AMD's GPUs.
    if not is_cpu_build(python) and not gpus() and not Path("/dev/kfd").exists():
        raise UserError(
            f"This vLLM is built for GPUs, and none is visible. Install a CPU build of vLLM "
            f"(docs/engines.md), or use {alternative}."
        )


def required_memory_share(arguments: dict[str, Any], python: str | None) -> float:
    """Return the share of each GPU that has to be free, or vLLM will not start."""
    if release_of(Installation.find(python).version) >= MEMORY_SHARE_IS_A_CAP:
        return 0.0
    return float(arguments.get("gpu_memory_utilization") or GPU_MEMORY_SHARE)


@contextmanager
def start(
    target: Target,
    load: EngineLoad,
    arguments: dict[str, Any],
    timeout: float,
    user_arguments: dict[str, Any] | None = None,
    env: dict[str, str] | None = None,
    python: str | None = None,
) -> Iterator[WorkerClient]:
    """Load the target in a worker, and yield the client that talks to it.

    The arguments of `vllm.LLM` are specflow's defaults, then the caller's `arguments`, then
    `target.vllm_args`, then `user_arguments`. A later one overrides an earlier one.
    """
    arguments = with_user_arguments(
        _default_arguments(target, load, python) | arguments,
        target.vllm_args | (user_arguments or {}),
    )
    if not arguments.keys() & {"download_dir", "load_format"}:
        target.repository().folder()  # so that a slow download does not count toward the timeout
    default_env = {
        "VLLM_RPC_BASE_PATH": socket_folder(),
        # vLLM would compile it with the system's nvcc, and greedy or seeded requests never use it.
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
    }
    if is_cpu_build(python):
        # It starts sooner, and keeps all the cores.
        default_env["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    worker_env = default_env | dict(os.environ) | (env or {})
    name = f"vLLM {installed_version(python)}"
    with start_worker(name, "vllm_worker.py", python, worker_env, timeout) as client:
        list(client.call("load", arguments=arguments))  # waits until it has loaded
        yield client


def _default_arguments(target: Target, load: EngineLoad, python: str | None) -> dict[str, Any]:
    """The arguments of `vllm.LLM` that fit the engine to this target and load."""
    length = max(load.max_length + 32, 256)
    length = min(length, getattr(target.text_config(), "max_position_embeddings", length))
    arguments = {
        "model": target.path,
        "tokenizer_revision": target.revision,
        "dtype": engine_dtype(target),
        "max_model_len": length,
        "max_num_seqs": load.concurrency,
        "language_model_only": True,  # requests are token ids, so a vision tower would only idle
        **target.loading_options(),
        **GRAMMAR_ARGUMENTS,
        **NO_MODEL_DEFAULTS,
    }
    if is_cpu_build(python):  # which would otherwise take most of the machine's memory
        cache_bytes = _cpu_cache_bytes(target, length, load.concurrency)
        return arguments | {"enforce_eager": True, "kv_cache_memory_bytes": cache_bytes}
    return arguments | {"gpu_memory_utilization": GPU_MEMORY_SHARE}


def _cpu_cache_bytes(target: Target, length: int, concurrency: int) -> int:
    """Size the KV cache for a full batch, up to a limit, and always for one sequence of `length`.

    Few sequences get that long. If too many do, vLLM runs fewer at once.
    """
    shape = target.shape()
    # In float32, twice the target's own keys and values, so that any draft has room beside them.
    layers_width = 4 * shape.kv_heads * shape.head_dim * (shape.layers + 1)
    sequence_bytes = 4 * (layers_width + 8 * shape.hidden_size) * (length + 256)
    limit = max(_LEAST_CPU_CACHE_LIMIT, int(4 * shape.parameters) * _CPU_CACHE_IN_WEIGHTS)
    return max(min(sequence_bytes * (concurrency + 1), limit), sequence_bytes)
