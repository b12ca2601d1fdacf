"""Starts llama-server, and asks it for completions.

The server reports no acceptance for each step. So replies are streamed, and the steps are worked
out from the running totals in the events.
"""

import json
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
from specflow.engines.llamacpp import SAMPLERS
from specflow.engines.llamacpp.build import local_address
from specflow.engines.process import EngineProcess, run_engine, tied_to_parent
from specflow.grammars.source import is_schema

UNSEEN = -1  # a token that ended inside a character: the server streams no event for it
_LISTED_TOKENS = 1000  # whose log-probabilities `next_logits` asks for


@contextmanager
def start_server(
    name: str, command: list[str], load: EngineLoad, has_draft: bool, timeout: float
) -> Iterator["LlamaServer"]:
    """Run `command`, which is the program and its model arguments, until the context ends."""
    program, *model_arguments = command
    context_size = (load.max_length + 256) * load.concurrency  # the slots share it out
    # These come first, so that the user's `engine.args` override them.
    defaults = ["--parallel", str(load.concurrency), "--ctx-size", str(context_size)]
    defaults += ["--cache-ram", "0"]
    address = local_address()
    key = secrets.token_hex(16)  # so that other users of this machine stay out
    full_command = tied_to_parent([program, *defaults, *model_arguments, *address])
    with (
        run_engine(name, full_command, {"LLAMA_API_KEY": key}, timeout) as engine,
        open_client(f"http://127.0.0.1:{address[-1]}", key, timeout) as client,
    ):
        server = LlamaServer(engine, client, load.concurrency, has_draft)
        engine.wait_for(server.is_ready)
        yield server


class LlamaServer(Session):
    """A running llama-server."""

    def __init__(
        self, engine: EngineProcess, client: httpx.Client, concurrency: int, has_draft: bool
    ) -> None:
        self._engine, self._client = engine, client
        self._concurrency, self._has_draft = concurrency, has_draft

    def is_ready(self) -> bool:
        time.sleep(0.1)
        with suppress(httpx.HTTPError):
            return self._client.get("/health", timeout=5).is_success
        return False

    def _ask(self, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Post a completion request, and yield its answer, or each event of a streamed one."""
        try:
            with self._client.stream("POST", "/completion", json=body) as response:
                for line in _lines(response):
                    if (start := line.find("{")) >= 0:  # a stream puts "data: " before it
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

    def _stream_reply(self, request: Request) -> Reply:
        tokens: list[int] = []
        accepted: list[int] = []
        for event in self._ask(_body(request) | {"stream": True, "timings_per_token": True}):
            total, new_tokens = event["tokens_predicted"], event["tokens"]
            tokens += [UNSEEN] * (total - len(tokens) - len(new_tokens)) + new_tokens
            if self._has_draft:
                _add_steps(accepted, total, event["timings"].get("draft_n_accepted", 0))
        return Reply(_until_stop(tokens, request), accepted)

    def generate(
        self,
        requests: Sequence[Request],
        on_reply: Callable[[], None] = lambda: None,
        concurrency: int | None = None,
    ) -> list[Reply]:
        pool = ThreadPoolExecutor(concurrency or self._concurrency)
        try:
            futures = [pool.submit(self._stream_reply, request) for request in requests]
            for future in as_completed(futures):
                future.result()
                on_reply()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return [future.result() for future in futures]

    def complete_replies(self, requests: Sequence[Request], replies: list[Reply]) -> list[Reply]:
        """Fill in `UNSEEN` tokens by asking again without streaming, which gives every token."""
        for request, reply in zip(requests, replies, strict=True):
            if UNSEEN in reply.tokens:
                (answer,) = self._ask(_body(request))
                reply.tokens = _until_stop(answer["tokens"], request)
        return replies

    def next_logits(self, tokens: list[int], candidates: list[int]) -> dict[int, float]:
        """The server lists only the likeliest tokens, so any other gets the lowest of those."""
        (answer,) = self._ask(_body(Request(tokens, 1)) | {"n_probs": _LISTED_TOKENS})
        if not (choices := answer.get("completion_probabilities")):
            return {}  # as for the stream, the token ends inside a character
        listed = {entry["id"]: entry["logprob"] for entry in choices[0]["top_logprobs"]}
        if candidates and listed.keys().isdisjoint(candidates):
            return {}
        return dict.fromkeys(candidates, min(listed.values())) | listed


def _until_stop(tokens: list[int], request: Request) -> list[int]:
    for position, token in enumerate(tokens):
        if token in request.stop_ids:
            return tokens[: position + 1]
    return tokens


def _lines(response: httpx.Response) -> Iterator[str]:
    """`iter_lines` would also break at Unicode's line separators, which a reply may hold."""
    unfinished = ""
    for text in response.iter_text():
        *lines, unfinished = (unfinished + text).split("\n")
        yield from lines
    yield unfinished


def _add_steps(steps: list[int], total_tokens: int, total_accepted: int) -> None:
    """Extend `steps`, the accepted draft tokens of each step so far, from an event's totals.

    A reply is its first token and, for each step, the accepted tokens and one more. A step's first
    event already counts all that the step accepted. A step without an event counts as 0.
    """
    explained_tokens = 1 + len(steps) + sum(steps)
    if total_tokens > explained_tokens:
        new_steps = max(total_tokens - 1 - total_accepted - len(steps), 1)
        steps += [0] * (new_steps - 1) + [total_accepted - sum(steps)]


def _body(request: Request) -> dict[str, Any]:
    """The request as the JSON that /completion takes."""
    body = {
        "prompt": request.prompt,
        "n_predict": request.max_new_tokens,
        "temperature": request.temperature,
        "top_k": request.top_k if request.temperature else 1,
        "top_p": request.top_p,
        "samplers": SAMPLERS,
        "seed": request.seed,
        "cache_prompt": False,
        "return_tokens": True,
    }
    if request.grammar and is_schema(request.grammar):
        return body | {"json_schema": json.loads(request.grammar)}
    return body | {"grammar": request.grammar} if request.grammar else body
