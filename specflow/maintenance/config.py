"""The `maintain` settings."""

from pydantic import Field

from specflow.evaluation.confirming import Confirming


class Maintaining(Confirming):
    """Which server's draft to keep fresh, and how to confirm a new one there."""

    url: str | None = None
    min_requests: int = Field(default=200, ge=20)  # with new prompts, that set off a refresh
    keep: int = Field(default=3, ge=1)  # earlier drafts
    served_path: str | None = None  # publish.path as the server sees it, if that differs
    memory_share: float | None = Field(default=None, gt=0, le=1)  # of each GPU; null: all
