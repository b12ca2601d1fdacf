"""Work out where in the store a stage's result is: under its key, or under that of version 0.1."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from specflow.base.files import digest
from specflow.base.former_keys import former_rules
from specflow.base.sources import source_digests
from specflow.flow.stage import Stage
from specflow.flow.store import Artifact, is_from_first_release


@dataclass(frozen=True)
class Location:
    """A stage's two possible places. Each key follows from the inputs' keys of the same kind."""

    current: Artifact
    former: Artifact
    overlooked: tuple[str, ...]  # what matters to this stage or its inputs, and `former` leaves out
    is_former: bool  # whether the result, or an attempt at it, was found in `former`

    @property
    def artifact(self) -> Artifact:
        return self.former if self.is_former else self.current


def locate_stage(
    stage: Stage, identity: dict[str, Any], inputs: dict[str, Location], store: Path, forced_by: str
) -> Location:
    """Find a resolved stage's place. `forced_by` names this invocation if it forces the stage."""
    current = _artifact(
        stage, identity, {role: location.current for role, location in inputs.items()}, store
    )
    with former_rules() as overlooked:
        former_inputs = {role: location.former for role, location in inputs.items()}
        former = _artifact(stage, stage.identity(), former_inputs, store)
    overlooked += [what for location in inputs.values() for what in location.overlooked]

    force = forced_by or current.last_force()
    current = _stamped(
        current, force, {role: location.artifact for role, location in inputs.items()}
    )
    former = _stamped(former, force or former.last_force(), former_inputs)
    is_former = former.key != current.key and not force and _is_usable(former, overlooked)
    return Location(current, former, tuple(dict.fromkeys(overlooked)), is_former)


def _artifact(
    stage: Stage, identity: dict[str, Any], inputs: dict[str, Artifact], store: Path
) -> Artifact:
    stage_class = type(stage)
    code = [stage_class.__name__, stage_class.version, source_digests(stage_class)]
    key = digest([*code, identity, {role: artifact.key for role, artifact in inputs.items()}])
    return Artifact(store, kind=stage_class.__name__.lower(), key=key[:20])


def _stamped(artifact: Artifact, force: str, inputs: dict[str, Artifact]) -> Artifact:
    """Give an artifact its stamp (see `Artifact`)."""
    stamps = [force, *(inputs[role].stamp for role in sorted(inputs))]
    return replace(artifact, stamp=digest(stamps)[:12] if any(stamps) else "")


def _is_usable(former: Artifact, overlooked: list[str]) -> bool:
    manifest = former.manifest()
    if overlooked:
        # That key is also today's key of the same run without those things, so only a result of
        # version 0.1 can be the one that is meant.
        return manifest is not None and is_from_first_release(manifest)
    return manifest is not None or former.partial.exists()
