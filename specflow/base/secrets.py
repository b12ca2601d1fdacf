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

_OUR_VARIABLES = ("HF_TOKEN", "WANDB_API_KEY", "SPECFLOW_API_KEY")
_MIN_SECRET_LENGTH = 8  # a shorter value would blank ordinary text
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
_PAIR = re.compile(
    r"""(?<![\w-])(?=([\w-]+)["']?(=|:\s*|[\s,]+)["'\[]*([^\s"',&;\]}$-][^\s"',&;\]}]{0,200}))"""
)
_VARIABLE_REFERENCE = re.compile(r"""\$\{\s*oc\.env\s*:\s*["']?(\w+)""")
_WORD = re.compile(r"([A-Z]?[a-z]{0,20}|[A-Z]{0,20})\d{0,4}[A-Za-z]{0,3}")  # as in Qwen3 or 70B


def known_secrets() -> list[str]:
    """Return the values of the environment variables that hold secrets."""
    return _secrets_in_environment(_OUR_VARIABLES)


def redact(text: str, secrets: list[str]) -> str:
    """Replace each of the secrets in `text` with asterisks."""
    for secret in secrets:
        text = text.replace(secret, "***")
    return text


def refuse_secrets(values: dict[str, Any]) -> None:
    """Raise `UserError` if a setting, at any depth, looks like a secret. The error never quotes it.

    Interpolations may be filled in or not, and a value may be the raw text of an override.
    """
    settings = list(_leaves(values, ()))
    key_variables = [text for path, text in settings if _names_key_variable(path[-1])]
    secrets = _secrets_in_environment([*_OUR_VARIABLES, *key_variables])
    for path, text in settings:
        key = ".".join(path)
        if _text_holds_secret(key, secrets):
            raise _refusal("The name of a setting")
        if _names_key_variable(path[-1]) and not _is_variable_name(text):
            raise UserError(
                f"'{key}' holds a secret, it seems, and not the name of an environment variable. "
                "Put the key in a variable such as SPECFLOW_API_KEY, and give that name here."
            )
        if any(_is_secret(name, text) for name in path) or _text_holds_secret(text, secrets):
            raise _refusal(f"'{key}'")


def _refusal(subject: str) -> UserError:
    return UserError(
        f"{subject} holds a secret, which would be saved with the run. Leave it out, and "
        "use the environment: HF_TOKEN, WANDB_API_KEY or SPECFLOW_API_KEY."
    )


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield each value as text, with the names that lead to it. A list's items have its name."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _leaves(item, (*path, *str(name).split(".")))
    elif isinstance(value, list | tuple):
        for previous, item in zip([None, *value], value, strict=False):
            follows_flag = isinstance(previous, str) and re.fullmatch(r"--[\w-]+", previous)
            yield from _leaves(f"{previous} {item}" if follows_flag else item, path)
    elif path:
        yield path, str(value)


def _plain_name(name: str) -> str:
    return re.sub(r"[^a-z]", "", name.lower())


def _is_secret(name: str, value: str) -> bool:
    """Return whether a value is a secret, going by the name under which it stands."""
    name = _plain_name(name)
    if value.lower() in ("none", "null", "true", "false", "", "[]", "{}"):
        return False
    if _SECRET_NAME.search(name):
        return True
    if _ORDINARY_NAME.search(name) or not re.fullmatch(r"[\w.+/=~:-]+", value):
        return False
    if name.endswith("token"):  # a tokenizer's tokens are short, or stand in brackets
        return len(value) >= _MIN_RANDOM_LENGTH and not re.fullmatch(r"[\d.e+-]+", value)
    return name.endswith("key") and _looks_random(value)


def _text_holds_secret(text: str, secrets: list[str]) -> bool:
    if _SECRET_SHAPE.search(text) or any(secret in text for secret in secrets):
        return True
    for variable in _VARIABLE_REFERENCE.findall(text):
        value = os.environ.get(variable, "unset")
        if _is_secret(variable, value) or value in secrets:
            return True
    for name, separator, value in _PAIR.findall(text):
        # "The password: ask for it" may be part of a prompt.
        is_prose = not (separator in ("=", ":") or name.startswith("--") or f'"{name}":' in text)
        is_assigned = not is_prose or (":" in separator and _looks_random(value))
        if is_assigned and _is_secret(name, value):
            return True
    return False


def _names_key_variable(name: str) -> bool:
    """Return whether a setting, such as `api_key_env`, names the variable that holds a secret."""
    stem = _plain_name(name).removesuffix("env")
    return stem != _plain_name(name) and bool(_SECRET_NAME.search(stem))


def _is_variable_name(text: str) -> bool:
    if text in ("None", "null", "") or "${" in text:  # an interpolation is checked once filled in
        return True
    return all(
        name in os.environ or (re.fullmatch(r"[A-Z_][A-Z0-9_]*", name) and _is_words(name))
        for name in re.findall(r"""[^,'"]+""", text)  # a sweep has several
    )


def _is_words(text: str) -> bool:
    return all(_WORD.fullmatch(part) for part in re.findall(r"[A-Za-z0-9]+", text))


def _looks_random(text: str) -> bool:
    return len(text) >= _MIN_RANDOM_LENGTH and not _is_words(text)


def _secrets_in_environment(our_variables: Iterable[str]) -> list[str]:
    """Return the values of `our_variables`, and those of other programs' secret variables.

    A password such as "specflow" is also an ordinary word in settings, paths and results. So ours
    count unless they are a single word, and other programs' only if they look random.
    """
    ours = [os.environ.get(name, "").strip() for name in our_variables]
    others = [value for name, value in os.environ.items() if _is_secret(name, value)]
    return [
        *(value for value in ours if len(value) >= _MIN_SECRET_LENGTH and not _is_one_word(value)),
        *(value for value in others if _looks_random(value) and not value.startswith("/")),
    ]


def _is_one_word(text: str) -> bool:
    return len(text) < _MIN_RANDOM_LENGTH and text.isalpha()
