"""The `refresh` settings, for fine-tuning a draft that is in service. Imports no torch."""

from pydantic import Field

from specflow.base.settings import Settings
from specflow.data.config import Paths


class Refreshing(Settings):
    """What `pipeline=refresh` adds to the `train` settings."""

    # The largest share of the draft's vocabulary that the new data's tokens may take over.
    new_tokens: float = Field(default=0.1, ge=0, le=1)
    earlier: Paths | None = None  # what the draft was trained on, to measure what it forgets
    earlier_share: float = Field(default=0.2, ge=0, lt=1)  # of the training rows; 0 only measures
