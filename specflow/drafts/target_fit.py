"""Checks that a saved draft was made for this target, or for one of which it is a fine-tune."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specflow.base.errors import UserError
from specflow.base.hub import Repository, file_on_this_machine
from specflow.drafts.weights import Weights
from specflow.target.config import Target
from specflow.target.token_ids import TOKENIZER_FILE, read_vocabulary, target_vocabulary

if TYPE_CHECKING:
    from torch import Tensor

OF_ANOTHER_TOOL = {"unrecorded": "another tool"}  # among the `trainings` in a draft's `about`
_TOKEN_IDS = "token_ids"  # the key of the fingerprint in a draft's `about`
# Two unrelated embeddings of the same norm differ by 1.41 times that norm.
_MAX_EMBEDDING_CHANGE = 0.9
_ROWS_TO_TRACE = 2048  # of those that have changed most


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
        raise _other_token_ids(source.name, target, f"the tokenizer's ids differ from {evidence}")


def _original_tokenizer(about: dict[str, Any], source: Repository) -> Path | None:
    """The draft's own copy, or its target's. That name may be private, so no hub is asked."""
    own_copy, name = source.file(TOKENIZER_FILE), about.get("target")
    if own_copy or not isinstance(name, str):
        return own_copy
    return file_on_this_machine(name, about.get("target_revision"), TOKENIZER_FILE)


def is_from_another_tool(about: dict[str, Any]) -> bool:
    """Whether the draft's first training was not specflow's, which never trains an embedding."""
    return "trained_length" not in about or OF_ANOTHER_TOOL in about.get("trainings", [])


def embedding_change(saved: Weights, shape: dict[str, Any], target: Target, name: str) -> float:
    """Return how far the target's embedding is from the checkpoint's copy, relative to its norm.

    A fine-tune of either moves it a little. An unrelated one is refused, and so is one whose rows
    have changed places.
    """
    import torch

    from specflow.target.head import load_embedding

    copy = saved.get("embed_tokens.weight", saved.get("embedding"))
    if copy is None or "target_hidden_size" in shape:
        return 0.0
    embedding = load_embedding(target)
    if _nearly_equal(copy, embedding):
        return 0.0
    if copy.shape == embedding.shape:
        distances = torch.cat([(old - new).norm(dim=1) for old, new in _blocks(copy, embedding)])
        norms = torch.cat([old.norm(dim=1) for old, _ in _blocks(copy, embedding)])
        changed_ids = (distances > norms / 2).nonzero().flatten()
        changed_ids = changed_ids[distances[changed_ids].argsort(descending=True)]
        _check_rows_stay(copy, embedding, changed_ids.tolist(), target, name)
        change = float(distances.norm() / norms.norm())
        if change < _MAX_EMBEDDING_CHANGE:
            return change
    raise UserError(
        f"{name}'s embed_tokens.weight is nothing like that of {target.path}. If it was made for "
        "another target, check target.path. If it was trained with this target's embedding, its "
        "exporter saved an untrained embed_tokens.weight: delete that tensor from its weights."
    )


def _check_rows_stay(
    copy: "Tensor", embedding: "Tensor", changed_ids: list[int], target: Target, name: str
) -> None:
    """Refuse the target if a row that has changed is found again under another ordinary id.

    Other ids are left out, since a token that a fine-tune adds often starts as a copy of one.
    """
    import torch

    vocabulary = target_vocabulary(target) if changed_ids else None
    ids = [id_ for id_ in changed_ids if vocabulary and id_ in vocabulary.ordinary]
    if not ids:
        return
    ids = ids[:_ROWS_TO_TRACE]
    old, new = copy[ids].float(), embedding[ids].float()
    distances = torch.cdist(old, new)
    # Rows that were never trained are all alike, so only one that stands alone can be recognised.
    to_neighbour = torch.cdist(old, old).fill_diagonal_(torch.inf).amin(dim=1)
    nearest, columns = distances.min(dim=1)
    has_moved = nearest < torch.minimum(distances.diagonal(), to_neighbour) / 3
    if has_moved.any():
        row = int(has_moved.nonzero()[0])
        evidence = f"the embedding of its token {ids[row]} is now that of {ids[int(columns[row])]}"
        raise _other_token_ids(name, target, evidence)


def _other_token_ids(name: str, target: Target, evidence: str) -> UserError:
    return UserError(
        f"{name} was made for other token ids than {target.path} has: {evidence}. Set target.path "
        "to the target that it was trained for, or train a new draft for this one."
    )


def _nearly_equal(saved: "Tensor", reference: "Tensor") -> bool:
    """Whether two tensors differ by no more than a cast to half precision would make them."""
    if saved.shape != reference.shape:
        return False
    blocks = _blocks(saved, reference)
    return all(left.allclose(right, rtol=2**-7, atol=1e-6) for left, right in blocks)


def _blocks(left: "Tensor", right: "Tensor") -> Iterator[tuple["Tensor", "Tensor"]]:
    """Yield matching rows of both in float32, in which a whole embedding takes gigabytes."""
    for left_rows, right_rows in zip(left.split(4096), right.split(4096), strict=True):
        yield left_rows.float(), right_rows.float()
