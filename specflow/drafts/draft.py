"""`Draft`, the base class of every trained draft, and the types that its methods exchange.

One module serves training (`forward`), decoding (`proposer`) and saving (`export`). Three optional
hooks put a head of your own on top of `lm_head`: `adjust_logits`, `extra_loss` and
`parameter_groups`. examples/own_head uses all three.

Shapes: M guesses in a pack, n in one chunk of them, hidden size H, draft vocabulary size D.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from specflow.base.errors import UserError
from specflow.decoding.proposer import CacheLimits, Proposer
from specflow.drafts.vocabulary import head_rows_for
from specflow.states.packing import Pack
from specflow.target.head import TargetHead


@dataclass
class Guesses:
    """A draft's teacher-forced guesses at a pack's supervised tokens, before `lm_head`."""

    features: Tensor  # [M, H], the input of `lm_head`
    token: Tensor  # [M], the index in the pack of the token to guess; on the CPU
    depth: Tensor  # [M], how many draft tokens come before it in its run; on the CPU
    weight: Tensor  # [M], in the loss; on the CPU
    # Maps the probability [M] that each guess gives the teacher's best token to factors [M] on
    # `weight`. It costs one more pass through the head.
    reweigh: Callable[[Tensor], Tensor] | None = None


@dataclass(frozen=True)
class ScoredGuesses:
    """A chunk of guesses with their logits and their teacher, as `Draft.extra_loss` gets it."""

    features: Tensor  # [n, H]
    tokens: Tensor  # [n], the target id of the true token
    previous_tokens: Tensor  # [n], the target id of the token before it
    head_logits: Tensor  # [n, D], from `lm_head`
    logits: Tensor  # [n, D], after `adjust_logits`
    teacher_log_probs: Tensor  # [n, D], in float32, at `train.teacher_temperature`


@dataclass(frozen=True)
class ParameterGroup:
    """Some of a draft's parameters, and how their training differs from that of the rest."""

    parameters: Iterable[Tensor]
    # "auto" is `train.optimizer` for matrices, and AdamW for `lm_head` and all other shapes.
    optimizer: Literal["auto", "adamw", "muon"] = "auto"
    lr_scale: float = 1.0  # a factor on the scheduled learning rate
    weight_decay: float | None = None  # None is `train.weight_decay` for matrices, and else 0


class Draft(nn.Module, ABC):
    """A network that guesses the target's next tokens from the target's hidden states.

    It predicts over a draft vocabulary, which may be a subset of the target's.
    """

    embedding: Tensor  # frozen; the target's, and not saved, unless their widths differ
    d2t: Tensor  # target id = draft id + d2t[draft id]
    example_tokens: int = 16384  # of the training data that `initialise` and `restore` get
    # Whether `initialise` and `restore` change nothing but the state dict. If so, one rank runs
    # them for all, and a resumed run leaves them out.
    init_only_sets_state_dict: ClassVar[bool] = False
    # Whether `train.loss` is taken after `adjust_logits`. Set it to false for a head that only
    # re-ranks what `lm_head` proposes, and that learns from `extra_loss` alone.
    distils_adjusted_logits: ClassVar[bool] = True

    def __init__(self, architecture: dict[str, Any]) -> None:
        super().__init__()
        self.architecture = architecture
        hidden_size = architecture["hidden_size"]
        draft_vocab_size = architecture["draft_vocab_size"]
        self.lm_head = nn.Linear(hidden_size, draft_vocab_size, bias=False)
        self.register_buffer("d2t", torch.zeros(draft_vocab_size, dtype=torch.long))
        self._has_own_embedding = "target_hidden_size" in architecture
        embedding_rows = architecture["vocab_size"] if self._has_own_embedding else 0
        embedding = torch.empty(embedding_rows, hidden_size)
        self.register_buffer("embedding", embedding, persistent=self._has_own_embedding)

    def share_embedding(self, embedding: Tensor) -> None:
        """Use the target's embedding, unless the draft has its own."""
        if not self._has_own_embedding:
            self.embedding = embedding

    @property
    def vocabulary(self) -> Tensor:
        """The target id of each draft id: [D]."""
        return self.d2t + torch.arange(len(self.d2t), device=self.d2t.device)

    def draft_ids(self, tokens: Tensor) -> Tensor:
        """The draft id of each of these target ids, or -1 where it is outside the vocabulary."""
        ids = torch.full([self.architecture["vocab_size"]], -1, device=self.d2t.device)
        ids[self.vocabulary] = torch.arange(len(self.d2t), device=self.d2t.device)
        return ids[tokens]

    # Training

    def initialise(self, target: TargetHead, vocabulary: Tensor, example: Pack) -> None:
        """Set a new draft's weights. `example` is some of the training data."""
        self.d2t.copy_(vocabulary - torch.arange(len(vocabulary)))
        self.lm_head.weight.data.copy_(target.head[vocabulary])

    def change_vocabulary(self, vocabulary: Tensor, target: TargetHead) -> None:
        """Switch a trained draft to as many other tokens. Each that stays keeps its head row.

        A subclass with further weights for each draft token has to move those too.
        """
        self.load_state_dict(self.head_for(vocabulary, target), strict=False)

    @torch.no_grad()
    def head_for(self, vocabulary: Tensor, target: TargetHead) -> dict[str, Tensor]:
        """Return the entries of the state dict that give `lm_head` any other vocabulary."""
        head, previous_ids = self.lm_head.weight.cpu(), self.draft_ids(vocabulary).cpu()
        rows = head_rows_for(vocabulary, head, self.vocabulary.cpu(), target.head)
        rows[previous_ids >= 0] = head[previous_ids[previous_ids >= 0]]
        return {"lm_head.weight": rows, "d2t": vocabulary - torch.arange(len(vocabulary))}

    @abstractmethod
    def forward(self, pack: Pack, depth: int | None = None) -> Guesses:
        """Guess tokens of the pack, given the true tokens before them.

        Validation gives a `depth`, and needs a run of that many guesses from every reply token.
        Training gives none, and the draft chooses which guesses to learn from.
        """

    def sharded_layers(self) -> list[nn.Module]:
        """Return the modules that each get an FSDP unit of their own. The rest share one."""
        return []

    def predicted_lengths(self) -> list[int] | None:
        """Return the numbers of draft tokens, beside the default, to predict the acceptance for.

        None means that a guess does not depend on how many are made, so one pass predicts all.
        """
        return None

    # Hooks for a head on top of `lm_head`. Training calls all but the last on one chunk of guesses
    # at a time, so they may use only their arguments and the draft's parameters and buffers.

    def adjust_logits(self, logits: Tensor, features: Tensor, previous_tokens: Tensor) -> Tensor:
        """Return the logits [n, D] that the draft guesses by, as a new tensor.

        `logits` is `lm_head(features)`. `previous_tokens` [n] has the target id of the token just
        before each guess: the true one in training, and the drafted one in decoding. A guess only
        counts if the earlier ones were right, so training predicts the acceptance exactly.

        Call linear layers rather than reading their `weight`, which the CPU decoder repacks.
        """
        return logits

    def cap_logits(self, logits: Tensor) -> Tensor:
        """Return what `train.loss` takes of the head's logits, if not the adjusted ones."""
        return logits

    def extra_loss(self, guesses: ScoredGuesses) -> Tensor | None:
        """Return a loss [n] for each guess. It is added to `train.loss`, and weighted alike."""
        return None

    def parameter_groups(self) -> list[ParameterGroup]:
        """Return the parameters that need another optimizer, learning rate or weight decay."""
        return []

    # Decoding

    @abstractmethod
    def proposer(self, room: CacheLimits) -> Proposer:
        """Return this draft as the built-in decoder uses it, with a KV cache of the given size."""

    # Saving and loading

    def export(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Turn a state dict of this module into the weights that an engine loads."""
        return state

    def restore(self, weights: dict[str, Tensor], example: Pack | None = None) -> None:
        """Load weights that `export` made. `example` is given if training is to go on."""
        self.load_state_dict(weights, strict=False)

    def check_weights(self, weights: dict[str, Tensor], source: str) -> None:
        """Raise `UserError` unless `weights` has exactly the names and shapes of an export."""
        expected = self.export(self.state_dict())
        errors = [f"{name} is missing" for name in expected.keys() - weights.keys()]
        errors += [f"{name} is not expected" for name in weights.keys() - expected.keys()]
        errors += [
            f"{name} is {list(weights[name].shape)}, not {list(tensor.shape)}"
            for name, tensor in expected.items()
            if name in weights and weights[name].shape != tensor.shape
        ]
        if errors:
            raise UserError(
                f"The weights of {source} do not match its config: "
                f"{'; '.join(sorted(errors)[:4])}. Check draft.path, or export the draft again."
            )


def adjusts_logits(draft: Draft) -> bool:
    """Whether the draft overrides `adjust_logits`. If not, callers skip the work around it."""
    return type(draft).adjust_logits is not Draft.adjust_logits


def can_change_vocabulary(draft: Draft) -> bool:
    """A head on top of `lm_head` may have weights for each token, which only it can move."""
    moves_own_weights = type(draft).change_vocabulary is not Draft.change_vocabulary
    return moves_own_weights or not adjusts_logits(draft)


def has_extra_loss(draft: Draft) -> bool:
    return type(draft).extra_loss is not Draft.extra_loss
