"""Train a speculative-decoding draft, convert it, and measure it in the engine that serves it.

The names in `__all__` are public. Every other module is internal.
"""

from importlib import import_module
from typing import Any

# Each name loads on first use. vLLM imports this package to look for its plug-in, and planning does
# without torch.
_NAMES_BY_MODULE = {
    "api": ["Completion", "Speculator", "Stream", "load"],
    "base.decode_requests": ["Reply", "Request"],
    "base.errors": ["UserError"],
    "cli.running": ["Run", "read_run", "run"],
    "decoding.pieces": ["Piece"],
    "drafts.config": ["Algorithm", "Architecture"],
    "drafts.dflash.config": ["DFlash", "DFlashArchitecture"],
    "drafts.dflash.model": ["DFlashDraft"],
    "drafts.draft": ["Draft", "Guesses", "ParameterGroup", "ScoredGuesses"],
    "drafts.parallel": ["Parallel"],
    "engines.engine": ["Engine", "Session"],
    "flow.stage": ["Context", "Stage"],
    "formats": ["Export", "Format"],
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'specflow' has no attribute '{name}'")
    return getattr(import_module(f"specflow.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
