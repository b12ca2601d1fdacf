"""Says which values of a config or a serve command may be published, and leaves all others out.

Numbers and switches may. Text may if it is a plain word such as "silu", or if its key is known to
hold more than that: a token, a template or a pattern. So no path or secret gets out.
"""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.base.files import read_json, write_json
from specflow.base.hub import WEIGHTS_INDEX
from specflow.base.secrets import refuse_secrets
from specflow.formats.checkpoint import ABOUT_FILE
from specflow.target.model_files import CONFIG_FILES

_WORD = re.compile(r"(torch\.)?[\w-]*")
_DOTTED = re.compile(r"[^/~]*")  # a version, a class, or a model's modules: "re:.*mlp\.gate"
# Any text in which no path starts. A token such as "/think" and a hub name are none.
_PROSE = re.compile(r"(?!.*(?<![\w<>/.])(~\w*/|\.\.?/|/[\w.-]+/|[A-Z]:\\\w)).*", re.DOTALL)
_TEXT_BY_KEY = {  # for the value under such a key, and for all that is nested in it
    r"\w+_(token|regex|pattern)|trainings": _PROSE,
    r"\w+_(version|plan)|architecture|(quantization|compression)_config": _DOTTED,
    r"auto_map": re.compile(r"(\w[\w.-]*/[\w.-]+--)?[\w.]+"),
}
# These shape the prompt or find the weights, so they stay as they are.
_KEYS_KEPT_WHOLE = re.compile(
    r"(chat|response)_template|response_schema|\w+_special_tokens|added_tokens_decoder"
    r"|stop_strings|template_options|weight_map"
)
_KEYS_OF_THE_TARGET = {"target", "name_or_path", "_name_or_path"}
_KEYS_OF_THE_USER = re.compile(r"(\w+_)?(path|dir|folder|file|dataset)s?|grammar")  # even one word
_CONFIGS = {*CONFIG_FILES, WEIGHTS_INDEX, ABOUT_FILE}
_LEFT_OUT = object()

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


@dataclass
class Anonymiser:
    """Makes the public form of JSON data, in which the target is called `target_name`."""

    target_name: str
    left_out: list[str] = field(default_factory=list)  # the keys that it has dropped so far

    def public(self, values: dict[str, Any], allowed: re.Pattern[str] = _WORD) -> dict[str, Any]:
        """Return the entries that may be shown. `allowed` matches the text of an unlisted key."""
        kept = {}
        for key, value in values.items():
            listed = (text for keys, text in _TEXT_BY_KEY.items() if re.fullmatch(keys, key))
            public = self._public_value(key, value, next(listed, allowed))
            if public is _LEFT_OUT or not allowed.fullmatch(key):
                self.left_out.append(key)
            else:
                kept[key] = public
        return kept

    def _public_value(self, key: str, value: Any, allowed: re.Pattern[str]) -> Any:
        if _KEYS_KEPT_WHOLE.fullmatch(key) or not isinstance(value, str | list | dict):
            return value
        if isinstance(value, dict):
            return self.public(value, allowed)
        if isinstance(value, list):
            items = [self._public_value(key, item, allowed) for item in value]
            return _LEFT_OUT if _LEFT_OUT in items else items
        if key in _KEYS_OF_THE_TARGET:
            return self.target_name
        is_allowed = allowed.fullmatch(value) and not _KEYS_OF_THE_USER.fullmatch(key)
        return value if is_allowed and not _is_secret(key, value) else _LEFT_OUT


def _is_public_option(name: str, value: Any) -> bool:
    return bool(_PROSE.fullmatch(str(value))) and not _is_secret(name, str(value))


def check_template_options(options: dict[str, Any]) -> None:
    """They have to be published as they are, or the draft would be served on other prompts."""
    for name, value in options.items():
        if not _is_public_option(name, value):
            raise UserError(
                f"The template option {name} holds a path or a secret, and a draft is published "
                "with its options. Change target.template_options, or do not publish."
            )


def _is_secret(key: str, value: str) -> bool:
    try:
        refuse_secrets({key: value})
    except UserError:
        return True
    return False


def anonymise(folder: Path, anonymiser: Anonymiser, is_whole_model: bool) -> None:
    """Remove what is private from the configs and from the headers of the weights.

    A draft's own config has only its architecture's fields, whose text may be a class's name.
    """
    for file in folder.rglob("*"):
        if file.suffix == ".safetensors":
            _clear_metadata(file)
        elif file.name in _CONFIGS:
            has_names = "quant" in file.name or (file.name == "config.json" and not is_whole_model)
            values = read_json(file)
            public = anonymiser.public(values, _DOTTED if has_names else _WORD)
            if public != values:
                write_json(file, public)


def _clear_metadata(file: Path) -> None:
    """A trainer may note anything there. Padding keeps the header's length, so no tensor moves."""
    with file.open("r+b") as weights:
        length = int.from_bytes(weights.read(8), "little")
        header = json.loads(weights.read(length))
        metadata = header.get("__metadata__") or {}
        if metadata.keys() - {"format"}:
            header["__metadata__"] = {"format": "pt"} if "format" in metadata else {}
            text = json.dumps(header, separators=(",", ":"), ensure_ascii=False)
            weights.seek(8)
            weights.write(text.encode().ljust(length))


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
        return all(_is_public_option(name, option) for name, option in options.items())
    return bool(_NUMBER.fullmatch(value) or (flag in _WORD_FLAGS and _WORD.fullmatch(value)))
