"""Show samples as text with their supervised tokens marked, so a person can check the masks."""

from collections.abc import Iterable
from itertools import groupby

from specflow.chat.template import ChatTemplate
from specflow.chat.transcript import Sample


def preview(samples: Iterable[Sample], template: ChatTemplate) -> str:
    parts = ["The draft is trained to predict what stands between ⟦ and ⟧."]
    for number, sample in enumerate(samples, 1):
        parts.append(f"\n\n----- sample {number}: {len(sample.tokens)} tokens -----\n")
        pairs = zip(sample.tokens, sample.mask, strict=True)
        for is_supervised, span in groupby(pairs, key=lambda pair: pair[1]):
            text = template.decode([token for token, _ in span])
            parts.append(f"⟦{text}⟧" if is_supervised else text)
    return "".join(parts) + "\n"
