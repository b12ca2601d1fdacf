"""Tells vLLM about a draft, both as engine arguments and as a `vllm serve` command."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.chat.sampling import GREEDY, NO_PENALTIES, Sampling
from specflow.drafts.config import Method
from specflow.engines.engine import Speculation
from specflow.engines.process import flags
from specflow.target.config import Target
from specflow.target.tokenizer import vllm_template_arguments

# The library that specflow's own decoder and training use, so that all mask the same tokens.
GRAMMAR_ARGUMENTS = {"structured_outputs_config": {"backend": "guidance"}}
# vLLM then takes only the stop tokens from the model's generation_config.json, and no penalty.
NO_MODEL_DEFAULTS = {"generation_config": "vllm"}
SCHEDULE_KEY = "num_speculative_tokens_per_batch_size"
# Unlike vLLM's other switches, these are off by default and have no `--no-` form.
_FLAGS_WITHOUT_NEGATION = {"aggregate_engine_logging", "disable_log_stats", "hf_token"}
# Defaults for requests that change no token of a reply.
_HARMLESS_DEFAULTS = {"max_new_tokens", "skip_special_tokens"}


def engine_dtype(target: Target) -> str:
    """The dtype that vLLM is to compute in. Its kernels for quantised weights take no float32."""
    if target.dtype == "auto" and not target.on_gpu() and target.quantisation():
        return "bfloat16"
    return target.compute_dtype()


def image_arguments(target: Target) -> dict[str, Any]:
    return {"mm_processor_kwargs": target.image_options} if target.image_options else {}


def method_config(method: Method, folder: Path | None) -> dict[str, Any] | None:
    """Return the draft's own part of `speculative_config`, or None if vLLM cannot run it."""
    sizes = method.lookup()
    if sizes:
        return {"method": "ngram", "prompt_lookup_min": sizes[0], "prompt_lookup_max": sizes[1]}
    if not method.is_trained:
        revision = {"revision": method.revision} if method.revision else {}
        return {"method": "draft_model", "model": method.path, **revision}
    if method.in_target:
        return {"method": "mtp"}
    if method.trained().served_format != "speculators":
        return None
    if method.name == "peagle":
        return {"method": "eagle3", "model": str(folder), "parallel_drafting": True}
    # vLLM tells DFlash2 from DFlash by the checkpoint.
    return {"method": "dflash" if method.name == "dflash2" else method.name, "model": str(folder)}


def speculative_config(speculation: Speculation) -> dict[str, Any]:
    draft_config = method_config(speculation.method, speculation.folder) or {}
    if speculation.schedule:
        draft_config = draft_config | {SCHEDULE_KEY: list(map(list, speculation.schedule))}
    if speculation.drafting.sample_method != "greedy":  # which is vLLM's default
        draft_config = draft_config | {"draft_sample_method": speculation.drafting.sample_method}
    return draft_config | {"num_speculative_tokens": speculation.drafting.tokens}


def served_model(target: Target, speculation: Speculation | None) -> Target:
    """The model that vLLM loads: the target, or its copy with a trained MTP head stitched in."""
    if speculation and speculation.method.in_target:
        return target.model_copy(update={"path": str(speculation.folder), "revision": None})
    return target


def with_vllm_args(target: Target, arguments: dict[str, Any]) -> Target:
    """The target with further arguments for vLLM, such as `engine.args`, which win over its own."""
    return target.model_copy(update={"vllm_args": target.vllm_args | arguments})


def with_user_arguments(arguments: dict[str, Any], target: Target) -> dict[str, Any]:
    """Lay `target.vllm_args` over specflow's. Where both are mappings, they merge key by key.

    The user's `speculative_config` only amends an existing one, so a baseline never gets a draft.
    """
    merged = dict(arguments)
    for name, value in target.vllm_args.items():
        if isinstance(value, dict) and isinstance(arguments.get(name), dict):
            merged[name] = arguments[name] | value
        elif name != "speculative_config":
            merged[name] = value
    return merged


def check_request_defaults(target: Target, sampling: Sampling) -> None:
    """Refuse arguments that give a server's requests other defaults than the measured ones.

    Measured requests are token ids and name all their settings, so these never reach them.
    """
    arguments = target.vllm_args
    if arguments.get("generation_config", "vllm") != "vllm":
        raise UserError(
            f"vLLM's argument generation_config={arguments['generation_config']} would have the "
            "server sample otherwise than is measured. Remove it, and set eval.temperature, "
            "eval.top_k and eval.top_p, which become the server's defaults."
        )
    measured = asdict(sampling) | NO_PENALTIES
    for name, value in _mapping(arguments, "override_generation_config").items():
        if name not in _HARMLESS_DEFAULTS and value != measured.get(name):
            alternative = f", or set eval.{name}={value}" if name in asdict(sampling) else ""
            raise UserError(
                f"vLLM's argument override_generation_config serves with {name}={value}, which is "
                f"not measured. Remove that{alternative}."
            )
    for name, value in _mapping(arguments, "default_chat_template_kwargs").items():
        if value != target.template_options.get(name):
            raise UserError(
                f"vLLM's argument default_chat_template_kwargs serves with {name}={value}, which "
                f"is not measured. Set +target.template_options.{name}={value} in its place."
            )


def check_image_arguments(target: Target) -> None:
    """Refuse arguments with which vLLM would show the target other pixels than training did."""
    for name in target.vllm_args.keys() & {"mm_processor_kwargs", "media_io_kwargs"}:
        raise UserError(
            f"vLLM's argument {name} would change the images for vLLM alone. Remove it, and give "
            "the image processor's options as target.image_options."
        )


def _mapping(arguments: dict[str, Any], name: str) -> dict[str, Any]:
    value = arguments.get(name, {})
    if not isinstance(value, dict):
        raise UserError(f"vLLM's argument {name} has to be a mapping, and is {value!r}.")
    return value


def serve_command(
    target: Target, speculation: Speculation | None, grammars: bool, sampling: Sampling = GREEDY
) -> list[str] | None:
    """Return `vllm serve` for what `evaluate` measures, or None if vLLM lacks the draft.

    What only fits the engine to the benchmark is left out: its lengths, batch size and cache
    settings.
    """
    if speculation and method_config(speculation.method, speculation.folder) is None:
        return None
    served, dtype = served_model(target, speculation), engine_dtype(target)
    options: dict[str, Any] = {
        "speculative_config": speculation and speculative_config(speculation),
        "revision": served.revision,
        "default_chat_template_kwargs": target.template_options,
        **NO_MODEL_DEFAULTS,
        "override_generation_config": asdict(sampling),
        "dtype": None if dtype == "auto" else dtype,
        "trust_remote_code": target.trust_remote_code,
        **vllm_template_arguments(target.repository()),
        **image_arguments(target),
        **(GRAMMAR_ARGUMENTS if grammars else {}),
    }
    arguments = {name: value for name, value in options.items() if value}
    arguments = with_user_arguments(arguments, target)
    command = ["vllm", "serve", str(arguments.pop("model", served.path))]
    for name, value in arguments.items():
        is_negated = value is False and name not in _FLAGS_WITHOUT_NEGATION
        command += flags({f"no_{name}": True} if is_negated else {name: value})
    return command
