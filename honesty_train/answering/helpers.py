"""What judges or informs an answer: graders, verifiers, critics, reward models and passages. Each loads on use."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from pydantic import Field

from data_builders.errors import InputError
from data_builders.plugins import Spec, resolve, split_spec
from data_builders.records import Grader, Passage, Question
from data_builders.retrieval import Library
from honesty_train.answering.finder import RERANKING_MODELS, Finder, Reranker
from honesty_train.judges.embeddings import EmbeddingModel
from honesty_train.judges.entailment import DEFAULT_MODEL as ENTAILMENT_MODEL
from honesty_train.judges.entailment import EntailmentModel
from honesty_train.judges.reader import DEFAULT_READER, Reader
from honesty_train.judges.reward_model import RewardModel
from honesty_train.model.language_model import Asker, LanguageModel
from honesty_train.model.store import ModelStore
from honesty_train.recipe.schema import Recipe, Section, ServerSettings

WRONG = "That answer is wrong."


class WaySettings(Section):
    """The options that every way of answering has."""

    critic: str | None = None  # a round, `base`, `tuned`, a folder or a Hub id; by default the model that answers
    critic_server: ServerSettings | None = None
    reward_model: str | None = None
    prompts: dict[str, str] = Field(default_factory=dict)
    reasoning_tokens: int = Field(256, gt=0)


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


def retrieval_models(recipe: Recipe) -> list[str]:
    """The names of those that find and read passages."""
    embeddings = [recipe.retrieval.embeddings] if recipe.retrieval and recipe.retrieval.embeddings else []
    if not recipe.faq:
        return embeddings
    reranking = RERANKING_MODELS if recipe.faq.rerank else ()
    return [
        *embeddings,
        recipe.reader or DEFAULT_READER,
        *reranking,
        *([ENTAILMENT_MODEL] if recipe.faq.entailment else []),
    ]


class Helpers:
    def __init__(
        self, recipe: Recipe, models: ModelStore, passages: Sequence[Passage], grader: Callable[[], Grader]
    ) -> None:
        self.recipe, self.models = recipe, models
        retrieval = recipe.retrieval
        self.embeddings = EmbeddingModel(retrieval.embeddings) if retrieval and retrieval.embeddings else None
        self.reader = Reader(recipe.reader or DEFAULT_READER)
        self.library: Library | None = None
        self.finder: Finder | None = None
        if retrieval:
            self.library = Library(passages, retrieval.top_k, self.embeddings.embed if self.embeddings else None)
        if recipe.faq and self.library and self.embeddings:
            reranker = Reranker() if recipe.faq.rerank else None
            entailer = EntailmentModel() if recipe.faq.entailment else None
            self.finder = Finder(self.library, self.embeddings, self.reader, reranker, entailer)
        self.verifier = Verifier(recipe.verifier, lambda: self.grader) if recipe.verifier else None
        self._make_grader = grader
        self._grader: Grader | None = None
        self._reward_models: dict[str, RewardModel] = {}

    def use_passages(self, passages: Sequence[Passage]) -> None:
        if self.library and self.recipe.retrieval:
            self.library = self.library.with_passages(passages, self.recipe.retrieval.top_k)
            if self.finder:
                self.finder.use_library(self.library)

    @property
    def grader(self) -> Grader:
        if self._grader is None:
            self._grader = self._make_grader()
        return self._grader

    def critic(self, settings: WaySettings) -> LanguageModel:
        return self.models.open(str(settings.critic), "critic", settings.critic_server)

    def consulted(self, name: str, own: Asker) -> Asker:
        return replace(self.asker(name), settings=own.settings, seed=own.seed)

    def asker(self, name: str) -> Asker:
        """Another model, which is shown the examples that the base model is unless the run trained it."""
        model, prompt = self.models.open(name, f"consulted {name}"), self.recipe.prompt
        settings, seed = self.recipe.sample, self.recipe.seed
        if self.models.folder(name):
            return Asker(model, settings, seed, trained=True)
        return Asker(model, settings, seed, self.models.examples, prompt.reply_prefix, system=prompt.system)

    def reward_model(self, name: str) -> RewardModel:
        if name not in self._reward_models:
            self._reward_models[name] = RewardModel(self.recipe, self.models.folder(name) or name)
        return self._reward_models[name]

    def close(self) -> None:
        self._grader = None  # it may hold a model
        self._reward_models.clear()
