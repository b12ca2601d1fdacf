"""Find a model's files: a local folder, or a pinned revision on the Hugging Face hub."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from specflow.base.errors import DEMO_HINT, UserError, first_line
from specflow.base.files import digest, file_digest, read_json
from specflow.base.revisions import (
    hub_error,
    is_commit,
    is_documentation,
    newest_commit,
    pinned_commit,
)

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
BESIDE_WEIGHTS = {".json", ".jinja", ".model", ".txt", ".py", ".tiktoken"}
_CONTENT = {".safetensors", ".bin", *BESIDE_WEIGHTS}
_INDEX = "model.safetensors.index.json"
_TO_SERVE = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")


@dataclass(frozen=True)
class Repository:
    name: str  # a hub name, or an absolute path
    commit: str | None = None  # None for a folder

    def file(self, name: str) -> Path | None:
        """One file, downloaded if need be. None if the repository does not have it."""
        if self.commit is None:
            path = Path(self.name) / name
            return path if path.is_file() else None
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        cached = try_to_load_from_cache(self.name, name, revision=self.commit)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        # The listing decides: a mirror may answer for an absent file as for a forbidden one.
        if name not in (_listing(self.name, self.commit) or {}):
            return None
        if error := hub_error(self.name, self.commit, "model"):
            raise _refusal(self.name, error, name) from error
        try:
            return Path(hf_hub_download(self.name, name, revision=self.commit))
        except Exception as error:
            raise _refusal(self.name, error, name) from error

    def read(self, name: str) -> dict[str, Any]:
        """A JSON file; empty if the repository does not have it."""
        path = self.file(name)
        try:
            return dict(read_json(path)) if path else {}
        except (ValueError, TypeError) as error:
            raise UserError(f"{path} is not a JSON object ({error}). Restore the file.") from None

    def folder(self) -> Path:
        """A local folder with the model's weights, configs and tokenizer."""
        if self.commit:
            weights = self.read(_INDEX).get("weight_map", {}).values() or ["model.safetensors"]
            for name in sorted(set(weights)):
                if self.file(name) is None:
                    raise UserError(f"{self.name} lacks {name}. Download it, or check the network.")
            listed = _listing(self.name, self.commit) or {}
            beside = [
                name for name in listed if "/" not in name and Path(name).suffix in BESIDE_WEIGHTS
            ]
            # Without the hub, a download that only Transformers made has to do.
            for name in _TO_SERVE if hub_error(self.name, self.commit, "model") else beside:
                self.file(name)
        return (self.file("config.json") or Path()).parent

    def identity(self) -> str:
        if self.commit:
            return f"{self.name}@{self.commit}"
        files = [f for f in Path(self.name).iterdir() if f.suffix in _CONTENT and f.is_file()]
        return digest({file.name: file_digest(file) for file in files})


def find_repository(name: str, revision: str | None, setting: str) -> Repository:
    """The model that `name` stands for. `setting` is the key to blame if there is none."""
    path = Path(name).expanduser()
    if path.is_dir():
        repository = Repository(str(path.resolve()))
    elif path.exists() or not _HUB_NAME.fullmatch(name):
        raise UserError(f"{setting}: '{name}' is not a folder. Give a model's folder or hub name.")
    else:
        repository = Repository(name, _commit(name, revision))
    if repository.file("config.json") is None:
        if repository.commit and (error := hub_error(name, repository.commit, "model")):
            raise _refusal(name, error, "config.json")
        raise UserError(f"{setting}: '{name}' has no config.json. Point it at a model's folder.")
    return repository


def _commit(name: str, revision: str | None) -> str:
    if revision and is_commit(revision):
        return revision
    newest, error = newest_commit(name, revision, "model"), hub_error(name, revision, "model")

    def can_keep(earlier: str) -> bool:
        from huggingface_hub import try_to_load_from_cache

        if error and not try_to_load_from_cache(name, "config.json", revision=earlier):
            return False
        now, then = newest and _files_read(name, newest), _files_read(name, earlier)
        return now == then if now and then else bool(error)

    if commit := pinned_commit(name, revision, "model", newest, can_keep):
        return commit
    raise _refusal(name, error or OSError("it names no commit"), "config.json")


def _files_read(name: str, commit: str) -> dict[str, Any]:
    return {
        path: content
        for path, content in (_listing(name, commit) or {}).items()
        if Path(path).suffix in _CONTENT
        and Path(path).parent.name in ("", "additional_chat_templates")
        and not is_documentation(path)
    }


@cache
def _listing(name: str, commit: str) -> dict[str, tuple[int, str]] | None:
    """Each file's size and hash. None if the hub is down, and no download has listed them."""
    from huggingface_hub import RepoFile, errors, get_cached_repo_tree, list_repo_tree

    try:
        tree: list[Any] = get_cached_repo_tree(name, revision=commit)
    except errors.CachedRepoTreeNotFoundError:
        if hub_error(name, commit, "model"):
            return None
        try:
            tree = list(list_repo_tree(name, revision=commit, recursive=True))
        except Exception as error:
            raise _refusal(name, error, "list of files") from error
    return {file.path: (file.size, file.blob_id) for file in tree if isinstance(file, RepoFile)}


def _refusal(name: str, error: BaseException, file: str) -> UserError:
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    if getattr(response, "status_code", None) in (401, 403, 404):
        problem = (
            f"'{name}' is not a folder, and the hub refuses it: it is gated, private or misspelt. "
            f"If gated, ask for access at https://huggingface.co/{name} and run `hf auth login`."
        )
    else:
        problem = (
            f"'{name}' is not a folder, and its {file} could not be fetched from the hub "
            f"({first_line(error)}). Check the network, or give a local folder."
        )
    return UserError(f"{problem}\n{DEMO_HINT}")
