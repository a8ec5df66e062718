"""Pushing an export to the Hugging Face Hub."""

import glob
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, get_token
from huggingface_hub.utils import HFValidationError, validate_repo_id

from data_builders.errors import InputError
from honesty_train.export_dir import SERVING, STAMP

LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."
IN_A_NEW_REPOSITORY = {".gitattributes", "README.md"}


def open_repository(name: str) -> str:
    """Before the export, so that a wrong name or token costs nothing. Gives the name with its owner."""
    try:
        validate_repo_id(name)
    except HFValidationError as error:
        raise InputError(f"--push_to_hub takes a name such as USER/MODEL. {error}") from error
    if not get_token():
        raise InputError(f"--push_to_hub needs a Hugging Face token. {LOG_IN}")
    api = HfApi()
    with _hub_errors(f"Cannot write to `{name}` on the Hub", LOG_IN):
        # An export may hold the user's passages.
        repository = api.create_repo(name, private=True, exist_ok=True).repo_id
        info = api.model_info(repository)
    files = {file.rfilename for file in info.siblings or []}
    if files - IN_A_NEW_REPOSITORY and STAMP not in files:
        raise InputError(f"`{repository}` on the Hub holds something other than an export. Choose a new name.")
    if not info.private:
        raise InputError(
            f"`{repository}` is public, and an export holds weights trained on your data, and any passages. Push to a "
            f"private repository. To publish, export without --push_to_hub and run `hf upload {repository} OUT`."
        )
    return repository


def push(folder: Path, repository: str, files: list[str]) -> str:
    """Only `files` go: the folder may hold others of the user's. Gives the repository's address."""
    stale = [f"{SERVING}/*", "turn_frame.json"]
    if "config.json" in files:
        stale.append("model*.safetensors*")  # earlier weights may have had other shards
    again = shlex.join(["hf", "upload", repository, str(folder)])
    api = HfApi()
    with _hub_errors(f"The export is whole in {folder}, but was not pushed", f"To try again: {again}"):
        api.upload_folder(
            repo_id=repository,
            folder_path=folder,
            allow_patterns=[glob.escape(file) for file in files],
            delete_patterns=stale,
            commit_message="Export from honesty-train",
        )
    return f"{api.endpoint}/{repository}"


@contextmanager
def _hub_errors(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub client's errors share no base class
        raise InputError(f"{what}: {' '.join(str(error).split())[:400]} {remedy}") from error
