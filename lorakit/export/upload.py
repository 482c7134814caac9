"""Putting a folder's files on the Hugging Face Hub."""

import logging
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, HTTPError
from huggingface_hub.utils import validate_repo_id

from lorakit.console import counted, no_bars
from lorakit.errors import RunError, UserError

logger = logging.getLogger(__name__)


def check_hub_id(name: str, flag: str) -> None:
    try:
        validate_repo_id(name)
    except HFValidationError:
        raise UserError(f"{flag}: {name!r} is not a Hub id. Write it like your-name/my-model.") from None


@no_bars()
def upload(folder: Path, files: Sequence[str], repository: str, *, public: bool) -> str:
    """One commit, after which the repository holds exactly these files. Returns its address."""
    hub, kept = HfApi(), f"The checked copy is in {folder}."
    try:
        url = hub.create_repo(repository, private=not public, exist_ok=True)
        before = hub.model_info(url.repo_id)
        # A repository that exists keeps its visibility, whatever was asked for.
        if not public and not before.private:
            raise UserError(
                f"{url.repo_id} exists and is public, so nothing was uploaded. "
                f"Name another repository, or pass --public. {kept}"
            )
        # Left in place, an old adapter_config.json or an old shard would be loaded instead of this model.
        earlier = {file.rfilename for file in before.siblings or ()} - {".gitattributes"}
        removed = sorted(earlier - {*files})
        operations = [CommitOperationAdd(name, folder / name) for name in files]
        hub.create_commit(
            url.repo_id,
            [*operations, *(CommitOperationDelete(name, is_folder=False) for name in removed)],
            commit_message="Upload with lorakit",
            parent_commit=before.sha,
        )
    except (HTTPError, OSError, ValueError) as error:
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403):
            raise UserError(
                f"The Hub does not let you write to {repository}. Check the name, and run `hf auth login` "
                f"with a token that may write. {kept}"
            ) from error
        cause = str(error).strip().partition("\n")[0]
        raise RunError(f"The upload failed ({cause}). Check the connection, and run again. {kept}") from error
    if removed:
        logger.info(f"Removed {counted(len(removed), 'file')} from {url.repo_id}: {', '.join(removed)}")
    if earlier:
        logger.info(
            f"The earlier commits of {url.repo_id} still hold its old files, for all who can read it. "
            "To be rid of them, delete the repository and push again."
        )
    return str(url)
