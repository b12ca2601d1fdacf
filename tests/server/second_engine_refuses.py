"""A user's own worker extension, with which the second engine fails to load one draft."""

from specflow.server import worker

_load = worker._STEPS["load"]


def load_or_fail(vllm_worker, role):
    _load(vllm_worker, role)
    is_second = vllm_worker.vllm_config.parallel_config.data_parallel_index == 1
    if is_second and vllm_worker.weight_transfer_engine.drafts[role].name.endswith("refused"):
        raise MemoryError("out of memory")


worker._STEPS["load"] = load_or_fail


class Extension:
    pass
