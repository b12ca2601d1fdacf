"""Muon, AdamW and the learning-rate schedule."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed, nn

from specflow.training.config import Training
from specflow.training.sharding import like, whole

_A, _B, _C = 3.4445, -4.7750, 2.0315  # a step takes each singular value s to As + Bs³ + Cs⁵
_STEPS = 5


def orthogonalise(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring all singular values close to 1."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix
    x = (by_eigenvalues if matrix.is_cpu else by_products)(x / (x.norm() + 1e-7))
    return (x.T if tall else x).contiguous()


def by_products(x: Tensor) -> Tensor:
    for _ in range(_STEPS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x


def by_eigenvalues(x: Tensor) -> Tensor:
    """The same steps on the squared singular values alone, which is less work for a CPU."""
    squares, axes = torch.linalg.eigh((x @ x.T).nan_to_num())  # divergence is reported later
    squares, gain = squares.clamp(min=0), torch.ones_like(squares)
    for _ in range(_STEPS):
        factor = _A + _B * squares + _C * squares**2
        squares, gain = squares * factor**2, gain * factor
    return (axes * gain) @ axes.T @ x


class Muon(torch.optim.AdamW):
    """Muon for the groups marked `muon`, and AdamW for the others.

    torch.optim.Muon always iterates in bfloat16, which is very slow on most CPUs, and every rank
    would repeat its work. Here each matrix is orthogonalised by one rank.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                if group.get("muon"):
                    self._step_matrices(group)
        super().step()
        return loss

    def _step_matrices(self, group: dict[str, Any]) -> None:
        ranks = distributed.get_world_size() if distributed.is_initialized() else 1
        rank = distributed.get_rank() if ranks > 1 else 0
        matrices = sorted(group["params"], key=lambda matrix: -matrix.numel())
        updates = []
        for matrix in matrices:
            state = self.state[matrix]
            if not state:
                state["momentum"] = torch.zeros_like(matrix)
            state["momentum"].lerp_(matrix.grad, 1 - group["momentum"])
            update = matrix.grad.lerp(state["momentum"], group["momentum"])
            # A GPU orthogonalises in bfloat16, so that is all that the ranks need to exchange.
            updates.append(whole(update.bfloat16() if update.is_cuda else update).contiguous())
            matrix.grad = None  # so that AdamW passes it over
        for index in range(rank, len(updates), ranks):
            updates[index] = orthogonalise(updates[index])
        for index, (matrix, update) in enumerate(zip(matrices, updates, strict=True)):
            if ranks > 1:
                distributed.broadcast(update, index % ranks)
            # At this scale an update is as large as AdamW's, so one learning rate serves both.
            scale = 0.2 * math.sqrt(max(matrix.shape))
            matrix.mul_(1 - group["lr"] * group["weight_decay"])
            matrix.add_(like(update, matrix), alpha=-group["lr"] * scale)


def make_optimizer(draft: nn.Module, settings: Training, lr: float) -> torch.optim.Optimizer:
    trained = {name: p for name, p in draft.named_parameters() if p.requires_grad}
    head = [p for name, p in trained.items() if name.startswith("lm_head.")]
    inner = [p for name, p in trained.items() if p.ndim == 2 and not name.startswith("lm_head.")]
    groups: list[dict[str, Any]] = [
        {"params": inner, "muon": settings.optimizer == "muon", "momentum": settings.momentum},
        {"params": head},
        {"params": [p for p in trained.values() if p.ndim != 2], "weight_decay": 0.0},
    ]
    return Muon(groups, lr=lr, betas=(0.9, 0.95), weight_decay=settings.weight_decay)


def schedule(settings: Training, step: int, steps: int) -> float:
    """The share of the peak rate for the update that follows `step` finished ones."""
    warmup = math.ceil(settings.warmup * steps)
    if step < warmup:
        return (step + 1) / warmup
    progress = (step - warmup) / (steps - warmup)
    shapes = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return shapes.get(settings.schedule, 1.0)
