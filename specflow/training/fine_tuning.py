"""Keeps a record of a draft's trainings, and sets a fine-tune's learning rate by it.

The longer a draft has trained, the more a high rate undoes. docs/releases.md has the measurements.
"""

import math
from typing import Any

from specflow.drafts.checkpoints import OF_ANOTHER_TOOL
from specflow.drafts.config import Algorithm
from specflow.target.config import Target

Trainings = list[dict[str, Any]]  # the oldest first, as a checkpoint's `about` has them

_LOWEST_RATE_SHARE = 0.05  # also for others' drafts, which are trained on far more than a refresh


def earlier_trainings(algorithm: Algorithm, target: Target) -> Trainings:
    """What the draft that is fine-tuned has been through. It is empty for a new draft."""
    if not algorithm.source(target):
        return []
    about = algorithm.header(target).about
    unrecorded = {} if "trained_length" in about else OF_ANOTHER_TOOL
    return list(about.get("trainings", [unrecorded]))


def rate_share(earlier: Trainings, tokens_seen: int) -> float:
    """The share of a new draft's learning rate for a run over so many tokens, epochs included."""
    if not all("tokens_seen" in training for training in earlier):
        return _LOWEST_RATE_SHARE
    seen_before = sum(training["tokens_seen"] for training in earlier)
    return max(math.sqrt(tokens_seen / (tokens_seen + seen_before)), _LOWEST_RATE_SHARE)
