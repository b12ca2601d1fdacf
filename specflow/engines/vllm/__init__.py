"""`engine=vllm` runs vLLM's offline engine in a worker process.

`client.py` starts it, and `serve.py` has the arguments for a draft. `versions.py` knows what each
release can do, and `support.py` which targets it runs. `extraction.py` uses the same worker to get
hidden states for training.
"""

from contextlib import AbstractContextManager
from typing import Any

from specflow.base.errors import UserError
from specflow.drafts.config import Method
from specflow.engines.engine import EngineLoad, ExternalEngine, Session, Speculation
from specflow.engines.options import DecodingOptions
from specflow.engines.vllm import client, serve, support
from specflow.engines.vllm.versions import Installation, installed_version
from specflow.target.config import Target


class Vllm(ExternalEngine):
    name = "vllm"
    samples_drafts = True
    untimed_concurrency = 32

    def is_installed(self) -> bool:
        return bool(installed_version(self.python))

    def served_target(self, target: Target) -> Target:
        return serve.with_vllm_args(target, self.args)

    def grammar_caveat(self, settings: DecodingOptions) -> str | None:
        """There is none, since specflow has vLLM use llguidance, as training does."""
        return None

    def check(self, target: Target, method: Method, settings: DecodingOptions) -> None:
        super().check(target, method, settings)
        target = self.served_target(target)
        serve.check_request_defaults(target, settings.sampling())
        support.check_usable(target, "engine=torch", bool(method.layers(target)), self.python)
        if serve.method_config(method, None) is None:
            raise UserError(f"vLLM cannot run draft={method.name}. Use engine=torch.")
        draft_llm = method.language_model(target)
        if draft_llm:
            draft_size, target_size = draft_llm.shape().vocab_size, target.shape().vocab_size
            if draft_size != target_size:
                raise UserError(
                    f"vLLM needs a draft model with the target's vocab_size, and {draft_size} is "
                    f"not {target_size}. Use engine=torch."
                )
        Installation.find(self.python).check_draft(method.name, settings.sampling().temperature)

    def check_images(self, target: Target, method: Method) -> None:
        method.check_images()
        serve.check_image_arguments(self.served_target(target))
        if method.is_trained and "mrope_section" in str(target.read_file("config.json")):
            Installation.find(self.python).check_draft_positions(method.name)

    def cautions(self) -> list[str]:
        return Installation.find(self.python).cautions()

    def schedule_obstacle(self, target: Target) -> str | None:
        return Installation.find(self.python).schedule_obstacle(target.vllm_args | self.args)

    def precision(self, target: Target) -> str:
        arguments = target.vllm_args | self.args
        if arguments.get("quantization") or arguments.get("kv_cache_dtype", "auto") != "auto":
            return "quantised"
        dtype = arguments.get("dtype", target.compute_dtype())
        if dtype == "auto":  # vLLM then runs a float32 checkpoint in half precision too
            dtype = "float16" if target.saved_dtype() == "float16" else "bfloat16"
        dtype = {"half": "float16", "float": "float32"}.get(dtype, dtype)
        return super().precision(target.model_copy(update={"dtype": dtype}))

    def version(self) -> str:
        return str(installed_version(self.python))

    def open(
        self, target: Target, speculation: Speculation | None, load: EngineLoad
    ) -> AbstractContextManager[Session]:
        # Without these caches, a repeated prompt or image costs the same each time.
        arguments: dict[str, object] = {"enable_prefix_caching": False, "mm_processor_cache_gb": 0}
        if speculation:
            arguments["per_request_spec_decode_metrics"] = "detailed"
            arguments["speculative_config"] = serve.speculative_config(speculation)
        served = serve.served_model(self.served_target(target), speculation)
        return client.start(served, load, arguments, self.timeout, python=self.python)

    def serve_command(
        self,
        target: Target,
        speculation: Speculation | None,
        load: EngineLoad,
        about: dict[str, Any],
    ) -> list[str] | None:
        target = self.served_target(target)
        return serve.serve_command(target, speculation, load.grammars, load.sampling)
