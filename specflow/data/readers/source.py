"""Describes where rows come from, and identifies that data for cache keys."""

import codecs
import os
from pathlib import Path
from typing import Any

from pydantic import PositiveFloat, field_validator

from specflow.base.errors import UserError
from specflow.base.files import file_digest
from specflow.base.settings import Settings, locate
from specflow.base.sources import source_digests
from specflow.data.readers.hub import data_identity, resolve_revision
from specflow.data.readers.layout import Layout, RowFormat
from specflow.data.readers.paths import HUB_PREFIX, data_files, file_kind, is_hub_name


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
    encoding: str | None = None  # of local text files; null: detected
    image_folder: str | None = None  # null: that of each data file
    weight: PositiveFloat = 1.0  # its share of a mix

    @field_validator("encoding")
    @classmethod
    def _standard_encoding(cls, encoding: str | None) -> str | None:
        if encoding is None:
            return None
        try:
            "".encode(encoding)
        except LookupError:
            raise ValueError(
                f"data.encoding={encoding} is unknown. Use a name such as utf-8 or cp1252."
            ) from None
        return codecs.lookup(encoding).name

    @property
    def is_hub(self) -> bool:
        return is_hub_name(self.path)

    @property
    def hub_name(self) -> str:
        return self.path.removeprefix(HUB_PREFIX)

    def commit(self) -> str:
        return resolve_revision(self.hub_name, self.revision)

    def files(self) -> list[Path]:
        """List the local files that are read, in their order. A hub data set has none."""
        return [] if self.is_hub else data_files(self.path)

    def folder_of_images(self, file: Path | None = None) -> Path | None:
        """Return the folder that a data file's image paths start from, and must stay in."""
        if not self.image_folder:
            return file.parent.absolute() if file else None
        folder = os.path.expanduser(self.image_folder)  # noqa: PTH111 - Path's raises on a bad user
        if not os.path.isdir(folder):  # noqa: PTH112 - Path's raises on a long name
            raise UserError(f"The image_folder '{folder}' of {self.path} is no folder. Check it.")
        return Path(folder).absolute()

    def identity(self) -> dict[str, Any]:
        """Return all that decides the rows, for a cache key. Raises if the source is unreadable.

        Local files count by their content, so moving them changes no key.
        """
        layout = Layout(self.format, self.columns)
        settings: dict[str, Any] = {
            "format": layout.format,
            "columns": layout.mapped_columns,
            "weight": self.weight,
        }
        if "." in self.format:  # the user's own function
            settings["code"] = source_digests(locate(self.format))
        if self.is_hub:
            return {
                "hub": self.hub_name,
                "content": data_identity(self.hub_name, self.commit()),
                "config": self.config,
                "split": self.split,
                **settings,
            }
        if self.encoding:
            settings["encoding"] = self.encoding
        kinds = {file: file_kind(file, self.format) for file in self.files()}
        return {"files": [[file_digest(file), kind] for file, kind in kinds.items()], **settings}
