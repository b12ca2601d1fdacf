"""Describes where rows come from, identifies that data for cache keys, and reads the hub's rows."""

import codecs
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import PositiveFloat, field_validator

from specflow.base import revisions
from specflow.base.caches import cached_for_run
from specflow.base.errors import DEMO_HINT, UserError, first_line
from specflow.base.files import digest, file_digest
from specflow.base.settings import Settings
from specflow.base.sources import source_digests
from specflow.data.readers.layout import Layout
from specflow.data.readers.paths import HUB_PREFIX, data_files, file_kind, is_hub_name
from specflow.data.values import RawRows

_BATCH_ROWS = 256


class Source(Settings):
    """A hub data set, a file, a folder or a glob, and how to read its rows."""

    path: str
    # These four are ignored for local files: an experiment may set them, and the user only `path`.
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    streaming: bool = True

    format: str = "auto"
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
        """Return the commit that `revision` stands for, or last stood for if the hub is down."""
        name, revision = self.hub_name, self.revision
        if not revisions.is_commit(revision):
            _check_access(name, revision)
        commit = revisions.resolve_commit(name, revision, "dataset", _data_identity)
        if commit:
            return commit
        error = revisions.hub_error(name, revision, "dataset")
        raise UserError(
            f"'{name}' is not a local path, and the hub cannot be reached for it "
            f"({first_line(error or OSError())}).\nCheck the network and HF_HUB_OFFLINE, or set "
            f"data.path to a local file. {DEMO_HINT}"
        )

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
        settings = self.model_dump(include={"format", "columns", "weight"})
        if layout.function:
            settings["code"] = source_digests(layout.function)
        if self.is_hub:
            content = _data_identity(self.hub_name, self.commit())
            settings |= {"config": self.config, "split": self.split}
            return {"hub": self.hub_name, "content": content, **settings}
        if self.encoding:
            settings["encoding"] = self.encoding
        kinds = {file: file_kind(file, self.format) for file in self.files()}
        return {"files": [[file_digest(file), kind] for file, kind in kinds.items()], **settings}


def _data_identity(name: str, commit: str) -> str:
    """Hash what decides the rows: the data files, and the card's notes on how to read them."""
    from huggingface_hub import hf_hub_download, metadata_load

    files = revisions.list_files(name, commit, "dataset")
    if files is None:
        return commit
    card: dict[str, Any] = {}
    if "README.md" in files:
        try:
            readme = hf_hub_download(name, "README.md", repo_type="dataset", revision=commit)
        except Exception as error:  # the HTTP client's errors have no stable base class
            raise revisions.download_error(name, error, "README.md") from error
        card = metadata_load(readme) or {}
    blobs = {path: blob for path, blob in files.items() if not revisions.is_documentation(path)}
    return digest([blobs, card.get("configs"), card.get("dataset_info")])


@cached_for_run
def _check_access(name: str, revision: str | None) -> None:
    """Raise a `UserError` if the hub refuses the data set. A hub that is down is no error here."""
    from huggingface_hub import HfApi, errors

    api = HfApi()
    try:
        if error := revisions.hub_error(name, revision, "dataset"):
            raise error
        # Anyone may read a gated data set's description.
        if api.dataset_info(name, revision=revision, expand=["gated"]).gated:
            api.auth_check(name, repo_type="dataset")
    except errors.GatedRepoError:
        raise UserError(
            f"The hub data set '{name}' is gated. Ask for access at {api.endpoint}/datasets/{name}"
            ", then log in with `hf auth login` or set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise UserError(
            f"The hub data set '{name}' has no revision '{revision}'. Set data.revision to one of "
            "its branches, tags or commits, or to null."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(
            f"'{name}' is neither a local path nor a data set on the hub. Check the name; for a "
            "private data set, log in with `hf auth login` or set HF_TOKEN."
        ) from None
    except Exception:  # the HTTP client's errors have no stable base class
        return


def hub_rows(source: Source, layout: Layout) -> RawRows:
    from specflow.data.readers.arrow import table_rows

    name = source.hub_name
    try:
        yield from table_rows(_tables(source), name, layout)
    except UserError:
        raise
    except Exception as error:  # `datasets` passes on the errors of every library under it
        raise UserError(
            f"Cannot read the hub data set '{name}': {first_line(error.__cause__ or error)}\n"
            "Check the network, or download its files and set data.path to them. Offline, only a "
            "data set that was read before with data.streaming=false is available."
        ) from error


def _tables(source: Source) -> Iterator[Any]:
    """Yield Arrow tables. In those, media stay undecoded, so their addresses are not fetched."""
    import datasets

    name = source.hub_name
    options: dict[str, Any] = {"revision": source.commit()}
    try:
        builder = datasets.load_dataset_builder(name, source.config, **options)
    except ValueError as error:
        configs = datasets.get_dataset_config_names(name, **options)
        if source.config in configs or (source.config is None and len(configs) == 1):
            raise
        raise _choice_error(name, "config", source.config, configs) from error

    # Without the hub, `datasets` takes whichever revision it downloaded last.
    if builder.name == "cache" and builder.hash != options["revision"]:
        raise UserError(
            f"The hub cannot be reached, and the latest download of '{name}' is of another "
            f"revision. Check the network, or set data.revision={builder.hash}."
        )

    splits = [str(split) for split in builder.config.data_files or builder.info.splits]
    split = source.split or (splits[0] if len(splits) == 1 else "train")
    if split not in splits:
        raise _choice_error(name, "split", source.split, splits)

    if builder.name == "csv":  # left to itself, pandas reads "007" as 7 and "NA" as missing
        sample = next(builder.as_streaming_dataset(split).with_format("arrow").iter(1))
        string_columns = {column: datasets.Value("string") for column in sample.column_names}
        options |= {"features": datasets.Features(string_columns), "na_filter": False}
    if builder.name == "parquet":  # `datasets` would expand a whole row group, whatever its size
        config = builder.config
        if source.streaming and not (config.columns or config.filters):
            for batches in _checked_parquet_files(config.data_files[split]):
                yield from batches
            return
        for urls in config.data_files.values():
            list(_checked_parquet_files(urls))
    dataset = datasets.load_dataset(
        name, builder.config.name, split=split, streaming=source.streaming, **options
    )
    yield from dataset.with_format("arrow").iter(_BATCH_ROWS)


def _checked_parquet_files(urls: list[str]) -> Iterator[Iterator[Any]]:
    """Open each file in turn, refuse it if it expands too far, and yield its unread rows."""
    from datasets.utils.file_utils import xopen

    from specflow.data.readers.arrow import parquet_batches

    for url in urls:
        with xopen(url, "rb") as stream:
            yield parquet_batches(stream, url, stream.size)


def _choice_error(name: str, setting: str, given: str | None, choices: list[str]) -> UserError:
    problem = f"has no {setting} '{given}'" if given else f"has several {setting}s"
    return UserError(
        f"The hub data set '{name}' {problem}. Set data.{setting} to one of: {', '.join(choices)}."
    )
