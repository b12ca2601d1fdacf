"""The one module that serves a draft's training, decoding and export."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from specflow.base.errors import UserError
from specflow.decoding.proposer import CacheLimits, Proposer
from specflow.states.packing import Pack
from specflow.target.head import TargetHead


@dataclass
class Guesses:
    """A draft's teacher-forced guesses at a pack's supervised tokens."""

    features: Tensor  # [M, H], ready for the head
    token: Tensor  # [M], where in the pack the token to guess is; on the CPU
    depth: Tensor  # [M], how many draft tokens come before it in its run; on the CPU
    weight: Tensor  # [M], in the loss; on the CPU
    # Further factors [M], from the probability [M] that each gives the teacher's best token.
    reweigh: Callable[[Tensor], Tensor] | None = None


class Draft(nn.Module, ABC):
    embedding: Tensor  # frozen; the target's, and not saved, unless their widths differ
    d2t: Tensor  # target id = draft id + d2t[draft id]
    # Whether `initialise` and `restore` change nothing but the state dict. If so, one rank runs
    # them for all, and a resumed run leaves them out.
    starts_from_state_dict: ClassVar[bool] = False

    def __init__(self, architecture: dict[str, Any]) -> None:
        super().__init__()
        self.architecture = architecture
        size = architecture["draft_vocab_size"]
        self.lm_head = nn.Linear(architecture["hidden_size"], size, bias=False)
        self.register_buffer("d2t", torch.zeros(size, dtype=torch.long))
        self._has_own_embedding = "target_hidden_size" in architecture
        rows = architecture["vocab_size"] if self._has_own_embedding else 0
        embedding = torch.empty(rows, architecture["hidden_size"])
        self.register_buffer("embedding", embedding, persistent=self._has_own_embedding)

    def share_embedding(self, embedding: Tensor) -> None:
        """Take the target's, unless the draft has its own."""
        if not self._has_own_embedding:
            self.embedding = embedding

    @property
    def vocabulary(self) -> Tensor:
        """The target id of each draft id."""
        return self.d2t + torch.arange(len(self.d2t), device=self.d2t.device)

    def initialise(self, target: TargetHead, vocabulary: Tensor, example: Pack) -> None:
        """Set a new draft's weights. `example` is some of the training data."""
        self.d2t.copy_(vocabulary - torch.arange(len(vocabulary)))
        self.lm_head.weight.data.copy_(target.head[vocabulary])

    @abstractmethod
    def forward(self, pack: Pack, depth: int | None = None) -> Guesses:
        """Guess runs of `depth` tokens from every start; by default, as training should."""

    def sharded_layers(self) -> list[nn.Module]:
        """The modules that each get an FSDP unit of their own. The rest share one."""
        return []

    def predicted_lengths(self) -> list[int] | None:
        """If a guess depends on how many are made: the numbers to predict for, but the default."""
        return None

    @abstractmethod
    def proposer(self, room: CacheLimits) -> Proposer:
        """This draft, as the built-in decoder uses it."""

    def export(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """A state dict of this module, as the weights that an engine loads."""
        return state

    def restore(self, weights: dict[str, Tensor], example: Pack | None = None) -> None:
        """The inverse of `export`. `example` is given if training is to go on."""
        self.load_state_dict(weights, strict=False)

    def check_weights(self, weights: dict[str, Tensor], source: str) -> None:
        expected = self.export(self.state_dict())
        faults = [f"{name} is missing" for name in expected.keys() - weights.keys()]
        faults += [f"{name} is not expected" for name in weights.keys() - expected.keys()]
        faults += [
            f"{name} is {list(weights[name].shape)}, not {list(tensor.shape)}"
            for name, tensor in expected.items()
            if name in weights and weights[name].shape != tensor.shape
        ]
        if faults:
            raise UserError(
                f"The weights of {source} do not match its config: "
                f"{'; '.join(sorted(faults)[:4])}. Check draft.path, or export the draft again."
            )
