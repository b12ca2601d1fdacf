"""Keep access tokens and passwords out of everything that is saved.

Hydra, W&B and the store all record settings, so a secret is refused as a setting, and has to come
from the environment. The secrets in the environment are blanked out of logs.

A secret is known by its name, by its shape, or by being the value of a secret variable. Names are
compared in lower case and without punctuation, so `api-key`, `API_KEY` and `apiKey` are one name.
"""

import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from specflow.base.errors import UserError

_OUR_VARIABLES = ("HF_TOKEN", "WANDB_API_KEY", "SPECFLOW_API_KEY", "SPECFLOW_TOKEN")
_TOO_ORDINARY = re.compile(r".{0,7}|[A-Za-z]{0,11}")  # such a value would blank ordinary text
_MIN_RANDOM_LENGTH = 12

_SECRET_NAME = re.compile(
    r"^token$|(passw(or)?d|passphrase|secret|credential|authorization|cookie"
    r"|(api|access|secret|private|auth|account|subscription|wandb|openai)key"
    r"|(api|access|secret|private|auth|bearer|session|refresh|hf|hub|gitlab|slack)token)s?$"
)
# Any other name that ends in "token" or "key" is judged by its value, except for these.
_ORDINARY_NAME = re.compile(
    r"(bos|eos|eot|pad|unk|sep|cls|mask|stop|start|end|special|image|video|audio)token$"
    r"|(cache|store|artifact|public)key$"
)
_SECRET_SHAPE = re.compile(
    r"(?<![A-Za-z0-9])("
    r"hf_[A-Za-z0-9]{30}|wandb_v1_\w{20}|sk-[\w-]{0,200}[A-Za-z0-9]{20}"  # the hub, W&B, LLM APIs
    r"|gh[opsur]_[A-Za-z0-9]{30}|github_pat_\w{30}|glpat-[\w-]{20}|xox[abprs]-[\w-]{20}"
    r"|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35}|eyJ[\w-]{10,}\.eyJ"  # AWS, Google, a JSON web token
    r"|[Bb]earer (?=\S*\d)\S{8}|BEGIN [A-Z ]*PRIVATE KEY"
    r"|(?i:https?)://[^/\s@]+@)"  # a token may stand in the place of the user's name
    r"|://[^/\s:@]*:(?!\d+/)[^\s@]+@"
    r"|[?&](?i:key|auth|jwt|sig|[\w-]*signature)=[^&\s]"
)
# Inside a text: NAME=VALUE, NAME: VALUE or --NAME VALUE. As a lookahead, it finds nested ones too.
# No value starts with a brace, so a schema's `password: {type: string}` is not one.
_PAIR = re.compile(
    r"""(?<![\w-])(?=([\w-]+)["']?(=|:\s*|[\s,]+)["'\[]*([^\s"',&;\]{}$-][^\s"',&;\]}]{0,200}))"""
)
_VARIABLE_REFERENCE = re.compile(r"""\$\{\s*oc\.env\s*:\s*["']?(\w+)""")
_WORD = re.compile(r"([A-Z]?[a-z]{0,20}|[A-Z]{0,20})\d{0,4}[A-Za-z]{0,3}")  # as in Qwen3 or 70B
# A JSON schema may call a property "password". These parts of a dotted key are a schema's names.
_GRAMMAR = re.compile(r"\b(generate|eval)\.grammar\b")
_SCHEMA_NAMES = re.compile(r"\b(tools|template_options|properties)\..*\.")


def known_secrets(variables: Iterable[str] = ()) -> list[str]:
    """Return the values of our secret variables, of these `variables`, and of other programs'.

    A password such as "specflow" is also an ordinary word in settings, paths and results. So ours
    count unless they are short or a single word, and other programs' only if they look random.
    """
    ours = [os.environ.get(name, "").strip() for name in (*_OUR_VARIABLES, *variables)]
    others = [value for name, value in os.environ.items() if _is_secret(name, value)]
    return [
        *(value for value in ours if not _TOO_ORDINARY.fullmatch(value)),
        *(value for value in others if _looks_random(value) and not value.startswith("/")),
    ]


def redact(text: str, secrets: list[str]) -> str:
    """Replace each of the secrets in `text` with asterisks."""
    for secret in secrets:
        text = text.replace(secret, "***")
    return text


def refuse_secrets(values: dict[str, Any]) -> None:
    """Raise `UserError` if a setting, at any depth, looks like a secret. The error never quotes it.

    Interpolations may be filled in or not, and a value may be the raw text of an override.
    """
    settings = list(_leaves(values))
    secrets = known_secrets(text for key, text in settings if key.endswith("api_key_env"))
    for key, text in settings:
        is_in_key = _SECRET_SHAPE.search(key) or redact(key, secrets) != key
        is_in_text = _SECRET_SHAPE.search(text) or redact(text, secrets) != text
        if is_in_key or is_in_text or any(_is_secret(*pair) for pair in _named_values(key, text)):
            subject = "The name of a setting" if is_in_key else f"'{key}'"
            raise UserError(
                f"{subject} holds a secret, which would be saved with the run. Leave it out, and "
                "use the environment: HF_TOKEN, WANDB_API_KEY or SPECFLOW_API_KEY. api_key_env "
                "takes the name of a variable, not the key."
            )


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield each value as text, after its dotted key. A list's items have the list's key."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _leaves(item, f"{key}.{name}".removeprefix("."))
    elif isinstance(value, list | tuple):
        for previous, item in zip([None, *value], value, strict=False):
            follows_flag = isinstance(previous, str) and re.fullmatch(r"--[\w-]+", previous)
            yield from _leaves(f"{previous} {item}" if follows_flag else item, key)
    else:
        yield key, str(value)


def _named_values(key: str, text: str) -> Iterator[tuple[str, str]]:
    """Yield each name that a setting has or holds, with the value that stands under it."""
    for variable in _VARIABLE_REFERENCE.findall(text):
        yield variable, os.environ.get(variable, "unset")
    if _GRAMMAR.search(key):
        return
    for name in _SCHEMA_NAMES.sub("", key).split("."):
        yield name, text
    for name, separator, value in _PAIR.findall(text):
        # "The password: ask for it" may be part of a prompt.
        is_assigned = separator in ("=", ":") or name.startswith("--") or f'"{name}":' in text
        if is_assigned or (":" in separator and _looks_random(value)):
            yield name, value


def _is_secret(name: str, value: str) -> bool:
    """Return whether a value is a secret, going by the name under which it stands."""
    name = re.sub(r"[^a-z]", "", name.lower())
    if value.lower() in ("none", "null", "true", "false", "", "[]", "{}"):
        return False
    if _SECRET_NAME.search(name):
        return True
    if name == "apikeyenv" and "${" not in value:  # an interpolation is checked once filled in
        return not all(map(_is_variable_name, re.findall(r"""[^,'"]+""", value)))  # as in a sweep
    if _ORDINARY_NAME.search(name) or not re.fullmatch(r"[\w.+/=~:-]+", value):
        return False
    if name.endswith("token"):  # a tokenizer's tokens are short, or stand in brackets
        return len(value) >= _MIN_RANDOM_LENGTH and not re.fullmatch(r"[\d.e+-]+", value)
    return name.endswith("key") and _looks_random(value)


def _is_variable_name(text: str) -> bool:
    return text in os.environ or bool(re.fullmatch(r"[A-Z_][A-Z0-9_]*", text) and _is_words(text))


def _is_words(text: str) -> bool:
    return all(_WORD.fullmatch(part) for part in re.findall(r"[A-Za-z0-9]+", text))


def _looks_random(text: str) -> bool:
    return len(text) >= _MIN_RANDOM_LENGTH and not _is_words(text)
