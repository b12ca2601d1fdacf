"""Puts a server's status together, for its route and for Prometheus."""

import asyncio
import math
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from prometheus_client import Gauge

from specflow.base.devices import installed_device
from specflow.base.errors import UserError
from specflow.base.files import write_json
from specflow.engines.vllm.plugin_client import DraftInfo, Status
from specflow.evaluation.forecast import Acceptance, Cell, forecast_cell
from specflow.evaluation.roofline import Roofline, Traffic
from specflow.server.freshness import Watch, published_estimate
from specflow.server.swapping import Summary, read_summary
from specflow.target.config import Target

_GAUGES = {
    name: Gauge(f"specflow:{name}", description, multiprocess_mode="mostrecent")
    for name, description in {
        "since": "When the draft came into service, in seconds since 1970",
        "acceptance_length": "The draft's acceptance length on the latest prompts",
        "published_acceptance_length": "The one that the draft was published with",
        "stale": "1 if the draft is shown to accept less than it did, and else 0",
        "load": "The mean number of requests at once on one engine, of late",
        "speedup": "The forecast speed-up at that load",
    }.items()
}


async def read_status(
    config: Any,
    models: list[str],
    drafts: dict[str, Any],
    watch: Watch,
    records: dict[str, int] | None,
) -> Status:
    """Return the status, and set the gauges to it.

    `config` is vLLM's, `models` are its names for the target, and `drafts` is a worker's answer.
    """
    served, draft_tokens = drafts["served"], config.speculative_config.num_speculative_tokens
    published = published_estimate(served["about"], draft_tokens)
    watch.forget_before(drafts["since"])
    judged = watch.judge(published)
    model = config.model_config
    status = Status(
        draft=DraftInfo(**served),
        previous=DraftInfo(**drafts["previous"]) if "previous" in drafts else None,
        since=drafts["since"],
        target=str(Path(model.model).absolute()) if Path(model.model).is_dir() else model.model,
        target_revision=model.revision,
        models=models,
        num_draft_tokens=draft_tokens,
        published_acceptance_length=published.length if published else None,
        acceptance_length=judged["acceptance_length"],
        prompts=judged["prompts"],
        stale=bool(judged["stale_against"]),
        stale_against=judged["stale_against"],
        records=records,
    )
    if judged["prompts"]:
        parallel = config.parallel_config
        api_servers = getattr(parallel, "_api_process_count", 1)
        status.load = max(judged["load"] * api_servers / parallel.data_parallel_size, 1)
        cell = await asyncio.to_thread(_forecast, config, served, status, judged)
        if cell:
            status.speedup, status.speedup_range = cell.speedup, cell.speedup_range
            status.verdict = cell.verdict
    for name, gauge in _GAUGES.items():
        value = getattr(status, name)
        gauge.set(math.nan if value is None else value)
    return status


def _forecast(config: Any, served: Summary, status: Status, judged: dict[str, Any]) -> Cell | None:
    """Model this server from what it has in memory. None if specflow cannot read its models."""
    assert status.load and status.acceptance_length
    arguments = {
        "tensor_parallel_size": config.parallel_config.tensor_parallel_size,
        "quantization": config.model_config.quantization,
        "kv_cache_dtype": config.cache_config.cache_dtype,
    }
    traffic = Traffic(judged["prompt_tokens"], judged["reply_tokens"])
    with TemporaryDirectory() as folder:
        write_json(Path(folder) / "config.json", config.model_config.hf_config.to_dict())
        try:
            method, header = read_summary(served)
            saved = header.architecture
            sizes = {
                "path": None,
                "num_layers": saved.get("num_hidden_layers", 1),
                "intermediate_size": saved.get("intermediate_size"),
                "vocab_size": saved["draft_vocab_size"],
            }
            target = Target(path=folder, vllm_args=arguments)
            draft = method.model_copy(update=sizes)
            roofline = Roofline(target, draft, installed_device(), traffic)
        except UserError:
            return None
    acceptance = Acceptance({status.num_draft_tokens: status.acceptance_length}, "measured")
    return forecast_cell(roofline, acceptance, round(status.load), status.num_draft_tokens)
