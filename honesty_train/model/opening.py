"""Open a run's model for asking, wherever it is held."""

import logging
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from safetensors import safe_open

from data_builders.files import read_json
from data_builders.records import stable_hash
from honesty_train import runtime
from honesty_train.export_dir import ExportDir
from honesty_train.model import hub
from honesty_train.model.language_model import LanguageModel
from honesty_train.model.server.identity import Identity
from honesty_train.model.server.model import Journal
from honesty_train.model.server.process import (
    Adapter,
    check_address_is_free,
    check_server_settings,
    connect,
    running_server,
    with_concurrency,
)
from honesty_train.recipe.schema import ModelSettings, Recipe, ServerSettings
from honesty_train.run_dir import RunDir

log = logging.getLogger(__name__)

_LORA_FACTORS = (".lora_A.weight", ".lora_B.weight")


@contextmanager
def open_model(
    recipe: Recipe, run: RunDir, folder: Path | None, journal: Journal | None = None
) -> Iterator[LanguageModel]:
    """`folder` holds a trained model or adapter; None means the base model."""
    from honesty_train.model.loading import load_format, load_local

    with ExitStack() as stack:
        stack.callback(runtime.free_memory)
        server = recipe.server
        if server is None:
            yield load_local(recipe, folder)
            return
        check_server_settings(server)
        identity = Identity(recipe, run, folder, load_format(recipe, folder))
        adapter = None
        if server.command:
            logs = run.servers
            if isinstance(run, ExportDir):  # it may be read-only
                logs = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="honesty-train-")))
            adapter = stack.enter_context(_started(recipe, server, logs, folder, identity.name))
        endpoint = stack.enter_context(closing(connect(with_concurrency(server))))
        served = identity.connect(endpoint, partial(load_local, recipe), adapter=adapter is not None)
        served.journal = journal or served.journal
        yield served


@contextmanager
def _started(
    recipe: Recipe, server: ServerSettings, scratch: Path, folder: Path | None, served_as: str
) -> Iterator[Adapter | None]:
    """Gives the adapter, if the server has loaded one itself."""
    from honesty_train.model.loading import is_adapter

    check_address_is_free(server)
    # One for each address and host: array tasks do not collide, and what a killed process left is written over.
    name = f"{socket.gethostname()}-{stable_hash(server.url) % 16**4:04x}"
    merged = scratch / name
    try:
        shutil.rmtree(merged, ignore_errors=True)
        adapter = None
        if folder and is_adapter(folder):
            if server.adapter_command and can_be_loaded(recipe.model, folder, _base_folder(recipe)):
                adapter, folder = Adapter(folder.resolve(), served_as), None
            else:
                _merge(recipe, folder, merged)
                folder = merged
        with running_server(server, (folder or _base_folder(recipe)).resolve(), scratch / f"{name}.log", adapter):
            yield adapter
    finally:
        shutil.rmtree(merged, ignore_errors=True)


def _merge(recipe: Recipe, adapter: Path, out: Path) -> None:
    from honesty_train.model.loading import load_for_saving

    load_for_saving(recipe.model, adapter).save_pretrained(out)
    # The tokenizer and the generation config.
    shutil.copytree(adapter, out, dirs_exist_ok=True, ignore=shutil.ignore_patterns("adapter_*", "README.md", "ref"))
    runtime.free_memory()


def _base_folder(recipe: Recipe) -> Path:
    """A Hub model is served from its pinned commit, not by its name."""
    model = recipe.model
    return hub.download(model.model_name_or_path, model.model_revision, pickles=model.allow_pickle)


def can_be_loaded(settings: ModelSettings, adapter: Path, base: Path) -> bool:
    """Whether a server can load the adapter beside the base model, so that no merged copy need be written."""
    reason = _why_merged(settings, adapter, base)
    if reason:
        log.info("The adapter in %s is merged for the server: %s.", adapter, reason)
    return reason is None


def _why_merged(settings: ModelSettings, adapter: Path, base: Path) -> str | None:
    """None for plain LoRA on a text model's layers. Servers refuse the rest, or load a part of it without a word."""
    if settings.quantised:
        return "it was trained on weights that were quantised on loading"
    if "text_config" in read_json(base / "config.json"):
        return "the base model is an image-text model"
    config = read_json(adapter / "adapter_config.json")
    if config.get("target_parameters"):
        return "it changes the experts"
    if config.get("rank_pattern"):  # servers size their buffers from `r`
        return "its layers differ in rank"
    with safe_open(adapter / "adapter_model.safetensors", "np") as weights:
        names = weights.keys()
    for name in names:
        if not name.endswith(_LORA_FACTORS) or ".lm_head." in name:
            return f"it holds `{name}`, which is not plain LoRA on a layer"
    return None
