"""Start llama-server, and ask it for completions."""

import json
import math
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from typing import Any

import httpx

from specflow.base.http import open_client
from specflow.base.requests import Reply, Request
from specflow.engines.engine import EngineLoad, Session
from specflow.engines.llamacpp.build import local_address
from specflow.engines.process import EngineProcess, run_engine, tethered
from specflow.grammars.source import is_schema

UNSEEN = -1  # a token that ended inside a character: the server streams no event for it


@contextmanager
def start_server(
    name: str, command: list[str], load: EngineLoad, drafts: bool, timeout: float
) -> Iterator["LlamaServer"]:
    context = (load.max_length + 256) * load.concurrency
    ours = ["--parallel", str(load.concurrency), "--ctx-size", str(context), "--cache-ram", "0"]
    address, key = local_address(), secrets.token_hex(16)  # other users of this machine stay out
    whole = tethered([command[0], *ours, *command[1:], *address])
    with (
        run_engine(name, whole, {"LLAMA_API_KEY": key}, timeout) as engine,
        open_client(f"http://127.0.0.1:{address[-1]}", key, timeout) as client,
    ):
        server = LlamaServer(engine, client, load.concurrency, drafts)
        engine.wait_for(server.is_ready)
        yield server


class LlamaServer(Session):
    def __init__(
        self, engine: EngineProcess, client: httpx.Client, concurrency: int, drafts: bool
    ) -> None:
        self._engine, self._client = engine, client
        self._concurrency, self._drafts = concurrency, drafts

    def is_ready(self) -> bool:
        time.sleep(0.1)
        with suppress(httpx.HTTPError):
            return self._client.get("/health", timeout=5).is_success
        return False

    def _ask(self, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """The answer, or each event of a streamed one."""
        try:
            with self._client.stream("POST", "/completion", json=body) as response:
                for line in _lines(response):
                    if (start := line.find("{")) >= 0:
                        event = json.loads(line[start:])
                        if "error" in event:
                            raise self._engine.failure(f"failed: {event['error']!s:.300}")
                        yield event
                        if event["stop"]:
                            return
        except httpx.TimeoutException:
            raise self._engine.hung() from None
        except (httpx.HTTPError, ValueError):
            pass
        raise self._engine.ended()

    def _answer(self, request: Request) -> Reply:
        reply = Reply([])
        for event in self._ask(_body(request) | {"stream": True, "timings_per_token": True}):
            count, own = event["tokens_predicted"], event["tokens"]
            reply.tokens += [UNSEEN] * (count - len(reply.tokens) - len(own)) + own
            if self._drafts:
                _add_steps(reply.accepted, count, event["timings"].get("draft_n_accepted", 0))
        stops = [at for at, token in enumerate(reply.tokens) if token in request.stop_ids]
        return Reply(reply.tokens[: stops[0] + 1], reply.accepted) if stops else reply

    def generate(
        self,
        requests: Sequence[Request],
        on_reply: Callable[[], None] = lambda: None,
        concurrency: int | None = None,
    ) -> list[Reply]:
        pool = ThreadPoolExecutor(concurrency or self._concurrency)
        try:
            futures = [pool.submit(self._answer, request) for request in requests]
            for future in as_completed(futures):
                future.result()
                on_reply()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return [future.result() for future in futures]

    def complete_replies(self, requests: Sequence[Request], replies: list[Reply]) -> list[Reply]:
        """Only an answer that is not streamed has every token, and only a stream has the steps."""
        for request, reply in zip(requests, replies, strict=True):
            if UNSEEN in reply.tokens:
                (answer,) = self._ask(_body(request))
                reply.tokens = answer["tokens"][: len(reply.tokens)]
        return replies

    def margin(self, tokens: list[int]) -> float:
        (answer,) = self._ask(_body(Request(tokens, 1)) | {"n_probs": 2})
        if not (choices := answer.get("completion_probabilities")):
            return math.nan  # as for the stream, the token ends inside a character
        first, second = choices[0]["top_logprobs"]
        return float(first["logprob"] - second["logprob"])


def _lines(response: httpx.Response) -> Iterator[str]:
    """`iter_lines` would also break at Unicode's line separators, which a reply may hold."""
    unfinished = ""
    for text in response.iter_text():
        *lines, unfinished = (unfinished + text).split("\n")
        yield from lines
    yield unfinished


def _add_steps(steps: list[int], tokens: int, accepted: int) -> None:
    """From an event's totals, which already count all that its step accepted."""
    if tokens > 1 + len(steps) + sum(steps):
        new = max(tokens - 1 - accepted - len(steps), 1)
        steps += [0] * (new - 1) + [accepted - sum(steps)]


def _body(request: Request) -> dict[str, Any]:
    body = {
        "prompt": request.prompt,
        "n_predict": request.max_new_tokens,
        "temperature": request.temperature,
        "top_k": request.top_k if request.temperature else 1,
        "top_p": request.top_p,
        "samplers": ["top_k", "temperature", "top_p"],
        "seed": request.seed,
        "cache_prompt": False,
        "return_tokens": True,
    }
    if request.grammar and is_schema(request.grammar):
        return body | {"json_schema": json.loads(request.grammar)}
    return body | {"grammar": request.grammar} if request.grammar else body
