"""Starts vLLM in a worker process, with arguments that fit the target and the load."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from specflow.base.processes import socket_folder
from specflow.engines.engine import EngineLoad
from specflow.engines.process import WorkerClient, start_worker
from specflow.engines.vllm import serve
from specflow.engines.vllm.versions import MEMORY_SHARE_IS_A_CAP, Installation
from specflow.target.config import Target
from specflow.target.images import ImageProcessor

GPU_MEMORY_SHARE = 0.9  # vLLM's own default leaves no GPU memory for our connector, or for others
# The KV cache on a CPU takes at most 8 times the float32 weights, or 512 MiB if that is more.
_CPU_CACHE_IN_WEIGHTS = 8
_LEAST_CPU_CACHE_LIMIT = 512 << 20


def required_memory_share(arguments: dict[str, Any], python: str | None) -> float:
    """Return the share of each GPU that has to be free, or vLLM will not start."""
    if Installation.find(python).release >= MEMORY_SHARE_IS_A_CAP:
        return 0.0
    return float(arguments.get("gpu_memory_utilization") or GPU_MEMORY_SHARE)


@contextmanager
def start(
    target: Target,
    load: EngineLoad,
    arguments: dict[str, Any],
    timeout: float,
    env: dict[str, str] | None = None,
    python: str | None = None,
) -> Iterator[WorkerClient]:
    """Load the target in a worker, and yield the client that talks to it.

    The caller's `arguments` of `vllm.LLM` override our defaults, and `target.vllm_args` both.
    """
    vllm = Installation.find(python)
    defaults = _default_arguments(target, load, vllm.cpu_build)
    arguments = serve.with_user_arguments(defaults | arguments, target)
    if not arguments.keys() & {"download_dir", "load_format"}:
        target.repository().folder()  # so that a slow download does not count toward the timeout
    placeholder = ImageProcessor(target).placeholder_id if load.images else None
    default_env = {
        "VLLM_RPC_BASE_PATH": socket_folder(),
        # vLLM would compile it with the system's nvcc, and greedy or seeded requests never use it.
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
    }
    if vllm.cpu_build:  # it then starts sooner, and keeps all the cores
        default_env["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    env = default_env | dict(os.environ) | (env or {})
    with start_worker(f"vLLM {vllm.version}", "vllm_worker.py", python, env, timeout) as client:
        # This waits until it has loaded.
        list(client.call("load", arguments=arguments, image_placeholder=placeholder))
        yield client


def _default_arguments(target: Target, load: EngineLoad, cpu_build: bool) -> dict[str, Any]:
    """The arguments of `vllm.LLM` that fit the engine to this target and load."""
    length = max(load.max_length + 32, 256)
    length = min(length, getattr(target.text_config(), "max_position_embeddings", length))
    arguments = {
        "model": target.path,
        "tokenizer_revision": target.revision,
        "dtype": serve.engine_dtype(target),
        "max_model_len": length,
        "max_num_seqs": load.concurrency,
        "language_model_only": not load.images,  # or else a vision tower would only idle
        **target.loading_options(),
        **serve.GRAMMAR_ARGUMENTS,
        **serve.NO_MODEL_DEFAULTS,
    }
    if load.images:
        arguments |= serve.image_arguments(target)
        arguments |= {
            "limit_mm_per_prompt": {"video": 0, "audio": 0},
            "skip_mm_profiling": cpu_build,
        }
    if cpu_build:  # which would otherwise take most of the machine's memory
        cache_bytes = _cpu_cache_bytes(target, length, load.concurrency)
        return arguments | {"enforce_eager": True, "kv_cache_memory_bytes": cache_bytes}
    return arguments | {"gpu_memory_utilization": GPU_MEMORY_SHARE}


def _cpu_cache_bytes(target: Target, length: int, concurrency: int) -> int:
    """Size the KV cache for a full batch, up to a limit, and always for one sequence of `length`.

    Few sequences get that long. If too many do, vLLM runs fewer at once.
    """
    shape = target.shape()
    # In float32, twice the target's own keys and values, so that any draft's fit beside them.
    layers_width = 4 * shape.kv_heads * shape.head_dim * (shape.layers + 1)
    sequence_bytes = 4 * (layers_width + 8 * shape.hidden_size) * (length + 256)
    limit = max(_LEAST_CPU_CACHE_LIMIT, int(4 * shape.parameters) * _CPU_CACHE_IN_WEIGHTS)
    return max(min(sequence_bytes * (concurrency + 1), limit), sequence_bytes)
