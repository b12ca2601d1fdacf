"""Tells vLLM about a draft, both as engine arguments and as a `vllm serve` command."""

import json
import shlex
from typing import Any

from specflow.engines.engine import Speculation
from specflow.engines.vllm.quantisation import engine_dtype
from specflow.target.config import Target
from specflow.target.template_files import vllm_template_arguments

# The library that specflow's own decoder and training use, so that all mask the same tokens.
GRAMMAR_ARGUMENTS = {"structured_outputs_config": {"backend": "guidance"}}
SCHEDULE_KEY = "num_speculative_tokens_per_batch_size"
# Unlike vLLM's other switches, these are off by default and have no `--no-` form.
_FLAGS_WITHOUT_NEGATION = {"aggregate_engine_logging", "disable_log_stats", "hf_token"}


def speculative_config(speculation: Speculation) -> dict[str, Any]:
    draft_config = speculation.method.vllm_config(speculation.folder) or {}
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


def with_user_arguments(
    arguments: dict[str, Any], user_arguments: dict[str, Any]
) -> dict[str, Any]:
    """Lay the user's arguments over specflow's. Where both are mappings, they merge key by key.

    The user's `speculative_config` only amends an existing one, so a baseline never gets a draft.
    """
    merged = dict(arguments)
    for name, value in user_arguments.items():
        if isinstance(value, dict) and isinstance(arguments.get(name), dict):
            merged[name] = arguments[name] | value
        elif name != "speculative_config":
            merged[name] = value
    return merged


def serve_command(
    target: Target,
    speculation: Speculation | None,
    about: dict[str, Any],
    grammars: bool = False,
    engine_args: dict[str, Any] | None = None,
) -> str | None:
    """Return the `vllm serve` line for what `evaluate` measures, or None if vLLM lacks the draft.

    `about` is the draft's metadata. What only fits the engine to the benchmark is left out: its
    lengths, batch size and cache settings.
    """
    if speculation and speculation.method.vllm_config(speculation.folder) is None:
        return None
    served, dtype = served_model(target, speculation), engine_dtype(target)
    options: dict[str, Any] = {
        "speculative_config": speculation and speculative_config(speculation),
        "revision": served.revision,
        "default_chat_template_kwargs": about.get("template_options", target.template_options),
        "dtype": None if dtype == "auto" else dtype,
        "trust_remote_code": target.trust_remote_code,
        **vllm_template_arguments(target.repository()),
        **(GRAMMAR_ARGUMENTS if grammars else {}),
    }
    arguments = {name: value for name, value in options.items() if value}
    arguments = with_user_arguments(arguments, target.vllm_args | (engine_args or {}))
    command = ["vllm", "serve", str(arguments.pop("model", served.path))]
    for name, value in arguments.items():
        command += _command_line_words(name, value)
    return shlex.join(command)


def _command_line_words(name: str, value: Any) -> list[str]:
    """Turn an argument of `vllm.LLM` into the words that `vllm serve` takes for it."""
    flag = name.replace("_", "-")
    if value is None or value == [] or (value is False and name in _FLAGS_WITHOUT_NEGATION):
        return []
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    items = value if isinstance(value, list) else [value]
    return [f"--{flag}", *(item if isinstance(item, str) else json.dumps(item) for item in items)]
