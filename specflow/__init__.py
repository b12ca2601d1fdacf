"""Train a speculative-decoding draft, convert it, and measure it in the engine that serves it.

The names in `__all__` are public. Every other module is internal.
"""

from importlib import import_module
from typing import Any

from specflow.api import Completion, Speculator, Stream, load
from specflow.base.decode_requests import Reply, Request
from specflow.base.errors import UserError
from specflow.decoding.pieces import Piece
from specflow.drafts.config import Algorithm, Architecture
from specflow.drafts.dflash.config import DFlash, DFlashArchitecture
from specflow.engines.engine import Engine, Session
from specflow.flow.stage import Context, Stage
from specflow.formats import Export, Format

# These load on first use, since their modules import torch or Hydra.
_LAZY = {
    "DFlashDraft": "drafts.dflash.model",
    "Draft": "drafts.draft",
    "Guesses": "drafts.draft",
    "Parallel": "drafts.parallel",
    "ParameterGroup": "drafts.draft",
    "Run": "cli.running",
    "ScoredGuesses": "drafts.draft",
    "read_run": "cli.running",
    "run": "cli.running",
}

__all__ = [
    "Algorithm",
    "Architecture",
    "Completion",
    "Context",
    "DFlash",
    "DFlashArchitecture",
    "DFlashDraft",
    "Draft",
    "Engine",
    "Export",
    "Format",
    "Guesses",
    "Parallel",
    "ParameterGroup",
    "Piece",
    "Reply",
    "Request",
    "Run",
    "ScoredGuesses",
    "Session",
    "Speculator",
    "Stage",
    "Stream",
    "UserError",
    "load",
    "read_run",
    "run",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'specflow' has no attribute '{name}'")
    return getattr(import_module(f"specflow.{_LAZY[name]}"), name)
