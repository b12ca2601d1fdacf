"""Pins a data set on the Hugging Face hub to a commit, and reads its rows."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from specflow.base.caches import cached_for_run
from specflow.base.errors import DEMO_HINT, UserError, first_line
from specflow.base.files import digest
from specflow.base.revisions import (
    download_error,
    hub_error,
    is_commit,
    is_documentation,
    list_files,
    resolve_commit,
)
from specflow.data.readers.layout import Layout
from specflow.data.values import RawRows

if TYPE_CHECKING:
    from specflow.data.readers.source import Source

_BATCH_ROWS = 256


def resolve_revision(name: str, revision: str | None) -> str:
    """Return the commit that `revision` stands for, or last stood for if the hub is down."""
    if not is_commit(revision):
        _check_access(name, revision)
    commit = resolve_commit(name, revision, "dataset", data_identity)
    if commit:
        return commit
    error = hub_error(name, revision, "dataset")
    raise UserError(
        f"'{name}' is not a local path, and the hub cannot be reached for it "
        f"({first_line(error or OSError())}).\nCheck the network and HF_HUB_OFFLINE, or set "
        f"data.path to a local file. {DEMO_HINT}"
    )


def data_identity(name: str, commit: str) -> str:
    """Hash what decides the rows: the data files, and the card's notes on how to read them."""
    from huggingface_hub import hf_hub_download, metadata_load

    files = list_files(name, commit, "dataset")
    if files is None:
        return commit
    card: dict[str, Any] = {}
    if "README.md" in files:
        try:
            readme = hf_hub_download(name, "README.md", repo_type="dataset", revision=commit)
        except Exception as error:  # the HTTP client's errors have no stable base class
            raise download_error(name, error, "README.md") from error
        card = metadata_load(readme) or {}
    data_files = {path: blob for path, blob in files.items() if not is_documentation(path)}
    return digest([data_files, card.get("configs"), card.get("dataset_info")])


@cached_for_run
def _check_access(name: str, revision: str | None) -> None:
    """Raise a `UserError` if the hub refuses the data set. A hub that is down is no error here."""
    from huggingface_hub import HfApi, errors

    api = HfApi()
    try:
        if error := hub_error(name, revision, "dataset"):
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


def hub_rows(source: "Source", layout: Layout) -> RawRows:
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


def _tables(source: "Source") -> Iterator[Any]:
    """Yield Arrow tables. In those, media stay undecoded, so their addresses are not fetched."""
    import datasets

    name = source.hub_name
    options: dict[str, Any] = {"revision": resolve_revision(name, source.revision)}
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
