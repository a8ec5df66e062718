"""`honesty-train export`: check what can be checked, write one of the formats into a folder, and push it if asked."""

import contextlib
import fcntl
import glob
import itertools
import logging
import os
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, get_token
from huggingface_hub.utils import HFValidationError, validate_repo_id

from data_builders.errors import InputError
from data_builders.files import sync_folder
from honesty_train import integrity
from honesty_train.answering import find_way
from honesty_train.confidence import chosen_confidence, estimator_needs
from honesty_train.export.gguf.programs import check_programs, quantisation
from honesty_train.export_dir import SERVING, STAMP
from honesty_train.metrics.alarms import alarms
from honesty_train.model.decoding import find_rule
from honesty_train.recipe.loading import load_run_recipe
from honesty_train.recipe.schema import Recipe
from honesty_train.responder import check_base_model
from honesty_train.run_dir import RunDir

log = logging.getLogger(__name__)

SCRATCH = ".export.part"  # inside the destination, which may be a mount point
LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."
IN_A_NEW_REPOSITORY = {".gitattributes", "README.md"}


def export(run_dir: str | Path, out: Path, *, gguf: bool, quantize: str | None, push_to_hub: str | None) -> None:
    if quantize is not None and not gguf:
        raise InputError("--quantize needs --format=gguf.")
    kind = quantisation(quantize) if gguf else None
    run = RunDir.open(run_dir)
    recipe, evaluated = load_run_recipe(run), run.responder.is_file() and run.metrics.is_file()
    source = run.model if recipe.tunes else None
    if source and not source.is_dir():
        raise InputError(f"{run_dir} has no trained model yet. Finish it with `honesty-train run {run_dir}`.")
    if not evaluated and (gguf or not source):
        raise InputError(f"{run_dir} has not been evaluated yet. Finish it with `honesty-train run {run_dir}`.")
    if gguf:
        _check_fit_for_gguf(recipe)
    integrity.check_files(run, [run.model, run.metrics, run.responder, run.questions])
    _check_destination(out)
    if gguf:
        check_programs()
    repository = open_repository(push_to_hub) if push_to_hub is not None else None
    check_base_model(recipe, run)
    for alarm in alarms(run.read_metrics()) if evaluated else ():
        log.warning(alarm)

    from honesty_train.export.merged import export_model
    from honesty_train.training.saving import write_errors

    try:
        with write_errors(out), _filling(out) as folder:
            if kind:
                from honesty_train.export.gguf.exporting import export_gguf  # it needs the extra `gguf`

                export_gguf(recipe, run, source, folder, out.resolve().name, kind)
            else:
                export_model(recipe, run, source, folder, out.resolve().name, evaluated=evaluated)
            files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    except OSError as error:
        raise InputError(
            f"The export failed: {error}. Nothing of it is kept, so mend that and export again."
        ) from error
    if repository:
        log.info("Pushed to %s.", push(out, repository, files))


def _check_fit_for_gguf(recipe: Recipe) -> None:
    if find_rule(recipe.sample.decoding):
        raise InputError("llama.cpp cannot apply the run's `sample.decoding`. Evaluate it with `plain`, then export.")
    if estimator_needs(chosen_confidence(recipe.evaluate)).heads:
        log.warning("The head is not quantised: the export holds the whole model for it, and `serve` loads that too.")
    gate = find_way(recipe.answering, recipe).gate if recipe.answering else None
    if gate and estimator_needs(gate.estimator).local_model:
        raise InputError("The gate's estimator cannot read a model in llama.cpp. Evaluate the run with another.")
    if gate:
        log.warning("The gate keeps the threshold of the unquantised model, so its share or error rate may move.")


def _check_destination(out: Path) -> None:
    if out.exists() and (not out.is_dir() or {path.name for path in out.iterdir()} - {SCRATCH, "lost+found"}):
        raise InputError(f"{out} already exists and is not empty. Export to a new folder.")


@contextlib.contextmanager
def _filling(out: Path) -> Iterator[Path]:
    """A scratch folder, whose files go into `out` once all are whole. Its owner may save files there meanwhile."""
    scratch, existed = out / SCRATCH, out.exists()
    out.mkdir(parents=True, exist_ok=True)
    with _locked(out):
        _check_destination(out)  # another export may have filled it by now
        try:
            shutil.rmtree(scratch, ignore_errors=True)  # a killed export's
            scratch.mkdir()
            yield scratch
            sync_folder(scratch)
            # Without its config, a half-filled folder does not load.
            for path in sorted(scratch.iterdir(), key=lambda path: path.name == "config.json"):
                _set_aside(out / path.name)
                path.rename(out / path.name)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            if not existed and not any(out.iterdir()):
                out.rmdir()


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Locks the folder itself, so that no lock file is left in an export."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another export is being written into {folder}. Export to a new folder.") from None
        except OSError:
            log.warning("This file system has no locks. Do not start a second export into %s.", folder)
        yield
    finally:
        os.close(descriptor)


def _set_aside(path: Path) -> None:
    if not path.exists():
        return
    names = (path.with_name(f"{path.name}.yours-{number}") for number in itertools.count(1))
    kept = path.rename(next(name for name in names if not name.exists()))
    log.warning("%s was saved during the export, which has a file of that name. Yours is now %s.", path, kept.name)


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
