"""Work out which folders of format 1 belong under the keys of a plan, and link them there.

The old folders stay as they are. Beside each one that has been looked at, a file KEY.migrated
says what became of it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specflow.base.checksums import checksum
from specflow.base.errors import UserError
from specflow.base.files import read_json, read_jsonl, write_json
from specflow.chat.messages import Chat
from specflow.data.same_prompt import TRAINED_PROMPTS, Prompts
from specflow.data.split import trained_prompts
from specflow.flow.inventory import Entry, entries, migration_notes
from specflow.flow.manifest import read_manifest
from specflow.flow.plan import Plan, Step, inputs_of, product_contents
from specflow.flow.store import (
    ATTEMPT,
    OWN_FILES,
    Artifact,
    remove,
    share_files,
    shared_folder,
    shared_path,
)
from specflow.generation.config import replies_identity
from specflow.migration.format_1 import Formers, find_formers, is_format_1, replies_folders
from specflow.stages import Convert, Generate, Mix, Prepare, Train
from specflow.stages.engine_stage import EngineStage
from specflow.stages.generate import DESCRIPTION
from specflow.training.config import DRAFT

RUN_AGAIN = (Convert, EngineStage)  # their versions have risen, and they take minutes
_UNCHANGED_KINDS = ("exports", "merged")  # caches whose keys do not depend on the format


@dataclass(frozen=True)
class Move:
    """A folder of format 1, and the step of today's plan whose result or cache it is."""

    source: Path
    step: Step

    @property
    def artifact_name(self) -> str:
        assert self.step.artifact
        return self.step.artifact.name


def old_entries(store: Path) -> list[Entry]:
    stored = (entry for entry in entries(store) if entry.kind not in _UNCHANGED_KINDS)
    return [entry for entry in stored if is_format_1(entry.path, entry.manifest)]


def check_migrated(plan: Plan, store: Path, run_folder: Path) -> None:
    """Stop a run that has work to do, if an earlier release may have done it in this store."""
    has_work = any(step.action == "run" for step in plan.values())
    notes = [migration_notes(entry.path) for entry in old_entries(store)] if has_work else []
    if not notes:
        return
    missed = (
        move
        for move in find_moves(plan, find_all_formers(plan))
        if move.step.action == "run"
        and move.artifact_name not in (migration_notes(move.source) or {})
    )
    if None in notes or any(missed):
        raise UserError(
            f"{store} has results of an earlier release, which this run would compute again. Link "
            f"them to today's keys first: specflow store migrate {run_folder} store={store}"
        )


def find_all_formers(plan: Plan) -> dict[str, Formers]:
    """Return the earlier keys of each step whose result could be carried over."""
    found: dict[str, Formers] = {}
    for name, step in plan.items():
        runs_again = isinstance(step.stage, RUN_AGAIN) or set(step.needs.values()) - found.keys()
        if step.artifact and not (runs_again or step.artifact.is_successor):
            inputs = {role: found[need] for role, need in step.needs.items()}
            found[name] = find_formers(step.stage, inputs, step.artifact.store)
    return found


def find_moves(plan: Plan, found: dict[str, Formers]) -> Iterator[Move]:
    """Yield what is stored under the earlier keys, right or wrong."""
    for name, formers in found.items():
        step, folder = plan[name], formers.used().folder()
        if folder:
            yield Move(folder, step)
        if folder and isinstance(step.stage, Generate):
            prepared = found[step.needs["prepare"]].used()
            replies = replies_folders(step.stage, formers.used(), prepared)
            yield from (Move(shared, step) for shared in replies if prepared.manifest())


def carry(move: Move, plan: Plan) -> str:
    """Link a folder's files under today's key, unless that has a folder. Return its new name."""
    step, source, artifact = move.step, move.source, move.step.artifact
    assert artifact
    if source.parent.name == "replies" and isinstance(step.stage, Generate):
        stage, key = step.stage, inputs_of(step, plan)["prepare"].key
        identity = replies_identity(key, stage.target, stage.generate, stage.version, "")
        return _carry_shared(source, identity)
    with artifact.lock():
        if not artifact.path.exists() and source.suffix != ".partial":
            _carry_finished(source, step, plan)
        elif not (artifact.path.exists() or artifact.partial.exists()):
            # Until it is whole, it has the name of a folder that nobody reads.
            staged = artifact.path.with_suffix(".removed")
            remove(staged)
            share_files(source, staged, _file_names(source))
            write_json(staged / ATTEMPT, {})
            staged.rename(artifact.partial)
    if source.with_suffix(".pinned").exists():
        artifact.path.with_suffix(".pinned").touch()
    return artifact.name


def carry_cache(move: Move) -> Iterator[tuple[Path, str]]:
    """Link the states that hybrid training has cached for a finished `generate`."""
    stage, artifact = move.step.stage, move.step.artifact
    is_hybrid = isinstance(stage, Generate) and stage.generate.mode == "hybrid"
    if is_hybrid and artifact and (move.source / DESCRIPTION).exists():
        from specflow.states.corpus import Corpus

        splits = ("validation", "train", "held_out")
        digests = [Corpus(move.source, split).digest() for split in splits]
        source = shared_path(artifact.store, "cache", [move.source.name, *digests])
        if source.is_dir():
            yield source, _carry_shared(source, [artifact.key, *digests])


def _carry_shared(source: Path, identity: Any) -> str:
    store, kind = source.parent.parent, source.parent.name
    with shared_folder(store, kind, identity) as folder:
        names = (name for name in _file_names(source) if not name.startswith("locks/"))
        _link(source, folder, [name for name in names if not (folder / name).exists()])
    return f"{kind}/{folder.name}"


def _carry_finished(source: Path, step: Step, plan: Plan) -> None:
    assert step.artifact and step.provenance
    old, inputs = read_manifest(source) or {}, inputs_of(step, plan)
    folder = step.artifact.begin(resume=False)
    _link(source, folder, _file_names(source))
    details = {name: old.get(name, {}) for name in ("files", "checksums", "metrics")}
    details |= {name: old.get(name) for name in ("created", "seconds", "versions")}
    for file in _add_todays_files(step, folder, inputs):
        name, size = str(file.relative_to(folder)), file.stat().st_size
        details["files"][name], details["checksums"][name] = size, checksum(file, size)
    details["inputs"] = {role: artifact.name for role, artifact in inputs.items()}
    details["provenance"] = step.provenance.model_dump()
    step.artifact.publish(details | {"products": product_contents(step, plan)})


def _add_todays_files(step: Step, folder: Path, inputs: dict[str, Artifact]) -> Iterator[Path]:
    """Write what the earlier releases did not, and yield those files."""
    prompts = Prompts.read(*(source.path / TRAINED_PROMPTS for source in inputs.values()))
    if isinstance(step.stage, Mix):
        prompts = Prompts.read(inputs["prepare"].path / TRAINED_PROMPTS) | trained_prompts(folder)
    elif isinstance(step.stage, Prepare):
        prompts |= trained_prompts(folder)
    elif isinstance(step.stage, Generate):
        rows = (row for file in folder.glob("chats/train-*") for row in read_jsonl(file))
        prompts = prompts or Prompts.of(Chat(**row) for row in rows)
        if (folder / DESCRIPTION).exists():
            model = step.stage.target.identity()["model"]
            write_json(folder / DESCRIPTION, read_json(folder / DESCRIPTION) | {"target": model})
            yield folder / DESCRIPTION
    elif isinstance(step.stage, Train):
        folder /= DRAFT
    else:
        return
    if prompts:
        prompts.write(folder)
        yield folder / TRAINED_PROMPTS


def _file_names(folder: Path) -> list[str]:
    names = (str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())
    return [name for name in names if name not in OWN_FILES]


def _link(source: Path, destination: Path, names: list[str]) -> None:
    for name in names:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            (destination / name).hardlink_to(source / name)
        except OSError as error:
            raise UserError(
                f"Cannot link {source / name} ({error.strerror}). Run this as the store's owner, "
                "on a file system that has hard links."
            ) from None
