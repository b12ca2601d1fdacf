"""The Lightning module: one optimizer step over a global batch, on any number of ranks."""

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
from specflow.training.distributed import communicate_after_pass, shard
from specflow.training.optimizers import make_optimizer, schedule
from specflow.training.sharding import local, summed, whole


@dataclass
class StepReport:
    """Of one step, over all ranks."""

    loss: float
    tokens: int
    accuracy: float  # of the first draft token
    grad_norm: float
    lr: float
    samples: int
    skipped: int


class DraftModule(LightningModule):
    def __init__(
        self,
        distillation: Distillation,
        settings: Training,
        lr: float,
        steps: int,
        shard: bool,
        bf16: bool,
    ) -> None:
        super().__init__()
        self.distillation, self.settings, self.steps, self.shard = (
            distillation,
            settings,
            steps,
            shard,
        )
        self.lr = lr  # at its peak
        self.bf16 = bf16
        self.step = 0  # finished optimizer steps, those before a resume included
        self._unread: list[Tensor] = []  # each step's figures, still on the device
        self._sums: list[Tensor] = []

    def configure_model(self) -> None:
        if self.shard and not isinstance(self.distillation, FSDPModule):
            assert self.device_mesh is not None
            shard(
                self.distillation.to(self.trainer.strategy.root_device),
                self.device_mesh["data_parallel"],
                self.bf16,
            )

    def configure_optimizers(self) -> Optimizer:
        return make_optimizer(self.distillation.draft, self.settings, self.lr)

    def training_step(self, pack: Pack) -> Tensor:
        is_last_pass = len(self._sums) + 1 == self.trainer.accumulate_grad_batches
        communicate_after_pass(self.distillation, is_last_pass)
        outcome = self.distillation(pack)
        firsts = to_device(outcome.depth == 0, self.device) & outcome.counts
        samples = pack.usable_documents().sum()
        hits, skipped = (outcome.hit & firsts).sum(), len(pack.indices) - samples
        self._sums.append(
            torch.stack(
                [outcome.loss.detach(), hits, firsts.sum(), outcome.tokens, samples, skipped]
            )
        )
        return outcome.loss

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Turn the averaged gradients of sums into the gradient of the mean over all tokens."""
        sums = summed(torch.stack(self._sums).sum(0))
        self._sums.clear()
        scale = (
            self.trainer.world_size * self.trainer.accumulate_grad_batches / sums[3].clamp(min=1)
        )
        gradients = [p.grad for p in self.distillation.parameters() if p.grad is not None]
        norm = whole(torch.nn.utils.get_total_norm(gradients)) * scale
        if self.settings.clip:
            scale = scale * (self.settings.clip / norm).clamp(max=1)
        for gradient in gradients:
            local(gradient).mul_(scale)
        for group in optimizer.param_groups:
            group["lr"] = self.lr * schedule(self.settings, self.step, self.steps)
        self.step += 1
        self._unread.append(torch.cat([sums, norm[None]]))

    def reports(self) -> list[StepReport]:
        """Of the steps since the last call. This waits for the device, as a step never does."""
        found = []
        first = self.step - len(self._unread)
        for step, figures in enumerate(torch.stack(self._unread).tolist(), first):
            loss, hits, firsts, tokens, samples, skipped, norm = figures
            if not math.isfinite(loss + norm):
                raise UserError(f"Training diverged at step {step + 1}. Lower train.lr.")
            lr = self.lr * schedule(self.settings, step, self.steps)
            accuracy = hits / max(firsts, 1)
            counts = int(samples), int(skipped)
            found.append(
                StepReport(loss / max(tokens, 1), int(tokens), accuracy, norm, lr, *counts)
            )
        self._unread.clear()
        return found
