"""Make a stage's cache key."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from specflow.base.files import digest
from specflow.base.sources import source_digests
from specflow.flow.stage import Stage
from specflow.flow.store import Artifact


def locate_stage(
    stage: Stage, identity: dict[str, Any], inputs: dict[str, Artifact], store: Path, forced_by: str
) -> Artifact:
    stage_class = type(stage)
    code = [stage_class.__name__, stage_class.version, source_digests(stage_class)]
    key = digest([*code, identity, {role: artifact.key for role, artifact in inputs.items()}])
    artifact = Artifact(store, kind=stage_class.__name__.lower(), key=key[:20])
    stamps = [forced_by or artifact.last_force(), *(inputs[role].stamp for role in sorted(inputs))]
    return replace(artifact, stamp=digest(stamps)[:12] if any(stamps) else "")
