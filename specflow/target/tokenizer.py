"""The target's tokenizer, and which of its files has the chat template."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError, first_line
from specflow.base.hub import Repository
from specflow.target.config import Target
from specflow.target.config_json import text_section

TEKKEN = "tekken.json"  # the vocabulary in Mistral's own format
_PROCESSOR_TEMPLATE = "chat_template.json"  # where older processors saved it
_TRIAL_CHAT: list[dict[str, Any]] = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What's 12 + 345?\n\nÉcris-le."},
    {"role": "assistant", "content": "It is 357."},
    {"role": "user", "content": "Thanks!"},
]


class TargetTokenizer:
    """Turns text into the target's tokens and back, exactly, and adds no token by itself."""

    def __init__(self, target: Target) -> None:
        self.tokenizer = load_tokenizer(target)
        config = target.read_file("config.json")
        # The most tokens that a prompt and its reply can have together.
        self.context: int = text_section(config).get("max_position_embeddings", 2**31)

        # Chat models name their end-of-turn token in any of three places.
        stop_ids = {self.tokenizer.eos_token_id}
        for source in (config, target.read_file("generation_config.json")):
            eos_ids = source.get("eos_token_id")
            stop_ids.update(eos_ids if isinstance(eos_ids, list) else [eos_ids])
        self.stop_ids: list[int] = sorted(stop_ids - {None})

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, tokens: list[int], special: bool = True) -> str:
        """The text of `tokens`. `special` says whether it shows special tokens."""
        text = self.tokenizer.decode(
            tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )
        return str(text)


def load_tokenizer(target: Target) -> Any:
    """Transformers' tokenizer, with the target's chat template if it has one."""
    from transformers import AutoTokenizer

    repository = target.repository()
    template = saved_template(repository)
    needs_tekken = not (template and repository.has("tokenizer_config.json"))
    try:
        if needs_tekken and (tekken := repository.file(TEKKEN)):
            return _from_tekken(tekken, template)
        # Given a tekken.json, Transformers would choose a tokenizer that has no chat template.
        options = target.loading_options() | {"mistral_format": False}
        tokenizer = AutoTokenizer.from_pretrained(target.path, **options)
    except (KeyError, OSError, ValueError) as error:
        raise UserError(f"Cannot load {target.path}'s tokenizer: {first_line(error)}") from None
    tokenizer.chat_template = tokenizer.chat_template or template
    return tokenizer


def _from_tekken(path: Path, template: str | None) -> Any:
    """Convert Mistral's tokenizer. Without `template`, mistral-common writes its rules as one."""
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    if not find_spec("mistral_common"):
        raise UserError(f"Reading {path} needs Mistral's library. Run: pip install mistral-common")
    tokenizer = convert_tekken_tokenizer(str(path), template)
    if template is None and tokenizer.chat_template:
        from mistral_common.protocol.instruct.request import ChatCompletionRequest
        from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

        request = ChatCompletionRequest.from_openai(_TRIAL_CHAT)
        expected = MistralTokenizer.from_file(path).encode_chat_completion(request).tokens
        rendered = tokenizer.apply_chat_template(_TRIAL_CHAT, add_generation_prompt=True)
        if rendered["input_ids"] != expected:
            raise UserError(
                f"The chat template that was made from {path} gives other tokens than Mistral's "
                "tokenizer. Add a chat_template.jinja to its folder."
            )
    return tokenizer


def _tokenizer_template(repository: Repository) -> Any:
    """The template that Transformers' tokenizers find by themselves, or a list of named ones."""
    path = repository.file("chat_template.jinja")
    if path:
        return path.read_text(encoding="utf-8")
    return repository.read("tokenizer_config.json").get("chat_template")


def saved_template(repository: Repository) -> Any:
    """The target's chat template, as its files have it. None if they have none."""
    template = _tokenizer_template(repository)
    if template:
        return template
    path = repository.file(_PROCESSOR_TEMPLATE)
    template = repository.read(_PROCESSOR_TEMPLATE).get("chat_template")
    if path and not isinstance(template, str):
        raise UserError(f'{path} has no text under "chat_template". Restore the file.')
    return template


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
