"""Have an OpenAI-compatible server write the replies.

Prompts go to /completions as token ids, so the server answers exactly the prompts that training
sees, whatever its own chat template is.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import cached_property
from typing import Any

from specflow.base.decode_requests import Reply, Request
from specflow.base.errors import UserError
from specflow.chat.sampling import NO_PENALTIES
from specflow.chat.template import ChatTemplate
from specflow.engines.endpoint import Endpoint, RequestRefused, ServerSettings
from specflow.grammars.source import structured_outputs
from specflow.grammars.state import Grammars
from specflow.target.config import Target

# A refused row is skipped. Past both of these limits, the server's settings are to blame and not
# the rows, so the run stops.
_MAX_REFUSALS = 5
_MAX_REFUSED_SHARE = 0.2


class ServerWriter:
    """A `ReplyWriter` that sends its requests, several at a time, to `generate.server.url`."""

    def __init__(self, server: ServerSettings, target: Target) -> None:
        self.server = server
        self.target = target
        self._endpoint = Endpoint(server)
        self.url = self._endpoint.url
        self._grammars = Grammars(target)
        self._vocab_size = target.shape().vocab_size

    def model(self, retries: int) -> str:
        """Ask the server for the name that it serves the target under. Fails if it is down."""
        return self._endpoint.model("generate.server.model", retries, self.target.path)

    @cached_property
    def _model(self) -> str:
        return self.model(self.server.retries)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.target)

    def write(self, requests: Sequence[Request], on_reply: Callable[[], None]) -> list[Reply]:
        bodies = [_request_body(request) | {"model": self._model} for request in requests]
        self._endpoint.given_up.clear()
        pool = ThreadPoolExecutor(self.server.concurrency)
        try:
            futures = [pool.submit(self._complete, body) for body in bodies]
            for future in as_completed(futures):
                future.result()  # raises as soon as any request fails
                on_reply()
        finally:
            self._endpoint.given_up.set()  # so that requests in flight are not retried
            pool.shutdown(wait=False, cancel_futures=True)
        answers = [future.result() for future in futures]
        refusals = [answer for answer in answers if isinstance(answer, RequestRefused)]
        if len(refusals) > max(_MAX_REFUSALS, _MAX_REFUSED_SHARE * len(answers)):
            raise UserError(
                f"{self.url} refused {len(refusals)} of {len(answers)} requests "
                f"({refusals[0].reason}). Mend that in the server or the data, and run the same "
                "command again: finished work is kept."
            )
        return [
            self._reply(request, answer) for request, answer in zip(requests, answers, strict=True)
        ]

    def _complete(self, body: dict[str, Any]) -> Any:
        """Return the server's answer, or a `RequestRefused` if it refuses just this row."""
        try:
            return self._endpoint.ask("completions", body, self.server.retries)
        except RequestRefused as refusal:
            # A server that refuses a minimal request too would refuse every row, so that raises.
            minimal = body | {"prompt": body["prompt"][:1], "max_tokens": 1}
            minimal.pop("structured_outputs", None)
            self._endpoint.ask("completions", minimal, self.server.retries)
            return refusal

    def _reply(self, request: Request, answer: Any) -> Reply:
        """Turn the server's answer into a reply, and check that the target could have given it."""
        if isinstance(answer, RequestRefused):
            return Reply([], refusal=f"the server refused it ({answer.reason})")
        try:
            tokens = self._tokens(answer["choices"][0], request.stop_ids)
            in_vocabulary = 0 <= min(tokens) <= max(tokens) < self._vocab_size
        except (KeyError, IndexError, TypeError, ValueError, AttributeError):
            raise UserError(f"{self.url} answered with no completion: {answer!s:.200}") from None
        if not in_vocabulary:
            raise UserError(f"{self.url} returns tokens that {self.target.path} lacks. Serve that.")
        tokens = tokens[: request.max_new_tokens]
        if request.grammar:
            text_tokens = [token for token in tokens if token not in request.stop_ids]
            if self._grammars.start(request.grammar).accepts([], text_tokens) < len(text_tokens):
                raise UserError(
                    f"{self.url} answered outside the grammar. Use a vLLM server with "
                    "--structured-outputs-config.backend=guidance, or leave generate.server.url "
                    "unset."
                )
        return Reply(tokens)

    def _tokens(self, choice: dict[str, Any], stop_ids: list[int]) -> list[int]:
        """Return a completion's token ids. Only vLLM sends them; other servers' text is encoded."""
        if choice.get("token_ids") is not None:
            return choice["token_ids"]
        tokens = self._template.encode(choice["text"])
        has_stopped = choice["finish_reason"] == "stop" or not tokens
        ends_with_stop = bool(tokens) and tokens[-1] in stop_ids
        if has_stopped and not ends_with_stop:
            named = choice.get("stop_reason") or choice.get("matched_stop")  # vLLM's, SGLang's
            tokens.append(named if named in stop_ids else self._template.stop_token(tokens))
        return tokens


def _request_body(request: Request) -> dict[str, Any]:
    body: dict[str, Any] = {
        "prompt": request.prompt,
        "max_tokens": request.max_new_tokens,
        "temperature": request.temperature,
        # vLLM's extensions. Naming them also overrides the defaults in the model's own files.
        "return_token_ids": True,
        "skip_special_tokens": False,
        "stop_token_ids": request.stop_ids,
        **NO_PENALTIES,
    }
    if request.grammar:
        body["structured_outputs"] = structured_outputs(request.grammar)
    if request.temperature:
        body |= {"top_p": request.top_p, "top_k": request.top_k or -1, "seed": request.seed}
    return body
