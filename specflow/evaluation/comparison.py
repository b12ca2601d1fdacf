"""The `compare` settings: the engines of `pipeline=compare`, and the rival in `benchmark`."""

from typing import Any, Literal

from omegaconf import OmegaConf
from pydantic import Field

from specflow.base.settings import Settings, parse, unparse
from specflow.drafts.builtin import identify_draft
from specflow.engines.builtin import Torch
from specflow.engines.llamacpp import LlamaCpp
from specflow.engines.openvino import OpenVino
from specflow.engines.vllm import Vllm

EngineName = Literal["torch", "vllm", "openvino", "llamacpp"]


class Comparison(Settings):
    """Which engines to compare, and the settings of each."""

    engines: list[EngineName] | None = Field(default=None, min_length=1)  # null: all installed
    torch: Torch = Field(default_factory=Torch)
    vllm: Vllm = Field(default_factory=Vllm)
    openvino: OpenVino = Field(default_factory=OpenVino)
    llamacpp: LlamaCpp = Field(default_factory=LlamaCpp)
    published: str | None = None  # a draft's folder or hub name, for pipeline=benchmark


def compared(settings: Any, *names: str) -> bool:
    """The resolver `${compared:${compare},NAME,...}`, true if any of these engines is compared."""
    comparison = parse(Comparison, OmegaConf.to_object(settings))
    if comparison.engines:
        return any(name in comparison.engines for name in names)
    return any(getattr(comparison, name).is_installed() for name in names)


def published_draft(path: str | None) -> Any:
    """The resolver `${published_draft:PATH}`, which gives the `draft` settings for a checkpoint."""
    return unparse(identify_draft(path, "compare.published")[0]) if path else None
