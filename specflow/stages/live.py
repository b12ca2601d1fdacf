"""Measures a vLLM server that is already running. `evaluate` becomes this with `eval.url`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.base.settings import parse
from specflow.chat.messages import Chat, Message
from specflow.chat.row_warnings import RowWarning, warning_metrics
from specflow.data.screening import check_first_rows
from specflow.engines.endpoint import Endpoint, RequestRefused, ServerSettings
from specflow.engines.vllm.versions import V1_RUNNER_REMOVED, release_of
from specflow.evaluation.config import Evaluation
from specflow.evaluation.counters import read_counters
from specflow.evaluation.guidellm import run_load
from specflow.evaluation.prompts import DEFAULT_NEW_TOKENS
from specflow.evaluation.selection import select_requests
from specflow.flow.stage import Context, Metrics, Stage
from specflow.grammars.source import check_grammar, read_grammar, structured_outputs


class EvaluateServer(Stage):
    """GuideLLM sends the prompts and times them, and the server's counters give the acceptance."""

    eval: Evaluation
    seed: int
    run_id: str  # a server can change at any time, so no result of it is ever taken as cached

    def _endpoint(self) -> Endpoint:
        return Endpoint(
            parse(ServerSettings, {"url": self.eval.url, "model": self.eval.model}, "eval: ")
        )

    def check(self, store: Path) -> None:
        if not find_spec("guidellm"):
            raise UserError("eval.url needs GuideLLM. Install specflow's 'guidellm' extra.")
        if self.eval.draft_sample_method:
            raise UserError(
                "A running server drafts as its --speculative-config says. Remove "
                "eval.draft_sample_method."
            )
        check_first_rows(self.eval.sources(), "eval.prompts")
        check_grammar(self.eval.grammar, "eval.grammar")
        endpoint = self._endpoint()
        endpoint.model("eval.model", retries=0)
        read_counters(endpoint)

    def _request(self, chat: Chat, default_grammar: str | None, seed: int) -> dict[str, Any]:
        """Build the body of a chat completion.

        It names no penalty, so that the server's own applies, as it does to its other clients.
        """
        settings = self.eval
        request: dict[str, Any] = {
            "messages": chat.messages,
            "temperature": settings.temperature,
            "top_k": settings.top_k or -1,
            "top_p": settings.top_p,
        }
        if settings.temperature:
            request["seed"] = seed
        if chat.tools:
            request["tools"] = chat.tools
        if grammar := chat.grammar or default_grammar:
            request["structured_outputs"] = structured_outputs(grammar)
        return request

    def _chats(self, context: Context) -> tuple[list[Chat], int]:
        """Return the usable rows, and how many others were skipped."""
        chats: list[Chat] = []
        skipped = 0
        for row in self.eval.rows(context, self.seed):
            if isinstance(row, Chat):
                chats.append(row)
            else:
                skipped += 1
            if len(chats) == self.eval.max_prompts:
                break
        return chats, skipped

    def run(self, context: Context) -> Metrics:
        settings, endpoint = self.eval, self._endpoint()
        model = endpoint.model("eval.model", retries=0)
        limit = settings.max_new_tokens or DEFAULT_NEW_TOKENS
        grammar = read_grammar(settings.grammar, "eval.grammar")

        def answer(chat: Chat) -> Message:
            body = self._request(chat, grammar, self.seed) | {"model": model, "max_tokens": limit}
            body |= {"temperature": 0} | ({"tool_choice": "none"} if chat.tools else {})
            message = endpoint.ask("chat/completions", body, retries=0)["choices"][0]["message"]
            return {"role": "assistant", "content": message["content"] or ""}

        chats, skipped = self._chats(context)
        selection = select_requests(
            chats, settings.turns, settings.max_prompts, lambda batch: list(map(answer, batch))
        )
        requests = [
            self._request(chat, grammar, self.seed + index)
            for index, chat in enumerate(selection.requests)
        ]
        with_media = sum(chat.had_media for chat in chats)
        _warm_up(endpoint, model, requests)
        context.note(f"GuideLLM is sending {len(requests)} prompts to {endpoint.root}.")
        before = read_counters(endpoint)
        load = run_load(endpoint, model, requests, settings.concurrency, limit, context.folder)
        counted = read_counters(endpoint).since(before).with_draftless_steps()
        version = endpoint.version()

        notices = warning_metrics({RowWarning.IMAGES: with_media})
        warnings = notices.pop("warnings") + selection.warnings()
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
        if settings.temperature > 0 and has_v1_runner:
            warnings.append(
                "If this server runs on a CPU, it garbles sampled replies when it speculates. "
                "vLLM 0.34 and later do not."
            )
        constrained = sum("structured_outputs" in request for request in requests)

        steps = max(counted.steps, 1)
        return {
            "engine": "vllm",
            "engine_version": version,
            "url": endpoint.root,
            "constrained_prompts": constrained,
            "skipped_prompts": skipped + len(selection.skipped),
            "ignored_turns": selection.ignored_turns,
            **notices,
            "max_new_tokens": limit,
            "num_draft_tokens": len(counted.by_position),
            "temperature": settings.temperature,
            "concurrency": settings.concurrency,
            "acceptance_length": counted.acceptance_length,
            "acceptance_by_position": [count / steps for count in counted.by_position],
            **load,
            "acceptance_interval": None,  # the counters do not tell one prompt from another
            # A running server cannot be asked to leave its draft out.
            **dict.fromkeys(["baseline_tokens_per_second", "speedup", "identical_outputs"]),
            "warnings": warnings,
        }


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
