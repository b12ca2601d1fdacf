"""The target's embedding, final norm and head, read without loading its layers."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from specflow.base.errors import UserError
from specflow.target.config import Target
from specflow.target.tensors import NAMES, find_tensors


@dataclass(frozen=True)
class TargetHead:
    """The parts of the target that training needs: from tokens, and back to logits."""

    config: Any  # Transformers' config of the text model
    embedding: Tensor  # [V, H]
    norm: Tensor  # [H], float32, as the factor that it applies
    head: Tensor  # [V, H]

    @property
    def softcap(self) -> float | None:
        """The bound to which tanh squeezes the logits, if the target has one."""
        return getattr(self.config, "final_logit_softcapping", None)

    def logits(self, last_state: Tensor) -> Tensor:
        """The target's logits, from its last hidden state before the final norm."""
        eps = self.config.rms_norm_eps
        normed = torch.nn.functional.rms_norm(last_state.float(), self.norm.shape, self.norm, eps)
        logits = normed @ self.head.float().T
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits


def load_head(target: Target) -> TargetHead:
    """Read the three tensors. Of a hub target, only the files that hold them are downloaded."""
    config = target.text_config()
    embedding = load_embedding(target)
    is_tied = target.read_file("config.json").get("tie_word_embeddings", config.tie_word_embeddings)
    head = _read_tensor(target, "lm_head", default=embedding if is_tied else None)
    norm = _read_tensor(target, "norm").float()
    if target.shape().family.norm_adds_one:
        norm = norm + 1
    return TargetHead(config=config, embedding=embedding, norm=norm, head=head)


def load_embedding(target: Target) -> Tensor:
    return _read_tensor(target, "embed_tokens")


def _read_tensor(target: Target, part: str, default: Tensor | None = None) -> Tensor:
    matches = find_tensors(target.repository(), NAMES[part])
    tensor = next(iter(matches.values()), default)
    # Integers and 8-bit floats are quantised values, which mean nothing without their scales.
    if tensor is None or not tensor.is_floating_point() or tensor.element_size() == 1:
        raise UserError(
            f"{target.path} has no plain {part} tensor. Use a checkpoint in which embed_tokens, "
            "norm and lm_head are not quantised; docs/targets.md lists the families that work."
        )
    return tensor
