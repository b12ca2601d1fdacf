"""Probes a llama-server program, starts it, and asks it for completions.

The server reports no acceptance for each step. So replies are streamed, and the steps are worked
out from the running totals in the events.
"""

import json
import logging
import re
import secrets
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import httpx

from specflow.base.caches import cached_for_run
from specflow.base.decode_requests import Images, Reply, Request
from specflow.base.errors import UserError, first_line
from specflow.base.processes import LOOPBACK, free_port
from specflow.engines.endpoint import NO_LIMITS
from specflow.engines.engine import EngineLoad, Session
from specflow.engines.process import EngineProcess, run_engine, tied_to_parent
from specflow.grammars.source import is_schema

SAMPLERS = ["top_k", "temperature", "top_p"]  # without llama.cpp's penalties and min-p
UNSEEN = -1  # a token that ended inside a character: the server streams no event for it
_LISTED_TOKENS = 1000  # whose log-probabilities `next_logits` asks for


def _output(server: str, *arguments: str) -> str:
    try:
        process = subprocess.run(
            [server, *arguments], capture_output=True, stdin=subprocess.DEVNULL, timeout=120
        )
    except (OSError, subprocess.SubprocessError) as error:
        raise UserError(f"engine.server: {server} does not run: {first_line(error)}") from None
    return (process.stdout + process.stderr).decode(errors="replace")


@cached_for_run
def version(server: str) -> str:
    output = _output(server, "--version")
    match = re.search(r"^version: (.+)", output, re.MULTILINE)
    if not match:
        raise UserError(f"engine.server: {server} is not a working llama-server: {output[-200:]}")
    return match.group(1).strip()


@cached_for_run
def has_architecture(server: str, architecture: str) -> bool:
    """Whether this build implements a kind of draft, such as "eagle3".

    Some take its option but have only a stub. Those do not know the architecture, which shows when
    they are given an empty model of it.
    """
    from gguf import GGUFWriter

    logging.getLogger("gguf").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        file = f"{folder}/probe.gguf"
        writer = GGUFWriter(file, architecture)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        output = _output(server, "--model", file, "--host", LOOPBACK, "--port", str(free_port()))
    return "unknown model architecture" not in output


@contextmanager
def start_server(
    program: str, arguments: list[str], load: EngineLoad, has_draft: bool, timeout: float
) -> Iterator["LlamaServer"]:
    """Run llama-server on a free port until the block ends."""
    context_size = (load.max_length + 256) * load.concurrency  # the slots share it out
    port = free_port()
    key = secrets.token_hex(16)  # so that other users of this machine stay out
    # The user's `engine.args` override what comes before them, and so cannot change the address.
    command = [program, "--parallel", str(load.concurrency), "--ctx-size", str(context_size)]
    command += ["--cache-ram", "0", *arguments, "--host", LOOPBACK, "--port", str(port)]
    name, url = f"llama.cpp {version(program)}", f"http://{LOOPBACK}:{port}"
    headers, direct = {"Authorization": f"Bearer {key}"}, httpx.HTTPTransport(limits=NO_LIMITS)
    with (
        run_engine(name, tied_to_parent(command), {"LLAMA_API_KEY": key}, timeout) as engine,
        httpx.Client(base_url=url, headers=headers, timeout=timeout, transport=direct) as client,
    ):
        server = LlamaServer(engine, client, load.concurrency, has_draft)
        engine.wait_for(server.is_ready)
        yield server


@dataclass
class LlamaServer(Session):
    """A running llama-server."""

    engine: EngineProcess
    client: httpx.Client
    concurrency: int
    has_draft: bool

    def is_ready(self) -> bool:
        time.sleep(0.1)
        with suppress(httpx.HTTPError):
            return self.client.get("/health", timeout=5).is_success
        return False

    def _ask(self, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Post a completion request, and yield its answer, or each event of a streamed one."""
        try:
            with self.client.stream("POST", "/completion", json=body) as response:
                for line in _lines(response):
                    if "{" in line:  # a stream puts "data: " before it
                        event = json.loads(line[line.index("{") :])
                        if "error" in event:
                            raise self.engine.failure(f"failed: {event['error']!s:.300}")
                        yield event
                        if event["stop"]:
                            return
        except httpx.TimeoutException:
            raise self.engine.hung() from None
        except (httpx.HTTPError, ValueError):
            pass
        raise self.engine.ended()

    def _stream_reply(self, request: Request) -> Reply:
        tokens: list[int] = []
        accepted: list[int] = []
        for event in self._ask(_body(request) | {"stream": True, "timings_per_token": True}):
            total, new_tokens = event["tokens_predicted"], event["tokens"]
            tokens += [UNSEEN] * (total - len(tokens) - len(new_tokens)) + new_tokens
            if self.has_draft:
                _add_steps(accepted, total, event["timings"].get("draft_n_accepted", 0))
        return Reply(_until_stop(tokens, request), accepted)

    def generate(
        self,
        requests: Sequence[Request],
        on_reply: Callable[[], None] = lambda: None,
        concurrency: int | None = None,
    ) -> list[Reply]:
        pool = ThreadPoolExecutor(concurrency or self.concurrency)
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

    def next_logits(
        self, tokens: list[int], candidates: list[int], images: Images = ()
    ) -> dict[int, float]:
        """The server lists only the likeliest tokens, so any other gets the lowest of those."""
        (answer,) = self._ask(_body(Request(tokens, 1)) | {"n_probs": _LISTED_TOKENS})
        choices = answer.get("completion_probabilities")
        if not choices:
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
