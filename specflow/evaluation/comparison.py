"""The settings of `pipeline=compare`."""

from typing import Any, Literal

from omegaconf import OmegaConf
from pydantic import Field

from specflow.base.settings import Settings, parse
from specflow.engines.builtin import Torch
from specflow.engines.llamacpp import LlamaCpp
from specflow.engines.openvino import OpenVino
from specflow.engines.vllm import Vllm

_NAMES = ("torch", "vllm", "openvino", "llamacpp")


class Comparison(Settings):
    engines: list[Literal["torch", "vllm", "openvino", "llamacpp"]] | None = Field(
        default=None, min_length=1
    )
    torch: Torch = Field(default_factory=Torch)
    vllm: Vllm = Field(default_factory=Vllm)
    openvino: OpenVino = Field(default_factory=OpenVino)
    llamacpp: LlamaCpp = Field(default_factory=LlamaCpp)

    def chosen(self) -> set[str]:
        return set(self.engines or (name for name in _NAMES if getattr(self, name).is_installed()))


def compared(settings: Any, *names: str) -> bool:
    """For pipelines: `${compared:${compare},NAME,...}` is whether any of these is compared."""
    return not parse(Comparison, OmegaConf.to_object(settings)).chosen().isdisjoint(names)
