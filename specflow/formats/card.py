"""The model card of an exported draft."""

import json
from pathlib import Path
from textwrap import indent

from specflow.drafts.checkpoints import DraftHeader


def model_card(
    header: DraftHeader, format_name: str, serve_command: str, caution: str | None = None
) -> str:
    """Whatever comes from the user is in indented blocks, which Markdown shows as written."""
    about, shape = header.about, header.architecture
    facts = {
        "target": about["target"],
        "target revision": about.get("target_revision"),
        "target layers read (their inputs)": shape["layer_ids"] or None,
        "draft vocabulary": f"{shape['draft_vocab_size']} of {shape['vocab_size']} tokens",
        "chat template options": about.get("template_options") or None,
        "longest training sample": about.get("trained_length"),
        "predicted acceptance length (3 draft tokens, greedy, held-out prompts)": about.get(
            "acceptance_length"
        ),
    }
    lines = [f"{name}: {value}" for name, value in facts.items() if value is not None]
    on_hub = not Path(about["target"]).is_absolute()
    front = [f"base_model: {json.dumps(about['target'])}"] if on_hub else []
    front += ["library_name: speculators"] * (format_name == "speculators")
    front += [f"tags: [speculative-decoding, {header.algorithm}]"]
    parts = [
        "\n".join(["---", *front, "---"]),
        f"# A speculative-decoding draft ({header.algorithm})",
        indent("\n".join(lines), "    "),
        "Serve it with vLLM. If you move this folder, put in its new path or hub name.",
        indent(serve_command, "    "),
        *([caution] if caution else []),
    ]
    return "\n\n".join(parts) + "\n"
