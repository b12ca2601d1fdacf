"""EAGLE-3's settings, and the sizes that its checkpoints record. Imports no torch."""

from abc import abstractmethod
from typing import Literal, Self

from pydantic import Field, model_validator

from specflow.drafts.config import DraftWork
from specflow.drafts.layered import LayeredAlgorithm, Layers


class Eagle3Architecture(Layers):
    model_type: Literal["llama", "qwen3"] = "llama"  # qwen3 has norms on its queries and keys
    # The defaults are what engines assume where a config is silent.
    norm_before_residual: bool = True  # the first layer's residual is the state after its norm
    norm_before_fc: bool = False  # one norm over the target's concatenated states
    fc_norm: bool = False  # a norm for each target layer's states
    norm_output: bool = False  # a step passes on its state after the final norm


class Eagle3Network(LayeredAlgorithm):
    """The settings that EAGLE-3 and P-EAGLE share, as they use the same network."""

    init_from_target: bool = True  # see initialisation.py
    norm_before_residual: bool = False
    norm_before_fc: bool = False

    @abstractmethod
    def depth_shares(self) -> list[float]:
        """Return, for each step in training, the share of the rows that it trains on."""

    def can_fit_copying(self) -> bool:
        return self.init_from_target

    def depth_weights(self) -> list[float]:
        """Return, for each step in training, the weight of its guesses in the loss."""
        return [1.0] * len(self.depth_shares())

    def work(self) -> DraftWork:
        rows = sum(self.depth_shares())
        return DraftWork(
            layers=self.num_layers,
            intermediate_size=self.intermediate_size,
            attention_inputs=2,
            rows=rows,
            guesses=rows,
        )


class Eagle3(Eagle3Network):
    """The settings of `draft=eagle3`."""

    name = "eagle3"
    shape = Eagle3Architecture
    network = "specflow.drafts.eagle3.model.Eagle3Draft"

    ttt_steps: int = Field(default=3, ge=1, le=16)  # steps of training-time test
    step_decay: float = Field(default=0.8, gt=0)  # step k weighs step_decay ** k in the loss
    depth_share: float = Field(default=1.0, gt=0, le=1)  # and uses depth_share ** k of the rows
    fc_norm: bool = False
    norm_output: bool | None = None  # null: false, or as a checkpoint has it

    @model_validator(mode="after")
    def _one_input_norm(self) -> Self:
        if self.norm_before_fc and self.fc_norm:
            raise ValueError("draft.norm_before_fc and draft.fc_norm exclude each other. Set one.")
        return self

    def depth_shares(self) -> list[float]:
        return [self.depth_share**step for step in range(self.ttt_steps)]

    def depth_weights(self) -> list[float]:
        return [self.step_decay**step for step in range(self.ttt_steps)]
