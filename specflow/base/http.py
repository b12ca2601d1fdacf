"""Make the HTTP client, with its retries, for every server that specflow talks to."""

import threading
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from ipaddress import ip_address

import httpx
import tenacity

_TRANSIENT_STATUSES = {408, 409, 425, 429, 500, 502, 503, 504, *range(520, 530)}
_MAX_BACKOFF_SECONDS = 30
_MAX_RETRY_AFTER_SECONDS = 600
_jitter = tenacity.wait_random(0, 0.5)
_backoff = tenacity.wait_exponential(multiplier=0.5, max=_MAX_BACKOFF_SECONDS) + _jitter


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


def open_client(
    url: str, key: str, timeout: float | None, follow_redirects: bool = True
) -> httpx.Client:
    """Return a client for the server at `url`, which sends the API key `key` unless it is empty.

    httpx drops the key where a redirect leads to another origin.
    """
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx.Client(
        base_url=url,
        headers={"Authorization": f"Bearer {key}"} if key else {},
        timeout=timeout,
        limits=limits,
        follow_redirects=follow_redirects,
        # A transport of our own turns off the proxies that the environment names.
        transport=httpx.HTTPTransport(limits=limits) if bypasses_proxy(url, key) else None,
    )


def retrying(retries: int, given_up: threading.Event) -> tenacity.Retrying:
    """Return a caller that retries after httpx's transient errors. Setting `given_up` stops it."""

    def pause(seconds: float) -> None:
        given_up.wait(seconds)

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient),
        wait=_seconds_to_wait,
        stop=tenacity.stop_after_attempt(retries + 1) | tenacity.stop_when_event_set(given_up),
        sleep=pause,
        reraise=True,
    )


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code in _TRANSIENT_STATUSES
    return isinstance(error, httpx.TransportError)


def _seconds_to_wait(state: tenacity.RetryCallState) -> float:
    """Back off exponentially, or wait as long as the server asks if that is longer."""
    error = state.outcome.exception() if state.outcome else None
    retry_after = 0.0
    if isinstance(error, httpx.HTTPStatusError):
        retry_after = _retry_after(error.response.headers.get("Retry-After", ""))
    return max(min(retry_after, _MAX_RETRY_AFTER_SECONDS), _backoff(state))


def _retry_after(header: str) -> float:
    """Return the seconds that a Retry-After header asks for. It holds a number or a date."""
    with suppress(ValueError):
        return float(header)
    with suppress(ValueError, TypeError):
        return (parsedate_to_datetime(header) - datetime.now(UTC)).total_seconds()
    return 0.0
