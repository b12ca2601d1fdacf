"""Puts a server under load with GuideLLM, and reads the throughput and latencies it reports."""

import json
import sys
from pathlib import Path
from typing import Any

from specflow.base.errors import StageCrash, UserError
from specflow.base.files import read_json, write_json, write_jsonl
from specflow.base.hardware import cores
from specflow.base.processes import spawn
from specflow.base.quotes import quote
from specflow.engines.endpoint import Endpoint
from specflow.engines.process import WORKERS


def run_load(
    endpoint: Endpoint,
    model: str,
    requests: list[dict[str, Any]],
    concurrency: int,
    max_new_tokens: int,
    folder: Path,
) -> dict[str, Any]:
    """Send each request once, and return the metrics. GuideLLM's files are left in `folder`.

    A request is a body for /chat/completions, without the model and the token limit.
    """
    prompts = folder / "prompts.jsonl"
    scenario = folder / "load.json"
    report = folder / "guidellm.json"
    # GuideLLM's rows are plain prompts. `guidellm_worker.py` unpacks each into a request again.
    write_jsonl(prompts, ({"prompt": json.dumps(request)} for request in requests))
    backend = {
        "kind": "openai_http",
        "target": endpoint.root,
        "model": model,
        "request_format": "/v1/chat/completions",
        "max_tokens": max_new_tokens,
        "verify": True,
        "follow_redirects": True,
        "timeout": endpoint.server.timeout,
    }
    spec = {
        "backend": backend,
        "profile": {"kind": "concurrent", "streams": [concurrency]},
        "constraints": [{"kind": "max_requests", "count": len(requests)}],
        "data": [{"kind": "json_file", "path": str(prompts)}],
        "data_loader": {"kind": "pytorch", "num_workers": 1},
        "outputs": [{"kind": "json", "path": str(report)}],
    }
    write_json(scenario, {"spec": spec})
    _run_guidellm(scenario, endpoint)
    return _read_report(report, endpoint, len(requests))


def _run_guidellm(scenario: Path, endpoint: Endpoint) -> None:
    from specflow.base.http import bypasses_proxy

    # Each worker takes seconds to start, and a core that the server may need.
    env = {"GUIDELLM__MAX_WORKER_PROCESSES": str(min(max(cores() // 4, 1), 10))}
    if key := endpoint.key():  # in the environment, so that it is not saved with the scenario
        env |= {
            "GUIDELLM__SPEC__BACKEND__KIND": "openai_http",
            "GUIDELLM__SPEC__BACKEND__API_KEY": key,
        }
    if bypasses_proxy(endpoint.url, key):
        env |= {"no_proxy": "*", "NO_PROXY": "*"}
    command = [sys.executable, str(WORKERS / "guidellm_worker.py"), "run"]
    command += ["--config", str(scenario), "--disable-console"]
    with spawn(command, env) as process:
        if status := process.wait():
            raise StageCrash(f"GuideLLM ended with status {status}.")


def _read_report(report: Path, endpoint: Endpoint, request_count: int) -> dict[str, Any]:
    (benchmark,) = read_json(report)["benchmarks"]
    metrics = benchmark["metrics"]
    totals = metrics["request_totals"]
    if not totals["successful"]:
        reason = benchmark["requests"]["errored"][0]["info"]["error"] if totals["errored"] else ""
        raise UserError(f"Every request to {endpoint.root} failed: {quote(reason)}. Check its log.")

    def latency(name: str) -> dict[str, float]:
        stats = metrics[name]["successful"]
        tails = {level: stats["percentiles"][level] for level in ("p95", "p99")}
        return {"mean": stats["mean"], "median": stats["median"], **tails}

    failed = totals["errored"] + totals["incomplete"]
    return {
        # Not its count of successes: it can shut down before it has recorded the last one.
        "prompts": request_count - failed,
        "failed_requests": failed,
        "tokens_per_second": metrics["output_tokens_per_second"]["successful"]["mean"],
        "time_to_first_token_ms": latency("time_to_first_token_ms"),
        "inter_token_latency_ms": latency("inter_token_latency_ms"),
    }
