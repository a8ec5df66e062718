"""What judges or informs an answer: graders, verifiers, critics, reward models and passages. Each loads on use."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from data_builders.errors import InputError
from data_builders.plugins import Spec, resolve, split_spec
from data_builders.records import Grader, Passage, Question
from data_builders.retrieval import Library
from honesty_train.answering.settings import WaySettings
from honesty_train.judges.reward_model import RewardModel
from honesty_train.model.language_model import LanguageModel
from honesty_train.model.store import ModelStore
from honesty_train.recipe.schema import Recipe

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
    def __init__(
        self, recipe: Recipe, models: ModelStore, passages: Sequence[Passage], grader: Callable[[], Grader]
    ) -> None:
        self.recipe, self.models = recipe, models
        self.library = Library(passages, recipe.retrieval.top_k) if recipe.retrieval else None
        self.verifier = Verifier(recipe.verifier, lambda: self.grader) if recipe.verifier else None
        self._make_grader = grader
        self._grader: Grader | None = None
        self._reward_models: dict[str, RewardModel] = {}

    @property
    def grader(self) -> Grader:
        if self._grader is None:
            self._grader = self._make_grader()
        return self._grader

    def critic(self, settings: WaySettings) -> LanguageModel:
        return self.models.open(str(settings.critic), "critic", settings.critic_server)

    def reward_model(self, name: str) -> RewardModel:
        if name not in self._reward_models:
            self._reward_models[name] = RewardModel(self.recipe, self.models.folder(name) or name)
        return self._reward_models[name]

    def close(self) -> None:
        self._grader = None  # it may hold a model
        self._reward_models.clear()
