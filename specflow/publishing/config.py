"""The `publish` settings, which say where a finished draft goes and what its card says."""

from pathlib import Path

from pydantic import Field

from specflow.base.settings import Settings


class Publishing(Settings):
    path: str | None = Field(default=None, min_length=1)  # a folder outside the store
    repo: str | None = Field(default=None, min_length=1)  # OWNER/NAME on the hub
    private: bool = True  # for `repo`
    # What others call the target. Null: its hub name, or else the name of its folder.
    base_model: str | None = Field(default=None, pattern=r"^(\w[\w.-]*/)?\w[\w.-]*$")
    license: str | None = None  # null: the target's, since the draft holds some of its weights

    def is_wanted(self) -> bool:
        return bool(self.path or self.repo)

    def folder(self) -> Path | None:
        return Path(self.path).expanduser().resolve() if self.path else None
