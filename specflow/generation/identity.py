"""Add to a cache key what decides replies and states beyond the settings' own identities."""

from typing import Any

from specflow.generation.config import Generation
from specflow.target.config import Target

# vLLM's arguments that say where and how fast to compute, and not what. All others are keyed.
_PLACEMENT_ARGUMENTS = {
    "compilation_config",
    "cpu_offload_gb",
    "data_parallel_size",
    "disable_custom_all_reduce",
    "disable_log_stats",
    "distributed_executor_backend",
    "download_dir",
    "enable_chunked_prefill",
    "enable_expert_parallel",
    "enable_prefix_caching",
    "enforce_eager",
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
    "max_num_batched_tokens",
    "max_num_seqs",
    "pipeline_parallel_size",
    "swap_space",
    "tensor_parallel_size",
    "trust_remote_code",
}


def writer_identity(target: Target, settings: Generation) -> dict[str, Any]:
    """Return what decides the text that is written. It is empty for the plain target."""
    if settings.writer() == "server":
        return {"served_model": "checked to be the target"}
    return extractor_identity(target, settings)


def extractor_identity(target: Target, settings: Generation) -> dict[str, Any]:
    """Return what decides the hidden states of given text. It is empty for the plain target."""
    arguments = {name.replace("-", "_"): value for name, value in target.vllm_args.items()}
    keyed = {name: arguments[name] for name in sorted(arguments.keys() - _PLACEMENT_ARGUMENTS)}
    if settings.backend != "vllm" or not keyed:
        return {}
    return {"vllm_args": keyed}


def replies_identity(
    prepare_key: str, target: Target, settings: Generation, version: int, stamp: str
) -> list[Any]:
    """Return the identity of the shared folder of replies.

    They are keyed apart from their states, so that a draft with other layers can reuse them.
    """
    for_states = ("storage", "mode", "backend")
    replies = {key: value for key, value in settings.identity().items() if key not in for_states}
    replies |= {"writer": settings.writer()} | writer_identity(target, settings)
    return [[prepare_key, target.identity(), replies], version, stamp]
