"""A draft's tensors in files: reading, writing, and accounting for those that are not its own."""

import pickle
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specflow.base.errors import UserError, first_line
from specflow.base.files import read_json
from specflow.base.hub import Repository
from specflow.target.config import Target

if TYPE_CHECKING:
    from torch import Tensor

Weights = dict[str, "Tensor"]
WEIGHTS_FILE = "model.safetensors"
_TEACHERS = ("verifier_norm.weight", "verifier_lm_head.weight")  # speculators' copies, for training


def load_weights(repository: Repository) -> Weights:
    for name in (WEIGHTS_FILE, "pytorch_model.bin"):
        if path := repository.file(name):
            return _load(path)
        if index := repository.file(f"{name}.index.json"):
            weights: Weights = {}
            for shard in sorted(set(read_json(index)["weight_map"].values())):
                if not (path := repository.file(Path(shard).name)):
                    raise UserError(f"{repository.name} lacks {shard}. Copy it again.")
                weights |= _load(path)
            return weights
    raise UserError(
        f"{repository.name} has no {WEIGHTS_FILE} or pytorch_model.bin. Copy or export it again."
    )


def _load(path: Path) -> Weights:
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
    import torch

    return offsets + torch.arange(len(offsets))


def draft_vocabulary_mask(offsets: "Tensor", vocab_size: int) -> "Tensor":
    """`t2d`, from `d2t`."""
    import torch

    return torch.zeros(vocab_size, dtype=torch.bool).index_fill(0, target_ids(offsets), True)


def draft_weights(saved: Weights, shape: dict[str, Any], target: Target, name: str) -> Weights:
    """Check and drop what follows from other tensors, and add what is shared with the target."""
    import torch

    from specflow.target.head import load_embedding, load_head

    derived = [key for key in saved if key in _TEACHERS or key.endswith("rotary_emb.inv_freq")]
    weights = {key: tensor for key, tensor in saved.items() if key not in derived}
    embedding = weights.pop("embed_tokens.weight", weights.pop("embedding", None))
    has_targets_width = "target_hidden_size" not in shape
    if not has_targets_width:
        if embedding is None:
            raise UserError(
                f"{name} has another width than its target, so it needs an embed_tokens.weight of "
                "its own, and has none. Export it again with one."
            )
        weights["embedding"] = embedding
    elif embedding is not None and not _alike(embedding, load_embedding(target)):
        raise UserError(
            f"{name}'s embed_tokens.weight is not that of {target.path}. It was made for another "
            "target, or with a trained embedding, which specflow does not run. Check target.path."
        )
    if shape["draft_vocab_size"] == shape["vocab_size"]:
        weights.setdefault("d2t", torch.zeros(shape["vocab_size"], dtype=torch.long))
        if "lm_head.weight" not in weights and has_targets_width:
            weights["lm_head.weight"] = load_head(target).head
    mask = weights.pop("t2d", None)
    if (offsets := weights.get("d2t")) is not None and offsets.ndim == 1 and len(offsets):
        ids = target_ids(offsets.long())
        fits = ids.min() >= 0 and ids.max() < shape["vocab_size"] and len(ids.unique()) == len(ids)
        if not fits or not (
            mask is None
            or mask.bool().equal(draft_vocabulary_mask(offsets.long(), shape["vocab_size"]))
        ):
            raise UserError(
                f"{name}'s d2t does not fit its t2d or the target's vocabulary. It has to hold "
                "offsets (target id = i + d2t[i]), not absolute ids. Export the draft again."
            )
    return weights


def final_state_weights(target: Target) -> Weights:
    """A norm and an `fc` that turn the target's last state into its output, and do no more."""
    import torch

    from specflow.target.head import load_head

    norm = load_head(target).norm
    return {"input_norm.weight": norm, "fc.weight": torch.eye(len(norm))}


def _alike(ours: "Tensor", theirs: "Tensor") -> bool:
    """Equal, but for a cast to half precision."""
    if ours.shape != theirs.shape:
        return False
    blocks = zip(ours.split(4096), theirs.split(4096), strict=True)
    return all(a.float().allclose(b.float(), rtol=2**-7, atol=1e-6) for a, b in blocks)
