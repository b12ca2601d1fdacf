"""The base of drafts that read the target's states through one linear layer, `fc`."""

from typing import Any

import torch
from torch import Tensor

from specflow.drafts.draft import Draft
from specflow.drafts.fitting import ExampleRows
from specflow.formats.checkpoint import state_size
from specflow.runtime.cpu.linear import Linear
from specflow.states.packing import Pack
from specflow.target.head import TargetHead

_LOGIT_STD = 2.5  # of a new draft's logits


class ScaledInputDraft(Draft):
    """A draft that divides each channel of the target's states by its RMS, before `fc`.

    The channels differ greatly in size, which slows training. Engines know of no such scale, so
    `export` folds it into `fc`, and `restore` takes it out again if training is to go on.
    """

    input_scale: Tensor  # [layers * H]

    def __init__(self, architecture: dict[str, Any], scale_inputs: bool) -> None:
        super().__init__(architecture)
        self.scale_inputs = scale_inputs
        width = state_size(architecture) * len(architecture["layer_ids"])
        self.register_buffer("input_scale", torch.ones(width))
        self.fc = Linear(width, architecture["hidden_size"])

    def fc_input(self, aux: Tensor) -> Tensor:
        """Turn the target's states [N, layers * H] into what `fc` reads."""
        return aux * self.input_scale

    def example_rows(self, example: Pack, ahead: int) -> ExampleRows:
        """Return the rows that have `ahead` more tokens in their document."""
        # A document's first states are far larger than the rest.
        is_kept = (example.positions > 1) & (example.positions.roll(-ahead) >= ahead)
        is_kept &= ~(example.is_image | example.is_image.roll(-1))  # their ids say nothing
        tokens = (example.tokens.roll(-shift)[is_kept] for shift in range(3))
        states = self.fc_input(example.aux[is_kept].float())
        return ExampleRows(states, example.last[is_kept], *tokens)

    def measure_inputs(self, example: Pack) -> None:
        """Set `input_scale` from some of the training data."""
        if not self.scale_inputs:
            return
        # Reply tokens only: the first token of a prompt has states a hundred times as large.
        rms = example.aux[example.mask.roll(-1)].float().square().mean(0).sqrt()
        min_rms = 1e-3 * float(rms.mean()) + 1e-12  # so that a dead channel is not blown up
        self.input_scale.copy_(1 / rms.clamp(min=min_rms))

    def initialise(self, target: TargetHead, vocabulary: Tensor, example: Pack) -> None:
        super().initialise(target, vocabulary, example)
        self.measure_inputs(example)

    def modest_norm_weight(self) -> Tensor:
        """The weight of a final norm with which a new draft's logits start out small."""
        unit_logit_std = self.lm_head.weight.var(0, correction=0).sum().sqrt()  # at an RMS of 1
        return _LOGIT_STD / unit_logit_std.clamp(min=1e-3)

    def export(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        weights = dict(state)
        weights["fc.weight"] = weights["fc.weight"] * weights.pop("input_scale")
        return weights

    @torch.no_grad()
    def restore(self, weights: dict[str, Tensor], example: Pack | None = None) -> None:
        super().restore(weights)
        if example is not None:
            self.measure_inputs(example)
            self.fc.weight.div_(self.input_scale)
