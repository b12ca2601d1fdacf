"""The parts of a draft's checkpoint that all formats share: its header, weights and metadata.

A draft's head covers only some of the target's tokens, and checkpoints record which in two forms.
`d2t` holds offsets: draft token `i` is the target's token `i + d2t[i]`. `t2d` is a mask over the
target's vocabulary. specflow keeps `d2t`, and derives `t2d` for the formats that want it.
"""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specflow.base.errors import UserError, first_line
from specflow.base.files import digest, file_digest, read_json, write_json
from specflow.base.hub import Repository
from specflow.target.shape import TargetShape

if TYPE_CHECKING:
    from torch import Tensor

Weights = dict[str, "Tensor"]
WEIGHTS_FILE = "model.safetensors"
# Another tool's config has no keys for `DraftHeader.about`, so that goes in this file beside it.
ABOUT_FILE = "specflow.json"


def weights_id(folder: Path) -> str:
    """What a draft is known by wherever it is copied to: the SHA-256 of its weights' file."""
    files = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    digests = list(map(file_digest, files))
    return digests[0] if len(digests) == 1 else digest(digests)


def load_weights(repository: Repository) -> Weights:
    """Load a checkpoint's tensors, from one file or from shards, preferring safetensors."""
    for name in (WEIGHTS_FILE, "pytorch_model.bin"):
        path = repository.file(name)
        if path:
            return _load_file(path)
        index = repository.file(f"{name}.index.json")
        if index:
            weights: Weights = {}
            for shard in sorted(set(read_json(index)["weight_map"].values())):
                path = repository.file(Path(shard).name)
                if path is None:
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


def state_size(architecture: dict[str, Any]) -> int:
    """Return the width of the target's hidden states."""
    return int(architecture.get("target_hidden_size") or architecture["hidden_size"])


def read_about(repository: Repository) -> dict[str, Any]:
    """The result is empty for a checkpoint that specflow did not write."""
    file = repository.file(ABOUT_FILE)
    return dict(read_json(file)["about"]) if file else {}


def write_about(folder: Path, about: dict[str, Any]) -> None:
    write_json(folder / ABOUT_FILE, {"format": 1, "about": about})


@dataclass
class DraftHeader:
    """Everything that a checkpoint says about its draft, except for the weights.

    Attributes:
        algorithm: The algorithm's name, such as "eagle3".
        architecture: Its sizes and options, as `Algorithm.build` takes them.
        about: Its target, and how it was trained.
        load_weights: Loads its tensors, under specflow's names.
        settle: Returns the fields of the architecture that the config leaves open, given the
            target and the `draft` settings.
        reads_final_state: Set for an imported EAGLE-3 draft that has no `fc`, and reads the
            target's output after the final norm.
        folded: The config's options that are folded into the weights, if it has any.
        warnings: For the user. They are known only once `Algorithm.read` has read the weights.
    """

    algorithm: str
    architecture: dict[str, Any]
    about: dict[str, Any] = field(default_factory=dict)
    load_weights: Callable[[Repository], Weights] = load_weights
    settle: Callable[[TargetShape, dict[str, Any]], dict[str, Any]] = lambda target, settings: {}
    reads_final_state: bool = False
    folded: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
