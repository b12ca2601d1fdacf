"""Make a stage's cache key. It is a hash of these, and of nothing else:

    the store's format
    the stage's class and its `version`; for a user's own class, its source files too
    `stage.identity()`: every setting that is not `unkeyed`, with each file as a hash of its content
    the key of each input

A stage that is forced takes the key of the result's successor (see `forcing.py`).
"""

from pathlib import Path
from typing import Any

from specflow.base.files import digest
from specflow.base.sources import source_digests
from specflow.flow.manifest import FORMAT
from specflow.flow.stage import Stage
from specflow.flow.store import KEY_LENGTH, Artifact


def code_identity(stage: Stage) -> list[Any]:
    return [type(stage).version, *source_digests(type(stage))]


def artifact_for(
    stage: Stage, identity: dict[str, Any], inputs: dict[str, Artifact], store: Path
) -> Artifact:
    """Return where the store keeps the result of a resolved stage with this `identity`."""
    name = type(stage).__name__
    input_keys = {role: artifact.key for role, artifact in inputs.items()}
    key = digest([FORMAT, name, code_identity(stage), identity, input_keys])
    return Artifact(store, kind=name.lower(), key=key[:KEY_LENGTH])
