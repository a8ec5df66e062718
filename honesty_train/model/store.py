"""Every model of a run by name: which version it is, where it lies, and which are in memory."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from data_builders.plugins import Spec
from data_builders.records import Question
from honesty_train import runtime
from honesty_train.model import hub
from honesty_train.model.decoding import RuleDecoder, find_rule
from honesty_train.model.hub import Pins
from honesty_train.model.language_model import Asker, Decoder, LanguageModel
from honesty_train.model.opening import open_model
from honesty_train.model.server.model import Journal
from honesty_train.recipe.schema import (
    BASE,
    TUNED,
    ModelSettings,
    PromptSettings,
    Recipe,
    SampleSettings,
    ServerSettings,
)
from honesty_train.run_dir import RunDir

log = logging.getLogger(__name__)

Role = str  # such as "policy", "critic", "rewriter" or "amateur"


@dataclass
class _Held:
    name: str
    server: ServerSettings | None
    model: LanguageModel
    closer: ExitStack


@dataclass(eq=False)
class ModelStore:
    """A name is `base`, `tuned`, a round, a folder or a Hub id. One model is in memory for each role."""

    recipe: Recipe  # with the base model's commit as its revision
    run: RunDir
    examples: Sequence[Question] = ()  # shown to the untrained model
    journal: Journal = field(default_factory=Journal)

    def __post_init__(self) -> None:
        self.pins = Pins(self.run)
        self._held: dict[Role, _Held] = {}

    def is_own(self, name: str) -> bool:
        return name in (BASE, TUNED, *self.recipe.rounds)

    def folder(self, name: str) -> Path | None:
        """Of a model that the run trains."""
        if name == TUNED:
            return self.run.model
        return self.run.round(name).model if name in self.recipe.rounds else None

    def fetch(self, helping: Iterable[str]) -> None:
        """Download the base model and these, for machines that reach no network."""
        base = self.recipe.model
        wanted = {name: self.pins.commit(name) for name in helping if not self.is_own(name)}
        for name, commit in (wanted | {base.model_name_or_path: base.model_revision}).items():
            if commit:
                log.info("Fetching %s.", name)
                hub.download(name, commit, pickles=base.allow_pickle and name == base.model_name_or_path)

    def open(self, name: str, role: Role, server: ServerSettings | None = None) -> LanguageModel:
        if role in self._held and (self._held[role].name, self._held[role].server) != (name, server):
            self.release(role)
        if role not in self._held:
            recipe = self.recipe_of(name).model_copy(update={"server": server})
            journal = self.journal if role == "policy" else None
            closer = ExitStack()
            model = closer.enter_context(open_model(recipe, self.run, self.folder(name), journal))
            self._held[role] = _Held(name, server, model, closer)
        return self._held[role].model

    def close(self) -> None:
        for role in list(self._held):
            self.release(role)

    def policy(self, name: str, *, evaluating: bool = False) -> LanguageModel:
        """One of the run's own models, to answer questions."""
        return self.open(name, "policy", self.server_for(name, evaluating=evaluating))

    def asker(self, name: str, settings: SampleSettings, *, evaluating: bool = False, **options: Any) -> Asker:
        if name == BASE:
            options |= {"examples": self.examples, "reply_prefix": self.recipe.prompt.reply_prefix}
        model = self.policy(name, evaluating=evaluating)
        decoder = self.decoder(model, settings.decoding)
        return Asker(model, settings, self.recipe.seed, trained=name != BASE, decoder=decoder, **options)

    def decoder(self, model: LanguageModel, spec: Spec | None) -> Decoder | None:
        rule = find_rule(spec)
        return RuleDecoder(rule, model, partial(self.open, role="amateur")) if rule else None

    def server_for(self, name: str, *, evaluating: bool) -> ServerSettings | None:
        """A server that we do not start holds one model. In evaluation that is the result; others load here."""
        server, result = self.recipe.server, TUNED if self.recipe.tunes else BASE
        if server and evaluating and not server.command and name != result:
            return None
        return server

    def worker(self) -> tuple[int | None, int]:
        """This rank's place among those that ask the model. A model too large for one GPU gets a node's GPUs."""
        if runtime.world_size() == 1:
            return 0, 1
        if self.recipe.server and self.recipe.server.command:  # one address, so one server
            return 0 if runtime.is_main() else None, 1
        from honesty_train.model.loading import fits_one_gpu

        works = runtime.gather(runtime.local_rank() == 0 or fits_one_gpu(self.recipe.model))
        return sum(works[: runtime.rank()]) if works[runtime.rank()] else None, sum(works)

    def recipe_of(self, name: str) -> Recipe:
        """A model from outside the run is asked plainly, and trusted with no code or pickles."""
        if self.is_own(name):
            return self.recipe
        model = ModelSettings(model_name_or_path=name, model_revision=self.pins.commit(name))
        prompt = PromptSettings(template_kwargs={"enable_thinking": False}, passages=self.recipe.prompt.passages)
        return self.recipe.model_copy(update={"model": model, "prompt": prompt})

    def release(self, role: Role) -> None:
        if role not in self._held:
            return
        closer = self._held.pop(role).closer  # no reference to the model may be left when its memory is freed
        closer.close()
