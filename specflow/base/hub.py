"""Find a model's files: a local folder, or a pinned revision on the Hugging Face hub."""

import re
from contextlib import suppress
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
    is_refusal,
    newest_commit,
    pinned_commit,
    refusal,
)

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
# The suffixes of a model's other files: its configs, tokenizer, chat template and code.
BESIDE_WEIGHTS = {".json", ".jinja", ".model", ".txt", ".py", ".tiktoken"}
NAMED_TEMPLATES = "additional_chat_templates"  # a subfolder, with templates such as tool_use
_WEIGHTS = re.compile(r".+\.(safetensors|bin)|mask_embedding\.pt")
_PUBLISHED = "published.json"  # has the SHA-256 of each file that `publish` wrote
_WEIGHTS_INDEX = "model.safetensors.index.json"
_NEEDED_TO_SERVE = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")


@dataclass(frozen=True)
class Repository:
    """A model's files, in a local folder or at one commit on the hub."""

    name: str  # a hub name, or an absolute path
    commit: str | None = None  # None for a folder

    def file(self, name: str) -> Path | None:
        """Return one file, downloaded if need be, or None if the repository does not have it.

        Weights that are no longer as they were published are refused.
        """
        path = self._find(name)
        may_be_absent = name.endswith(".bin")  # the hashes of a draft's prompts, which are private
        if _WEIGHTS.fullmatch(name) and (path or not may_be_absent):
            published = self._published_digests().get(name)
            if published and (path is None or file_digest(path) != published):
                fault = "is missing" if path is None else f"differs from its hash in {_PUBLISHED}"
                raise UserError(
                    f"{self.name} is damaged: {name} {fault}. Copy or publish it again or, if you "
                    f"changed it on purpose, delete {_PUBLISHED}."
                )
        return path

    def _published_digests(self) -> dict[str, str]:
        """Those of this model's own files. A merged target is published in its draft's folder."""
        owner, folder, subfolder = self, Path(self.name), Path()
        if self.commit is None and folder.name == "target" and not self._find(_PUBLISHED):
            owner, subfolder = Repository(str(folder.parent)), Path(folder.name)
        digests = owner.read(_PUBLISHED).get("sha256")
        listed = digests.items() if isinstance(digests, dict) else []
        return {Path(name).name: value for name, value in listed if Path(name).parent == subfolder}

    def _find(self, name: str) -> Path | None:
        if self.commit is None:
            path = Path(self.name) / name
            return path if path.is_file() else None
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        cached = try_to_load_from_cache(self.name, name, revision=self.commit)
        if cached is not None:  # a path, or the cache's note that there is no such file
            return Path(cached) if isinstance(cached, str) else None
        # The listing decides: a mirror may answer for an absent file as for a forbidden one.
        listing = _listing(self.name, self.commit)
        if listing is not None and name not in listing:
            return None
        error = hub_error(self.name, self.commit, "model")
        if listing is None and not is_refusal(error):
            return None  # without the hub, the files in the cache are all that there is
        if error:
            raise _download_error(self.name, error, name) from error
        try:
            return Path(hf_hub_download(self.name, name, revision=self.commit))
        except Exception as error:
            raise _download_error(self.name, error, name) from error

    def has(self, name: str) -> bool:
        """Return whether the repository has a file, without downloading it."""
        listing = _listing(self.name, self.commit) if self.commit else None
        return self.file(name) is not None if listing is None else name in listing

    def file_names(self) -> list[str]:
        """Return the names of the files at the top level. Without the hub, those in the cache."""
        listing = _listing(self.name, self.commit) if self.commit else None
        if listing is not None:
            return sorted(name for name in listing if "/" not in name)
        folder = (self.file("config.json") or Path(self.name, "config.json")).parent
        return sorted(path.name for path in folder.iterdir() if path.is_file())

    def read(self, name: str) -> dict[str, Any]:
        """Return a JSON file's content, which is empty if the repository lacks the file."""
        path = self.file(name)
        try:
            return dict(read_json(path)) if path else {}
        except (ValueError, TypeError) as error:
            raise UserError(f"{path} is not a JSON object ({error}). Restore the file.") from None

    def folder(self) -> Path:
        """Return a local folder with the model's weights, configs and tokenizer."""
        if self.commit:
            self._download_weights()
        return self.folder_without_weights("config.json")

    def folder_without_weights(self, config_name: str) -> Path:
        """Return a local folder with the file `config_name`, other configs and the tokenizer."""
        if self.commit:
            self._download_other_files(self.commit)
        return (self.file(config_name) or Path()).parent

    def weight_file_names(self) -> list[str]:
        weight_map = self.read(_WEIGHTS_INDEX).get("weight_map", {})
        return sorted(set(weight_map.values())) or ["model.safetensors"]

    def _download_weights(self) -> None:
        for name in self.weight_file_names():
            if self.file(name) is None:
                raise UserError(f"{self.name} lacks {name}. Download it, or check the network.")

    def _download_other_files(self, commit: str) -> None:
        if hub_error(self.name, commit, "model"):
            # Without the hub, the few files that Transformers has downloaded must be enough.
            names = list(_NEEDED_TO_SERVE)
        else:
            files = _model_files(self.name, commit)
            names = [name for name in files if Path(name).suffix in BESIDE_WEIGHTS]
        for name in names:
            self.file(name)

    def identity(self) -> str:
        """Return what stands for the model in cache keys: its commit, or a hash of its files."""
        if self.commit:
            return f"{self.name}@{self.commit}"
        folder = Path(self.name)
        for name in self._published_digests():
            self.file(name)  # for its check, which a run with only cached stages needs too
        names = [path.name for path in folder.iterdir() if _is_model_file(path.name)]
        names = [name for name in names if not is_documentation(name)] + self._files_in_subfolders()
        paths = {name: folder / name for name in names}
        return digest({name: file_digest(path) for name, path in paths.items() if path.is_file()})

    def _files_in_subfolders(self) -> list[str]:
        """Those that Transformers reads: further chat templates, and any weights that lie there."""
        templates = (Path(self.name) / NAMED_TEMPLATES).glob("*.jinja")
        nested_weights = {name for name in self.weight_file_names() if "/" in name}
        return sorted({f"{NAMED_TEMPLATES}/{path.name}" for path in templates} | nested_weights)


def find_repository(
    name: str, revision: str | None, setting: str, configs: tuple[str, ...] = ("config.json",)
) -> Repository:
    """Find the model in the folder or hub repository `name`. Errors name the key `setting`.

    It has to have one of the files `configs`.
    """
    path = Path(name).expanduser()
    if path.is_dir():
        repository = Repository(str(path.resolve()))
    elif path.exists() or not _HUB_NAME.fullmatch(name):
        raise UserError(f"{setting}: '{name}' is not a folder. Give a model's folder or hub name.")
    else:
        repository = Repository(name, _resolve_commit(name, revision))
    if not any(map(repository.file, configs)):
        if repository.commit and (error := hub_error(name, repository.commit, "model")):
            raise _download_error(name, error, configs[0])
        raise UserError(f"{setting}: '{name}' has no {configs[0]}. Point it at a model's folder.")
    return repository


def file_on_this_machine(name: str, revision: str | None, file: str) -> Path | None:
    """Return a file of the model `name`, from its folder or the hub's cache. No hub is asked."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(OSError, ValueError):  # it is no path, or no hub name
        if Path(name, file).is_file():
            return Path(name, file)
        cached = try_to_load_from_cache(name, file, revision=revision)
        return Path(cached) if isinstance(cached, str) else None
    return None


def check_confirmed(name: str, revision: str | None) -> None:
    """Refuse a gate's baseline on the hub if it is only as the hub's cache last saw it."""
    from huggingface_hub import is_offline_mode

    repository = find_repository(name, revision, "gate.baseline")
    if repository.commit is None or is_commit(revision) or is_offline_mode():
        return
    if error := hub_error(name, revision, "model"):
        raise UserError(
            f"The hub does not confirm which commit of the baseline {name} is the newest "
            f"({first_line(error)}). Try again, or set HF_HUB_OFFLINE=1 to compare with the copy "
            f"here, of commit {repository.commit}."
        )


def _resolve_commit(name: str, revision: str | None) -> str:
    """Return the commit to use for a branch or tag. `revisions.py` explains the choice."""
    if revision and is_commit(revision):
        return revision
    newest = newest_commit(name, revision, "model")
    error = hub_error(name, revision, "model")

    def can_keep(earlier: str) -> bool:
        """Return whether the commit that the store used before is as good as the newest."""
        from huggingface_hub import try_to_load_from_cache

        configs = ("config.json", "adapter_config.json")
        cached = (try_to_load_from_cache(name, file, revision=earlier) for file in configs)
        if error and not any(cached):
            return False
        newest_files = _model_files(name, newest) if newest else {}
        earlier_files = _model_files(name, earlier)
        if newest_files and earlier_files:
            return newest_files == earlier_files
        return error is not None  # with nothing to compare, keep it only while the hub is down

    if commit := pinned_commit(name, revision, "model", newest, can_keep):
        return commit
    raise _download_error(name, error or OSError("it names no commit"), "config.json")


def _is_model_file(name: str) -> bool:
    return Path(name).suffix in BESIDE_WEIGHTS or bool(_WEIGHTS.fullmatch(name))


def _model_files(name: str, commit: str) -> dict[str, Any]:
    """Return the size and hash of each file that specflow may read."""
    return {
        path: content
        for path, content in (_listing(name, commit) or {}).items()
        if _is_model_file(path)
        and Path(path).parent.name in ("", NAMED_TEMPLATES)
        and not is_documentation(path)
    }


@cache
def _listing(name: str, commit: str) -> dict[str, tuple[int, str]] | None:
    """Return each file's size and hash, or None if the hub is down and no listing is cached."""
    from huggingface_hub import RepoFile, errors, get_cached_repo_tree, list_repo_tree

    try:
        tree: list[Any] = get_cached_repo_tree(name, revision=commit)
    except errors.CachedRepoTreeNotFoundError:
        if hub_error(name, commit, "model"):
            return None
        try:
            tree = list(list_repo_tree(name, revision=commit, recursive=True))
        except Exception as error:
            raise _download_error(name, error, "list of files") from error
    return {file.path: (file.size, file.blob_id) for file in tree if isinstance(file, RepoFile)}


def _download_error(name: str, error: BaseException, file: str) -> UserError:
    if is_refusal(error):
        return refusal(name, error)
    return UserError(
        f"'{name}' is not a folder, and its {file} could not be fetched from the hub "
        f"({first_line(error)}). Check the network, or give a local folder.\n{DEMO_HINT}"
    )
