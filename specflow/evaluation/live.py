"""Measures a vLLM server that is already running.

GuideLLM sends the prompts and times them, and the server's counters give the acceptance.
"""

import json
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from specflow.base.errors import StageCrash, UserError
from specflow.base.files import read_json, write_json, write_jsonl
from specflow.base.hardware import cores
from specflow.base.processes import spawn
from specflow.base.quotes import quote
from specflow.base.settings import parse
from specflow.chat.messages import Chat, Message, openai_messages
from specflow.chat.sampling import other_parameters
from specflow.engines.endpoint import Endpoint, RequestRefused, ServerSettings, bypasses_proxy
from specflow.engines.process import WORKERS
from specflow.engines.vllm.versions import V1_RUNNER_REMOVED, release_of
from specflow.evaluation.config import Evaluation
from specflow.evaluation.counters import read_counters
from specflow.evaluation.prompts import DEFAULT_NEW_TOKENS, select_requests
from specflow.evaluation.results import EvaluateResult, temperature_metrics
from specflow.flow.stage import Context
from specflow.grammars.source import read_grammar, structured_outputs


def _endpoint(settings: Evaluation) -> Endpoint:
    return Endpoint(parse(ServerSettings, {"url": settings.url, "model": settings.model}, "eval: "))


def check_server(settings: Evaluation) -> None:
    if not find_spec("guidellm"):
        raise UserError("eval.url needs GuideLLM. Install specflow's 'guidellm' extra.")
    if settings.draft_sample_method:
        raise UserError(
            "A running server drafts as its --speculative-config says. Remove "
            "eval.draft_sample_method."
        )
    settings.check()
    endpoint = _endpoint(settings)
    endpoint.model("eval.model", retries=0)
    read_counters(endpoint)


def _request(
    settings: Evaluation, chat: Chat, default_grammar: str | None, seed: int
) -> dict[str, Any]:
    """Build the body of a chat completion.

    It names only the row's own penalties and template options. For the others, the server's
    defaults apply, as they do to its other clients.
    """
    sampling = settings.sampling(chat)
    request: dict[str, Any] = {
        "messages": openai_messages(chat.messages),
        "temperature": sampling.temperature,
        "top_k": sampling.top_k or -1,
        "top_p": sampling.top_p,
    }
    if sampling.temperature:
        request["seed"] = seed
    if settings.temperature is None:
        request |= other_parameters(chat)
    if chat.template_options:
        request["chat_template_kwargs"] = chat.template_options
    if chat.tools:
        request["tools"] = chat.tools
    if grammar := chat.grammar or default_grammar:
        request["structured_outputs"] = structured_outputs(grammar)
    return request


def evaluate_server(
    settings: Evaluation, forced_options: dict[str, Any], context: Context, seed: int
) -> EvaluateResult:
    """Measure the server. `forced_options` are template options that replace the rows' own."""
    endpoint = _endpoint(settings)
    model = endpoint.model("eval.model", retries=0)
    limit = settings.max_new_tokens or DEFAULT_NEW_TOKENS
    grammar = read_grammar(settings.grammar, "eval.grammar")

    def answer(chat: Chat) -> Message:
        body = _request(settings, chat, grammar, seed) | {"model": model, "max_tokens": limit}
        body |= {"temperature": 0} | ({"tool_choice": "none"} if chat.tools else {})
        message = endpoint.ask("chat/completions", body, retries=0)["choices"][0]["message"]
        return {"role": "assistant", "content": message["content"] or ""}

    request_filter = settings.request_filter()
    chats: list[Chat] = []
    skipped = 0
    for row in settings.rows(context, seed, request_filter):
        if not isinstance(row, Chat):
            skipped += 1
            continue
        own = row.template_options
        row.template_options = {name: forced_options.get(name, own[name]) for name in own}
        chats.append(row)
        if len(chats) == settings.max_prompts:
            break
    if request_filter.left_out:
        context.note(request_filter.note())
    selection = select_requests(
        chats, settings.turns, settings.max_prompts, lambda batch: list(map(answer, batch))
    )
    requests = [
        _request(settings, chat, grammar, seed + index)
        for index, chat in enumerate(selection.requests)
    ]
    _warm_up(endpoint, model, requests)
    context.note(f"GuideLLM is sending {len(requests)} prompts to {endpoint.root}.")
    before = read_counters(endpoint)
    load = _run_load(endpoint, model, requests, settings.concurrency, limit, context.folder)
    counted = read_counters(endpoint).since(before).with_draftless_steps()
    version = endpoint.version()

    warnings = selection.warnings()
    if counted.requests > load["prompts"] + load["failed_requests"]:
        warnings.append(
            f"The server finished {counted.requests:.0f} requests, and {load['prompts']} were "
            "ours. Its acceptance figures include the other traffic."
        )
    if load["failed_requests"]:
        warnings.append(f"{load['failed_requests']} requests failed; see guidellm.json.")
    if not counted.accepted:
        warnings.append(f"vllm {version} accepted no draft token at all.")
    has_v1_runner = release_of(version) < V1_RUNNER_REMOVED
    temperatures = [request["temperature"] for request in requests]
    if any(temperatures) and has_v1_runner:
        warnings.append(
            "If this server runs on a CPU, it garbles sampled replies when it speculates. "
            "vLLM 0.34 and later do not."
        )
    return EvaluateResult(
        engine="vllm",
        engine_version=version,
        url=endpoint.root,
        constrained_prompts=sum("structured_outputs" in request for request in requests),
        skipped_prompts=skipped,
        ignored_turns=selection.ignored_turns,
        max_new_tokens=limit,
        num_draft_tokens=len(counted.by_position),
        **temperature_metrics(temperatures),
        concurrency=settings.concurrency,
        acceptance_length=counted.acceptance_length,
        acceptance_by_position=[count / max(counted.steps, 1) for count in counted.by_position],
        acceptance_interval=None,  # the counters do not tell one prompt from another
        baseline_tokens_per_second=None,  # a running server cannot be asked to leave its draft out
        speedup=None,
        **load,
        warnings=warnings,
        other=dict(request_filter.left_out),
    )


def _warm_up(endpoint: Endpoint, model: str, requests: list[dict[str, Any]]) -> None:
    """Send one short request. If the server refuses its tools, amend the requests in place."""

    def send(request: dict[str, Any]) -> None:
        endpoint.ask("chat/completions", request | {"model": model, "max_tokens": 4}, retries=0)

    with_tools = [request for request in requests if "tools" in request]
    try:
        send((with_tools or requests)[0])
    except RequestRefused:
        # Without a tool parser, vLLM takes only this choice. The tools are still in the prompt.
        for request in with_tools:
            request["tool_choice"] = "none"
        send((with_tools or requests)[0])


def _run_load(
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
    return _read_report(report, endpoint, len(requests))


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
