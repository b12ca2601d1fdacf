"""The Lightning module: one optimizer step over a global batch, on any number of ranks."""

import math
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from lightning import LightningModule
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.optim import Optimizer

from specflow.data.packing import Pack
from specflow.devices import send
from specflow.errors import UserError
from specflow.training.config import Training
from specflow.training.learner import Learner
from specflow.training.optimizers import make_optimizer, schedule
from specflow.training.sharding import gathered, local, summed, whole
from specflow.training.validation import Prediction, predictions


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
        learner: Learner,
        settings: Training,
        lr: float,
        steps: int,
        shard: bool,
        measured_tokens: int,
    ) -> None:
        super().__init__()
        self.learner, self.settings, self.steps, self.shard = learner, settings, steps, shard
        self.lr = lr  # at its peak
        self.measured_tokens = measured_tokens  # of a reply, as an engine will be limited
        self.step = 0  # finished optimizer steps, those before a resume included
        self._unread: list[Tensor] = []  # each step's figures, still on the device
        self._sums: list[Tensor] = []

    def configure_model(self) -> None:
        # One unit: a draft reuses its layer at every step, so it stays gathered throughout a pass.
        if self.shard and not isinstance(self.learner, FSDPModule):
            assert self.device_mesh is not None
            fully_shard(self.learner, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self) -> Optimizer:
        return make_optimizer(self.learner.draft, self.settings, self.lr)

    def training_step(self, pack: Pack) -> Tensor:
        outcome = self.learner(pack)
        firsts = (outcome.depth == 0) & bool(pack.indices)
        counts = torch.tensor([firsts.sum(), outcome.tokens, len(pack.indices), pack.skipped])
        hits = (outcome.hit & send(firsts, self.device)).sum()
        sums = torch.stack([outcome.loss.detach(), hits])
        self._sums.append(torch.cat([sums, send(counts, self.device)]))
        return outcome.loss

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Turn the averaged gradients of sums into the gradient of the mean over all tokens."""
        sums = summed(torch.stack(self._sums).sum(0))
        self._sums.clear()
        scale = (
            self.trainer.world_size * self.trainer.accumulate_grad_batches / sums[3].clamp(min=1)
        )
        gradients = [p.grad for p in self.learner.parameters() if p.grad is not None]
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

    @torch.no_grad()
    def predict_runs(
        self, packs: Iterable[Pack], depth: int, mixed: bool = True
    ) -> tuple[float, list[Prediction]]:
        """The mean loss and the predictions for a split. Every rank must call this.

        Without `mixed`, it computes in float32 whatever the precision of training.
        """
        loss, tokens = 0.0, 0
        found: list[Prediction] = []
        for pack in packs:
            with self.trainer.precision_plugin.forward_context() if mixed else nullcontext():
                outcome = self.learner(pack.to(self.device), depth)
            loss, tokens = loss + float(outcome.loss), tokens + outcome.tokens
            found += predictions(pack, outcome, depth, self.measured_tokens)
        if isinstance(self.learner, FSDPModule):
            self.learner.reshard()  # which otherwise only a backward pass does
        losses, counts, lists = zip(*gathered((loss, tokens, found)), strict=True)
        everyone = sorted((row for own in lists for row in own), key=lambda row: row.index)
        return sum(losses) / max(sum(counts), 1), everyone
