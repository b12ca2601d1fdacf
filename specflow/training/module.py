"""The Lightning module, which takes optimizer steps over global batches on any number of ranks.

Nothing in a step waits for the device. Its metrics stay there until `DraftModule.reports` is asked.
"""

import math
from dataclasses import dataclass

import torch
from lightning import LightningModule
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer

from specflow.base.errors import UserError
from specflow.base.transfers import to_device
from specflow.states.packing import Pack
from specflow.training.config import Training
from specflow.training.distillation import Distillation
from specflow.training.distributed import (
    apply_fsdp,
    communicate_after_pass,
    full_tensor,
    local,
    summed,
)
from specflow.training.optimizers import make_optimizer, schedule

# What each pass adds up. These travel as one vector, so that a step needs a single all-reduce.
_TOTALS = ("loss", "first_hits", "first_guesses", "tokens", "samples", "skipped")


@dataclass
class StepReport:
    """The metrics of one optimizer step, taken over all its passes and ranks."""

    loss: float  # per supervised token
    tokens: int  # supervised
    accuracy: float  # of the first draft token
    grad_norm: float  # before clipping
    lr: float
    samples: int  # that were trained on
    skipped: int  # samples whose hidden states are not finite


class DraftModule(LightningModule):
    """Trains a `Distillation`, with a loss that is the mean over a global batch's tokens.

    Passes and ranks hold different numbers of supervised tokens, so a mean of their means would
    weigh tokens unevenly. Each pass therefore returns a sum, and the gradients are divided by the
    batch's token count just before the optimizer's step.
    """

    def __init__(
        self,
        distillation: Distillation,
        settings: Training,
        peak_lr: float,
        total_steps: int,
        use_fsdp: bool,
        bf16: bool,
    ) -> None:
        super().__init__()
        self.distillation = distillation
        self.settings = settings
        self.peak_lr = peak_lr
        self.total_steps = total_steps
        self.use_fsdp = use_fsdp
        self.bf16 = bf16
        self.step = 0  # finished optimizer steps, those before a resume included
        self._pass_totals: list[Tensor] = []  # `_TOTALS`, for each pass of the current step
        self._unread_steps: list[Tensor] = []  # `_TOTALS` and the gradient norm, for each step

    def configure_model(self) -> None:
        if self.use_fsdp and not isinstance(self.distillation, FSDPModule):
            assert self.device_mesh is not None
            self.distillation.to(self.trainer.strategy.root_device)
            apply_fsdp(self.distillation, self.device_mesh["data_parallel"], self.bf16)

    def configure_optimizers(self) -> Optimizer:
        return make_optimizer(self.distillation.draft, self.settings, self.peak_lr)

    def training_step(self, pack: Pack) -> Tensor:
        """Run one pass, and return its loss summed over the tokens."""
        is_last_pass = len(self._pass_totals) + 1 == self.trainer.accumulate_grad_batches
        communicate_after_pass(self.distillation, is_last_pass)
        result = self.distillation(pack)
        is_first_guess = to_device(result.depth == 0, self.device) & result.counts
        usable_samples = pack.usable_documents().sum()
        totals = {
            "loss": result.loss.detach(),
            "first_hits": (result.hit & is_first_guess).sum(),
            "first_guesses": is_first_guess.sum(),
            "tokens": result.tokens,
            "samples": usable_samples,
            "skipped": len(pack.indices) - usable_samples,
        }
        self._pass_totals.append(torch.stack([totals[name] for name in _TOTALS]))
        return result.loss

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Scale the gradients to those of the mean loss, clip them, and set the learning rate."""
        totals = summed(torch.stack(self._pass_totals).sum(0))
        self._pass_totals.clear()

        # Lightning has averaged the gradients over the passes, and DDP or FSDP over the ranks.
        packs = self.trainer.world_size * self.trainer.accumulate_grad_batches
        scale = packs / totals[_TOTALS.index("tokens")].clamp(min=1)
        parameters = self.distillation.parameters()
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        grad_norm = full_tensor(torch.nn.utils.get_total_norm(gradients)) * scale
        if self.settings.clip:
            scale = scale * (self.settings.clip / grad_norm).clamp(max=1)
        for gradient in gradients:
            local(gradient).mul_(scale)

        for group in optimizer.param_groups:
            group["lr"] = self._lr_at(self.step)
        self.step += 1
        self._unread_steps.append(torch.cat([totals, grad_norm[None]]))

    def _lr_at(self, step: int) -> float:
        return self.peak_lr * schedule(self.settings, step, self.total_steps)

    def reports(self) -> list[StepReport]:
        """Return a report for each step since the last call. This waits for the device."""
        reports = []
        first_step = self.step - len(self._unread_steps)
        rows = torch.stack(self._unread_steps).tolist()
        for step, (*values, grad_norm) in enumerate(rows, first_step):
            totals = dict(zip(_TOTALS, values, strict=True))
            if not math.isfinite(totals["loss"] + grad_norm):
                raise UserError(f"Training diverged at step {step + 1}. Lower train.lr.")
            report = StepReport(
                loss=totals["loss"] / max(totals["tokens"], 1),
                tokens=int(totals["tokens"]),
                accuracy=totals["first_hits"] / max(totals["first_guesses"], 1),
                grad_norm=grad_norm,
                lr=self._lr_at(step),
                samples=int(totals["samples"]),
                skipped=int(totals["skipped"]),
            )
            reports.append(report)
        self._unread_steps.clear()
        return reports
