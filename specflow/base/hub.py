"""Find a model's files: a local folder, or a pinned revision on the Hugging Face hub."""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specflow.base.errors import UserError, first_line
from specflow.base.files import digest, file_digest, read_json
from specflow.base.processes import spawn
from specflow.base.revisions import (
    download_error,
    hub_error,
    is_commit,
    is_documentation,
    is_refusal,
    list_files,
    resolve_commit,
)
from specflow.base.standalone.specflow_parent import die_with_parent

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
# The suffixes of a model's other files: its configs, tokenizer, chat template and code.
BESIDE_WEIGHTS = {".json", ".jinja", ".model", ".txt", ".py", ".tiktoken"}
NAMED_TEMPLATES = "additional_chat_templates"  # a subfolder, with templates such as tool_use
_WEIGHTS = re.compile(r".+\.(safetensors|bin)|mask_embedding\.pt")
FILE_LIST = "published.json"  # has the SHA-256 of each file that `publish` wrote
WEIGHTS_INDEX = "model.safetensors.index.json"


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
                fault = "is missing" if path is None else f"differs from its hash in {FILE_LIST}"
                raise UserError(
                    f"{self.name} is damaged: {name} {fault}. Copy or publish it again or, if you "
                    f"changed it on purpose, delete {FILE_LIST}."
                )
        return path

    def _published_digests(self) -> dict[str, str]:
        """Those of this model's own files. A merged target is published in its draft's folder."""
        owner, folder, subfolder = self, Path(self.name), Path()
        if self.commit is None and folder.name == "target" and not self._find(FILE_LIST):
            owner, subfolder = Repository(str(folder.parent)), Path(folder.name)
        digests = owner.read(FILE_LIST).get("sha256")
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
        listing = self._listing()
        if listing is not None and name not in listing:
            return None
        error = hub_error(self.name, self.commit, "model")
        if listing is None and not is_refusal(error):
            return None  # without the hub, the files in the cache are all that there is
        if error:
            raise download_error(self.name, error, name) from error
        try:
            return Path(hf_hub_download(self.name, name, revision=self.commit))
        except Exception as error:
            raise download_error(self.name, error, name) from error

    def _listing(self) -> dict[str, str] | None:
        return list_files(self.name, self.commit, "model") if self.commit else None

    def has(self, name: str) -> bool:
        """Return whether the repository has a file, without downloading it."""
        listing = self._listing()
        return self.file(name) is not None if listing is None else name in listing

    def file_names(self) -> list[str]:
        """Return the names of the files at the top level. Without the hub, those in the cache."""
        listing = self._listing()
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
        for name in self.weight_file_names() if self.commit else []:
            if self.file(name) is None:
                raise UserError(f"{self.name} lacks {name}. Download it, or check the network.")
        return self.folder_without_weights("config.json")

    def folder_without_weights(self, config_name: str) -> Path:
        """Return a local folder with the file `config_name`, other configs and the tokenizer."""
        # Without the hub, the files that are in the cache must be enough.
        if self.commit and not hub_error(self.name, self.commit, "model"):
            for name in _model_files(self.name, self.commit):
                if Path(name).suffix in BESIDE_WEIGHTS:
                    self.file(name)
        return (self.file(config_name) or Path()).parent

    def weight_file_names(self) -> list[str]:
        weight_map = self.read(WEIGHTS_INDEX).get("weight_map", {})
        return sorted(set(weight_map.values())) or ["model.safetensors"]

    def identity(self) -> str:
        """Return what stands for the model in cache keys: a hash of the files that are read."""
        if self.commit:
            return _hub_identity(self.name, self.commit)
        folder = Path(self.name)
        for name in self._published_digests():
            self.file(name)  # for its check, which a run with only cached stages needs too
        names = [path.name for path in folder.iterdir() if _is_model_file(path.name)]
        names = [name for name in names if not is_documentation(name)] + self.files_in_subfolders()
        paths = {name: folder / name for name in names}
        return digest({name: file_digest(path) for name, path in paths.items() if path.is_file()})

    def files_in_subfolders(self) -> list[str]:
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
        repository = Repository(name, resolve_commit(name, revision, "model", _hub_identity))
        if repository.commit is None:
            raise download_error(name, hub_error(name, revision, "model") or OSError(), configs[0])
    if not any(map(repository.file, configs)):
        if repository.commit and (error := hub_error(name, repository.commit, "model")):
            raise download_error(name, error, configs[0])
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


def _is_model_file(name: str) -> bool:
    return Path(name).suffix in BESIDE_WEIGHTS or bool(_WEIGHTS.fullmatch(name))


def _model_files(name: str, commit: str) -> dict[str, str]:
    """Return the blob id of each file that specflow may read."""
    return {
        path: blob_id
        for path, blob_id in (list_files(name, commit, "model") or {}).items()
        if _is_model_file(path)
        and (Path(path).parent.name in ("", NAMED_TEMPLATES) or path.endswith(".safetensors"))
        and not is_documentation(path)
    }


def _hub_identity(name: str, commit: str) -> str:
    """Without the hub or a cached list of the files, the commit has to stand for them."""
    return digest(_model_files(name, commit) or f"{name}@{commit}")


@contextmanager
def downloading(model: Repository) -> Iterator[None]:
    """Download a model's weights in another process, while an earlier stage runs.

    The stage that needs the files waits on the hub cache's locks, and reports any error.
    """
    if model.commit is None:
        yield
        return
    command = [sys.executable, "-m", __name__, model.name, model.commit]
    with spawn(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        yield


if __name__ == "__main__":  # the process of `downloading`
    die_with_parent()
    Repository(*sys.argv[1:]).folder()
