"""`engine=auto` chooses vLLM where it is installed and runs the target, or the built-in decoder."""

from contextlib import AbstractContextManager
from typing import Any

from specflow.drafts.config import Method
from specflow.engines.builtin import Torch
from specflow.engines.engine import EngineLoad, ExternalEngine, Session, Speculation
from specflow.engines.vllm import Vllm
from specflow.target.config import Target


class Auto(ExternalEngine):
    """A placeholder that `resolve` replaces with a real engine before any stage is planned."""

    name = "auto"

    def resolve(self) -> Any:
        vllm = Vllm(**dict(self))
        return vllm if self.python or vllm.is_installed() else Torch(args=self.args)

    def why_not_vllm(self, target: Target, method: Method) -> str | None:
        """Say why the built-in decoder takes the place of an installed vLLM, if it does.

        `python` and `args` are for vLLM, so with either it is kept, and refuses the run itself.
        """
        if self.python or self.args or not Vllm().is_installed():
            return None
        return Vllm().why_unsupported(target, method)

    def version(self) -> str:
        return str(self.resolve().version())

    def open(
        self, target: Target, speculation: Speculation | None, load: EngineLoad
    ) -> AbstractContextManager[Session]:
        return self.resolve().open(target, speculation, load)
