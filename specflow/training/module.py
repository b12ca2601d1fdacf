"""The Lightning module, which takes optimizer steps over global batches on any number of ranks.

Nothing in a step waits for the device. Its metrics stay there until `DraftModule.read_steps`.
"""

import math

import torch
from lightning import LightningModule
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer

from specflow.base.errors import UserError
from specflow.base.transfers import to_device
from specflow.states.packing import Pack
from specflow.training.data_module import DraftDataModule
from specflow.training.distillation import Distillation
from specflow.training.distributed import (
    apply_fsdp,
    communicate_after_pass,
    full_tensor,
    local,
    summed,
)
from specflow.training.optimizers import make_optimizer, schedule, set_learning_rate

# What each pass adds up. These travel as one vector, so that a step needs a single all-reduce.
_TOTALS = ("loss", "first_hits", "first_guesses", "tokens", "samples", "skipped")


class DraftModule(LightningModule):
    """Trains a `Distillation`, with a loss that is the mean over a global batch's tokens.

    Passes and ranks hold different numbers of supervised tokens, so a mean of their means would
    weigh tokens unevenly. Each pass therefore returns a sum, and the gradients are divided by the
    batch's token count just before the optimizer's step.
    """

    def __init__(
        self, distillation: Distillation, data: DraftDataModule, lr: float, fsdp: bool, bf16: bool
    ) -> None:
        super().__init__()
        self.distillation = distillation
        self.data_module = data
        self.settings = data.settings
        self.peak_lr = lr
        self.use_fsdp = fsdp
        self.bf16 = bf16
        self.step = 0  # finished optimizer steps, those before a resume included
        self.samples = 0  # that have been trained on, likewise
        self.skipped_samples = 0  # whose hidden states are not finite
        self.tokens = 0  # supervised ones, since this process started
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

        set_learning_rate(optimizer, self._lr_at(self.step))
        self.step += 1
        self._unread_steps.append(torch.cat([totals, grad_norm[None]]))

    def _lr_at(self, step: int) -> float:
        return self.peak_lr * schedule(self.settings, step, self.data_module.steps)

    def read_steps(self) -> dict[str, float]:
        """Add up the steps since the last call, and return the latest one's metrics.

        This waits for the device.
        """
        rows = torch.stack(self._unread_steps).tolist()
        self._unread_steps.clear()
        for step, (*values, grad_norm) in enumerate(rows, self.step - len(rows) + 1):
            totals = dict(zip(_TOTALS, values, strict=True))
            if not math.isfinite(totals["loss"] + grad_norm):
                raise UserError(f"Training diverged at step {step}. Lower train.lr.")
            self.tokens += int(totals["tokens"])
            self.samples += int(totals["samples"])
            self.skipped_samples += int(totals["skipped"])
        return {
            "loss": totals["loss"] / max(totals["tokens"], 1),  # per supervised token
            "accuracy": totals["first_hits"] / max(totals["first_guesses"], 1),
            "grad_norm": grad_norm,  # before clipping
            "lr": self._lr_at(self.step - 1),
        }
