"""A client for an OpenAI-compatible server, with retries, and the settings that describe one."""

import json
import os
import threading
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import cached_property
from ipaddress import ip_address
from typing import Any, Self
from urllib.parse import urlsplit

import httpx
import tenacity
from pydantic import Field, PositiveFloat, model_validator

from specflow.base.errors import UserError, first_line
from specflow.base.secrets import redact
from specflow.base.settings import Settings

NO_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=0)
_BAD_REQUEST_STATUSES = {400, 413, 422}
_GET_TIMEOUT_SECONDS = 10
_MAX_ANSWER_BYTES = 64 << 20
_MAX_ERROR_BYTES = 1 << 16
_TRANSIENT_STATUSES = {408, 409, 425, 429, 500, 502, 503, 504, *range(520, 530)}
_MAX_BACKOFF_SECONDS = 30
_MAX_RETRY_AFTER_SECONDS = 600
_jitter = tenacity.wait_random(0, 0.5)
_backoff = tenacity.wait_exponential(multiplier=0.5, max=_MAX_BACKOFF_SECONDS) + _jitter
# What to ask a server, to try it out.
PROBE_PROMPTS = (
    "Explain how a rainbow forms.",
    "Write a Python function that merges two sorted lists.",
    "A train covers 180 km in 2.5 hours. What is its average speed? Show your steps.",
    "Draft a short email that asks a colleague to move a meeting to Thursday.",
    "List five things to check before buying a used bicycle.",
    "What is the difference between a process and a thread?",
    "Tell a short story about a lighthouse keeper.",
    "Summarise the causes of the French Revolution.",
)


class ServerFailed(UserError):
    """A request failed. `reason` is in a few words, and `answer` is whatever the server sent."""

    def __init__(self, message: str, reason: str, status: int | None, answer: str) -> None:
        super().__init__(message)
        self.reason, self.status, self.answer = reason, status, answer


class RequestRefused(ServerFailed):
    """The server works, but rejects this one request."""


class ServerSettings(Settings):
    """Where a running server is, and how to talk to it."""

    url: str | None = None
    model: str | None = None  # null: the only one that it serves
    api_key_env: str = "SPECFLOW_API_KEY"  # the key itself stays out of saved configs
    concurrency: int = Field(default=32, ge=1, le=4096)
    retries: int = Field(default=6, ge=0, le=100)
    timeout: PositiveFloat = 600.0  # seconds

    @model_validator(mode="after")
    def _plain_url(self) -> Self:
        parts = urlsplit(self.url or "http://unset")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.query:
            raise ValueError("A server's url must look like http://HOST:8000/v1.")
        if parts.username or parts.password:
            raise ValueError(f"A server's url holds a secret. Put it in ${self.api_key_env}.")
        return self

    def identity(self) -> dict[str, Any]:
        """Leaves out the address, so that a run can go on against a server that has moved."""
        return {"model": self.model} if self.url else {}


class Endpoint:
    """Sends requests to one server, and turns its failures into `UserError`s."""

    def __init__(
        self,
        server: ServerSettings,
        follow_redirects: bool = True,
        secrets: dict[str, str] | None = None,
    ) -> None:
        """`secrets` are further headers, which are guarded as the API key is."""
        self.server = server
        self._secrets = secrets or {}
        self._follow_redirects = follow_redirects
        url = (server.url or "").rstrip("/")
        self.url = url if urlsplit(url).path else f"{url}/v1"  # the base of the OpenAI API
        self.root = self.url.removesuffix("/v1")  # for vLLM's /metrics and /version
        self.given_up = threading.Event()  # set it to end all retries

    def key(self) -> str:
        """The API key from the environment, or an empty string."""
        return os.environ.get(self.server.api_key_env, "").strip()

    def model(self, setting: str, retries: int, likely: str | None = None) -> str:
        """Return the model name to ask for, checked against those that the server lists.

        It is the configured name, else the server's only model, else `likely`. `setting` is the
        key that the error message tells the user to set.
        """
        try:
            served = [entry["id"] for entry in self.ask("models", None, retries)["data"]]
        except (KeyError, TypeError):
            raise UserError(f"{self.url}/models is not a list of models. Check the URL.") from None
        name = self.server.model or (served[0] if len(served) == 1 else likely)
        if name not in served:
            raise UserError(f"{self.url} serves {served[:10]}. Set {setting} to one of them.")
        return str(name)

    def version(self) -> str:
        """vLLM's version, or words that can take its place in a message."""
        with suppress(UserError, ValueError, KeyError, TypeError):
            return str(json.loads(self.fetch(f"{self.root}/version"))["version"])
        return "of unknown version"

    def ask(self, path: str, body: dict[str, Any] | None, retries: int) -> Any:
        """Call a path of the OpenAI API, and return its parsed JSON answer."""
        answer = self.fetch(f"{self.url}/{path}", body, retries)
        try:
            return json.loads(answer)
        except (ValueError, RecursionError):
            raise UserError(f"{self.url}/{path} did not answer in JSON. Check the URL.") from None

    def fetch(self, url: str, body: dict[str, Any] | None = None, retries: int = 0) -> bytes:
        """POST `body` to a full URL, or GET it if there is none. Errors never show the key."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_transient),
            wait=_seconds_to_wait,
            stop=tenacity.stop_after_attempt(retries + 1)
            | tenacity.stop_when_event_set(self.given_up),
            sleep=tenacity.sleep_using_event(self.given_up),
            reraise=True,
        )
        status, answer = None, ""
        try:
            return retrying(self._request, url, body)
        except httpx.HTTPStatusError as error:
            status, answer = error.response.status_code, str(error)
            reason = f"HTTP {status}: {answer[:300]}"
            if status in (401, 403):
                reason = f"HTTP {status}; put its key in ${self.server.api_key_env}"
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            reason = first_line(error)
        secrets = list(filter(None, [self.key(), *self._secrets.values()]))
        reason, answer = redact(reason, secrets), redact(answer, secrets)
        message = (
            f"The server at {self.url} failed ({reason}). "
            "Once it works, run the same command again: finished work is kept."
        )
        failure = RequestRefused if status in _BAD_REQUEST_STATUSES else ServerFailed
        raise failure(message, reason, status, answer)

    @cached_property
    def _client(self) -> httpx.Client:
        """httpx drops the key where a redirect leads to another origin."""
        headers = ({"Authorization": f"Bearer {self.key()}"} if self.key() else {}) | self._secrets
        is_direct = bypasses_proxy(self.url, key="".join(headers.values()))
        return httpx.Client(
            headers=headers,
            limits=NO_LIMITS,
            follow_redirects=self._follow_redirects,
            # A transport of our own turns off the proxies that the environment names.
            transport=httpx.HTTPTransport(limits=NO_LIMITS) if is_direct else None,
        )

    def _request(self, url: str, body: dict[str, Any] | None) -> bytes:
        method = "GET" if body is None else "POST"
        timeout = _GET_TIMEOUT_SECONDS if body is None else self.server.timeout
        answer = bytearray()
        with self._client.stream(method, url, json=body, timeout=timeout) as response:
            for chunk in response.iter_bytes():
                answer += chunk
                if len(answer) > _MAX_ANSWER_BYTES:
                    raise ValueError("its answer is larger than 64 MiB")
        if not response.is_success:
            text = answer[:_MAX_ERROR_BYTES].decode(errors="replace").strip()
            raise httpx.HTTPStatusError(text, request=response.request, response=response)
        return bytes(answer)


def bypasses_proxy(url: str, key: str) -> bool:
    """Return whether requests to `url` must ignore the proxy that the environment names.

    A proxy cannot reach this machine's loopback, and would see an API key that is sent without TLS.
    """
    address = httpx.URL(url)
    with suppress(ValueError):
        host = ip_address(address.host)
        if host.is_loopback or host.is_unspecified:
            return True
    is_local = address.host == "localhost" or address.host.endswith(".localhost")
    return is_local or (bool(key) and address.scheme == "http")


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code in _TRANSIENT_STATUSES
    return isinstance(error, httpx.TransportError)


def _seconds_to_wait(state: tenacity.RetryCallState) -> float:
    """Back off exponentially, or wait as long as the server asks if that is longer."""
    error = state.outcome.exception() if state.outcome else None
    retry_after = 0.0
    if isinstance(error, httpx.HTTPStatusError):
        header = error.response.headers.get("Retry-After", "")  # seconds, or a date
        try:
            retry_after = float(header)
        except ValueError:
            with suppress(ValueError, TypeError):
                retry_after = (parsedate_to_datetime(header) - datetime.now(UTC)).total_seconds()
    return max(min(retry_after, _MAX_RETRY_AFTER_SECONDS), _backoff(state))
