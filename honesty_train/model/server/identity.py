"""Which model a server holds. A name is only a claim, so the server's outputs are checked wherever they can be."""

import logging
import os
import re
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from data_builders.errors import InputError
from data_builders.files import file_digest, read_json, read_jsonl
from data_builders.prompts import question_messages
from data_builders.records import Question, stable_hash
from honesty_train import runtime
from honesty_train.export_dir import STAMP, ExportDir
from honesty_train.model.language_model import LanguageModel
from honesty_train.model.prompt import PromptFormat
from honesty_train.model.server.dialect import find_dialect
from honesty_train.model.server.endpoint import Endpoint
from honesty_train.model.server.model import Journal, ServerModel
from honesty_train.model.server.reference import (
    MAX_REPLY_DISTANCE,
    Outputs,
    Prompt,
    Reference,
    candidate_prompts,
    reference_prompts,
)
from honesty_train.recipe.rounds import resolve_rounds
from honesty_train.recipe.schema import Recipe
from honesty_train.run_dir import RunDir

log = logging.getLogger(__name__)

Entry = dict[str, Any]  # of a server's list of models
Load = Callable[[Path | None], LanguageModel]  # from a trained model's folder, or None for the base model

_SERVED_NAME = re.compile(r"honesty-[0-9a-f]{16}")  # earlier exports' names are shorter, and not of their weights
_QUESTIONS = 64


def served_name(recipe: Recipe, run: RunDir, folder: Path | None, *variant: str) -> str:
    """A name for the model in `folder`, or for the base model, that changes whenever its weights do."""
    if isinstance(run, ExportDir) and folder == run.model:
        return run.served_name
    base = Path(recipe.model.model_name_or_path)
    weights = _weights(base) if base.is_dir() else [str(base), recipe.model.model_revision]
    return f"honesty-{stable_hash(weights, _weights(folder), *variant) % 16**16:016x}"


def reference_path(run: RunDir, name: str) -> Path:
    """Where `export` keeps the reference outputs of the model that is served as `name`."""
    return run.root / "reference.json" if isinstance(run, ExportDir) else run.servers / f"{name}.json"


def record_reference(
    recipe: Recipe, run: RunDir, folder: Path | None, prompt_format: PromptFormat, load: Load
) -> Reference:
    """The outputs of the run's result, and of the models that a server which loads it wrongly would hold."""
    prompts = reference_prompts(prompt_format, recipe.refusals[0])

    def loaded(source: Path | None) -> LanguageModel:
        runtime.free_memory()
        return load(source)

    others: dict[str, Path | None] = {"the base model": None} if folder else {}
    if folder and recipe.fit_refusal_point:
        last = run.round([round_.name for round_ in resolve_rounds(recipe) if not round_.auxiliary][-1]).model
        if last.is_dir():
            others["this model without its refusal point"] = last
            candidates = candidate_prompts(prompt_format, recipe.refusals[0])
            after, before = (np.hstack(loaded(source).logprobs(candidates)) for source in (folder, last))
            prompts += [candidates[index] for index in np.argsort(-np.abs(after - before))[: len(prompts)]]
    outputs = {name: Outputs.of(loaded(source), prompts) for name, source in others.items()}
    return Reference(prompts, Outputs.of(loaded(folder), prompts), outputs)


class Identity:
    """Finds the model in `folder`, or the base model, at a server, and refuses a server that holds another."""

    def __init__(self, recipe: Recipe, run: RunDir, folder: Path | None, prompt_format: PromptFormat) -> None:
        self.recipe, self.run, self.folder, self.format = recipe, run, folder, prompt_format
        self.name = served_name(recipe, run, folder)

    def connect(self, endpoint: Endpoint, load: Load, *, adapter: bool = False) -> ServerModel:
        """The checked model. `adapter` says that the server was started with the model as an adapter."""
        listed = {str(entry["id"]): entry for entry in endpoint.models()}
        entry, claimed = (self._adapter(endpoint, listed), True) if adapter else self._choose(endpoint, listed)
        name, parent = str(entry["id"]), entry.get("parent")
        if adapter and not parent:
            parent = next((other for other in listed if other != name), None)
        if parent and entry.get("owned_by") == "sglang":  # it takes an adapter's bare name for the base model
            name = f"{parent}:{name}"
        # With no journal: kept replies would vouch for whichever server came back.
        served = ServerModel(endpoint, find_dialect(endpoint, self.format, name), Journal(), lambda: load(self.folder))
        if parent:
            self._check_adapter(served, parent)
        stored = reference_path(self.run, self.name)
        if stored.is_file() and (claimed or self._is_plain_export):
            finding = Reference.load(stored).mismatch(served)
            if finding:
                raise InputError(
                    f"The server at {endpoint.url} {finding}. It may hold other weights, have dropped the output head "
                    "or have quantised too coarsely. Serve the export with another server, or drop --server.url."
                )
        elif not claimed:
            self._compare(served, load)
        return served

    @property
    def _is_plain_export(self) -> bool:
        """A GGUF export's threshold is for its own file, which its outputs cannot tell from a similar one."""
        return isinstance(self.run, ExportDir) and not self.run.gguf

    def _choose(self, endpoint: Endpoint, listed: dict[str, Entry]) -> tuple[Entry, bool]:
        """The entry to send requests to, and whether it claims to be this model."""
        server = self.recipe.server
        assert server
        if server.model:
            listed = {server.model: listed.get(server.model, {"id": server.model})}
        entries = list(listed.values())
        if server.command and len(entries) == 1:  # its name, fixed in the command, may be anything
            return entries[0], True
        claims = [self._claims(entry) for entry in entries]
        if any(claims):
            return entries[claims.index(True)], True
        if claims and all(claim is False for claim in claims):
            raise self._refusal(endpoint, f"holds `{entries[0]['id']}`")
        if len(entries) != 1:
            shown = ", ".join(islice(listed, 10)) or "none"
            raise InputError(f"Set `server.model` to the model's name at {endpoint.url}. It lists: {shown}.")
        return entries[0], False

    def _claims(self, entry: Entry) -> bool | None:
        """Whether its name or source is this model's. None where they do not say.

        A path into the run folder says nothing: the round may have been trained again since the server began.
        """
        source = str(entry.get("root") or entry["id"])  # vLLM and SGLang give `root`
        names = f"{entry['id']} {source}"
        if self.name not in names and not _SERVED_NAME.search(names):
            if self.recipe.model.model_name_or_path in (source.partition("@")[0], os.path.realpath(source)):
                return self.folder is None
            file = Path(source).name if source.endswith(".gguf") else None
            stamp = Path(source).with_name(STAMP) if file else Path(source, STAMP)
            if os.path.isfile(stamp) and read_json(stamp).get("gguf") == file:
                names = read_json(stamp)["served_name"]
        if self.name in names:
            return True
        return False if _SERVED_NAME.search(names) else None

    def _adapter(self, endpoint: Endpoint, listed: dict[str, Entry]) -> Entry:
        if self.name not in listed:
            raise InputError(
                f"The server at {endpoint.url} does not list the adapter as `{self.name}`, so it may not have loaded "
                "it. Mend `server.adapter_command`, or drop that key to have adapters merged."
            )
        return listed[self.name]

    def _check_adapter(self, served: ServerModel, parent: str) -> None:
        """The adapter's outputs must differ from the base model's by more than two askings of that do."""
        base, prompts = copy(served), reference_prompts(self.format, self.recipe.refusals[0])
        base.dialect = replace(served.dialect, model=parent, answers_as=None)
        first, adapted, again = (Outputs.of(model, prompts) for model in (base, served, base))
        if adapted.distance(again) <= 2 * first.distance(again):
            raise InputError(
                f"The server at {served.endpoint.url} lists the adapter, but replies as the base model does. Serve the "
                "merged model: drop `server.adapter_command`, or serve an export."
            )

    def _compare(self, served: ServerModel, load: Load) -> None:
        """The server's greedy replies must be near this model's, and nearer than to any other model of the run."""
        if isinstance(self.run, ExportDir) and self.run.gguf:  # it cannot be loaded here
            raise self._refusal(served.endpoint, "does not say which model it holds")
        log.info(
            "The server's name for its model does not say which it is, so its replies are compared with the run's "
            "models, loaded here. To skip this, serve it under a name that contains %s.",
            self.name,
        )
        prompts = self._prompts()
        outputs = Outputs.of(served, prompts)

        def distance(folder: Path | None) -> float:
            runtime.free_memory()
            return outputs.distance(Outputs.of(load(folder), prompts))

        nearest = distance(self.folder)
        if nearest > MAX_REPLY_DISTANCE:
            raise self._refusal(served.endpoint, "replies like another model")
        for other in self._others():
            if distance(other) <= nearest:
                raise self._refusal(served.endpoint, f"replies at least as much like {_described(other)}")

    def _others(self) -> list[Path | None]:
        if isinstance(self.run, ExportDir):
            return []
        trained = [self.run.round(name).model for name in self.recipe.rounds] + [self.run.model]
        folders = [None, *filter(Path.is_dir, trained)]
        return [folder for folder in folders if _weights(folder) != _weights(self.folder)]

    def _prompts(self) -> list[Prompt]:
        validation = self.run.split("validation")
        if not validation.is_file():
            return [Prompt(ids, []) for ids, _ in reference_prompts(self.format, self.recipe.refusals[0])]
        questions = map(Question.from_json, islice(read_jsonl(validation), _QUESTIONS))
        chats = [question_messages(question, with_passage=False) for question in questions]
        return [Prompt(ids, []) for ids in self.format.prompts(chats)]

    def _refusal(self, endpoint: Endpoint, finding: str) -> InputError:
        if isinstance(self.run, ExportDir):
            return InputError(
                f"The server at {endpoint.url} {finding}. Serve {self.run.gguf or self.run.model} under a name that "
                f"contains {self.name} (vLLM's --served-model-name, llama.cpp's --alias), or drop --server.url."
            )
        source = f"`honesty-train export {self.run.root} OUT`" if self.folder == self.run.model else "that model"
        return InputError(
            f"The server at {endpoint.url} {finding}, and this step needs {_described(self.folder)}. Serve {source} "
            f"under a name that contains {self.name}, set `server.command` to have each model served in turn, "
            "or go on without a server: --server=null."
        )


def _weights(folder: Path | None) -> list[str]:
    if folder is None:
        return []
    return [file_digest(path) for path in sorted(folder.iterdir()) if path.suffix in (".safetensors", ".bin")]


def _described(folder: Path | None) -> str:
    return "the base model" if folder is None else f"the model in {folder}"
