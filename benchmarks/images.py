"""Compare lookup, a draft trained on text alone, and one trained with images, on image prompts.

    python benchmarks/images.py PHOTOGRAPHS prompts.jsonl [OVERRIDE ...]

Both drafts are those of +experiment=smolvlm_eagle3. One is trained on the charts and pages that
specflow draws, and the other on the first `prompt`s of the file. Set --text-rows so that the two
take the same time. They are measured by prediction, on the same replies: about photographs from
the folder, and about pages that show the last long prompts of the file.
"""

import argparse
import io
import random
import textwrap
from pathlib import Path

from matplotlib.figure import Figure

import specflow
from specflow.base.decode_requests import Reply, Request
from specflow.base.files import read_jsonl
from specflow.base.images import data_url
from specflow.base.intervals import acceptance_interval, counts_by_prompt, length_of, with_interval
from specflow.chat.template import ChatTemplate
from specflow.drafts.builtin import identify_draft
from specflow.evaluation.measurement import lookup_acceptance_length
from specflow.evaluation.prediction import predict_acceptance, write_replies
from specflow.flow.manifest import read_manifest
from specflow.target.config import Target

DRAFT_TOKENS, REPLY_TOKENS = 3, 48
PAGE_CHARACTERS = 300
QUESTIONS = {
    "photographs": ["Describe this image in detail.", "Tell me about what this picture shows."],
    "pages": ["Transcribe the text in this image.", "Summarize this document in detail."],
}


def page(text: str) -> bytes:
    figure, content = Figure(figsize=(4, 4), dpi=128), io.BytesIO()
    lines = textwrap.fill(text[:PAGE_CHARACTERS], width=42)
    figure.text(0.05, 0.95, lines, va="top", size=11, family="serif", parse_math=False)
    figure.savefig(content, format="png")
    return content.getvalue()


def requests_about(images: list[bytes], kind: str, template: ChatTemplate) -> list[Request]:
    requests = []
    for number, content in enumerate(images):
        message = {"role": "user", "content": QUESTIONS[kind][number % 2]}
        message["images"] = [{"offset": 0, "url": data_url(content)}]
        prompt = template.prompt([message])
        found = template.images(prompt, [message])
        requests.append(Request(prompt, REPLY_TOKENS, template.stop_ids, images=found))
    return requests


def train(overrides: list[str]) -> tuple[Path, float, Target]:
    """Return the draft's folder, the minutes that its states and training took, and its target."""
    run = specflow.run(["+experiment=smolvlm_eagle3", "logger=csv", *overrides, "until=convert"])
    manifests = [read_manifest(Path(run.stages[name].path)) for name in ("generate", "train")]
    minutes = sum(manifest["seconds"] for manifest in manifests) / 60
    target = Target(**manifests[0]["provenance"]["settings"]["target"])
    return Path(run.stages["convert"].path) / "speculators", minutes, target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path, help="a folder of PNG and JPEG files")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("overrides", nargs="*", help="for both runs")
    parser.add_argument("--text-rows", type=int, default=1490)
    parser.add_argument("--images", type=int, default=30, help="of each kind")
    options = parser.parse_args()
    on_text = [f"data.path={options.prompts}", f"data.max_samples={options.text_rows}"]
    drafts = {
        "text alone": train([*options.overrides, *on_text]),
        "with images": train(options.overrides),
    }
    target = drafts["with images"][2]

    files = [file for file in options.photographs.rglob("*") if file.suffix in (".png", ".jpg")]
    photographs = random.Random(0).sample(sorted(files), options.images)
    unseen = [row["prompt"] for row in read_jsonl(options.prompts)][options.text_rows :]
    texts = [text for text in unseen if len(text) >= PAGE_CHARACTERS][-options.images :]
    kinds = {"photographs": [*map(Path.read_bytes, photographs)], "pages": [*map(page, texts)]}
    for kind, images in kinds.items():
        requests = requests_about(images, kind, ChatTemplate(target))
        replies = write_replies(target, requests, DRAFT_TOKENS)
        prompts = [request.prompt for request in requests]
        measured = [Reply(tokens[:REPLY_TOKENS]) for tokens in replies]
        lookup = lookup_acceptance_length(prompts, measured, DRAFT_TOKENS, cut=False)
        print(f"{kind}, {sum(len(reply.tokens) for reply in measured)} tokens: lookup {lookup:.3f}")
        for name, (folder, minutes, _) in drafts.items():
            method, _ = identify_draft(str(folder), "draft")
            steps = predict_acceptance(target, method, folder, requests, replies, DRAFT_TOKENS)
            keys = [request.key for request in requests]
            counts = counts_by_prompt(keys, [reply.counts for reply in steps["greedy"]])
            length = with_interval(length_of(counts), acceptance_interval(counts, DRAFT_TOKENS))
            print(f"  {name}, {minutes:.1f} minutes: {length}, {length_of(counts) / lookup:.2f}x")


if __name__ == "__main__":
    main()
