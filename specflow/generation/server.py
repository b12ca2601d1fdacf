"""Replies from an OpenAI-compatible server.

It is sent tokens, through /completions, so the replies follow the prompts that training sees.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import cached_property
from typing import Any

from specflow.base.errors import UserError
from specflow.base.requests import Reply, Request
from specflow.data.template import ChatTemplate
from specflow.engines.endpoint import Endpoint, RequestRefused, ServerSettings
from specflow.grammars.source import is_schema
from specflow.grammars.state import Grammars
from specflow.target.config import Target

# Refusals past both of these are the fault of the server's settings, and not of their rows.
_FEW_REFUSALS, _MAX_REFUSED_SHARE = 5, 0.2


class ServerWriter:
    def __init__(self, server: ServerSettings, target: Target) -> None:
        self.server, self.target, self._endpoint = server, target, Endpoint(server)
        self.url, self._grammars = self._endpoint.url, Grammars(target)

    def model(self, retries: int) -> str:
        return self._endpoint.model("generate.server.model", retries, self.target.path)

    @cached_property
    def _model(self) -> str:
        return self.model(self.server.retries)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.target)

    def write(self, requests: Sequence[Request], on_reply: Callable[[], None]) -> list[Reply]:
        bodies = [_body(request) | {"model": self._model} for request in requests]
        self._endpoint.given_up.clear()
        pool = ThreadPoolExecutor(self.server.concurrency)
        try:
            futures = [pool.submit(self._complete, body) for body in bodies]
            for future in as_completed(futures):
                future.result()
                on_reply()
        finally:
            self._endpoint.given_up.set()
            pool.shutdown(wait=False, cancel_futures=True)
        answers = [future.result() for future in futures]
        refusals = [answer for answer in answers if isinstance(answer, RequestRefused)]
        if len(refusals) > max(_FEW_REFUSALS, _MAX_REFUSED_SHARE * len(answers)):
            raise UserError(
                f"{self.url} refused {len(refusals)} of {len(answers)} requests "
                f"({refusals[0].reason}). Mend that in the server or the data, and run the same "
                "command again: finished work is kept."
            )
        return [self._reply(*pair) for pair in zip(requests, answers, strict=True)]

    def _complete(self, body: dict[str, Any]) -> Any:
        """The server's answer, or its refusal of this row."""
        try:
            return self._endpoint.ask("completions", body, self.server.retries)
        except RequestRefused as refusal:
            # If it refuses the least that a row could ask too, it would refuse every row.
            least = body | {"prompt": body["prompt"][:1], "max_tokens": 1}
            least.pop("structured_outputs", None)
            self._endpoint.ask("completions", least, self.server.retries)
            return refusal

    def _reply(self, request: Request, answer: Any) -> Reply:
        if isinstance(answer, RequestRefused):
            return Reply([], refusal=answer.reason)
        try:
            choice = answer["choices"][0]
            tokens = choice.get("token_ids")
            if tokens is None:  # only vLLM returns them
                tokens = self._template.encode(choice["text"])
                stopped = choice["finish_reason"] == "stop" or not tokens
                if stopped and not set(tokens[-1:]) & set(request.stop_ids):
                    tokens.append(self._template.tokenizer.eos_token_id)
            known = 0 <= min(tokens) <= max(tokens) < self._vocab_size
        except (KeyError, IndexError, TypeError, ValueError, AttributeError):
            raise UserError(f"{self.url} answered with no completion: {answer!s:.200}") from None
        if not known:
            raise UserError(f"{self.url} returns tokens that {self.target.path} lacks. Serve that.")
        tokens = tokens[: request.max_new_tokens]
        words = [token for token in tokens if token not in request.stop_ids]
        if request.grammar and self._grammars.start(request.grammar).accepts([], words) < len(
            words
        ):
            raise UserError(
                f"{self.url} answered outside the grammar. Use a vLLM server with "
                "--structured-outputs-config.backend=guidance, or leave generate.server.url unset."
            )
        return Reply(tokens)

    @cached_property
    def _vocab_size(self) -> int:
        return self.target.shape().vocab_size


def _body(request: Request) -> dict[str, Any]:
    body: dict[str, Any] = {
        "prompt": request.prompt,
        "max_tokens": request.max_new_tokens,
        "temperature": request.temperature,
        # vLLM's extensions, which also keep its defaults from the model's own files out.
        "return_token_ids": True,
        "skip_special_tokens": False,
        "stop_token_ids": request.stop_ids,
        "repetition_penalty": 1.0,
    }
    if grammar := request.grammar:
        body["structured_outputs"] = {"json" if is_schema(grammar) else "grammar": grammar}
    sampling = {"top_p": request.top_p, "top_k": request.top_k or -1, "seed": request.seed}
    return body | sampling if request.temperature else body
