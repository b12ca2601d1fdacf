"""A LoRA adapter: its files, its base, and the merged model. Only `merging.py` imports torch."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from specflow.base.errors import UserError
from specflow.base.files import check_disk
from specflow.base.hub import WEIGHTS_INDEX, Repository
from specflow.flow.store import build_once

if TYPE_CHECKING:
    from specflow.target.config import Target

ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_WHOLE_WEIGHTS = ("model.safetensors", WEIGHTS_INDEX)


@dataclass(frozen=True)
class Adapter:
    """A PEFT checkpoint, in a folder or on the hub."""

    repository: Repository

    def check(self) -> None:
        """Raise `UserError` unless it can be merged into a model's weights."""
        name, config = self.repository.name, self.repository.read(ADAPTER_CONFIG)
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

    def settings(self) -> dict[str, str | None]:
        """The target's settings that name this adapter, at its present commit."""
        return {"adapter": self.repository.name, "adapter_revision": self.repository.commit}

    def base_settings(self, target: "Target") -> dict[str, str | None]:
        """The settings that put it on the model that it was trained on, if it is `target.path`."""
        self.check()
        if target.adapter:
            raise UserError(
                f"{target.path} is an adapter, and specflow merges only one. Give a model."
            )
        config = self.repository.read(ADAPTER_CONFIG)
        name = config.get("base_model_name_or_path")
        try:
            if not name:
                raise UserError(f"Its {ADAPTER_CONFIG} names none.")
            beside = Path(self.repository.name) / name  # a relative path may start at the adapter
            if not self.repository.commit and beside.is_dir() and not Path(name).is_dir():
                name = beside
            base = {"path": str(name), "revision": config.get("revision")}
            target.model_copy(update=base).repository()
        except UserError as error:
            raise UserError(
                f"{target.path} is a LoRA adapter and must be merged into its base model, which "
                f"cannot be found. Name it with target.path=BASE target.adapter={target.path}.\n"
                + str(error).splitlines()[0].removeprefix("target.path: ")
            ) from None
        return base | self.settings()

    def merged_into(
        self, base: "Target", store: Path, note: Callable[[str], None]
    ) -> AbstractContextManager[Path]:
        """The merged model's folder, which is made once for each store."""
        name = self.repository.name

        def build(folder: Path) -> None:
            from specflow.target.merging import merge
            from specflow.target.size import saved_bytes

            fix = "Free some space, or set store=DIR elsewhere."
            check_disk(f"Merging {name}", saved_bytes(base), store, fix)
            note(f"Merging {name} into {base.path}.")
            merge(base, self, folder)

        sources = [base.repository().identity(), self.repository.identity()]
        return build_once(store, "merged", sources, build)

    def folder(self) -> Path:
        """A local folder with its weights and all its other files."""
        self.repository.file(next(filter(self.repository.has, _ADAPTER_WEIGHTS)))
        return self.repository.folder_without_weights(ADAPTER_CONFIG)
