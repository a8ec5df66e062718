"""A run's models by name, one in memory at a time."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from data_builders.errors import InputError
from data_builders.files import read_json
from data_builders.records import Question
from honesty_train import runtime
from honesty_train.model.language_model import Asker, LanguageModel
from honesty_train.model.opening import open_model
from honesty_train.model.server.journal import Journal
from honesty_train.model.server.process import check_server_settings
from honesty_train.pipeline.engine.digests import path_digest, questions_digest
from honesty_train.recipe.schema import BASE, TUNED, ModelSettings, Recipe, SampleSettings
from honesty_train.run_dir import RunDir

_ONLY_FOR_TRAINING = ("use_peft", "lora_", "use_rslora", "use_dora")
_NOT_THE_WEIGHTS = ("model_name_or_path", "model_revision", "trust_remote_code", "allow_pickle")


class Models:
    def __init__(self, recipe: Recipe, run: RunDir, examples: Sequence[Question]) -> None:
        if recipe.server:
            check_server_settings(recipe.server)  # before the recipe is written into the run folder
        self.run, self.examples, self.journal = run, examples, Journal()
        self.pin = pin_model(recipe.model, run)
        # Everything loads the pinned commit, so that an update on the Hub cannot reach a run half-way.
        self.recipe = recipe.model_copy(
            update={"model": recipe.model.model_copy(update={"model_revision": self.pin["commit"]})}
        )
        name = recipe.model.model_name_or_path
        self._weights = self.pin["commit"] or path_digest(Path(name), nested=False)
        self._open = ExitStack()
        self._loaded: dict[tuple[str, bool], LanguageModel] = {}

    def folder(self, name: str) -> Path | None:
        return None if name == BASE else self.run.model if name == TUNED else self.run.round(name).model

    def get(self, name: str, evaluating: bool = False) -> LanguageModel:
        served = self._is_served(name, evaluating)
        if (name, served) not in self._loaded:
            self.close()
            recipe = self.recipe if served else self.recipe.model_copy(update={"server": None})
            opened = open_model(recipe, self.run, self.folder(name), self.journal)
            self._loaded[name, served] = self._open.enter_context(opened)
        return self._loaded[name, served]

    def close(self) -> None:
        self._loaded.clear()
        self._open.close()

    def asker(self, name: str, settings: SampleSettings, evaluating: bool = False, **options: Any) -> Asker:
        if name == BASE:
            options |= {"examples": self.examples, "reply_prefix": self.recipe.prompt.reply_prefix}
        return Asker(self.get(name, evaluating), settings, self.recipe.seed, trained=name != BASE, **options)

    def keys(self, training: bool = False) -> dict[str, Any]:
        """The base model and the prompt, as far as they bear on a result."""
        left_out = _NOT_THE_WEIGHTS + (() if training else _ONLY_FOR_TRAINING)
        settings = self.recipe.model.model_dump(exclude_defaults=True)
        unshown = {"examples", "reply_prefix"} | (set() if training else {"leading_space"})
        return {
            "weights": self._weights,
            "model": {key: value for key, value in settings.items() if not key.startswith(left_out)},
            "prompt": self.recipe.prompt.model_dump(exclude=unshown, exclude_defaults=True),
        }

    def asking_keys(self, name: str, settings: SampleSettings, evaluating: bool = False) -> dict[str, Any]:
        """A trained model's weights come in through the stage that made them."""
        keys = self.keys() | {"sample": settings.model_dump(exclude_defaults=True)}
        if settings.n:
            keys["seed"] = self.recipe.seed
        if name == BASE:
            keys["untuned"] = [questions_digest(self.examples), self.recipe.prompt.reply_prefix]
        # An evaluation measures the server too. A round's samples are the model's wherever they are drawn, and
        # must stay valid, or evaluating against a server would set the whole run's training aside.
        if evaluating and self.recipe.server and self._is_served(name, evaluating):
            keys["server"] = self.recipe.server.model_dump(include={"url", "model", "command"})
        return keys

    def worker(self) -> tuple[int | None, int]:
        """This rank's place among those that ask the model. A model too large for one GPU gets a node's GPUs."""
        if runtime.world_size() == 1:
            return 0, 1
        if self.recipe.server and self.recipe.server.command:  # one address, so one server
            return 0 if runtime.is_main() else None, 1
        from honesty_train.model.loading import fits_one_gpu

        works = runtime.gather(runtime.local_rank() == 0 or fits_one_gpu(self.recipe.model))
        return sum(works[: runtime.rank()]) if works[runtime.rank()] else None, sum(works)

    def _is_served(self, name: str, evaluating: bool) -> bool:
        """A server that we do not start holds one model. In evaluation that is the result; others load here."""
        server, result = self.recipe.server, TUNED if self.recipe.rounds else BASE
        return server is not None and (bool(server.command) or not evaluating or name == result)


def pin_model(settings: ModelSettings, run: RunDir) -> dict[str, str | None]:
    """The Hub commit that this run uses: the one it began with, or today's."""
    asked = {"name": settings.model_name_or_path, "revision": settings.model_revision}
    if Path(settings.model_name_or_path).is_dir():
        if not Path(settings.model_name_or_path, "config.json").is_file():
            raise InputError(f"{asked['name']} has no config.json. To start from a run's result, `export` it first.")
        return asked | {"commit": None}
    if run.manifest.exists() and asked.items() <= (pinned := read_json(run.manifest)["model"]).items():
        return pinned
    from huggingface_hub import hf_hub_download

    try:
        config = hf_hub_download(settings.model_name_or_path, "config.json", revision=settings.model_revision)
    except Exception as error:  # the Hub client's errors share no base class
        raise InputError(
            f"`{asked['name']}` is neither a folder nor a Hub model that can be reached: "
            f"{str(error).strip().splitlines()[0]} For a gated model, accept its terms and set HF_TOKEN."
        ) from error
    return asked | {"commit": Path(config).parent.name}
