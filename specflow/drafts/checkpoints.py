"""Checks that a saved draft's header fits its settings and its target. Imports no torch.

`specflow.formats` translates the checkpoint, and `weights.py` checks its tensors.
"""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specflow.base.errors import UserError
from specflow.base.hub import Repository, file_on_this_machine
from specflow.base.settings import parse
from specflow.formats import read_header
from specflow.formats.checkpoint import DraftHeader, state_size
from specflow.formats.declared import unknown_keys_error
from specflow.formats.layers import engine_default_layers
from specflow.target.config import Target
from specflow.target.token_ids import TOKENIZER_FILE, read_vocabulary, target_vocabulary

if TYPE_CHECKING:
    from specflow.drafts.config import Algorithm

OF_ANOTHER_TOOL = {"unrecorded": "another tool"}  # among the `trainings` in a draft's `about`
_TOKEN_IDS = "token_ids"  # the key of the fingerprint in a draft's `about`


def saved_header(algorithm: "Algorithm", target: Target, source: Repository) -> DraftHeader:
    """Read a checkpoint's header, fill in what it leaves out, and check it on the target."""
    header, shape = read_header(source), target.shape()
    if header.algorithm != algorithm.name:
        raise UserError(
            f"{source.name} is a {header.algorithm} draft, and draft={algorithm.name}. "
            f"Use draft={header.algorithm}."
        )
    unknown = header.architecture.keys() - algorithm.shape.model_fields
    if unknown:
        raise unknown_keys_error(source.name, sorted(unknown))
    saved = header.architecture | header.settle(shape, dict(algorithm))
    if saved.get("layer_ids") is None:
        saved["layer_ids"] = algorithm.layer_ids or engine_default_layers(shape.layers)
    header.architecture = parse(algorithm.shape, saved, f"{source.name}'s config: ").model_dump()

    saved_sizes = {"hidden_size": state_size(saved), "vocab_size": saved["vocab_size"]}
    for name, saved_size in saved_sizes.items():
        target_size = getattr(shape, name)
        if saved_size != target_size:
            raise UserError(
                f"{source.name} was made for another target: its {name} is {saved_size}, and "
                f"{target.path}'s is {target_size}. Set target.path to "
                f"{header.about.get('target', 'the one that it was trained for')}."
            )
    return header


def token_ids_record(target: Target) -> dict[str, Any]:
    """Return what a draft for this target adds to its `about`, for `check_token_ids`."""
    vocabulary = target_vocabulary(target)
    return {_TOKEN_IDS: vocabulary.fingerprint()} if vocabulary else {}


def check_token_ids(about: dict[str, Any], source: Repository, target: Target) -> None:
    """Compare the target's token ids with the draft's record, or else with its own target's."""
    recorded, evidence = about.get(_TOKEN_IDS), "those that it has recorded"
    if recorded is None:
        path = _original_tokenizer(about, source)
        if path is None:
            return
        with suppress(UserError):  # a damaged file of another model is no evidence
            recorded, evidence = read_vocabulary(path).fingerprint(), f"those of {path}"
    vocabulary = target_vocabulary(target)
    try:
        fits = recorded is None or vocabulary is None or vocabulary.keeps(recorded)
    except (KeyError, TypeError, ValueError, AttributeError):
        raise UserError(f"{source.name}'s {_TOKEN_IDS} are malformed. Copy it again.") from None
    if not fits:
        raise token_ids_error(source.name, target, f"the tokenizer's ids differ from {evidence}")


def _original_tokenizer(about: dict[str, Any], source: Repository) -> Path | None:
    """The draft's own copy, or its target's. That name may be private, so no hub is asked."""
    own_copy, name = source.file(TOKENIZER_FILE), about.get("target")
    if own_copy or not isinstance(name, str):
        return own_copy
    return file_on_this_machine(name, about.get("target_revision"), TOKENIZER_FILE)


def token_ids_error(name: str, target: Target, evidence: str) -> UserError:
    return UserError(
        f"{name} was made for other token ids than {target.path} has: {evidence}. Set target.path "
        "to the target that it was trained for, or train a new draft for this one."
    )
