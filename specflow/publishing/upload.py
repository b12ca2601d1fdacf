"""Uploads a published folder to the Hugging Face hub, in one commit."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from specflow.base.errors import UserError, first_line
from specflow.base.files import file_digest
from specflow.base.hub import FILE_LIST
from specflow.publishing.contents import Digests, file_list, first_edit, read_file_list


def check_upload(repo: str, private: bool) -> None:
    """Raise `UserError` unless a draft can be uploaded to `repo`. It changes nothing there."""
    from huggingface_hub import HfApi, get_token
    from huggingface_hub.errors import HfHubHTTPError

    if not re.fullmatch(r"[\w.-]+/[\w.-]+", repo):  # the hub's client checks the finer rules
        raise UserError(f"publish.repo={repo} is no hub name. Write it as OWNER/NAME.")
    if not get_token():
        raise UserError("publish.repo needs a token that may write. Run `hf auth login`.")
    with _hub_errors(f"publish.repo={repo} cannot be used"):
        try:
            _published_earlier(repo, private)
            HfApi().auth_check(repo, write=True)
        except HfHubHTTPError as error:
            if error.response.status_code != 404:  # which says that the name is free
                raise


def upload(folder: Path, digests: Digests, repo: str, private: bool) -> str:
    """Make the repository hold the folder's files `digests` and no others. Return the commit."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    hub = HfApi()
    with _hub_errors(f"The upload to {repo} failed"):
        hub.create_repo(repo, private=private, exist_ok=True)
        parent, earlier = _published_earlier(repo, private)
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(name, folder / name) for name in digests),
            CommitOperationAdd(FILE_LIST, file_list(digests)),
            *(CommitOperationDelete(name) for name in earlier if name not in digests),
        ]
        # With a parent, the hub refuses the commit if someone has made another meanwhile.
        commit = hub.create_commit(
            repo, operations, commit_message="Publish a draft", parent_commit=parent
        )
        return str(commit.oid)


def _published_earlier(repo: str, private: bool) -> tuple[str | None, Digests]:
    """Return the newest commit and its file list, if those files are all that it holds."""
    from huggingface_hub import HfApi, RepoFile

    hub = HfApi()
    info = hub.model_info(repo)
    if private and not info.private:
        raise UserError(
            f"{repo} exists and is public. To publish there for everyone, set "
            "publish.private=false."
        )
    tree = hub.list_repo_tree(repo, revision=info.sha, recursive=True)
    files = {file.path: file for file in tree if isinstance(file, RepoFile)}
    files.pop(".gitattributes", None)  # which the hub puts into every new repository
    with TemporaryDirectory() as cache:

        def download(name: str) -> Path:
            return Path(hub.hf_hub_download(repo, name, revision=info.sha, cache_dir=cache))

        def digest_of(name: str) -> str:
            large = files[name].lfs  # the hub knows the SHA-256 only of these
            return large.sha256 if large else file_digest(download(name))

        listed = read_file_list(download(FILE_LIST) if FILE_LIST in files else None)
        edit = first_edit(files, listed, digest_of)
        if edit:
            raise UserError(f"publish.repo: {repo} {edit}. Name a new repository.")
    return info.sha, listed


@contextmanager
def _hub_errors(what_failed: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the hub's client raises its own, httpx's and Xet's
        raise UserError(
            f"{what_failed} ({first_line(error)}). Check the network and that the token may write "
            "there, and run the same command again."
        ) from None
