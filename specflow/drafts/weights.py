"""Loads a saved draft's tensors, and checks that they suit the target, or a fine-tune of it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from specflow.base.errors import UserError
from specflow.base.hub import Repository
from specflow.drafts.checkpoints import (
    OF_ANOTHER_TOOL,
    check_token_ids,
    token_ids_error,
    token_ids_record,
)
from specflow.drafts.config import Algorithm
from specflow.formats.block_options import Folded, read_mask_embedding
from specflow.formats.checkpoint import (
    DraftHeader,
    Weights,
    draft_vocabulary_mask,
    state_size,
    target_ids,
)
from specflow.target.config import Target
from specflow.target.head import load_embedding, load_head
from specflow.target.integrity import check_tensors
from specflow.target.token_ids import target_vocabulary

# Some trainers save these copies of the target's tensors, which only their training uses.
_TARGET_COPIES = ("verifier_norm.weight", "verifier_lm_head.weight")
# Two unrelated embeddings of the same norm differ by 1.41 times that norm.
_MAX_EMBEDDING_CHANGE = 0.9
_ROWS_TO_TRACE = 2048  # of those that have changed most


def load_draft(
    algorithm: Algorithm, target: Target, source: Repository
) -> tuple[DraftHeader, Weights]:
    """Return a checkpoint's header, and exactly the tensors that the draft's module holds."""
    header = algorithm.header(target, source)
    architecture, about = header.architecture, header.about
    check_token_ids(about, source, target)
    about |= token_ids_record(target)

    weights = header.load_weights(source)
    if header.folded:
        weights = Folded(**header.folded).fold(weights, architecture["head_dim"])
    if "mask_token_id" in architecture:
        weights |= read_mask_embedding(source, architecture["mask_token_id"])
    check_tensors(source.name, weights)

    embedding = weights.pop("embed_tokens.weight", weights.pop("embedding", None))
    if embedding is not None and "target_hidden_size" not in architecture:
        change = _embedding_change(embedding, target, source.name)
        # specflow never trains an embedding. Another tool may have, and engines serve that one.
        is_imported = "trained_length" not in about or OF_ANOTHER_TOOL in about.get("trainings", [])
        if change and is_imported:
            architecture["target_hidden_size"] = architecture["hidden_size"]
        elif change:
            header.warnings.append(
                f"The target's embedding differs by {100 * change:.2g}% from the one that the "
                "draft was saved with, as after a fine-tune. The draft now uses the target's, and "
                "pipeline=refresh adapts the rest of it."
            )
    if "target_hidden_size" in architecture:
        if embedding is None:
            raise UserError(
                f"{source.name} has another width than its target, so it needs an "
                "embed_tokens.weight of its own, and has none. Export it again with one."
            )
        weights["embedding"] = embedding

    weights = _reconciled(weights, architecture, target, source.name)
    if header.reads_final_state:
        # specflow gives drafts the state before the target's final norm. So this one gets that
        # norm, and an identity in the place of any `fc`, which engines ignore.
        norm = load_head(target).norm
        weights |= {"input_norm.weight": norm, "fc.weight": torch.eye(len(norm))}
    with torch.device("meta"):
        algorithm.build(architecture).check_weights(weights, source.name)
    return header, weights


def _reconciled(saved: Weights, shape: dict[str, Any], target: Target, name: str) -> Weights:
    """Check and drop the tensors that follow from others, and add those left to the target."""
    weights = {
        key: tensor
        for key, tensor in saved.items()
        if key not in _TARGET_COPIES and not key.endswith("rotary_emb.inv_freq")
    }
    if shape["draft_vocab_size"] == shape["vocab_size"]:
        weights.setdefault("d2t", torch.zeros(shape["vocab_size"], dtype=torch.long))
        if "lm_head.weight" not in weights and state_size(shape) == shape["hidden_size"]:
            weights["lm_head.weight"] = load_head(target).head
    mask, offsets = weights.pop("t2d", None), weights.get("d2t")
    # A `d2t` that is missing or has the wrong shape is reported with the other tensors, later.
    is_vector = offsets is not None and offsets.ndim == 1 and len(offsets) > 0
    if is_vector and not _is_vocabulary_map(weights["d2t"].long(), mask, shape["vocab_size"]):
        raise UserError(
            f"{name}'s d2t does not fit its t2d or the target's vocabulary. It has to hold "
            "offsets (target id = i + d2t[i]), not absolute ids. Export the draft again."
        )
    return weights


def _is_vocabulary_map(offsets: Tensor, mask: Tensor | None, vocab_size: int) -> bool:
    """Whether `d2t` names distinct tokens of the target, and the same ones as any `t2d`."""
    ids = target_ids(offsets)
    if ids.min() < 0 or ids.max() >= vocab_size or len(ids.unique()) != len(ids):
        return False
    return mask is None or mask.bool().equal(draft_vocabulary_mask(offsets, vocab_size))


def _embedding_change(copy: Tensor, target: Target, name: str) -> float:
    """Return how far the target's embedding is from the checkpoint's copy, relative to its norm.

    A fine-tune of either moves it a little. An unrelated one is refused, and so is one whose rows
    have changed places.
    """
    embedding = load_embedding(target)
    if copy.shape == embedding.shape:
        # A cast to half precision is no change.
        if all(old.allclose(new, rtol=2**-7, atol=1e-6) for old, new in _blocks(copy, embedding)):
            return 0.0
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
    copy: Tensor, embedding: Tensor, changed_ids: list[int], target: Target, name: str
) -> None:
    """Refuse the target if a row that has changed is found again under another ordinary id.

    Other ids are left out, since a token that a fine-tune adds often starts as a copy of one.
    """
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
        raise token_ids_error(name, target, evidence)


def _blocks(left: Tensor, right: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield matching rows of both in float32, in which a whole embedding takes gigabytes."""
    for left_rows, right_rows in zip(left.split(4096), right.split(4096), strict=True):
        yield left_rows.float(), right_rows.float()
