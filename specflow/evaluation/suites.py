"""The public benchmark suites, with their authors' protocols: their files, and their mean.

docs/suites.md says where the values come from.
"""

import json
import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from specflow.base.errors import UserError, first_line
from specflow.base.quotes import quote_values
from specflow.base.revisions import hub_error
from specflow.base.settings import Settings
from specflow.chat.messages import Chat
from specflow.data.readers import Source
from specflow.data.readers.conversations import chat_from_fields
from specflow.data.readers.layout import Layout
from specflow.data.readers.local import file_rows
from specflow.data.readers.paths import data_files
from specflow.data.values import RowError
from specflow.evaluation.results import EvaluateResult
from specflow.target.config import Target

SuiteName = Literal["spec_bench", "redhat", "deepspec"]

# What every suite has, unless it says otherwise.
_PLAIN_SETTINGS = {"top_k": 0, "top_p": 1.0, "grammar": None}
_MT_BENCH_LABELS = (
    *("writing", "roleplay", "reasoning", "math"),
    *("coding", "extraction", "stem", "humanities"),
)


@dataclass(frozen=True)
class Suite:
    """A suite's prompts, and how its authors decode them."""

    title: str  # for messages
    download: str  # tells the user how to get a copy
    column: Literal["turns", "prompt"]  # the only one that holds the user's words
    sizes: dict[str, int]  # the rows that are measured in each category
    settings: dict[str, Any]  # the `eval` settings that it fixes
    hub: str | None = None  # its name as a data set on the hub
    # The stem of the file whose rows each name their category. None: a file for each category.
    file: str | None = None
    merged: dict[str, str] = field(default_factory=dict)  # labels that count toward a category
    shuffle_seed: int | None = None  # to shuffle a longer category with, before it is cut
    template_options: dict[str, Any] = field(default_factory=dict)  # if the template reads them

    def departures(self, settings: Settings, target: Target, chats: Sequence[Chat]) -> list[str]:
        """Name each way in which measuring `chats` under these `eval` settings is not its own."""
        given, options = dict(settings), target.template_options
        found = [
            f"eval.{name}={_as_typed(given[name])}"
            for name, value in self.settings.items()
            if given[name] != value
        ]
        found += [
            f"target.template_options.{name}={_as_typed(options[name])}"
            for name, value in self.template_options.items()
            if options.get(name, value) != value
        ]
        rows = {chat.origin: chat.category for chat in chats}  # the turns of a row share its origin
        counts, total = Counter(rows.values()), sum(self.sizes.values())
        short = [name for name, size in self.sizes.items() if counts[name] < size]
        if given["max_prompts"] and len(chats) >= given["max_prompts"]:
            found.append(f"eval.max_prompts={given['max_prompts']}")
        elif short:
            found.append(f"{len(rows)} of its {total} rows (too few in {', '.join(short)})")
        return found

    def add_mean(self, result: EvaluateResult) -> None:
        """Add the plain mean of the categories' acceptance lengths, or None if one is missing."""
        mean, interval, groups = None, None, result.acceptance_by_category
        if groups.keys() == self.sizes.keys():
            margins = []
            for group in groups.values():
                length, (low, high) = group["acceptance_length"], group["acceptance_interval"]
                margins.append(max(length - low, high - length))  # a bound may have clipped one
            mean = fmean(group["acceptance_length"] for group in groups.values())
            # The categories are drawn independently, so the squares of their margins add up.
            margin = math.hypot(*margins) / len(groups)
            interval = [max(mean - margin, 1.0), min(mean + margin, 1.0 + result.num_draft_tokens)]
        result.category_mean, result.category_mean_interval = mean, interval
        result.suite_acceptance_length = None if result.suite_departures else mean


def _as_typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


SUITES: dict[str, Suite] = {
    "spec_bench": Suite(
        title="Spec-Bench",
        download="Clone https://github.com/hemingkx/Spec-Bench, and set "
        "eval.prompts=Spec-Bench/data/spec_bench",
        column="turns",
        sizes=dict.fromkeys(
            ["mt_bench", "translation", "summarization", "qa", "math_reasoning", "rag"], 80
        ),
        settings=_PLAIN_SETTINGS
        | {"temperature": 0.0, "turns": "all", "max_new_tokens": 1024, "concurrency": 1},
        file="question",
        merged=dict.fromkeys(_MT_BENCH_LABELS, "mt_bench"),
    ),
    "redhat": Suite(
        title="Red Hat's suite",
        download="Run `hf download RedHatAI/speculator_benchmarks --repo-type dataset --local-dir "
        "redhat` where the hub can be reached, and set eval.prompts=redhat",
        column="prompt",
        sizes={
            "HumanEval": 164,
            "math_reasoning": 80,
            "qa": 80,
            "question": 80,
            "rag": 80,
            "summarization": 80,
            "tool_call": 200,
            "translation": 80,
            "writing": 80,
        },
        settings=_PLAIN_SETTINGS
        | {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "max_new_tokens": 4096},
        hub="hf://datasets/RedHatAI/speculator_benchmarks",
    ),
    "deepspec": Suite(
        title="DeepSpec's suite",
        download="Clone https://github.com/deepseek-ai/DeepSpec, and set "
        "eval.prompts=DeepSpec/eval_datasets",
        column="turns",
        sizes={
            "gsm8k": 500,
            "math500": 500,
            "aime25": 30,
            "humaneval": 164,
            "mbpp": 256,
            "livecodebench": 500,
            "mt-bench": 80,
            "alpaca": 500,
            "arena-hard-v2": 500,
        },
        settings=_PLAIN_SETTINGS
        | {"temperature": 1.0, "turns": "first", "max_new_tokens": 2048}
        | {"draft_sample_method": "probabilistic"},
        shuffle_seed=980406,
        template_options={"enable_thinking": False},
    ),
}


def suite_default(name: Any, setting: str, default: Any) -> Any:
    """The resolver `${suite:${eval.suite},SETTING,DEFAULT}`: the suite's value, or else DEFAULT.

    An override replaces the whole expression, so even `eval.temperature=0` is seen as a choice.
    """
    suite = SUITES.get(str(name))
    return suite.settings.get(setting, default) if suite else default


def find_files(suite: Suite, sources: list[Source]) -> dict[str, Path]:
    """Return each of the suite's files by its name, without the suffix. Others are passed over."""
    if len(sources) != 1:
        raise UserError(f"eval.prompts has to name one copy of {suite.title}. {suite.download}.")
    (source,) = sources
    files = data_files(_download(suite, source) if source.is_hub else source.path)
    if suite.file and len(files) == 1:
        return {suite.file: files[0]}
    matches = {
        name: [file for file in files if file.name.partition(".")[0].lower() == name.lower()]
        for name in ([suite.file] if suite.file else suite.sizes)
    }
    if missing := [f"{name}.jsonl" for name, found in matches.items() if not found]:
        raise _incomplete_error(suite, source.path, missing)
    for first, *others in matches.values():
        if others:
            raise UserError(
                f"eval.prompts holds both {first} and {others[0]}. Name a folder with only one."
            )
    return {name: found[0] for name, found in matches.items()}


def _download(suite: Suite, source: Source) -> str:
    """Return a folder with the hub's files. `datasets` would join them, and lose their names."""
    from huggingface_hub import snapshot_download

    try:
        commit = source.commit()
        folder = snapshot_download(
            source.hub_name,
            repo_type="dataset",
            revision=commit,
            allow_patterns="*.jsonl",
            local_files_only=bool(hub_error(source.hub_name, commit, "dataset")),
        )
    except Exception as error:  # the HTTP client's errors have no stable base class
        raise UserError(
            f"Cannot get {suite.title}: {first_line(error)}\n{suite.download}."
        ) from error
    return str(folder)


def read_suite(suite: Suite, files: dict[str, Path]) -> list[Chat]:
    """Return the rows that the authors measure. The categories take turns.

    So the first few rows, or the share that one repeat times, have some of each category.
    """
    by_category: dict[str, list[Chat]] = {category: [] for category in suite.sizes}
    for name, file in files.items():
        for chat in _read_file(suite, name, file):
            by_category[str(chat.category)].append(chat)
    if missing := [category for category, chats in by_category.items() if not chats]:
        raise _incomplete_error(suite, "eval.prompts", missing)
    for category, chats in by_category.items():
        if suite.shuffle_seed is not None and len(chats) > suite.sizes[category]:
            random.Random(suite.shuffle_seed).shuffle(chats)
        del chats[suite.sizes[category] :]
    return [chat for turn in zip_longest(*by_category.values()) for chat in turn if chat]


def _read_file(suite: Suite, name: str, file: Path) -> Iterator[Chat]:
    """No row may be skipped, since a shuffle would then choose other rows than the authors'."""
    for origin, row in file_rows(file, Layout(suite.column, {})):
        try:
            if isinstance(row, RowError):
                raise row
            if not isinstance(row, dict) or suite.column not in row:
                raise RowError(f"it lacks the column {suite.column}")
            label = str(row.get("category")) if suite.file else name
            category = suite.merged.get(label, label)
            if category not in suite.sizes:
                raise RowError(f"its category is {row.get('category')!r:.40}")
            yield chat_from_fields({suite.column: row[suite.column], "category": category}, origin)
        except RowError as error:
            reason = quote_values(str(error))
            raise UserError(
                f"{origin} is not a row of {suite.title}: {reason}.\n{suite.download}."
            ) from None


def _incomplete_error(suite: Suite, where: str, missing: list[str]) -> UserError:
    return UserError(
        f"{where} is not the whole of {suite.title}: it lacks {', '.join(missing)}.\n"
        f"{suite.download}. To measure only what you have, remove eval.suite."
    )
