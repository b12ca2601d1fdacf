"""Writes the model card (README.md) of an exported draft."""

import json
from collections.abc import Sequence
from pathlib import Path
from textwrap import indent
from typing import Any

from specflow.base.acceptance import DRAFT_TOKENS
from specflow.formats.checkpoint import DraftHeader

# By `generate.replies`.
_REPLIES = {"auto": "the target", "target": "the target", "data": "the data"}


def model_card(
    header: DraftHeader,
    format_name: str,
    serve_command: str | None,
    *notes: str | None,
    license_fields: dict[str, str] | None = None,
    results: Sequence[str] = (),
) -> str:
    """Return the card, which ends with the paragraphs `notes`.

    The user's text goes in indented blocks, which Markdown shows as written.
    """
    about, architecture = header.about, header.architecture
    draft_tokens = about.get("num_draft_tokens", DRAFT_TOKENS)
    conditions = f"{draft_tokens} draft tokens, greedy, held-out prompts"
    facts = {
        "target": about["target"],
        "target revision": about.get("target_revision"),
        "target layers read (their inputs)": architecture["layer_ids"] or None,
        "draft vocabulary": "{draft_vocab_size} of {vocab_size} tokens".format(**architecture),
        "chat template options": about.get("template_options") or None,
        "longest training sample": about.get("trained_length"),
        f"predicted acceptance length ({conditions})": about.get("acceptance_length"),
    }
    fact_lines = [f"{name}: {value}" for name, value in facts.items() if value is not None]
    for index, training in enumerate(about.get("trainings", [{}])):
        fact_lines.append(f"{'then fine-tuned' if index else 'trained'} on: {_data_of(training)}")

    metadata: dict[str, Any] = dict(license_fields or {})
    if not Path(about["target"]).is_absolute():  # a hub name, as folders are made absolute
        metadata["base_model"] = about["target"]
    front_matter = [f"{name}: {json.dumps(value)}" for name, value in metadata.items()]
    if format_name == "speculators":
        front_matter.append("library_name: speculators")
    front_matter.append(f"tags: [speculative-decoding, {header.algorithm}]")

    paragraphs = [
        "\n".join(["---", *front_matter, "---"]),
        f"# A speculative-decoding draft ({header.algorithm})",
        indent("\n".join(fact_lines), "    "),
    ]
    if results:
        paragraphs += ["These are its measured results:", indent("\n".join(results), "    ")]
    if serve_command:
        paragraphs += [
            "Serve it with vLLM. If this folder is elsewhere, put in its path or hub name.",
            indent(serve_command, "    "),
        ]
    paragraphs += filter(None, notes)
    return "\n\n".join(paragraphs) + "\n"


def _data_of(training: dict[str, Any]) -> str:
    if "samples" not in training:
        return "data that was not recorded"
    prompts = f", prompts from {training['prompts']}" if training["prompts"] else ""
    amount = f"{training['samples']:,} samples of {training['tokens']:,} tokens in all"
    return f"{amount}{prompts}, replies from {_REPLIES[training['replies']]}"
