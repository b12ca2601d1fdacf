"""Train a speculative-decoding draft, convert it, and measure it in the engine that serves it.

The names in `__all__` are public. Every other module is internal.
"""

from importlib import import_module
from typing import Any

from specflow.api import Completion, Speculator, Stream, load
from specflow.base.errors import UserError
from specflow.decoding.pieces import Piece
from specflow.drafts.architecture import Architecture
from specflow.drafts.config import Algorithm
from specflow.flow.stage import Context, Stage

# These import torch, which planning does without.
_LAZY = {"Draft": "drafts.draft", "Guesses": "drafts.draft", "Parallel": "decoding.proposer"}

__all__ = ["Algorithm", "Architecture", "Completion", "Context", "Piece", "Speculator", "Stage"]
__all__ += ["Stream", "UserError", "load", *_LAZY]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'specflow' has no attribute '{name}'")
    return getattr(import_module(f"specflow.{_LAZY[name]}"), name)
