"""The optimizer (Muon for matrices, AdamW for the rest) and the learning-rate schedule."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed

from specflow.drafts.draft import Draft, ParameterGroup
from specflow.runtime.cpu.linear import matmul
from specflow.training.config import Training
from specflow.training.distributed import full_tensor, shard_like

_A, _B, _C = 3.4445, -4.7750, 2.0315  # a step takes each singular value s to As + Bs³ + Cs⁵
_NEWTON_SCHULZ_STEPS = 5


def make_optimizer(draft: Draft, settings: Training, lr: float) -> torch.optim.Optimizer:
    """Build one optimizer for the draft's trainable parameters, honouring `parameter_groups`."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in draft.named_parameters()}
    group_of: dict[Tensor, ParameterGroup] = {}
    for group in draft.parameter_groups():
        for parameter in group.parameters:
            if parameter in group_of:
                raise ValueError(f"{names[parameter]} is in two of the draft's parameter groups.")
            group_of[parameter] = group

    default_group = ParameterGroup(parameters=[])
    torch_groups: dict[tuple[Any, ...], dict[str, Any]] = {}  # one for each set of options
    for parameter, name in names.items():
        if parameter.requires_grad:
            options = _options(name, parameter, group_of.get(parameter, default_group), settings)
            torch_group = torch_groups.setdefault(tuple(options.values()), options | {"params": []})
            torch_group["params"].append(parameter)
    return Muon(list(torch_groups.values()), lr=lr, betas=(0.9, 0.95))


def _options(
    name: str, parameter: Tensor, group: ParameterGroup, settings: Training
) -> dict[str, Any]:
    """Return the keys of the torch parameter group that a parameter belongs in."""
    is_matrix = parameter.ndim == 2
    optimizer = group.optimizer
    if optimizer == "auto":
        optimizer = settings.optimizer if is_matrix and not name.startswith("lm_head.") else "adamw"
    if optimizer != "adamw" and not (optimizer == "muon" and is_matrix):
        raise ValueError(
            f"{name} cannot have optimizer='{optimizer}'. Use 'adamw' or, for a matrix, 'muon'."
        )
    weight_decay = group.weight_decay
    if weight_decay is None:
        weight_decay = settings.weight_decay if is_matrix else 0.0
    return {
        "muon": optimizer == "muon",
        "momentum": settings.momentum,
        "weight_decay": weight_decay,
        "lr_scale": group.lr_scale,
    }


def set_learning_rate(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group["lr_scale"]


def schedule(settings: Training, step: int, steps: int) -> float:
    """Return the share of the peak learning rate for the update after `step` finished ones."""
    warmup_steps = math.ceil(settings.warmup * steps)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    progress = (step - warmup_steps) / (steps - warmup_steps)
    if settings.schedule == "linear":
        return 1 - progress
    if settings.schedule == "cosine":
        return (1 + math.cos(math.pi * progress)) / 2
    return 1.0


class Muon(torch.optim.AdamW):
    """Muon for the groups marked `muon`, and AdamW for the others.

    torch.optim.Muon always iterates in bfloat16, which is very slow on most CPUs, and every rank
    would repeat its work. Here each matrix is orthogonalised by one rank.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        # Lightning's closure calls `DraftModule.on_before_optimizer_step`, which sets each `lr`.
        loss = closure() if closure else None
        for group in self.param_groups:
            if group.get("muon"):
                self._muon_step(group)
        super().step()
        return loss

    @torch.no_grad()
    def _muon_step(self, group: dict[str, Any]) -> None:
        world_size = distributed.get_world_size() if distributed.is_initialized() else 1
        rank = distributed.get_rank() if world_size > 1 else 0
        # The ranks take matrices in turn. Going by size gives them similar loads.
        matrices = sorted(group["params"], key=lambda matrix: -matrix.numel())
        updates = [self._nesterov_update(matrix, group["momentum"]) for matrix in matrices]
        for index in range(rank, len(updates), world_size):
            updates[index] = orthogonalise(updates[index])

        for index, (matrix, update) in enumerate(zip(matrices, updates, strict=True)):
            if world_size > 1:
                distributed.broadcast(update, src=index % world_size)
            # At this scale an update is as large as AdamW's, so one learning rate serves both.
            scale = 0.2 * math.sqrt(max(matrix.shape))
            matrix.mul_(1 - group["lr"] * group["weight_decay"])
            matrix.add_(shard_like(update, matrix), alpha=-group["lr"] * scale)

    def _nesterov_update(self, matrix: Tensor, momentum: float) -> Tensor:
        """Move a matrix's gradient into its momentum, and return its whole, unsharded update."""
        gradient, state = matrix.grad, self.state[matrix]
        assert gradient is not None, "every trainable parameter needs a gradient in every step"
        matrix.grad = None  # so that AdamW passes it over
        if not state:
            state["momentum"] = torch.zeros_like(matrix)
        state["momentum"].lerp_(gradient, 1 - momentum)
        update = gradient.lerp(state["momentum"], momentum)
        # A GPU orthogonalises in bfloat16, so that is all that the ranks need to exchange.
        return full_tensor(update.bfloat16() if update.is_cuda else update).contiguous()


def orthogonalise(matrix: Tensor) -> Tensor:
    """Bring all of a matrix's singular values close to 1, by five Newton-Schulz steps."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if is_tall else matrix  # whose Gram matrix is the smaller one
    iterate = newton_schulz_by_eigenvalues if matrix.is_cpu else newton_schulz_by_matmul
    wide = iterate(wide / (wide.norm() + 1e-7))
    return (wide.T if is_tall else wide).contiguous()


def newton_schulz_by_matmul(x: Tensor) -> Tensor:
    """Take the Newton-Schulz steps as matrix products, which suits a GPU."""
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        polynomial = torch.addmm(gram, gram, gram, beta=_B, alpha=_C)
        x = torch.addmm(x, polynomial, x, beta=_A)
    return x


def newton_schulz_by_eigenvalues(x: Tensor) -> Tensor:
    """Take the same steps on the squared singular values alone, which is less work for a CPU."""
    squares, axes = torch.linalg.eigh(matmul(x, x.T).nan_to_num())  # divergence is reported later
    squares, gain = squares.clamp(min=0), torch.ones_like(squares)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        factor = _A + _B * squares + _C * squares**2
        squares, gain = squares * factor**2, gain * factor
    return matmul(matmul(axes * gain, axes.T), x)
