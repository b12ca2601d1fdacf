"""Lists the files of a folder that belong to the model in it. Imports no torch.

A fine-tune's folder often also holds its data, logs and scripts, which no copy may take along.
"""

import re
from pathlib import Path

from specflow.base.errors import UserError
from specflow.base.hub import NAMED_TEMPLATES, WEIGHTS_INDEX, Repository

CONFIG_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "hf_quant_config.json",
    "quant_config.json",
    "quantize_config.json",
)
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tiktoken.model",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
)
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(\w+)\s+import", re.MULTILINE)
_VOCABULARY_IN_CODE = re.compile(r"""["'](?:vocab|merges)_file["']\s*:\s*["'](\w[\w.-]*)["']""")


def weight_names(folder: Path) -> list[str]:
    """The files that Transformers and vLLM read the weights from, with their index."""
    names = Repository(str(folder)).weight_file_names()
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise UserError(f"{folder / WEIGHTS_INDEX} names {name}. Move that into the folder.")
    return [*names, WEIGHTS_INDEX] if (folder / WEIGHTS_INDEX).is_file() else names


def companion_names(folder: Path) -> list[str]:
    """The files beside the weights: configs, tokenizer, chat templates and the model's own code."""
    names = {*CONFIG_FILES, *TOKENIZER_FILES, *TEMPLATE_FILES, *_code_names(folder)}
    templates = (folder / NAMED_TEMPLATES).glob("*.jinja")
    names.update(f"{NAMED_TEMPLATES}/{template.name}" for template in templates)
    return sorted(name for name in names if (folder / name).is_file())


def _code_names(folder: Path) -> set[str]:
    """The modules that an `auto_map` names, those that they import, and their vocabularies."""
    auto_maps = [Repository(str(folder)).read(name).get("auto_map") for name in CONFIG_FILES]
    # A class is named as "MODULE.Class" or "REPOSITORY--MODULE.Class".
    modules = re.findall(r"(\w+)\.\w+'", repr(auto_maps))
    names = set()
    while modules:
        file = folder / f"{modules.pop()}.py"
        if file.is_file() and file.name not in names:
            code = file.read_text(encoding="utf-8", errors="replace")
            names.update([file.name, *_VOCABULARY_IN_CODE.findall(code)])
            modules += _RELATIVE_IMPORT.findall(code)
    return names
