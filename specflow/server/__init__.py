"""The plug-in that runs inside `vllm serve`: it swaps drafts, watches them and records requests.

vLLM calls `register` in each of its processes, and mounts `routes.Plugin` in each API server.
docs/plugin.md describes it for users.
"""

import os
from typing import Any


def register() -> None:
    """Prepare this process. Unless it is named in VLLM_PLUGINS, nothing is even imported."""
    if "specflow" not in os.environ.get("VLLM_PLUGINS", "").replace(" ", "").split(","):
        return
    from vllm.config import WeightTransferConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.worker.worker_base import WorkerBase

    from specflow.server import worker
    from specflow.server.settings import read_settings

    settings = read_settings()
    # Not through --worker-extension-cls, which takes only one class, and may have the user's.
    WorkerBase.specflow = worker.call
    create_config = EngineArgs.create_engine_config

    # vLLM has no hook for a plug-in's defaults.
    def with_defaults(arguments: Any, *more: Any, **options: Any) -> Any:
        if settings.token and not arguments.weight_transfer_config:
            arguments.weight_transfer_config = WeightTransferConfig(backend=worker.BACKEND)
        config = create_config(arguments, *more, **options)
        observed = config.observability_config
        if config.speculative_config and observed.per_request_spec_decode_metrics == "none":
            observed.per_request_spec_decode_metrics = "summary"
        return config

    if settings.token or settings.record:
        EngineArgs.create_engine_config = with_defaults
