"""Train a speculative-decoding draft, convert it, and measure it in the engine that serves it.

The names in `__all__` are public. Every other module is internal.
"""

from importlib import import_module
from typing import Any

from specflow.api import Completion, Speculator, Stream, load
from specflow.base.errors import UserError
from specflow.base.requests import Reply, Request
from specflow.decoding.pieces import Piece
from specflow.drafts.architecture import Architecture
from specflow.drafts.config import Algorithm
from specflow.engines.engine import Engine, Session
from specflow.flow.stage import Context, Stage
from specflow.formats import Export, Format

# These import torch, which planning does without.
_LAZY = {"Draft": "drafts.draft", "Guesses": "drafts.draft", "Parallel": "drafts.parallel"}

__all__ = [
    "Algorithm",
    "Architecture",
    "Completion",
    "Context",
    "Draft",
    "Engine",
    "Export",
    "Format",
    "Guesses",
    "Parallel",
    "Piece",
    "Reply",
    "Request",
    "Session",
    "Speculator",
    "Stage",
    "Stream",
    "UserError",
    "load",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'specflow' has no attribute '{name}'")
    return getattr(import_module(f"specflow.{_LAZY[name]}"), name)
