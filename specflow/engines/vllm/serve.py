"""How vLLM is told about a draft: in its arguments, and on its command line."""

import json
import shlex
from typing import Any

from specflow.engines.engine import Speculation
from specflow.target.config import Target

# The library that specflow's own decoder and training use, so that all mask the same tokens.
GRAMMARS = {"structured_outputs_config": {"backend": "guidance"}}
# Unlike vLLM's other switches, these are off by default and have no `--no-` form.
_ON_ONLY = {"aggregate_engine_logging", "disable_log_stats", "hf_token"}


def speculative_config(speculation: Speculation) -> dict[str, Any]:
    own = speculation.method.vllm_config(speculation.folder)
    return (own or {}) | {"num_speculative_tokens": speculation.drafting.tokens}


def served_model(target: Target, speculation: Speculation | None) -> Target:
    if speculation and speculation.method.in_target:
        return target.model_copy(update={"path": str(speculation.folder), "revision": None})
    return target


def with_users_arguments(ours: dict[str, Any], users: dict[str, Any]) -> dict[str, Any]:
    """Theirs win, key by key within a mapping. They never give a baseline a draft."""
    arguments = dict(ours)
    for name, value in users.items():
        if isinstance(value, dict) and isinstance(ours.get(name), dict):
            arguments[name] = ours[name] | value
        elif name != "speculative_config":
            arguments[name] = value
    return arguments


def serve_command(
    target: Target,
    speculation: Speculation | None,
    about: dict[str, Any],
    grammars: bool = False,
    engine_args: dict[str, Any] | None = None,
) -> str | None:
    """The engine that `evaluate` measures, as a server. `about` is what the draft says of itself.

    What fits the engine to the benchmark is left out: its lengths, batch size and cache settings.
    """
    if speculation and speculation.method.vllm_config(speculation.folder) is None:
        return None
    served = served_model(target, speculation)
    options: dict[str, Any] = {
        "speculative_config": speculation and speculative_config(speculation),
        "revision": served.revision,
        "default_chat_template_kwargs": about.get("template_options", target.template_options),
        "dtype": target.compute_dtype() != "auto" and target.compute_dtype(),
        "trust_remote_code": target.trust_remote_code,
        **(GRAMMARS if grammars else {}),
    }
    ours = {name: value for name, value in options.items() if value}
    arguments = with_users_arguments(ours, target.vllm_args | (engine_args or {}))
    command = ["vllm", "serve", str(arguments.pop("model", served.path))]
    for name, value in arguments.items():
        command += _flag(name, value)
    return shlex.join(command)


def _flag(name: str, value: Any) -> list[str]:
    """An argument of `vllm.LLM`, as the words that `vllm serve` takes for it."""
    flag = name.replace("_", "-")
    if value is None or value == [] or (value is False and name in _ON_ONLY):
        return []
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    items = value if isinstance(value, list) else [value]
    return [f"--{flag}", *(item if isinstance(item, str) else json.dumps(item) for item in items)]
