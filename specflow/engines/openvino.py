"""`engine=openvino`: OpenVINO GenAI's continuous-batching pipeline."""

import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from specflow.base.errors import UserError
from specflow.drafts.config import Method
from specflow.engines.engine import EngineLoad, ExternalEngine, Session, Speculation
from specflow.engines.options import DecodingOptions
from specflow.engines.process import installed, start_worker
from specflow.formats import openvino as ir
from specflow.formats.config import OpenVinoWeights
from specflow.target.config import Target


class OpenVino(ExternalEngine):
    name = "openvino"
    format = "openvino"
    drafting_options = {"tree_width", "tree_tokens"}
    counts_past_limit = False

    python: str | None = None
    device: str = "CPU"
    weights: OpenVinoWeights = "fp16"  # of the LLMs that it exports

    def is_installed(self) -> bool:
        return bool(installed("openvino-genai", self.python))

    def version(self) -> str:
        return str(installed("openvino-genai", self.python))

    def input_digests(self, target: Target) -> Any:
        return ir.target_identity(target)

    def check(self, target: Target, method: Method, settings: DecodingOptions) -> None:
        super().check(target, method, settings)
        if not self.is_installed():
            raise UserError("OpenVINO GenAI is not installed. Install specflow's 'openvino' extra.")
        for model in filter(None, [target, method.language_model(target)]):
            ir.check_target(model)
        trained = method.is_trained
        if settings.drafting_options() and not trained:
            raise UserError("OpenVINO drafts trees only with EAGLE-3. Use engine=torch.")
        _check_trees(settings.tree_width, settings.concurrency)
        if trained and settings.temperature > 0:
            raise UserError(
                "OpenVINO GenAI fails or garbles the text when it samples with EAGLE-3. Use "
                "eval.temperature=0, or engine=torch."
            )
        if settings.grammar is not None:
            _check_grammars(method)

    @contextmanager
    def _models(
        self, target: Target, speculation: Speculation | None, load: EngineLoad
    ) -> Iterator[tuple[str, str | None]]:
        with ExitStack() as stack:

            def exported(model: Target) -> str:
                return str(stack.enter_context(ir.exported(model, self.weights, load.store)))

            if speculation and speculation.folder:
                own = speculation.folder / ir.TARGET
                yield str(own) if own.is_dir() else exported(target), str(own.with_name(ir.DRAFT))
            elif speculation and (smaller := speculation.method.language_model(target)):
                yield exported(target), exported(smaller)
            else:
                yield exported(target), None

    def _properties(self, target: Target) -> dict[str, Any]:
        """By default it keeps its cache in 8 bits, which changes the target's replies."""
        exact = self.device == "CPU" and target.compute_dtype() == "float32"
        precision = {"KV_CACHE_PRECISION": "f32", "INFERENCE_PRECISION_HINT": "f32"}
        return (precision if exact else {}) | self.args

    @contextmanager
    def open(
        self, target: Target, speculation: Speculation | None, load: EngineLoad
    ) -> Iterator[Session]:
        if speculation and load.grammars:  # rows may bring their own
            _check_grammars(speculation.method)
        _check_trees(speculation.drafting.tree_width if speculation else 1, load.concurrency)
        scheduling = {
            "max_num_seqs": max(load.concurrency, 256),  # a tree's branches count too
            "max_num_batched_tokens": max(load.max_length + 64 * load.concurrency, 2048),
            # Lookup drafts twice for a request that a step passes over, as one with prompts would.
            "dynamic_split_fuse": bool(speculation and speculation.drafting.lookup),
            "enable_prefix_caching": False,
        }
        name = f"OpenVINO GenAI {self.version()}"
        with (
            self._models(target, speculation, load) as (main, draft),
            start_worker(name, "openvino_worker.py", self.python, ir.QUIET, self.timeout) as client,
        ):
            models = {"target": main, "draft": draft, "device": self.device}
            options = {"properties": self._properties(target), "drafting": _drafting(speculation)}
            list(client.call("load", **models, **options, scheduling=scheduling))
            yield client

    def serve_command(
        self,
        target: Target,
        speculation: Speculation | None,
        load: EngineLoad,
        about: dict[str, Any],
    ) -> str:
        drafting = _drafting(speculation)
        with self._models(target, speculation, load) as (main, draft):
            own = f", draft_model=g.draft_model({draft!r}, {self.device!r})" if draft else ""
        own += ", prompt_lookup=True" * ("max_ngram_size" in drafting)
        options = "".join(f", {name}={value}" for name, value in drafting.items())
        pipeline = f"g.LLMPipeline({main!r}, {self.device!r}{own})"
        call = f"{pipeline}.generate('Hello', max_new_tokens=64{options})"
        code = f"import openvino_genai as g; print({call})"
        plain = not set(code) & set('"$`\\!')
        return f'python -c "{code}"' if plain else shlex.join(["python", "-c", code])


def _check_grammars(method: Method) -> None:
    if not method.lookup():
        raise UserError(
            "OpenVINO GenAI breaks a grammar when a model drafts, and crashes on one with a "
            "reduced draft vocabulary. Use draft=ngram, or another engine."
        )


def _check_trees(width: int, concurrency: int) -> None:
    if width > 1 and concurrency > 1:
        raise UserError(
            "OpenVINO GenAI crashes on trees when several requests share a batch. Use "
            "eval.tree_width=1, a concurrency of 1, or engine=torch."
        )


def _drafting(speculation: Speculation | None) -> dict[str, int]:
    if speculation is None:
        return {}
    shape = speculation.drafting
    options = {"num_assistant_tokens": shape.guesses}
    if shape.lookup:
        options["max_ngram_size"] = shape.lookup[1]
    if shape.tree_width > 1:
        options |= {"branching_factor": shape.tree_width, "tree_depth": shape.tokens}
    return options
