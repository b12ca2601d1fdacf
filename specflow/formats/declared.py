"""Checks a checkpoint's config and files against what its layout declares, and refuses the rest.

A key or a file that specflow does not know may change what an engine computes, and a draft that
was imported without it would accept less, with no error.
"""

import json
from collections.abc import Iterator, Mapping
from fnmatch import fnmatch
from typing import Any, Literal

from specflow.base.errors import UserError
from specflow.base.hub import Repository
from specflow.formats.checkpoint import WEIGHTS_FILE

# A key's rule is "read" or "harmless" if it may have any value, a tuple of the only values that
# specflow runs, or the rules of a nested section. A declared key may always be null.
Keys = Mapping[str, "Literal['read', 'harmless'] | tuple[Any, ...] | Keys"]


def read(*names: str) -> dict[str, Any]:
    """Declare keys that the layout's reader implements. A string may have several, with spaces."""
    return dict.fromkeys(" ".join(names).split(), "read")


def harmless(names: str) -> dict[str, Any]:
    """Declare keys, separated by spaces, that change no guess of a draft."""
    return dict.fromkeys(names.split(), "harmless")


# What Transformers 4 or 5 may write into any config.
TRANSFORMERS_KEYS = harmless(
    # Where it comes from, and how to load it
    "_attn_implementation _attn_implementation_autoset _commit_hash _name_or_path auto_map dtype "
    "name_or_path tf_legacy_loss tokenizer_class torch_dtype torchscript transformers_version "
    "use_bfloat16 "
    # Training. A draft without an `lm_head` gets the target's, whether it is called tied or not.
    "attention_dropout chunk_size_feed_forward gradient_checkpointing initializer_range "
    "pretraining_tp tie_encoder_decoder tie_word_embeddings "
    # Special tokens
    "bos_token_id decoder_start_token_id eos_token_id image_token_id pad_token_id sep_token_id "
    "video_token_id vision_end_token_id vision_start_token_id vision_token_id "
    # Outputs, and other tasks
    "cross_attention_hidden_size finetuning_task id2label is_decoder label2id output_attentions "
    "output_hidden_states output_scores prefix problem_type return_dict return_dict_in_generate "
    "task_specific_params use_cache "
    # Defaults of `generate`, which is never called on a draft
    "bad_words_ids begin_suppress_tokens diversity_penalty do_sample early_stopping "
    "encoder_no_repeat_ngram_size exponential_decay_length_penalty forced_bos_token_id "
    "forced_eos_token_id length_penalty max_length min_length no_repeat_ngram_size num_beam_groups "
    "num_beams num_return_sequences remove_invalid_values repetition_penalty suppress_tokens "
    "temperature top_k top_p typical_p"
) | {
    "add_cross_attention": (False,),
    "is_encoder_decoder": (False,),
    "pruned_heads": ({},),
    "quantization_config": (),
}

_FILE_PATTERNS = (
    # Read, with the shards that an index names. Engines too prefer safetensors to a pickle.
    "config.json specflow.json model.safetensors.index.json pytorch_model*.bin "
    "pytorch_model.bin.index.json "
    # specflow's other files
    "published.json trained_prompts.bin "
    # Documents, scripts, and exports for other engines. An engine runs its own model code.
    ".* licen[cs]e* notice* readme* *.md *.txt *.pdf *.html *.png *.jpg *.jpeg *.gif *.svg *.webp "
    "*.mp4 *.csv *.jsonl *.log *.py *.ipynb *.sh *.yaml *.yml *.gguf configuration.json "
    # An engine takes these from the target.
    "tokenizer* vocab.json added_tokens.json special_tokens_map.json chat_template.* *.tiktoken "
    "generation_config.json *processor_config.json "
    # A trainer's state and results
    "optimizer*.pt scheduler*.pt rng_state*.pth training_state* trainer_state.json "
    "training_args.bin *_results.json *_metrics.json events.out.tfevents.* latest"
)


def unknown_keys_error(name: str, keys: list[str]) -> UserError:
    listed = ", ".join(keys[:8]) + (f" and {len(keys) - 8} more keys" if len(keys) > 8 else "")
    return UserError(
        f"{name}/config.json has {listed}, which specflow does not implement. Use another draft "
        "or, if you know that this changes nothing that the draft computes, remove it from a copy."
    )


def check_declared(
    repository: Repository, config: dict[str, Any], keys: Keys, *own_files: str
) -> None:
    """Raise `UserError` unless `keys` allows all of `config`, and each file is read or harmless.

    `own_files` are those that only this layout reads. Subfolders are harmless.
    """
    unknown_keys = list(_undeclared(config, keys, prefix=""))
    if unknown_keys:
        raise unknown_keys_error(repository.name, unknown_keys)
    names = repository.file_names()
    weights = [WEIGHTS_FILE] if WEIGHTS_FILE in names else repository.weight_file_names()
    unknown = [
        name
        for name in names
        if name not in (*weights, *own_files)
        and not any(fnmatch(name.lower(), pattern) for pattern in _FILE_PATTERNS.split())
    ]
    if unknown:
        raise UserError(
            f"{repository.name} has {', '.join(unknown[:8])}, which specflow does not read, and an "
            "engine might. Use another draft or, if the file is no part of this one, move it out "
            "of the folder or into a subfolder."
        )


def _undeclared(section: dict[str, Any], keys: Keys, prefix: str) -> Iterator[str]:
    for key, value in section.items():
        rule = keys.get(key)
        if rule is None:
            yield f"{prefix}{key}"
        elif value is None or isinstance(rule, str):
            continue
        elif not isinstance(rule, tuple):
            for nested in value if isinstance(value, list) else [value]:
                yield from _undeclared(nested, rule, f"{prefix}{key}.")
        elif value not in rule:
            yield f"{prefix}{key}={json.dumps(value):.60}"


def agreed(key: str, *sections: dict[str, Any], default: Any = None) -> Any:
    """Return the value of a key that may stand in several sections, of which tools read one."""
    values = [section[key] for section in sections if section.get(key) is not None]
    if any(value != values[0] for value in values):
        raise ValueError(f"it gives {key} both as {values[0]} and as {values[-1]}")
    return values[0] if values else default
