"""Put a server under load with GuideLLM, and read its latencies."""

import json
import sys
from pathlib import Path
from typing import Any

from specflow.base.errors import StageCrash, UserError
from specflow.base.files import read_json, write_json, write_jsonl
from specflow.base.hardware import cores
from specflow.base.processes import spawn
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
    """Send each request once. A request is fields of the body of /chat/completions."""
    from specflow.base.http import bypasses_proxy

    prompts, scenario, report = (
        folder / n for n in ("prompts.jsonl", "load.json", "guidellm.json")
    )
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
    # Each worker takes seconds to start, and a core that the server may need.
    env = {"GUIDELLM__MAX_WORKER_PROCESSES": str(min(max(cores() // 4, 1), 10))}
    if key := endpoint.key():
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
    (benchmark,) = read_json(report)["benchmarks"]
    metrics = benchmark["metrics"]
    totals = metrics["request_totals"]
    if not totals["successful"]:
        reason = benchmark["requests"]["errored"][0]["info"]["error"] if totals["errored"] else ""
        raise UserError(f"Every request to {endpoint.root} failed: {reason:.300}. Check its log.")

    def spread(name: str) -> dict[str, float]:
        own = metrics[name]["successful"]
        tails = {level: own["percentiles"][level] for level in ("p95", "p99")}
        return {"mean": own["mean"], "median": own["median"], **tails}

    failed = totals["errored"] + totals["incomplete"]
    return {
        # Not its count of successes: it can shut down before it has recorded the last one.
        "prompts": len(requests) - failed,
        "failed_requests": failed,
        "tokens_per_second": metrics["output_tokens_per_second"]["successful"]["mean"],
        "time_to_first_token_ms": spread("time_to_first_token_ms"),
        "inter_token_latency_ms": spread("inter_token_latency_ms"),
    }
