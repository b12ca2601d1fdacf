"""Word the mistakes of a command line so that they name the cause and the fix."""

import re
from collections.abc import Iterable

from hydra.errors import MissingConfigException, OverrideParseException

from specflow.base.errors import closest, first_line, suggest
from specflow.base.settings import flatten_keys, unparse
from specflow.cli.config import Config, packaged_folder

# For each of Hydra's plug-ins, the extra of specflow that installs it.
_EXTRAS = {"submitit": "slurm", "joblib": "sweep", "optuna": "sweep"}

# Our settings, and what Transformers, Lightning, speculators, SpecForge and vLLM call them. Where
# two settings share another name, the one in the group that the user typed wins, or else the first.
OTHER_NAMES = {
    "train.lr": ("learning_rate", "max_lr", "peak_lr"),
    "train.epochs": ("num_epochs", "num_train_epochs", "max_epochs", "n_epochs"),
    "train.max_steps": ("steps", "num_steps", "total_steps", "max_iters"),
    "train.batch_tokens": (
        "batch_size",
        "global_batch_size",
        "per_device_train_batch_size",
        "total_seq_len",
        "train_batch_size",
    ),
    "train.optimizer": ("optim",),
    "train.schedule": ("lr_scheduler", "lr_scheduler_type", "scheduler", "scheduler_type"),
    "train.warmup": ("scheduler_warmup_steps", "warmup_ratio", "warmup_steps"),
    "train.clip": ("grad_clip", "gradient_clip_val", "max_grad_norm"),
    "train.loss": ("loss_fn", "loss_type"),
    "train.input_noise": ("noise_std",),
    "train.precision": ("bf16", "fp16", "mixed_precision"),
    "train.validate_every": ("eval_interval", "eval_steps", "val_check_interval"),
    "trainer.accumulate": ("accumulate_grad_batches", "gradient_accumulation_steps"),
    "trainer.checkpoint_steps": ("save_interval", "save_steps"),
    "trainer.compile": ("torch_compile",),
    "trainer.devices": ("nproc_per_node", "num_gpus"),
    "trainer.log_every": ("log_every_n_steps", "log_freq", "logging_steps"),
    "target.path": ("model", "model_name_or_path", "target_model_path", "verifier_name_or_path"),
    "target.dtype": ("torch_dtype",),
    "data.path": ("data_path", "dataset", "dataset_name", "train_data_path"),
    "data.max_samples": ("max_train_samples", "num_samples"),
    "data.max_length": ("max_seq_len", "max_seq_length", "seq_length"),
    "draft.layer_ids": ("eagle_aux_hidden_state_layer_ids", "target_layer_ids"),
    "draft.num_layers": ("num_hidden_layers",),
    "draft.vocab_size": ("draft_vocab_size",),
    "eval.concurrency": ("batch_size", "max_num_seqs"),
    "eval.max_new_tokens": ("max_tokens",),
    "eval.max_prompts": ("num_prompts",),
    "eval.num_draft_tokens": ("num_assistant_tokens", "num_speculative_tokens"),
    "generate.max_new_tokens": ("max_tokens",),
}


def unknown_command(word: str, commands: Iterable[str]) -> str:
    """Return the message for an argument that is neither a command nor an override."""
    commands = sorted(commands)
    if word in {path.stem for path in packaged_folder("pipelines").glob("*.yaml")}:
        hint = f" Did you mean 'pipeline={word}'?"
    elif command := closest(word, commands):
        hint = f" Did you mean '{command}'?"
    else:
        hint = ""
    return (
        f"There is no command '{word}'.{hint}\nThe commands are: {', '.join(commands)}. A run "
        "needs none, only settings such as +experiment=smollm2_eagle3; see --help."
    )


def reword(error: Exception) -> str:
    """Return what to tell the user of an error that arose outside a job, most likely in Hydra."""
    if isinstance(error, MissingConfigException):
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        for plugin, extra in _EXTRAS.items():
            if group.startswith("hydra/") and option.startswith(plugin):
                return f"Hydra has no '{option}'. Install specflow's '{extra}' extra."
        if error.options:
            return f"There is no {group} '{option}'. {suggest(option, error.options)}"
    if isinstance(error, OverrideParseException) and "=" not in error.override:
        return f"'{error.override}' is not a setting. Write KEY=VALUE, and put any command first."
    if unknown := re.match(r"Could not override '([^']+)'\.\s+To append", str(error)):
        return _unknown_setting(unknown.group(1))
    cause = f"\n{first_line(error.__cause__)}" if error.__cause__ else ""
    return "\n".join(str(error).strip().splitlines()[:4]) + cause


def intended_setting(key: str) -> str | None:
    """Guess which setting was meant by a dotted key that does not exist."""
    settings = [name for name in _default_settings() if name != key]
    group, leaf = _group_of(key), _leaf_of(key)
    synonyms = [name for name, other_names in OTHER_NAMES.items() if leaf in other_names]
    namesakes = sorted((name for name in settings if _leaf_of(name) == leaf), key=len)
    if synonyms:
        return next((name for name in synonyms if _group_of(name) == group), synonyms[0])
    if namesakes:
        return closest(key, namesakes) or namesakes[0]
    # Within a real group only the last parts are compared. The shared "train." would otherwise
    # make every long name in the group look close.
    siblings = {_leaf_of(name): name for name in settings if _group_of(name) == group}
    if group and siblings:
        sibling = closest(leaf, siblings)
        return siblings[sibling] if sibling else None
    return closest(key, settings)


def _unknown_setting(key: str) -> str:
    defaults = _default_settings()
    if any(key.startswith(f"{name}.") for name, value in defaults.items() if value == {}):
        return f"'{key}' adds an entry to a mapping. Write it as +{key}=VALUE."
    siblings = ", ".join(sorted(name for name in defaults if _group_of(name) == _group_of(key)))
    if setting := intended_setting(key):
        hint = f"Did you mean '{setting}'?"
    elif 0 < len(siblings) < 500:
        hint = f"Choose from: {siblings}."
    else:
        hint = "--cfg job lists them."
    return f"Unknown setting '{key}'. {hint}"


def _default_settings() -> dict[str, object]:
    return flatten_keys(unparse(Config()))


def _group_of(key: str) -> str:
    return key.rpartition(".")[0]


def _leaf_of(key: str) -> str:
    return key.rpartition(".")[2]
