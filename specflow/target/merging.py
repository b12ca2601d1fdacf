"""Merge a LoRA adapter into its base with peft, and save the result as a whole model."""

import re
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel, load_peft_weights
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText

from specflow.base.errors import UserError, first_line
from specflow.base.files import copy_file, read_json, write_json
from specflow.base.hub import NAMED_TEMPLATES, WEIGHTS_INDEX, Repository
from specflow.target.adapters import Adapter
from specflow.target.anatomy import auto_class
from specflow.target.config import Target
from specflow.target.config_json import for_transformers_4, text_section
from specflow.target.integrity import check_finite, check_loaded
from specflow.target.model_files import TEMPLATE_FILES, TOKENIZER_FILES, companion_names
from specflow.target.tensors import NAMES, find_tensors, tensor_names
from specflow.target.tokenizer import saved_template
from specflow.target.verification import mismatch, probe_tokens

_MERGED_FILE, _UNCHANGED_FILE = "model-merged.safetensors", "model-unchanged.safetensors"
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json")
# peft saves a resized embedding that it also trained under these names as well as its own.
_SPARE_COPY = re.compile(r"\.(modules_to_save|original_module)\.")


@torch.no_grad()
def merge(base: Target, adapter: Adapter, folder: Path) -> None:
    """Write the merged model into `folder`. It is merged on the CPU, in the base's own dtype."""
    name = adapter.repository.name
    try:
        adapter_folder = adapter.folder()
        weights = load_peft_weights(str(adapter_folder), device="cpu")
        model = _load_base(base, weights)
        adapted = _attach(model, adapter_folder)
    except (OSError, SafetensorError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(
            f"The adapter {name} cannot be put on {base.path}: {first_line(error)} "
            "Set target.path to the model that it was trained on, and target.adapter to it."
        ) from error
    check_finite(name, adapted)

    tokens = torch.tensor([probe_tokens(base)])
    expected = adapted(input_ids=tokens).logits[0]
    _untie_head(model)
    model = adapted.merge_and_unload()
    difference = mismatch(model(input_ids=tokens).logits[0], expected, model.dtype)
    if difference:
        raise UserError(
            f"Merging {name} changes what it computes: {difference}. Merge it with the code "
            "that trained it, and give that folder."
        )
    _save_weights(model, base, folder)
    _copy_other_files(base.repository(), adapter, folder)


def _load_base(base: Target, adapter_weights: dict[str, Tensor]) -> Any:
    """Load the base as the class that the adapter was trained on, and with its vocabulary."""
    config = base.full_config()
    model_class = auto_class(config)
    if any(".language_model." in key for key in adapter_weights):
        model_class = AutoModelForImageTextToText
    model, report = model_class.from_pretrained(
        base.path,
        config=config,
        dtype=base.saved_dtype(),
        device_map="cpu",
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        use_kernels=False,
        **base.loading_options(),
    )
    check_loaded(base.path, model, report)

    # An adapter that added tokens holds the whole of the longer embedding.
    embedding = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embedding)
    for key, tensor in adapter_weights.items():
        if key.endswith((f"{name}.weight", f"{name}.base_layer.weight")):
            model.resize_token_embeddings(len(tensor), mean_resizing=False)
    return model


def _attach(model: Any, adapter_folder: Path) -> Any:
    """Put the adapter on `model`. Left to itself, peft would go on without tensors that misfit."""
    config = PeftConfig.from_pretrained(str(adapter_folder))
    config.inference_mode = True
    adapted = PeftModel(model, config)
    report = adapted.load_adapter(str(adapter_folder), "default", torch_device="cpu")
    unexpected = [key for key in report.unexpected_keys if not _SPARE_COPY.search(key)]
    if unexpected:
        raise ValueError(f"the model has no place for {min(unexpected)}.")
    if report.missing_keys:
        raise ValueError(f"it lacks {min(report.missing_keys)}.")
    return adapted.eval()


def _untie_head(model: Any) -> None:
    """Give the head weights of its own, or merging into it would change the embedding too."""
    shared = {id(weight) for weight in model.get_input_embeddings().parameters()}
    for module in model.get_output_embeddings().modules():
        if isinstance(module, nn.Linear) and id(module.weight) in shared:
            module.weight = nn.Parameter(module.weight.clone())


def _save_weights(model: Any, base: Target, folder: Path) -> None:
    """Save the weights and the config. The head is tied again if it still equals the embedding."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied = torch.equal(embedding.weight, head.weight)
    if is_tied:
        head.weight = embedding.weight
    model.config.tie_word_embeddings = is_tied
    model.config.get_text_config().tie_word_embeddings = is_tied
    model.save_pretrained(folder)

    config = read_json(folder / "config.json")
    base_names = set(tensor_names(base.repository()))
    saved_names = set(tensor_names(Repository(str(folder))))
    heads = set(filter(NAMES["lm_head"].fullmatch, base_names | saved_names))  # absent if tied
    if saved_names - heads <= base_names:
        # It is laid out as its base is, and so can have all that loading left out: an MTP head,
        # the vision tower of a wrapper, and the config as its makers wrote it.
        _add_tensors(base.repository(), base_names - saved_names - heads, folder)
        config = base.read_file("config.json")
        config["tie_word_embeddings"] = is_tied
        text_section(config).update(tie_word_embeddings=is_tied, vocab_size=len(embedding.weight))
    write_json(folder / "config.json", for_transformers_4(config))


def _add_tensors(base: Repository, names: set[str], folder: Path) -> None:
    """Copy some of the base's tensors into a further file of the merged model."""
    if not names:
        return
    merged = Repository(str(folder))
    index = merged.read(WEIGHTS_INDEX)
    if not index:  # Transformers would read a model.safetensors alone, whatever an index says
        index = {"metadata": {}, "weight_map": dict.fromkeys(tensor_names(merged), _MERGED_FILE)}
        (folder / "model.safetensors").rename(folder / _MERGED_FILE)
    tensors = find_tensors(base, re.compile("|".join(map(re.escape, names))))
    save_file(tensors, folder / _UNCHANGED_FILE, {"format": "pt"})
    index["weight_map"] |= dict.fromkeys(tensors, _UNCHANGED_FILE)
    write_json(folder / WEIGHTS_INDEX, index)


def _copy_other_files(base: Repository, adapter: Adapter, folder: Path) -> None:
    """Copy the tokenizer, template, generation config and code. The adapter's go before the base's.

    A vocabulary is taken whole from one of the two, since a mix of their files would be neither.
    """
    adapter_folder, base_folder = adapter.folder(), base.folder_without_weights("config.json")
    adapter_template = saved_template(adapter.repository)
    has_vocabulary = any(map(adapter.repository.has, _VOCABULARY_FILES))
    replaced = set(TOKENIZER_FILES if has_vocabulary else ())
    base_names = set(companion_names(base_folder))
    if adapter_template:
        replaced.update(TEMPLATE_FILES)
        replaced.update(name for name in base_names if name.startswith(NAMED_TEMPLATES))
    sources = dict.fromkeys(base_names - replaced, base_folder)
    sources |= dict.fromkeys(companion_names(adapter_folder), adapter_folder)
    del sources["config.json"]  # which was saved with the weights
    for name, source in sources.items():
        copy_file(source / name, folder / name)

    # This file goes before whatever the tokenizer_config.json of either may hold.
    if isinstance(template := adapter_template or saved_template(base), str):
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
