"""The target's embedding, final norm and head, read without loading its layers."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm

from specflow.base.errors import UserError
from specflow.target.anatomy import cap_logits, examine
from specflow.target.config import Target
from specflow.target.families import unsupported_target
from specflow.target.integrity import check_tensors
from specflow.target.tensors import NAMES, find_tensors, tensor_names

_LARGE = 2.0**20  # an input so large that a norm's epsilon has no effect
_SMALL = 2.0**-10  # and one so small that the epsilon can be read from the output


@dataclass(frozen=True)
class TargetHead:
    """The parts of the target that training needs: from tokens, and back to logits."""

    config: Any  # Transformers' config of the text model
    embedding: Tensor  # [V, H]
    norm: Tensor  # [H], float32, as the factor that it applies
    head: Tensor  # [V, H]
    eps: float = 1e-6  # the norm's
    subtracts_mean: bool = False  # whether the norm is a LayerNorm
    # [V], float32: the head's bias, plus what it makes of the norm's. None if it has neither.
    bias: Tensor | None = None
    scale: float = 1.0  # multiplies the logits
    softcap: float | None = None  # tanh then squeezes them to within this bound

    def head_input(self, last_state: Tensor) -> Tensor:
        """The last hidden state after the final norm, in float32."""
        return normalise(last_state, self.norm, self.eps, self.subtracts_mean)

    def logits(self, last_state: Tensor) -> Tensor:
        """The target's logits, from its last hidden state before the final norm."""
        logits = _project(self.head_input(last_state), self.head)
        logits = logits + (0 if self.bias is None else self.bias)
        return cap_logits(logits * self.scale, self.softcap)


def normalise(states: Tensor, factor: Tensor, eps: float, subtracts_mean: bool) -> Tensor:
    """Apply an RMS norm, or a LayerNorm without its bias, in float32."""
    states = states.float()
    if subtracts_mean:
        states = states - states.mean(-1, keepdim=True)
    return rms_norm(states, factor.shape, factor, eps)


def _project(states: Tensor, head: Tensor) -> Tensor:
    """Apply the head in blocks of rows, since all of it in float32 takes gigabytes."""
    return torch.cat([linear(states, block.float()) for block in head.split(8192)], dim=-1)


@torch.no_grad()
def load_head(target: Target) -> TargetHead:
    """Read the few tensors. Of a hub target, only the files that hold them are downloaded."""
    anatomy = examine(target)
    saved_names = _saved_names(target, anatomy.skeleton)

    def read(name: str) -> Tensor:
        saved_name = saved_names.get(name, name)
        tensors = find_tensors(target.repository(), re.compile(re.escape(saved_name)))
        return _checked(target, name, tensors.get(saved_name))

    embedding = read(f"{anatomy.embedding}.weight")
    head_name = f"{anatomy.head}.weight"
    is_tied = anatomy.is_tied and head_name not in saved_names
    head = embedding if is_tied else read(head_name)

    norm = anatomy.skeleton.get_submodule(anatomy.norm)
    saved = {name: read(f"{anatomy.norm}.{name}").float() for name in norm.state_dict()}
    norm.load_state_dict(saved, assign=True)
    factor, norm_bias, eps, subtracts_mean = _measure_norm(target, norm, head.shape[1])

    biases = [_project(norm_bias, head)] if norm_bias.any() else []
    if anatomy.skeleton.get_submodule(anatomy.head).bias is not None:
        biases.append(read(f"{anatomy.head}.bias").float())
    return TargetHead(
        config=target.text_config(),
        embedding=embedding,
        norm=factor,
        head=head,
        eps=eps,
        subtracts_mean=subtracts_mean,
        bias=torch.stack(biases).sum(0) if biases else None,
        scale=anatomy.logit_scale,
        softcap=anatomy.softcap,
    )


def _measure_norm(target: Target, norm: nn.Module, size: int) -> tuple[Tensor, Tensor, float, bool]:
    """Return the factor, bias and epsilon that a norm applies, and whether it subtracts the mean.

    They are taken from its outputs, since its weights do not say: Gemma 3 multiplies by 1 + weight,
    Gemma 4 by weight, and OLMo has no weight at all.
    """
    signs = torch.tensor([1.0, -1.0]).repeat(size // 2)  # of mean 0 and RMS 1
    ramp = torch.linspace(-1, 3, size)
    inputs = torch.stack([0 * signs, _LARGE * signs, _SMALL * signs, ramp])
    bias, from_large, from_small, from_ramp = norm(inputs[None])[0]
    factor = (from_large - bias) * signs
    shrinkage = float((from_small - bias).norm() / factor.norm())  # x / sqrt(x ** 2 + eps)
    eps = float(f"{_SMALL**2 * (shrinkage**-2 - 1):.3g}")
    for subtracts_mean in (False, True):
        rebuilt = normalise(ramp, factor, eps, subtracts_mean) + bias
        if rebuilt.allclose(from_ramp, rtol=1e-3, atol=1e-4):
            return factor, bias, eps, subtracts_mean
    reason = "has a final norm that is neither an RMS norm nor a LayerNorm"
    raise unsupported_target(target.path, target.shape().model_type, reason)


def load_embedding(target: Target) -> Tensor:
    """Read the embedding alone. Under its usual name, that needs no slow import of Transformers."""
    for name, tensor in find_tensors(target.repository(), NAMES["embed_tokens"]).items():
        return _checked(target, name, tensor)
    return load_head(target).embedding


def _saved_names(target: Target, model: Any) -> dict[str, str]:
    """Each tensor's name in the checkpoint, by its name once Transformers has loaded it."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    transforms = get_model_conversion_mapping(model)
    renamings = [entry for entry in transforms if isinstance(entry, WeightRenaming)]
    parameters = model.state_dict()
    return {
        rename_source_key(name, renamings, [], model.base_model_prefix, parameters)[0]: name
        for name in tensor_names(target.repository())
    }


def _checked(target: Target, name: str, tensor: Tensor | None) -> Tensor:
    # Integers and 8-bit floats are quantised values, which mean nothing without their scales.
    if tensor is None or not tensor.is_floating_point() or tensor.element_size() == 1:
        raise UserError(
            f"{target.path} has no plain {name}. Use a checkpoint in which the embedding, the "
            "final norm and the head are there, and not quantised."
        )
    check_tensors(str(target.path), {name: tensor})
    return tensor
