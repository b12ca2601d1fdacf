"""One rank's training run, from the stored states to the best draft and its predicted figure."""

import os
from dataclasses import dataclass, replace
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy

from specflow.acceptance import DRAFT_TOKENS, PREDICTED_DEPTH
from specflow.drafts.config import Algorithm
from specflow.drafts.draft import Draft
from specflow.drafts.vocabulary import choose_vocabulary
from specflow.errors import UserError
from specflow.flow.stage import Context
from specflow.formats.tensors import Weights
from specflow.grammars.state import Grammars
from specflow.target.config import Target
from specflow.target.head import TargetHead, load_head
from specflow.training import checkpoints
from specflow.training.config import Devices, Training
from specflow.training.constraints import Constraints
from specflow.training.feed import Feed, Split
from specflow.training.learner import Learner
from specflow.training.losses import mixed
from specflow.training.module import DraftModule
from specflow.training.supervisor import Supervisor
from specflow.training.validation import Prediction, predicted_acceptance


@dataclass
class Trained:
    architecture: dict[str, Any]
    weights: Weights
    predictions: list[Prediction]  # for the held-out rows
    metrics: dict[str, Any]


def fit(
    target: Target,
    algorithm: Algorithm,
    settings: Training,
    devices: Devices,
    seed: int,
    splits: dict[str, Split],
    measured_tokens: int,
    context: Context,
) -> Trained | None:
    """The result, on the first rank."""
    torch.manual_seed(seed)
    feed = Feed(splits, settings, seed, devices.accumulate)
    head = load_head(target)
    draft = _starting_draft(algorithm, target, head, feed)
    constraints = Constraints(Grammars(target), draft.vocabulary.numpy())
    for split in splits.values():
        split.constraints = constraints
    draft.lm_head.requires_grad_(settings.train_head)
    bf16 = _use_bf16(settings, devices)
    learner = Learner(draft, head, mixed(settings.loss_terms()), settings.teacher_temperature, bf16)
    lr = settings.peak_lr(head.config.hidden_size, new=not algorithm.source(target))
    del head
    if devices.compile is True or (devices.compile == "auto" and devices.on_gpu()):
        learner.compile_parts()
    ranks = int(os.environ.get("WORLD_SIZE", 1)) if context.is_worker else 1
    first = ranks == 1 or os.environ["RANK"] == "0"
    shard = ranks > 1 and devices.strategy == "fsdp"
    module = DraftModule(learner, settings, lr, feed.steps, shard, measured_tokens)
    supervisor = Supervisor(module, feed, devices, context, first)
    trainer = _trainer(devices, ranks, bf16, supervisor)
    trainer.fit(module, datamodule=feed)

    # Lightning has moved the module to the CPU. The best weights go back for the held-out rows.
    module.to(trainer.strategy.root_device)
    trainer.strategy.barrier()
    checkpoints.restore(supervisor.best_weights(), draft)
    every = _predict(module, feed, half=target.compute_dtype() != "float32")
    found = [row for row in every if row.draft_tokens in (None, DRAFT_TOKENS)]
    state = checkpoints.collect(draft, None, first)
    trainer.strategy.barrier()
    if not first:
        return None
    if not found:
        raise UserError("No held-out row has finite hidden states. Set target.dtype=float32.")
    curve = [point["values"] for point in supervisor.history if "loss" in point["values"]]
    metrics = predicted_acceptance(found) | {
        "held_out_prompts": len(found),
        "val_acceptance_length": supervisor.best["score"],
        "best_step": supervisor.best["step"],
        "steps": feed.steps,
        "loss": curve[-1]["loss"],
        "skipped_samples": supervisor.skipped,
        "precision": "bfloat16" if bf16 else "float32",
        "world_size": ranks,
        "resumed_from_step": feed.first_step,
    }
    weights = draft.export({name.removeprefix("draft/"): value for name, value in state.items()})
    return Trained(draft.architecture, weights, every, metrics)


def _predict(module: DraftModule, feed: Feed, half: bool) -> list[Prediction]:
    """In the precision that an engine will run the draft in, which is the target's."""
    if (lengths := module.learner.draft.predicted_lengths()) is None:
        return module.predict_runs(feed.in_order("held_out"), PREDICTED_DEPTH, half)[1]
    return [
        replace(row, draft_tokens=length)
        for length in sorted({DRAFT_TOKENS, *(min(n, PREDICTED_DEPTH) for n in lengths)})
        for row in module.predict_runs(feed.in_order("held_out"), length, half)[1]
    ]


def _starting_draft(algorithm: Algorithm, target: Target, head: TargetHead, feed: Feed) -> Draft:
    example = feed.example()
    if algorithm.source(target):
        header, weights = algorithm.read(target)
        draft = algorithm.build(header.architecture)
        draft.restore(weights, example)
        return draft
    size, layers = head.config.vocab_size, algorithm.layers(target)
    counts = feed.splits["train"].corpus.token_counts(size)
    vocabulary = choose_vocabulary(counts, algorithm.vocab_size or size)
    draft = algorithm.build(algorithm.architecture(head.config, layers, len(vocabulary)))
    draft.initialise(head, vocabulary, example)
    return draft


def _use_bf16(settings: Training, devices: Devices) -> bool:
    if settings.precision != "auto":
        return settings.precision == "bfloat16"
    if devices.on_gpu():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return bool(features.get("amx_bf16") or features.get("avx512_bf16"))


def _trainer(devices: Devices, ranks: int, bf16: bool, supervisor: Supervisor) -> Trainer:
    strategy: Any = "auto"
    if ranks > 1 and devices.strategy == "fsdp":
        strategy = ModelParallelStrategy(data_parallel_size=ranks, tensor_parallel_size=1)
    elif ranks > 1:
        strategy = DDPStrategy(broadcast_buffers=False)
    local = int(os.environ["LOCAL_WORLD_SIZE"]) if ranks > 1 else 1
    return Trainer(
        accelerator="cuda" if devices.on_gpu() else "cpu",
        devices=local,
        num_nodes=ranks // local,
        strategy=strategy,
        # Named, or Lightning would take Slurm's variables for its own.
        plugins=[TorchElasticEnvironment() if ranks > 1 else LightningEnvironment()],
        precision="bf16-mixed" if bf16 else "32-true",
        accumulate_grad_batches=devices.accumulate,
        max_epochs=1,  # the feed runs through ours, from the step that it resumes at
        callbacks=[supervisor],
        default_root_dir=supervisor.folder,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
