"""Run one rank's training, from the hidden states to the best draft and its predicted acceptance.

`fit` builds the data module, the Lightning module and the callback, and hands them to a `Trainer`.
It then restores the weights that validated best, and scores them on the held-out rows.
"""

import copy
from dataclasses import replace
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

from specflow.base.acceptance import (
    DRAFT_TOKENS,
    PREDICTED_DEPTH,
    expected_acceptance,
    greedy_length,
    greedy_steps,
)
from specflow.base.errors import UserError
from specflow.base.files import write_json, write_jsonl
from specflow.base.intervals import acceptance_interval, counts_by_prompt, write_counts
from specflow.drafts.draft import Draft
from specflow.drafts.vocabulary import commonest_first
from specflow.flow.stage import Context
from specflow.grammars.state import Grammars
from specflow.runtime.cpu.linear import limit_kernel_caches
from specflow.target.head import TargetHead, load_head
from specflow.training import checkpoints
from specflow.training.callback import TrainingCallback
from specflow.training.config import (
    CHECKPOINTS,
    METRICS,
    PREDICTIONS,
    TOKEN_ORDER,
    TrainerSettings,
    Training,
)
from specflow.training.data_module import Constraints, DraftDataModule, Split
from specflow.training.distillation import Distillation
from specflow.training.distributed import Rank
from specflow.training.initialisation import starting_draft
from specflow.training.losses import at_temperature, mixed
from specflow.training.module import DraftModule
from specflow.training.record import TrainingJob, earlier_trainings, rate_share, save_draft
from specflow.training.validation import Prediction, predict
from specflow.training.widening import widest_that_pays


def fit(
    job: TrainingJob, rank: Rank, splits: dict[str, Split], measured_tokens: int, context: Context
) -> None:
    """Train a draft, or resume training it. Every rank calls this, and the first writes the files.

    `measured_tokens` is how many tokens of each held-out reply an engine will be asked for.
    """
    target, algorithm = job.target, job.draft.trained()
    settings, trainer_settings = job.train, job.trainer
    torch.manual_seed(job.seed)
    limit_kernel_caches()
    passes = trainer_settings.passes(settings.batch_tokens, rank.world_size)
    data_module = DraftDataModule(splits, settings, job.seed, rank, passes)
    bf16 = _use_bf16(settings, trainer_settings)
    use_fsdp = rank.has_process_group and trainer_settings.strategy == "fsdp"

    head = load_head(target)
    checkpoint, _ = checkpoints.latest_checkpoint(context.folder / CHECKPOINTS)
    draft, replaced_tokens = starting_draft(
        algorithm, target, head, data_module, checkpoint, job.new_tokens
    )
    draft.lm_head.requires_grad_(settings.train_head)
    loss, temperature = mixed(settings.loss_terms()), settings.teacher_temperature
    if settings.serving_temperature:  # engines divide the draft's logits by it too
        temperature = settings.serving_temperature
        loss = at_temperature(loss, temperature)
    grammars = Grammars(target)

    def with_teacher(draft: Draft, head: TargetHead) -> Distillation:
        """Also have the splits give their grammars' masks for this draft's vocabulary."""
        constraints = Constraints(grammars, draft.vocabulary.cpu().numpy())
        for split in splits.values():
            split.constraints = constraints
        return Distillation(draft, head, loss, temperature, bf16)

    distillation = with_teacher(draft, head)
    corpus = splits["train"].corpus
    corpus_tokens = int(corpus.lengths.sum())
    tokens_seen = min(corpus_tokens * settings.epochs, data_module.steps * settings.batch_tokens)
    share = rate_share(earlier_trainings(algorithm, target), tokens_seen)
    peak_lr = settings.peak_lr(head.config.hidden_size, share)
    vocab_size = head.config.vocab_size
    del head  # its tables are large, and the distillation has kept what it needs of them

    # FSDP computes in the precision of training, and the held-out rows need the engine's.
    unsharded = copy.deepcopy(distillation) if use_fsdp else distillation
    if trainer_settings.compiles():
        distillation.compile_parts()
    module = DraftModule(distillation, data_module, peak_lr, use_fsdp, bf16)
    draft_tokens = algorithm.draft_tokens(target)
    callback = TrainingCallback(module, trainer_settings, context, measured_tokens, draft_tokens)
    trainer = _make_trainer(callback)
    trainer.fit(module, datamodule=data_module)

    trainer.strategy.barrier()  # the first rank may still be writing the best weights
    checkpoints.restore_draft(callback.best_weights(), unsharded.draft)
    served_in_bf16 = bf16 and target.compute_dtype() != "float32"
    token_counts = None if algorithm.source(target) else corpus.token_counts(vocab_size)
    if algorithm.vocab_size == "auto" and token_counts is not None:
        head = load_head(target)

        def speedup(draft: Draft) -> float:
            model = with_teacher(draft, head).to(rank.device)
            packs = data_module.in_order("validation")
            _, rows = predict(model, packs, draft_tokens, measured_tokens, served_in_bf16)
            model.cpu()  # so that the device holds one of them at a time
            length = greedy_length([row.runs for row in rows], draft_tokens)
            return job.forecast_speedup(len(draft.d2t), length)

        served = widest_that_pays(unsharded.draft, algorithm, head, token_counts, speedup)
        unsharded = with_teacher(served, head)
    state = checkpoints.gather_state(unsharded.draft, optimizer=None, keep=rank.is_first)
    predictions = _predict_held_out(
        unsharded.to(rank.device), data_module, measured_tokens, bf16=served_in_bf16
    )
    packs = data_module.in_order("train", limit=len(splits["held_out"].corpus))
    _, learned = predict(unsharded, packs, draft_tokens, measured_tokens, served_in_bf16)
    trainer.strategy.barrier()
    if not rank.is_first:
        return
    as_served = [row for row in predictions if row.draft_tokens in (None, draft_tokens)]
    if not as_served:
        raise UserError("No held-out row has finite hidden states. Set target.dtype=float32.")
    steps = [greedy_steps(row.runs, draft_tokens) for row in as_served]
    prompts = [row.prompt for row in as_served]
    prompt_counts = counts_by_prompt(prompts, [reply.counts for reply in steps])
    losses = [point["values"]["loss"] for point in callback.history if "loss" in point["values"]]
    metrics = expected_acceptance(steps) | {
        "acceptance_interval": acceptance_interval(prompt_counts, draft_tokens),
        "num_draft_tokens": draft_tokens,
        "acceptance_by_draft_tokens": _by_draft_tokens(predictions),
        "held_out_prompts": len(as_served),
        "training_acceptance_length": greedy_length([row.runs for row in learned], draft_tokens),
        "val_acceptance_length": callback.best["score"],
        "vocab_size": len(unsharded.draft.d2t),
        "best_step": callback.best["step"],
        "steps": data_module.steps,
        "epochs": len(data_module.epoch_ends),
        "loss": losses[-1],
        "skipped_samples": module.skipped_samples,
        "precision": "bfloat16" if bf16 else "float32",
        "world_size": rank.world_size,
        "resumed_from_step": data_module.first_step,
        "lr": peak_lr,
        "tokens_seen": tokens_seen,
    }
    if replaced_tokens is not None:
        metrics["replaced_tokens"] = replaced_tokens
    weights = {name.removeprefix("draft/"): tensor for name, tensor in state.items()}
    weights = unsharded.draft.export(weights)
    save_draft(
        job, unsharded.draft.architecture, weights, corpus, metrics, measured_tokens, context
    )
    write_jsonl(context.folder / PREDICTIONS, map(vars, predictions))
    if token_counts is not None:
        write_json(context.folder / TOKEN_ORDER, commonest_first(token_counts).tolist())
    write_counts(context.folder, prompt_counts)
    write_json(context.folder / METRICS, metrics)
    checkpoints.keep_latest(context.folder / CHECKPOINTS, 1)


def _predict_held_out(
    distillation: Distillation, data_module: DraftDataModule, measured_tokens: int, bf16: bool
) -> list[Prediction]:
    """Predict acceptance on the held-out rows, for the numbers of draft tokens an engine may use.

    For most drafts, one deep prediction serves every smaller number too. A draft whose guesses
    depend on how many it makes is run once for each number.
    """

    def predict_at(depth: int) -> list[Prediction]:
        packs = data_module.in_order("held_out")
        _, predictions = predict(
            distillation, packs, depth, measured_tokens, bf16, marks_unsure=True
        )
        return predictions

    lengths = distillation.draft.predicted_lengths()
    if lengths is None:
        return predict_at(PREDICTED_DEPTH)
    return [
        replace(prediction, draft_tokens=depth)
        for depth in sorted({DRAFT_TOKENS, *lengths})
        for prediction in predict_at(depth)
    ]


def _by_draft_tokens(predictions: list[Prediction]) -> dict[int, float]:
    """The acceptance length for each number of draft tokens that the predictions cover."""
    lengths = {row.draft_tokens for row in predictions if row.draft_tokens}
    return {
        tokens: greedy_length(
            [row.runs for row in predictions if row.draft_tokens in (None, tokens)], tokens
        )
        for tokens in sorted(lengths) or range(1, PREDICTED_DEPTH + 1)
    }


def _use_bf16(settings: Training, trainer_settings: TrainerSettings) -> bool:
    """Resolve `train.precision`: `auto` is bfloat16 where the hardware computes in it natively."""
    if settings.precision != "auto":
        return settings.precision == "bfloat16"
    if trainer_settings.on_gpu():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return bool(features.get("amx_bf16") or features.get("avx512_bf16"))


def _make_trainer(callback: TrainingCallback) -> Trainer:
    """Make a `Trainer` that only runs the loop. Logging and checkpoints are the callback's job."""
    rank, bf16 = callback.data_module.rank, callback.module.bf16
    strategy: Any = "auto"
    if callback.module.use_fsdp:
        strategy = ModelParallelStrategy(data_parallel_size=rank.world_size, tensor_parallel_size=1)
    elif rank.has_process_group:
        comm_hook = bf16_compress_hook if bf16 and rank.device.type == "cuda" else None
        strategy = DDPStrategy(ddp_comm_hook=comm_hook, broadcast_buffers=False)
    trainer = Trainer(
        accelerator=rank.device.type,
        devices=rank.per_node,
        num_nodes=rank.world_size // rank.per_node,
        strategy=strategy,
        # Left to detect its environment, Lightning would take its ranks from Slurm's variables.
        plugins=[TorchElasticEnvironment() if rank.has_process_group else LightningEnvironment()],
        precision="bf16-mixed" if bf16 else "32-true",
        accumulate_grad_batches=callback.data_module.passes,
        max_epochs=1,  # the data module joins all the epochs, from the step that it resumes at
        callbacks=[callback],
        default_root_dir=callback.folder,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    # Before every pass, Lightning asks the first rank about SIGTERM and waits for the answer. The
    # callback handles that signal, at the steps where it waits for the device anyway. Lightning
    # has no option or hook that turns its question off.
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
    return trainer
