"""Loads and saves a draft's tensors, and reconciles saved ones with the target. Imports no torch.

A draft's head covers only some of the target's tokens, and checkpoints record which in two forms.
`d2t` holds offsets: draft token `i` is the target's token `i + d2t[i]`. `t2d` is a mask over the
target's vocabulary. specflow keeps `d2t`, and derives `t2d` for the formats that want it.
"""

import pickle
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specflow.base.errors import UserError, first_line
from specflow.base.files import read_json
from specflow.base.hub import Repository
from specflow.drafts.architecture import state_size
from specflow.target.config import Target

if TYPE_CHECKING:
    from torch import Tensor

Weights = dict[str, "Tensor"]
WEIGHTS_FILE = "model.safetensors"
# speculators saves these copies of the target's tensors, which only its training uses.
_TARGET_COPIES = ("verifier_norm.weight", "verifier_lm_head.weight")


def load_weights(repository: Repository) -> Weights:
    """Load a checkpoint's tensors, from one file or from shards, preferring safetensors."""
    for name in (WEIGHTS_FILE, "pytorch_model.bin"):
        if path := repository.file(name):
            return _load_file(path)
        if index := repository.file(f"{name}.index.json"):
            weights: Weights = {}
            for shard in sorted(set(read_json(index)["weight_map"].values())):
                if not (path := repository.file(Path(shard).name)):
                    raise UserError(f"{repository.name} lacks {shard}. Copy it again.")
                weights |= _load_file(path)
            return weights
    raise UserError(
        f"{repository.name} has no {WEIGHTS_FILE} or pytorch_model.bin. Copy or export it again."
    )


def _load_file(path: Path) -> Weights:
    import torch
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        loaded = torch.load(path, "cpu", weights_only=True)
        if isinstance(loaded, dict) and all(map(torch.is_tensor, loaded.values())):
            return {name: tensor.detach().clone() for name, tensor in loaded.items()}
        reason = "it holds more than tensors"
    except pickle.UnpicklingError:
        reason = "it is not a pickle of plain tensors, and no other is opened"
    except (SafetensorError, RuntimeError, EOFError, OSError, IndexError, KeyError) as error:
        reason = first_line(error)
    raise UserError(f"{path} is damaged ({reason}). Copy or export it again.")


def save_weights(folder: Path, weights: Weights, name: str = WEIGHTS_FILE) -> None:
    from safetensors.torch import save_file

    folder.mkdir(parents=True, exist_ok=True)
    tensors = {key: tensor.contiguous() for key, tensor in weights.items()}
    save_file(tensors, folder / name, metadata={"format": "pt"})
    # safetensors makes its file private, and a server often runs as another user.
    (folder / name).chmod(folder.stat().st_mode & 0o666)


def target_ids(offsets: "Tensor") -> "Tensor":
    """Turn `d2t` into the target's id of each token in the draft's vocabulary."""
    import torch

    return offsets + torch.arange(len(offsets))


def draft_vocabulary_mask(offsets: "Tensor", vocab_size: int) -> "Tensor":
    """Turn `d2t` into `t2d`, which is true for each of the target's tokens that the draft has."""
    import torch

    return torch.zeros(vocab_size, dtype=torch.bool).index_fill(0, target_ids(offsets), True)


def draft_weights(saved: Weights, shape: dict[str, Any], target: Target, name: str) -> Weights:
    """Turn a checkpoint's tensors into exactly those that the draft module holds.

    Tensors that follow from others are checked and dropped, and those that the checkpoint leaves to
    the target are added. `shape` is the draft's architecture, and `name` is for error messages.
    """
    import torch

    from specflow.target.head import load_head

    weights = {
        key: tensor
        for key, tensor in saved.items()
        if key not in _TARGET_COPIES and not key.endswith("rotary_emb.inv_freq")
    }
    embedding = weights.pop("embed_tokens.weight", weights.pop("embedding", None))
    if "target_hidden_size" in shape:
        if embedding is None:
            raise UserError(
                f"{name} has another width than its target, so it needs an embed_tokens.weight of "
                "its own, and has none. Export it again with one."
            )
        weights["embedding"] = embedding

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


def _is_vocabulary_map(offsets: "Tensor", mask: "Tensor | None", vocab_size: int) -> bool:
    """Whether `d2t` names distinct tokens of the target, and the same ones as any `t2d`."""
    ids = target_ids(offsets)
    if ids.min() < 0 or ids.max() >= vocab_size or len(ids.unique()) != len(ids):
        return False
    return mask is None or mask.bool().equal(draft_vocabulary_mask(offsets, vocab_size))


def final_state_weights(target: Target) -> Weights:
    """Return the input weights of a draft that reads the target's output after its final norm.

    specflow gives drafts the state before that norm. So they are the norm, and an identity `fc`.
    """
    import torch

    from specflow.target.head import load_head

    norm = load_head(target).norm
    return {"input_norm.weight": norm, "fc.weight": torch.eye(len(norm))}
