"""Uploads a published folder to the Hugging Face hub, in one commit."""

from pathlib import Path

from specflow.base.errors import UserError, first_line


def check_upload(repo: str) -> None:
    from huggingface_hub import get_token
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(repo)
        is_valid = "/" in repo
    except HFValidationError:
        is_valid = False
    if not is_valid:
        raise UserError(f"publish.repo={repo} is no hub name. Write it as OWNER/NAME.")
    if not get_token():
        raise UserError("publish.repo needs a token that may write. Run `hf auth login`.")


def upload(folder: Path, repo: str, private: bool) -> str:
    """Create the repository if need be, and return the commit that holds the folder's files."""
    from huggingface_hub import CommitOperationAdd, HfApi

    hub = HfApi()
    try:
        hub.create_repo(repo, private=private, exist_ok=True)
        if private and not hub.model_info(repo).private:
            raise UserError(
                f"{repo} exists and is public, so nothing was uploaded. To publish there for "
                "everyone, set publish.private=false."
            )
        files = [CommitOperationAdd(path.name, path) for path in sorted(folder.iterdir())]
        return str(hub.create_commit(repo, files, commit_message="Publish a draft").oid)
    except UserError:
        raise
    except Exception as error:  # the hub's client raises its own, httpx's and Xet's
        raise UserError(
            f"The upload to {repo} failed ({first_line(error)}). Check the network and the token's "
            "rights, and run the same command again: the draft is cached."
        ) from None
