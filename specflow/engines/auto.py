"""`engine=auto`: vLLM where it is installed, else the built-in decoder."""

from contextlib import AbstractContextManager
from typing import Any

from specflow.engines.builtin import Torch
from specflow.engines.engine import EngineLoad, ExternalEngine, Session, Speculation
from specflow.engines.vllm import Vllm
from specflow.target.config import Target


class Auto(ExternalEngine):
    name = "auto"

    python: str | None = None

    def resolve(self) -> Any:
        vllm = Vllm(**dict(self))
        return vllm if self.python or vllm.is_installed() else Torch(args=self.args)

    def version(self) -> str:
        return str(self.resolve().version())

    def open(
        self, target: Target, speculation: Speculation | None, load: EngineLoad
    ) -> AbstractContextManager[Session]:
        return self.resolve().open(target, speculation, load)
