"""Describes where rows come from, and identifies that data for cache keys."""

from typing import Any

from pydantic import PositiveFloat

from specflow.base.files import file_digest
from specflow.base.settings import Settings
from specflow.data.readers.hub import data_identity, resolve_revision
from specflow.data.readers.layout import Layout, RowFormat
from specflow.data.readers.local import refuse_empty
from specflow.data.readers.paths import HUB_PREFIX, data_files, is_hub_name, kind_by_name


class Source(Settings):
    """A hub data set, a file, a folder or a glob, and how to read its rows."""

    path: str
    # These four are ignored for local files: an experiment may set them, and the user only `path`.
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    streaming: bool = True

    format: RowFormat = "auto"
    columns: dict[str, str] = {}  # a field's name -> the column that holds it
    weight: PositiveFloat = 1.0  # its share of a mix

    @property
    def is_hub(self) -> bool:
        return is_hub_name(self.path)

    @property
    def hub_name(self) -> str:
        return self.path.removeprefix(HUB_PREFIX)

    def commit(self) -> str:
        return resolve_revision(self.hub_name, self.revision)

    def identity(self) -> dict[str, Any]:
        """Return all that decides the rows, for a cache key. Raises if the source is unreadable.

        Local files count by their content, so moving them changes no key.
        """
        layout = Layout(self.format, self.columns)
        settings = {
            "format": layout.format,
            "columns": layout.mapped_columns,
            "weight": self.weight,
        }
        if self.is_hub:
            return {
                "hub": self.hub_name,
                "content": data_identity(self.hub_name, self.commit()),
                "config": self.config,
                "split": self.split,
                **settings,
            }
        files = data_files(self.path)
        for file in files:
            refuse_empty(file)
        return {"files": [[file_digest(file), kind_by_name(file)] for file in files], **settings}
