"""Say what an artifact is about: its target, data, draft and score."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from specflow.base.files import read_json
from specflow.data.config import Data
from specflow.drafts.config import Method
from specflow.evaluation.config import Evaluation
from specflow.flow.inventory import Entry
from specflow.flow.provenance import Subject, provenance_of
from specflow.flow.stage import Stage
from specflow.target.config import Target

Store = Mapping[str, Entry]  # by `Entry.name`


def subject_of_stage(stage: Stage, inputs: list[Subject]) -> Subject:
    """Describe a stage by its keyed settings. What those leave open is taken from its inputs."""
    labels: dict[str, str] = {}
    for name, settings in stage:
        if name in stage.unkeyed:
            continue
        if isinstance(settings, Target):
            labels["target"] = _names([settings.path, settings.adapter])
        elif isinstance(settings, Data | Evaluation) and (sources := settings.sources()):
            labels["data"] = _names([source.path for source in sources])
        elif isinstance(settings, Data):
            labels["data"] = "own prompts"
        elif isinstance(settings, Method):
            labels["draft"] = f"{settings.name} {_names([settings.path])}".strip()
    return _first_of([Subject(**labels), *inputs])


def _names(paths: list[str | None]) -> str:
    """Shorten hub names and paths to their last part, and a glob to its last two."""
    parts = [PurePath(path).parts[-2 if "*" in path else -1 :] for path in paths if path]
    return " + ".join("/".join(last) or "." for last in parts)


def _first_of(subjects: list[Subject]) -> Subject:
    labels: dict[str, str] = {}
    for subject in reversed(subjects):
        labels |= {name: label for name, label in subject if label}
    return Subject(**labels)


def subject_of(entry: Entry, store: Store) -> Subject:
    """Return the recorded subject. Without one, piece it together from related artifacts."""
    if provenance := provenance_of(entry.manifest):
        return provenance.subject
    sources = [entry, *(store[name] for _, name in lineage(entry, store) if name in store)]
    subjects = [_found_in(source) for source in sources]
    if not any(subject.target for subject in subjects):
        # Version 0.1 named the target only in drafts, so look at those that were made from this.
        products = (other for other in store.values() if _is_made_from(other, entry, store))
        subjects += [Subject(target=_found_in(product).target) for product in products]
    return _first_of(subjects)


def _is_made_from(product: Entry, source: Entry, store: Store) -> bool:
    return any(name == source.name for _, name in lineage(product, store))


def _found_in(entry: Entry) -> Subject:
    if provenance := provenance_of(entry.manifest):
        return provenance.subject
    with suppress(OSError, ValueError, KeyError, TypeError):
        if entry.kind == "prepare":
            return Subject(data=f"{entry.manifest['metrics']['rows']} rows")
        if entry.kind == "train":
            config = read_json(entry.path / "draft" / "config.json")
            return Subject(target=_names([config["about"]["target"]]), draft=config["algorithm"])
    return Subject()


def lineage(entry: Entry, store: Store) -> list[tuple[int, str]]:
    """Return the depth and name of each artifact that this one comes from, once, depth first."""
    seen = {entry.name}

    def walk(product: Entry, depth: int) -> Iterator[tuple[int, str]]:
        for name in reversed(product.inputs.values()):  # the last input has the longest chain
            if name not in seen:
                seen.add(name)
                yield depth, name
                if name in store:
                    yield from walk(store[name], depth + 1)

    return list(walk(entry, 1))


def score_of(entry: Entry, store: Store) -> str:
    """Return the acceptance length. A converted draft has that of the training it comes from."""
    if entry.kind == "convert" and (trained := store.get(entry.inputs.get("train", ""))):
        entry = trained
    metrics: dict[str, Any] = entry.manifest.get("metrics", {})
    if isinstance(score := metrics.get("acceptance_length"), int | float):
        return f"{score:.3f}"
    return f"{speedup:.2f}x" if isinstance(speedup := metrics.get("speedup"), float) else ""
