"""Caches of what may change between two runs in one process, such as the hub's newest commit."""

from collections.abc import Callable
from functools import _lru_cache_wrapper, cache
from typing import Any, TypeVar

T = TypeVar("T")
_CACHES: list["_lru_cache_wrapper[Any]"] = []


def cached_for_run(function: Callable[..., T]) -> "_lru_cache_wrapper[T]":
    """`functools.cache`, until the next run starts."""
    _CACHES.append(cache(function))
    return _CACHES[-1]


def clear_caches() -> None:
    for cached in _CACHES:
        cached.cache_clear()
