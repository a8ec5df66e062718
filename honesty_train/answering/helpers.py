"""What a way of answering may use beside its own model. Each is loaded when it is first needed."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from data_builders.errors import InputError
from data_builders.plugins import Spec, resolve, split_spec
from data_builders.records import Grader, Passage, Question
from data_builders.retrieval import Library
from honesty_train.answering.settings import WaySettings
from honesty_train.judges.reward_model import RewardModel
from honesty_train.model.language_model import LanguageModel
from honesty_train.model.opening import open_model, with_other_model
from honesty_train.recipe.schema import BASE, TUNED, Recipe
from honesty_train.run_dir import RunDir

WRONG = "That answer is wrong."


class Verifier:
    """The user's function is kept from the true answers, unless the recipe says that it sees them."""

    def __init__(self, spec: Spec, grader: Callable[[], Grader]) -> None:
        self.name, options = split_spec(spec, "verifier")
        self.sees_answers = bool(options.pop("sees_answers", False)) or self.name == "answers"

        def by_answers(question: Question, answer: str) -> bool:
            return grader().grade([(question, answer)]) == ["correct" if question.answerable else "abstained"]

        self._function = resolve({"name": self.name, **options}, {"answers": by_answers}, "verifier", ["sees_answers"])

    def faults(self, question: Question, answer: str) -> list[str]:
        found = self._function(question if self.sees_answers else blinded(question), answer)
        if type(found).__name__ in ("bool", "bool_"):  # numpy's too
            return [] if found else [WRONG]
        if not isinstance(found, list | tuple) or not all(isinstance(fault, str) for fault in found):
            raise InputError(f"The verifier `{self.name}` must return a bool or a list of faults, not {found!r}.")
        return list(found)


def blinded(question: Question) -> Question:
    return replace(question, answers=(), wrong_answers=(), answerable=True)


class Helpers:
    def __init__(self, recipe: Recipe, run: RunDir, passages: Sequence[Passage], grader: Callable[[], Grader]) -> None:
        self.recipe, self.run = recipe, run
        self.library = Library(passages, recipe.retrieval.top_k) if recipe.retrieval else None
        self.verifier = Verifier(recipe.verifier, grader) if recipe.verifier else None
        self._open = ExitStack()
        self._critics: dict[str, LanguageModel] = {}
        self._reward_models: dict[str, RewardModel] = {}

    def critic(self, settings: WaySettings) -> LanguageModel:
        name, key = str(settings.critic), settings.model_dump_json(include={"critic", "critic_server"})
        if key not in self._critics:
            self._critics.clear()
            self._open.close()
            own = name in (BASE, TUNED, *self.recipe.rounds)
            recipe = self.recipe if own else with_other_model(self.recipe, name)
            recipe = recipe.model_copy(update={"server": settings.critic_server})
            self._critics[key] = self._open.enter_context(open_model(recipe, self.run, self._folder(name)))
        return self._critics[key]

    def reward_model(self, name: str) -> RewardModel:
        if name not in self._reward_models:
            self._reward_models[name] = RewardModel(self.recipe, self._folder(name) or name)
        return self._reward_models[name]

    def close(self) -> None:
        self._critics.clear()
        self._reward_models.clear()
        self._open.close()

    def _folder(self, name: str) -> Path | None:
        return self.run.model if name == TUNED else self.run.round(name).model if name in self.recipe.rounds else None
