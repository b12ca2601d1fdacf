"""Sees each request's tokens and acceptance as vLLM serves it, and changes nothing that it sends.

Token ids never reach HTTP unless a client asks for them, so the tap wraps the engine's `generate`.
A middleware hands it the body of a chat request, through a context variable.
"""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from specflow.base.intervals import Counts
from specflow.engines.vllm.plugin_client import TOKEN_HEADER

_TOKEN_HEADER = TOKEN_HEADER.lower().encode()


@dataclass
class _HttpRequest:
    is_own: bool  # specflow's, such as a probe, which is no part of the traffic
    chat_body: list[bytes] = field(default_factory=list)  # in pieces; empty for other routes


@dataclass(frozen=True)
class Served:
    """A request whose reply has ended. Of several replies, this has the first."""

    started: float  # as `time.time` counts
    load: int  # the requests that this API server had at that moment, with this one
    chat_body: list[bytes]
    sampling: Any  # vLLM's `SamplingParams`, after the server's defaults
    prompt: list[int]
    reply: list[int]
    counts: Counts


_HTTP_REQUEST: ContextVar[_HttpRequest | None] = ContextVar("http_request", default=None)


class Middleware:
    """An ASGI middleware that keeps the body of a chat request as it passes."""

    def __init__(self, app: Any, keeps_bodies: bool) -> None:
        self.app, self.keeps_bodies = app, keeps_bodies

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        request = _HttpRequest(any(name == _TOKEN_HEADER for name, _ in scope.get("headers", [])))

        async def receive_and_keep() -> Any:
            message = await receive()
            request.chat_body.append(message.get("body", b""))
            return message

        is_kept = self.keeps_bodies and scope.get("path", "").endswith("/v1/chat/completions")
        before = _HTTP_REQUEST.set(request)
        try:
            await self.app(scope, receive_and_keep if is_kept else receive, send)
        finally:
            _HTTP_REQUEST.reset(before)


class Tap:
    """Calls `on_served` for each request that the engine finishes. That must not wait or raise."""

    def __init__(
        self, engine: Any, on_served: Callable[[Served], None], hides_counts: bool
    ) -> None:
        """`hides_counts` keeps from clients the acceptance that only the plug-in asked vLLM for."""
        self._on_served, self._hides_counts = on_served, hides_counts
        self._load = 0
        self._generate, engine.generate = engine.generate, self.generate

    def generate(self, prompt: Any, sampling_params: Any, *more: Any, **options: Any) -> Any:
        outputs = self._generate(prompt, sampling_params, *more, **options)
        return self._passing(outputs, sampling_params, _HTTP_REQUEST.get())

    async def _passing(
        self, outputs: Any, sampling: Any, request: _HttpRequest | None
    ) -> AsyncIterator[Any]:
        self._load += 1
        started, load = time.time(), self._load
        prompt: list[int] = []
        reply: list[int] = []
        is_streamed = sampling.output_kind.name == "DELTA"
        try:
            async with aclosing(outputs):  # so that a hang-up still aborts the request
                async for output in outputs:
                    prompt = prompt or getattr(output, "prompt_token_ids", None) or []
                    for choice in getattr(output, "outputs", []):
                        metrics = choice.spec_decode_metrics
                        if self._hides_counts:
                            choice.spec_decode_metrics = None
                        if choice.index:
                            continue
                        if not is_streamed:
                            reply.clear()
                        reply += choice.token_ids
                        has_ended = choice.finish_reason in ("stop", "length")
                        if has_ended and request and not request.is_own:
                            counts = _counts(metrics.histogram if metrics else [])
                            body = request.chat_body
                            served = Served(started, load, body, sampling, prompt, reply, counts)
                            self._on_served(served)
                    yield output
        finally:
            self._load -= 1


def _counts(histogram: list[int]) -> Counts:
    """`histogram[2]` is the number of steps that accepted 2 draft tokens."""
    return Counts(sum(tokens * steps for tokens, steps in enumerate(histogram)), sum(histogram))
