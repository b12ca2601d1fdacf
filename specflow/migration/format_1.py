"""Find what an earlier release stored for a stage, by making the key that the release gave it.

That key has the content of the stage's files, so what is found is for the files as they are now.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specflow.base.files import digest, file_digest, read_json
from specflow.base.hub import BESIDE_WEIGHTS, Repository
from specflow.base.sources import source_digests
from specflow.data.config import Data
from specflow.drafts.config import Method
from specflow.drafts.dflash.config import DFlash
from specflow.drafts.eagle3.config import Eagle3
from specflow.flow.manifest import read_manifest
from specflow.flow.stage import Stage
from specflow.flow.store import ATTEMPT, Artifact, shared_path
from specflow.generation.config import Generation, replies_identity
from specflow.stages import Generate, Mix, Prepare, Train
from specflow.target.config import Target

_VERSIONS: dict[type[Stage], int] = {Prepare: 1, Mix: 1, Generate: 1, Train: 2}
# Today the first three are null, and the last is `auto`, for which new replies are right too.
_GENERATE_DEFAULTS = {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "replies": "target"}
_VOCAB_SIZE = 32000  # the default of `draft.vocab_size`, which is `auto` today
_KIND_BY_SUFFIX = {
    **dict.fromkeys([".jsonl", ".ndjson", ".jsonlines"], "jsonl"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".txt", ".text"], "text"),
    **{f".{kind}": kind for kind in ("json", "csv", "tsv")},
}
_DOCUMENTATION = re.compile(r"(README|LICEN[CS]E|NOTICE)([-_.][\w.-]+)?|\..*", re.IGNORECASE)


@dataclass(frozen=True)
class Former:
    """A stage's key in one release. `force=` kept the key there, and changed the `stamp`."""

    artifact: Artifact
    stamp: str

    def manifest(self) -> dict[str, Any]:
        """It is empty unless the result is finished, and no force has outdated it."""
        manifest = read_manifest(self.artifact.path) or {}
        return manifest if manifest.get("stamp") == self.stamp else {}

    def folder(self) -> Path | None:
        """Return the result or else the attempt, unless a force has outdated it."""
        if self.manifest():
            return self.artifact.path
        is_current = _read_note(self.artifact.partial / ATTEMPT) == self.stamp
        return self.artifact.partial if is_current else None


@dataclass(frozen=True)
class Formers:
    """A stage's keys in 081a037 and in 66dadaf, which also went on under those of the first."""

    first: Former
    second: Former
    is_forced: bool  # in 66dadaf

    def used(self) -> Former:
        return self.second if self.is_forced or self.second.folder() else self.first


def todays_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a recorded config as its command composes it today."""
    if "show_text" in config:  # which neither release had
        return config
    generate = {
        name: value
        for name, value in config.get("generate", {}).items()
        if name not in _GENERATE_DEFAULTS or value != _GENERATE_DEFAULTS[name]
    }
    draft = config["draft"]
    if "gate" not in config and draft.get("norm_output") is False:  # the default in 081a037
        draft = draft | {"norm_output": None}
    if draft.get("vocab_size") == _VOCAB_SIZE:
        draft = draft | {"vocab_size": "auto"}
    return config | {"generate": generate, "draft": draft}


def find_formers(stage: Stage, inputs: dict[str, Formers], store: Path) -> Formers:
    """Return a resolved stage's keys, given those of its inputs."""
    if isinstance(stage, Prepare):
        inputs = {}  # it had none
    first = _artifact(stage, {role: one.first for role, one in inputs.items()}, store, True)
    second = _artifact(stage, {role: one.second for role, one in inputs.items()}, store, False)
    force, roles = _last_force(second), sorted(inputs)
    first_stamp = _stamp(force or _last_force(first), [inputs[role].first for role in roles])
    second_stamp = _stamp(force, [inputs[role].used() for role in roles])
    return Formers(Former(first, first_stamp), Former(second, second_stamp), bool(force))


def replies_folders(stage: Generate, former: Former, prepared: Former) -> set[Path]:
    """Return the shared folders of a stage's replies. A merged adapter's are not found."""
    folders = set()
    for is_first in (True, False):
        key = prepared.artifact.key
        identity = replies_identity(key, stage.target, stage.generate, 1, former.stamp)
        identity[0][2] = _generation_identity(identity[0][2])
        identity[0][1] = _target_identity(stage.target, is_first)
        folders.add(shared_path(former.artifact.store, "replies", identity))
    return {folder for folder in folders if folder.is_dir()}


def _artifact(stage: Stage, inputs: dict[str, Former], store: Path, is_first: bool) -> Artifact:
    stage_class = type(stage)
    version = _VERSIONS.get(stage_class, stage_class.version)
    code = [stage_class.__name__, version, source_digests(stage_class)]
    input_keys = {role: former.artifact.key for role, former in inputs.items()}
    key = digest([*code, _identity(stage, is_first), input_keys])
    return Artifact(store, stage_class.__name__.lower(), key[:20])


def _identity(stage: Stage, is_first: bool) -> dict[str, Any]:
    identity = stage.identity()
    if is_first:
        identity.pop("vllm_args", None)
    if isinstance(stage, Train):
        for name in stage.draft.derived(stage.target):
            del identity[name]
    for name, settings in stage:
        if name in identity and isinstance(settings, Target):
            identity[name] = _target_identity(settings, is_first)
        elif name in identity and isinstance(settings, Data):
            identity[name] = _data_identity(settings, is_first)
        elif name in identity and isinstance(settings, Generation):
            identity[name] = _generation_identity(identity[name])
        elif name in identity and isinstance(settings, Method):
            identity[name][-1] = _draft_identity(settings, is_first)
    return identity


def _generation_identity(identity: dict[str, Any]) -> dict[str, Any]:
    replies = "data" if identity["replies"] == "data" else "target"
    return _GENERATE_DEFAULTS | identity | {"replies": replies}


def _target_identity(target: Target, is_first: bool) -> dict[str, Any]:
    model, adapter = _model_identity(target.repository(), is_first), target.find_adapter()
    sources = [model, _model_identity(adapter.repository, is_first)] if adapter else model
    return target.model_copy(update={"default_options": None}).identity() | {"model": sources}


def _model_identity(repository: Repository, is_first: bool) -> str:
    if repository.commit:
        return f"{repository.name}@{repository.commit}"
    folder, suffixes = Path(repository.name), {".safetensors", ".bin", *BESIDE_WEIGHTS}
    names = [path.name for path in folder.iterdir() if path.suffix in suffixes]
    if not is_first:
        names = [name for name in names if not _DOCUMENTATION.fullmatch(name)]
    # 081a037 overlooked these, so its results for a model that has some are never found.
    names += repository.files_in_subfolders()
    return digest({name: file_digest(folder / name) for name in names if (folder / name).is_file()})


def _data_identity(data: Data, is_first: bool) -> dict[str, Any]:
    """What it leaves out may change the rows, so `faults.py` compares those."""
    identity = data.identity()
    for name in ("model", "since", "until", "images"):
        identity.pop(name, None)
    for source, keyed in zip(data.sources(), identity["sources"], strict=True):
        keyed.pop("encoding", None)
        if keyed.pop("content", None):
            keyed["revision"] = source.commit()
        for file, digest_and_kind in zip(source.files(), keyed.get("files", []), strict=True):
            suffix = Path(file.name.lower().removesuffix(".gz")).suffix
            digest_and_kind[1] = _KIND_BY_SUFFIX.get(suffix)
    if is_first:
        return identity | {"max_skipped": data.max_skipped, "own_prompts": data.own_prompts}
    return {"max_skipped": 0.2, "own_prompts": 1000} | identity


def _draft_identity(draft: Method, is_first: bool) -> dict[str, Any]:
    identity, checkpoint = draft.identity(), draft.checkpoint()
    if is_first and isinstance(draft, DFlash):
        identity.pop("init_from_target", None)
    if "trained_vocab_size" in identity:  # a draft that was not widened is right for `auto` too
        identity["vocab_size"] = identity.pop("trained_vocab_size")
    if checkpoint:
        identity["checkpoint"] = _model_identity(checkpoint, is_first)
    if isinstance(draft, Eagle3):
        identity["norm_output"] = bool(draft.norm_output)
    return identity


def _last_force(artifact: Artifact) -> str:
    recorded = _read_note(artifact.path.with_suffix(".forced"))
    return str(recorded or (read_manifest(artifact.path) or {}).get("forced_by", ""))


def _stamp(force: str, inputs: list[Former]) -> str:
    stamps = [force, *(former.stamp for former in inputs)]
    return digest(stamps)[:12] if any(stamps) else ""


def _read_note(path: Path) -> Any:
    with suppress(OSError, ValueError):
        return read_json(path)
    return None


def is_format_1(folder: Path, manifest: dict[str, Any]) -> bool:
    """An attempt of that format has only its stamp in the file that marks it."""
    return manifest.get("format") == 1 or isinstance(_read_note(folder / ATTEMPT), str)
