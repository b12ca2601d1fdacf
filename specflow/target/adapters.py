"""A LoRA adapter's files, and which model they adapt. Imports no torch; `merging.py` does."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError
from specflow.base.hub import Repository

ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_WHOLE_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json")


def is_adapter(repository: Repository) -> bool:
    return repository.has(ADAPTER_CONFIG)


@dataclass(frozen=True)
class Adapter:
    """A PEFT checkpoint, in a folder or on the hub."""

    repository: Repository

    @property
    def config(self) -> dict[str, Any]:
        return self.repository.read(ADAPTER_CONFIG)

    def check(self) -> None:
        """Raise `UserError` unless it can be merged into a model's weights."""
        name, config = self.repository.name, self.config
        if any(map(self.repository.has, _WHOLE_WEIGHTS)):
            raise UserError(
                f"{name} holds both a whole model and an {ADAPTER_CONFIG}, so the adapter may or "
                "may not be merged already. Give a folder with only one of the two."
            )
        kind = "aLoRA" if config.get("alora_invocation_tokens") else config.get("peft_type")
        if kind != "LORA":
            raise UserError(
                f"{name} is an adapter of the type {kind}, and specflow merges only LoRA. "
                "Give a whole model."
            )
        if not any(map(self.repository.has, _ADAPTER_WEIGHTS)):
            raise UserError(f"{name} lacks {_ADAPTER_WEIGHTS[0]}. Download or copy it again.")

    def base_name(self) -> str | None:
        """The model that it was trained on. A relative path may start at the adapter's folder."""
        name = self.config.get("base_model_name_or_path")
        if not name:
            return None
        beside = Path(self.repository.name) / name
        is_beside = not self.repository.commit and beside.is_dir() and not Path(name).is_dir()
        return str(beside if is_beside else name)

    def has_tokenizer(self) -> bool:
        return any(map(self.repository.has, VOCABULARY_FILES))

    def folder(self) -> Path:
        """A local folder with its weights and all its other files."""
        self.repository.file(next(filter(self.repository.has, _ADAPTER_WEIGHTS)))
        return self.repository.folder_without_weights(ADAPTER_CONFIG)
