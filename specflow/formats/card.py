"""Writes the model card (README.md) of an exported draft."""

import json
from pathlib import Path
from textwrap import indent

from specflow.drafts.checkpoints import DraftHeader


def model_card(
    header: DraftHeader, format_name: str, serve_command: str, caution: str | None = None
) -> str:
    """Return the card. The user's text goes in indented blocks, which Markdown shows as written."""
    about, architecture = header.about, header.architecture
    facts = {
        "target": about["target"],
        "target revision": about.get("target_revision"),
        "target layers read (their inputs)": architecture["layer_ids"] or None,
        "draft vocabulary": "{draft_vocab_size} of {vocab_size} tokens".format(**architecture),
        "chat template options": about.get("template_options") or None,
        "longest training sample": about.get("trained_length"),
        "predicted acceptance length (3 draft tokens, greedy, held-out prompts)": about.get(
            "acceptance_length"
        ),
    }
    fact_lines = [f"{name}: {value}" for name, value in facts.items() if value is not None]

    front_matter = []
    if not Path(about["target"]).is_absolute():  # a hub name, as folders are made absolute
        front_matter.append(f"base_model: {json.dumps(about['target'])}")
    if format_name == "speculators":
        front_matter.append("library_name: speculators")
    front_matter.append(f"tags: [speculative-decoding, {header.algorithm}]")

    paragraphs = [
        "\n".join(["---", *front_matter, "---"]),
        f"# A speculative-decoding draft ({header.algorithm})",
        indent("\n".join(fact_lines), "    "),
        "Serve it with vLLM. If you move this folder, put in its new path or hub name.",
        indent(serve_command, "    "),
    ]
    if caution:
        paragraphs.append(caution)
    return "\n\n".join(paragraphs) + "\n"
