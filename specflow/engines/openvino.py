"""`engine=openvino` runs OpenVINO GenAI's continuous-batching pipeline in a worker process."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any

from specflow.base.errors import UserError
from specflow.chat.sampling import NO_PENALTIES
from specflow.drafts.config import Method
from specflow.engines.engine import EngineLoad, ExternalEngine, Session, Speculation
from specflow.engines.options import DecodingOptions
from specflow.engines.process import installed, start_worker
from specflow.formats import openvino as ir
from specflow.formats.format import OpenVinoWeights
from specflow.target.config import Target

_FLOAT32_PROPERTIES = {"KV_CACHE_PRECISION": "f32", "INFERENCE_PRECISION_HINT": "f32"}


class OpenVino(ExternalEngine):
    name = "openvino"
    format = "openvino"
    drafting_options = {"tree_width", "tree_tokens"}
    counts_past_limit = False

    device: str = "CPU"
    weights: OpenVinoWeights = "fp16"  # of the LLMs that it exports

    def is_installed(self) -> bool:
        return bool(installed("openvino-genai", self.python))

    def version(self) -> str:
        return str(installed("openvino-genai", self.python))

    def precision(self, target: Target) -> str:
        """By default, OpenVINO quantises the KV cache, and the activations beside int8 weights."""
        has_float_weights = self.weights == "fp16" and not target.openvino_path
        is_exact = has_float_weights and self._properties(target) == _FLOAT32_PROPERTIES
        return "float32" if is_exact else "quantised"

    def input_digests(self, target: Target) -> Any:
        return ir.target_identity(target)

    def check(self, target: Target, method: Method, settings: DecodingOptions) -> None:
        super().check(target, method, settings)
        if not self.is_installed():
            raise UserError("OpenVINO GenAI is not installed. Install specflow's 'openvino' extra.")
        for model in filter(None, [target, method.language_model(target)]):
            ir.check_target(model)
        if settings.drafting_options() and method.name != "eagle3":
            raise UserError("OpenVINO drafts trees only with EAGLE-3. Use engine=torch.")
        if settings.tree_width > 1 and settings.concurrency > 1:
            raise UserError(
                "OpenVINO GenAI crashes on trees when several requests share a batch. Use "
                "eval.tree_width=1, or eval.concurrency=1 (to tune, tune.concurrency=[1]), or "
                "engine=torch."
            )
        if method.name == "dflash" and (settings.concurrency > 1 or settings.temperature):
            raise UserError(
                "OpenVINO GenAI runs DFlash only greedily, and for one request at a time. Use "
                "eval.temperature=0 eval.concurrency=1 (to tune, tune.concurrency=[1])."
            )
        if method.is_trained and settings.temperature:
            raise UserError(
                "OpenVINO GenAI fails or garbles the text when it samples with EAGLE-3. Use "
                "eval.temperature=0, or engine=torch."
            )
        if settings.grammar is not None:
            _check_grammars(method)

    @contextmanager
    def _model_folders(
        self, target: Target, speculation: Speculation | None, load: EngineLoad
    ) -> Iterator[tuple[str, str | None]]:
        """Yield the IR folders of the target and of any draft. LLMs are exported on first use."""
        with ExitStack() as stack:

            def exported(model: Target) -> str:
                return str(stack.enter_context(ir.exported(model, self.weights, load.store)))

            if speculation and speculation.folder:
                # `convert` puts the target beside the draft, unless the user has their own export.
                beside_draft = speculation.folder / ir.TARGET
                target_folder = str(beside_draft) if beside_draft.is_dir() else exported(target)
                yield target_folder, str(speculation.folder / ir.DRAFT)
            elif speculation and (draft_llm := speculation.method.language_model(target)):
                yield exported(target), exported(draft_llm)
            else:
                yield exported(target), None

    def _properties(self, target: Target) -> dict[str, Any]:
        """GenAI's properties. Its default 8-bit cache would change the target's replies."""
        if self.device == "CPU" and target.compute_dtype() == "float32":
            return _FLOAT32_PROPERTIES | self.args
        return dict(self.args)

    @contextmanager
    def open(
        self, target: Target, speculation: Speculation | None, load: EngineLoad
    ) -> Iterator[Session]:
        if speculation and load.grammars:  # rows may bring their own
            _check_grammars(speculation.method)
        scheduling = {
            "max_num_seqs": max(load.concurrency, 256),  # a tree's branches count too
            "max_num_batched_tokens": max(load.max_length + 64 * load.concurrency, 2048),
            # Lookup drafts twice for a request that a step passes over, as one with prompts would.
            "dynamic_split_fuse": bool(speculation and speculation.drafting.lookup),
            "enable_prefix_caching": False,
        }
        name = f"OpenVINO GenAI {self.version()}"
        with (
            self._model_folders(target, speculation, load) as (target_folder, draft_folder),
            start_worker(
                name, "openvino_worker.py", self.python, ir.NO_TELEMETRY, self.timeout
            ) as client,
        ):
            answers = client.call(
                "load",
                target=target_folder,
                draft=draft_folder,
                device=self.device,
                properties=self._properties(target),
                drafting=_drafting_config(speculation),
                scheduling=scheduling,
            )
            list(answers)  # waits until it has loaded
            yield client

    def serve_command(
        self,
        target: Target,
        speculation: Speculation | None,
        load: EngineLoad,
        about: dict[str, Any],
    ) -> list[str]:
        """GenAI has no server of its own, so this is a line of Python that writes one reply."""
        with self._model_folders(target, speculation, load) as model_folders:
            folders = list(filter(None, model_folders))
        drafting, device = _drafting_config(speculation), f'"{self.device}"'
        setup, arguments, prompt = "", f"sys.argv[1], {device}", '"Hello"'
        if len(folders) > 1:
            arguments += f", draft_model=g.draft_model(sys.argv[2], {device})"
        if "max_ngram_size" in drafting:
            arguments += ", prompt_lookup=True"
        if speculation and speculation.method.name == "dflash":  # which refuses the default cache
            setup += "s = g.SchedulerConfig(); s.enable_prefix_caching = False; "
            arguments += ", scheduler_config=s"
        if target.template_options:
            setup += 'h = g.ChatHistory([{"role": "user", "content": "Hello"}]); '
            setup += f"h.set_extra_context({target.template_options!r}); "
            prompt = "h"
        # GenAI takes whatever is not named here from the model's generation_config.json.
        config = drafting | {name: float(value) for name, value in NO_PENALTIES.items()}
        if load.sampling.temperature:
            config |= asdict(load.sampling)
        config |= {"do_sample": bool(load.sampling.temperature), "max_new_tokens": 64}
        options = "".join(f", {name}={value}" for name, value in config.items())
        call = f"g.LLMPipeline({arguments}).generate({prompt}{options})"
        return ["python", "-c", f"import sys, openvino_genai as g; {setup}print({call})", *folders]


def _check_grammars(method: Method) -> None:
    if not method.lookup():
        raise UserError(
            "OpenVINO GenAI breaks a grammar when a model drafts, and crashes on one with a "
            "reduced draft vocabulary. Use draft=ngram, or another engine."
        )


def _drafting_config(speculation: Speculation | None) -> dict[str, int]:
    """The fields of GenAI's `GenerationConfig` that say how to draft."""
    if speculation is None:
        return {}
    drafting = speculation.drafting
    config = {"num_assistant_tokens": drafting.guesses}
    if drafting.lookup:
        config["max_ngram_size"] = drafting.lookup[1]
    if drafting.tree_width > 1:
        config |= {"branching_factor": drafting.tree_width, "tree_depth": drafting.tokens}
    return config
