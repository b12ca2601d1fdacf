"""`engine=auto` chooses vLLM where it is installed and runs the target, or the built-in decoder."""

from typing import Any

from specflow.drafts.config import Method
from specflow.engines.builtin import Torch
from specflow.engines.vllm import Vllm, support
from specflow.engines.vllm.versions import Installation
from specflow.target.config import Target


class Auto(Vllm):
    """Has vLLM's settings. `resolve` replaces it with a real engine before any stage is planned."""

    name = "auto"

    def resolve(self) -> Any:
        return Vllm(**dict(self)) if self.python or self.is_installed() else Torch(args=self.args)

    def why_not_vllm(self, target: Target, method: Method) -> str | None:
        """Say why the built-in decoder is used instead of an installed vLLM, if it is.

        `python` and `args` are for vLLM, so with either it is kept, and refuses the run itself.
        """
        if self.python or self.args or not self.is_installed():
            return None
        vllm, needs_states = Installation.find(), bool(method.layers(target))
        return vllm.runner_error(method.name) or support.target_error(target, vllm, needs_states)
