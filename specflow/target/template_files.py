"""Which file holds the target's chat template, and how vLLM is told to use the same one."""

from typing import Any

from specflow.base.errors import UserError
from specflow.base.hub import Repository

TEKKEN = "tekken.json"  # the vocabulary in Mistral's own format
_PROCESSOR_TEMPLATE = "chat_template.json"  # where older processors saved it


def _tokenizer_template(repository: Repository) -> Any:
    """The template that Transformers' tokenizers find by themselves, or a list of named ones."""
    if path := repository.file("chat_template.jinja"):
        return path.read_text(encoding="utf-8")
    return repository.read("tokenizer_config.json").get("chat_template")


def _processor_template(repository: Repository) -> str | None:
    path = repository.file(_PROCESSOR_TEMPLATE)
    if path is None:
        return None
    template = repository.read(_PROCESSOR_TEMPLATE).get("chat_template")
    if not isinstance(template, str):
        raise UserError(f'{path} has no text under "chat_template". Restore the file.')
    return template


def saved_template(repository: Repository) -> Any:
    """The target's chat template, as its files have it. None if they have none."""
    return _tokenizer_template(repository) or _processor_template(repository)


def vllm_template_arguments(repository: Repository) -> dict[str, str]:
    """The arguments with which `vllm serve` renders a chat as specflow does.

    Left to itself, vLLM takes Mistral's tokenizer or not by the names of the weight files, and
    reads chat_template.json only for a model with a processor, and a request without tools.
    """
    template = saved_template(repository)
    arguments = {}
    if repository.has(TEKKEN):
        arguments["tokenizer_mode"] = "hf" if template else "mistral"
        if template and not repository.has("tokenizer_config.json"):  # which would name these
            tokens = "{% set bos_token = '<s>' %}{% set eos_token = '</s>' %}"
            return arguments | {"chat_template": tokens + template}
    of_processor = repository.read(_PROCESSOR_TEMPLATE).get("chat_template")
    if isinstance(template, str) and of_processor not in (None, _tokenizer_template(repository)):
        arguments["chat_template"] = template
    return arguments
