"""Define the record of how an artifact was made, which its manifest holds."""

from typing import Any

from pydantic import BaseModel, ValidationError

RECIPE_FILE = "recipe.json"  # in a run's folder


class Recipe(BaseModel):
    """All that it takes to repeat a run, without its experiment file or its environment."""

    folder: str  # the working folder, at which relative paths start
    config: dict[str, Any]  # with interpolations filled in, and hub revisions fixed


class Subject(BaseModel):
    """What an artifact is about, in a few words each. What does not apply is empty."""

    target: str = ""
    data: str = ""
    draft: str = ""


class Provenance(BaseModel):
    stage: str  # its name in the pipeline
    subject: Subject
    settings: dict[str, Any]  # the stage's, keyed or not
    identity: dict[str, Any]  # what went into the key, beside the code and the inputs
    code: list[Any]  # the stage's version, and the hashes of a plug-in's source files
    recipe: Recipe


def provenance_of(manifest: dict[str, Any] | None) -> Provenance | None:
    """Return a manifest's record. Shared folders and older versions' artifacts have none."""
    try:
        return Provenance.model_validate((manifest or {}).get("provenance"))
    except ValidationError:
        return None
