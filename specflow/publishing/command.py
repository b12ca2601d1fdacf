"""Turns a run's `vllm serve` command into one that a model card may show."""

import json
import re
from collections.abc import Collection
from contextlib import suppress

from specflow.publishing.anonymising import WORD, Anonymiser, is_public_option

_FLAG = re.compile(r"--[\w.-]+")
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e-?\d+)?[kKmMgG]?")
# Any flag may be shown with numbers or without a value. Only these may be shown with a word,
_WORD_FLAGS = {
    "--attention-backend",
    "--chat-template-content-format",
    "--code-revision",
    "--config-format",
    "--distributed-executor-backend",
    "--dtype",
    "--generation-config",
    "--kv-cache-dtype",
    "--load-format",
    "--mamba-cache-dtype",
    "--mamba-ssm-cache-dtype",
    "--max-model-len",
    "--model-impl",
    "--moe-backend",
    "--quantization",
    "--reasoning-parser",
    "--revision",
    "--tokenizer-mode",
    "--tool-call-parser",
}
# and only these with JSON, of which they keep what a config would.
_JSON_FLAGS = {
    "--attention-config",
    "--compilation-config",
    "--hf-overrides",
    "--limit-mm-per-prompt",
    "--override-generation-config",
    "--speculative-config",
    "--structured-outputs-config",
}


def public_command(
    command: list[str], model: str, draft: str, own_templates: Collection[str]
) -> tuple[list[str], list[str]]:
    """Return the command with these names for the two models, and the flags that it cuts or drops.

    `own_templates` are the values of `--chat-template` that come from the target's own files.
    """
    arguments: list[list[str]] = []  # each flag with its values
    for word in command[3:]:
        if _FLAG.fullmatch(word) or not arguments:
            arguments.append([])
        arguments[-1].append(word)

    words, withheld = ["vllm", "serve", model], []
    for flag, *values in arguments:
        anonymiser, mapping = Anonymiser(model), _mapping(values)
        if flag in _JSON_FLAGS and mapping is not None:
            has_draft = flag == "--speculative-config" and "model" in mapping
            public = anonymiser.public(mapping | {"model": ""} if has_draft else mapping)
            words += [flag, json.dumps(public | {"model": draft} if has_draft else public)]
            if anonymiser.left_out:
                withheld.append(flag)
        elif all(_may_show(flag, value, own_templates) for value in values):
            words += [flag, *values]
        else:
            withheld.append(flag)
    return words, withheld


def _mapping(values: list[str]) -> dict[str, object] | None:
    with suppress(ValueError, TypeError):
        (text,) = values
        return dict(json.loads(text))
    return None


def _may_show(flag: str, value: str, own_templates: Collection[str]) -> bool:
    if flag == "--chat-template":
        return value in own_templates
    options = _mapping([value])
    if flag == "--default-chat-template-kwargs" and options:
        return all(is_public_option(name, option) for name, option in options.items())
    return bool(_NUMBER.fullmatch(value) or (flag in _WORD_FLAGS and WORD.fullmatch(value)))
