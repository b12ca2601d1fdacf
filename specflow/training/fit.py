"""One rank's training run, from the hidden states to the best draft and its predicted figure."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

from specflow.base.acceptance import DRAFT_TOKENS, PREDICTED_DEPTH
from specflow.base.errors import UserError
from specflow.drafts.config import Algorithm
from specflow.drafts.weights import Weights
from specflow.flow.stage import Context
from specflow.grammars.state import Grammars
from specflow.target.config import Target
from specflow.target.head import load_head
from specflow.training import checkpoints
from specflow.training.callback import CHECKPOINTS, TrainingCallback
from specflow.training.config import TrainerSettings, Training
from specflow.training.constraints import Constraints
from specflow.training.data_module import DraftDataModule, Split
from specflow.training.distillation import Distillation
from specflow.training.distributed import Rank
from specflow.training.initialisation import starting_draft
from specflow.training.losses import mixed
from specflow.training.module import DraftModule
from specflow.training.validation import Prediction, predict, predicted_acceptance


@dataclass
class Trained:
    architecture: dict[str, Any]
    weights: Weights
    predictions: list[Prediction]  # for the held-out rows
    metrics: dict[str, Any]


def fit(
    *,
    target: Target,
    algorithm: Algorithm,
    settings: Training,
    devices: TrainerSettings,
    seed: int,
    rank: Rank,
    splits: dict[str, Split],
    measured_tokens: int,
    context: Context,
) -> Trained | None:
    """The result, on the first rank."""
    torch.manual_seed(seed)
    passes = devices.passes(settings.batch_tokens, rank.world_size)
    data_module = DraftDataModule(splits, settings, seed, rank, passes)
    head = load_head(target)
    checkpoint, _ = checkpoints.latest_checkpoint(context.folder / CHECKPOINTS)
    draft = starting_draft(algorithm, target, head, data_module, rank, checkpoint)
    constraints = Constraints(Grammars(target), draft.vocabulary.numpy())
    for split in splits.values():
        split.constraints = constraints
    draft.lm_head.requires_grad_(settings.train_head)
    bf16 = _use_bf16(settings, devices)
    distillation = Distillation(
        draft, head, mixed(settings.loss_terms()), settings.teacher_temperature, bf16
    )
    lr = settings.peak_lr(head.config.hidden_size, new=not algorithm.source(target))
    del head
    shard = rank.in_group and devices.strategy == "fsdp"
    # FSDP computes in the precision of training, and the held-out rows need the engine's.
    final = copy.deepcopy(distillation) if shard else distillation
    if devices.compiles():
        distillation.compile_parts()
    module = DraftModule(distillation, settings, lr, data_module.steps, shard=shard, bf16=bf16)
    callback = TrainingCallback(module, data_module, devices, context, measured_tokens)
    trainer = _trainer(devices, rank, passes, bf16, callback)
    trainer.fit(module, datamodule=data_module)

    trainer.strategy.barrier()
    checkpoints.restore_draft(callback.best_weights(), final.draft)
    state = checkpoints.collect(final.draft, None, rank.is_first)
    in_bf16 = bf16 and target.compute_dtype() != "float32"  # as an engine will run the draft
    every = _predict_held_out(final.to(rank.device), data_module, measured_tokens, in_bf16)
    found = [row for row in every if row.draft_tokens in (None, DRAFT_TOKENS)]
    trainer.strategy.barrier()
    if not rank.is_first:
        return None
    if not found:
        raise UserError("No held-out row has finite hidden states. Set target.dtype=float32.")
    curve = [point["values"] for point in callback.history if "loss" in point["values"]]
    metrics = predicted_acceptance(found) | {
        "held_out_prompts": len(found),
        "val_acceptance_length": callback.best["score"],
        "best_step": callback.best["step"],
        "steps": data_module.steps,
        "loss": curve[-1]["loss"],
        "skipped_samples": callback.skipped,
        "precision": "bfloat16" if bf16 else "float32",
        "world_size": rank.world_size,
        "resumed_from_step": data_module.first_step,
    }
    weights = {name.removeprefix("draft/"): value for name, value in state.items()}
    return Trained(draft.architecture, final.draft.export(weights), every, metrics)


def _predict_held_out(
    distillation: Distillation, data_module: DraftDataModule, limit: int, bf16: bool
) -> list[Prediction]:
    def rows(depth: int) -> list[Prediction]:
        return predict(distillation, data_module.in_order("held_out"), depth, limit, bf16)[1]

    if (lengths := distillation.draft.predicted_lengths()) is None:
        return rows(PREDICTED_DEPTH)
    return [
        replace(row, draft_tokens=length)
        for length in sorted({DRAFT_TOKENS, *(min(n, PREDICTED_DEPTH) for n in lengths)})
        for row in rows(length)
    ]


def _use_bf16(settings: Training, devices: TrainerSettings) -> bool:
    if settings.precision != "auto":
        return settings.precision == "bfloat16"
    if devices.on_gpu():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return bool(features.get("amx_bf16") or features.get("avx512_bf16"))


def _trainer(
    devices: TrainerSettings, rank: Rank, passes: int, bf16: bool, callback: TrainingCallback
) -> Trainer:
    strategy: Any = "auto"
    if callback.module.shard:
        strategy = ModelParallelStrategy(data_parallel_size=rank.world_size, tensor_parallel_size=1)
    elif rank.in_group:
        compress = bf16_compress_hook if bf16 and devices.on_gpu() else None
        strategy = DDPStrategy(ddp_comm_hook=compress, broadcast_buffers=False)
    trainer = Trainer(
        accelerator=rank.device.type,
        devices=rank.per_node,
        num_nodes=rank.world_size // rank.per_node,
        strategy=strategy,
        # Named, or Lightning would take Slurm's variables for its own.
        plugins=[TorchElasticEnvironment() if rank.in_group else LightningEnvironment()],
        precision="bf16-mixed" if bf16 else "32-true",
        accumulate_grad_batches=passes,
        max_epochs=1,  # the data_module runs through ours, from the step that it resumes at
        callbacks=[callback],
        default_root_dir=callback.folder,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    # Before every pass, Lightning asks the first rank about SIGTERM and waits for the answer. The
    # callback handles that signal, at the steps where it waits for the device anyway.
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
    return trainer
