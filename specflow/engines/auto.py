"""`engine=auto` chooses vLLM where it is installed, and the built-in decoder elsewhere."""

from contextlib import AbstractContextManager
from typing import Any

from specflow.engines.builtin import Torch
from specflow.engines.engine import EngineLoad, ExternalEngine, Session, Speculation
from specflow.engines.vllm import Vllm
from specflow.target.config import Target


class Auto(ExternalEngine):
    """A placeholder that `resolve` replaces with a real engine before any stage is planned."""

    name = "auto"

    python: str | None = None  # the interpreter of vLLM's environment, if that is another one

    def resolve(self) -> Any:
        vllm = Vllm(**dict(self))
        return vllm if self.python or vllm.is_installed() else Torch(args=self.args)

    def version(self) -> str:
        return str(self.resolve().version())

    def open(
        self, target: Target, speculation: Speculation | None, load: EngineLoad
    ) -> AbstractContextManager[Session]:
        return self.resolve().open(target, speculation, load)
