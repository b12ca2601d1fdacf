"""The `publish` settings, which say where a finished draft goes and what its card says."""

import os
from pathlib import Path

from pydantic import Field

from specflow.base.errors import UserError
from specflow.base.settings import Settings


class Publishing(Settings):
    path: str | None = Field(default=None, min_length=1)  # a folder outside the store
    repo: str | None = Field(default=None, min_length=1)  # OWNER/NAME on the hub
    private: bool = True  # for `repo`
    # What others call the target. Null: its hub name, or else the name of its folder.
    base_model: str | None = Field(default=None, pattern=r"^(\w[\w.-]*/)?\w[\w.-]*$")
    license: str | None = None  # null: the target's, since the draft holds some of its weights
    allow_slower: bool = False  # also publish a draft that was measured as slower than none

    def folder(self) -> Path | None:
        """Its absolute path. If it is itself a link, that link is not followed."""
        if not self.path:
            return None
        try:
            path = Path(self.path).expanduser().absolute()
        except RuntimeError:
            raise UserError(f"publish.path={self.path} names no user's home. Mend it.") from None
        if path.name == "..":
            return Path(os.path.realpath(path))
        return Path(os.path.realpath(path.parent)) / path.name
