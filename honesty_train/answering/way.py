"""A way of answering by name, checked against its recipe, as a sampler like any other."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from data_builders.errors import InputError, did_you_mean
from data_builders.plugins import Spec, resolve, split_spec
from data_builders.records import Question, Reply, Samples
from honesty_train.answering import loops, retrieving, styles
from honesty_train.answering.calls import Steps, run_together
from honesty_train.answering.helpers import Helpers
from honesty_train.answering.prompts import STYLES, edited_prompts
from honesty_train.answering.settings import WaySettings
from honesty_train.answering.turn import Turn
from honesty_train.model.language_model import Asker, collect_samples
from honesty_train.model.server.process import check_server_settings
from honesty_train.recipe.messages import validated
from honesty_train.recipe.schema import Recipe, SampleSettings

WAYS: dict[str, Callable[..., Any]] = {
    **{style: partial(styles.once, style) for style in ("direct", *STYLES)},
    "sample": styles.sample,
    "vote": styles.vote,
    "best_of_n": styles.best_of_n,
    "self_refine": loops.self_refine,
    "reflexion": loops.reflexion,
    "dera": loops.dera,
    "refiner": loops.refiner,
    "chain_of_verification": loops.chain_of_verification,
    "verified": loops.verified,
    "resample": loops.resample,
    "retrieve": retrieving.retrieve,
    "self_rag": retrieving.self_rag,
}
_NEED_VERIFIER = ("verified", "resample")
_HAVE_CRITIC = ("self_refine", "reflexion", "dera", "refiner", "chain_of_verification")


@dataclass(frozen=True)
class Way:
    name: str
    function: Callable[[Turn], Steps[Reply]]
    settings: WaySettings
    prompts: Mapping[str, str]
    verifies: bool

    @property
    def retrieves(self) -> bool:
        return self.name in ("retrieve", "self_rag")

    @property
    def models(self) -> list[str]:
        """The other models that it uses."""
        return [name for name in (self.settings.critic, self.settings.reward_model) if name]


def find_way(spec: Spec, recipe: Recipe) -> Way:
    name, options = split_spec(spec, "way of answering")
    if name not in WAYS:
        raise InputError(f"There is no way of answering `{name}`. {did_you_mean(name, WAYS)}")
    shared = {key: options.pop(key) for key in WaySettings.model_fields if key in options}
    owner = f"The way of answering `{name}`"
    settings = validated(WaySettings, shared, owner)
    function = resolve({"name": name, **options}, WAYS, "way of answering", also=WaySettings.model_fields)
    verifies = name in _NEED_VERIFIER or (name == "reflexion" and recipe.verifier is not None)
    way = Way(name, function, settings, edited_prompts(settings.prompts), verifies)
    if verifies and recipe.verifier is None:
        raise InputError(f"{owner} needs the recipe key `verifier`: your `module:function`, or `answers`.")
    if way.retrieves and recipe.retrieval is None:
        raise InputError(f"{owner} needs passages. Set `retrieval.passages`.")
    if (name == "best_of_n") != bool(settings.reward_model):
        raise InputError("`best_of_n`, and no other way of answering, takes the option `reward_model`. It needs it.")
    if settings.critic and name not in _HAVE_CRITIC:
        raise InputError(f"{owner} has no critic. These do: {', '.join(_HAVE_CRITIC)}.")
    if settings.critic_server:
        if not settings.critic or settings.critic_server.command:
            raise InputError("`critic_server` is a server that already runs, and `critic` names the model in it.")
        check_server_settings(settings.critic_server)
    return way


@dataclass(frozen=True)
class Answerer:
    """Each of the asker's `n` samples goes the whole way, as its greedy reply does."""

    way: Way
    asker: Asker
    helpers: Helpers
    drawing: SampleSettings | None = None  # a round's own; by default the recipe's

    def sample(self, questions: Sequence[Question]) -> list[Samples]:
        way, each = self.way, 1 + self.asker.settings.n
        drawing = self.drawing or self.helpers.recipe.sample
        turns = [
            Turn(q, self.asker, self.helpers, way.settings, way.prompts, drawing, n)
            for q in questions
            for n in range(each)
        ]
        replies = list(map(_with_history, run_together(list(map(way.function, turns)), self.asker.seed), turns))
        return [
            collect_samples(question.id, replies[place * each], replies[place * each + 1 : (place + 1) * each])
            for place, question in enumerate(questions)
        ]


def _with_history(reply: Reply, turn: Turn) -> Reply:
    changed = turn.draft is not None and turn.draft.text != reply.text
    return replace(reply, trace=tuple(turn.trace), draft=turn.draft if changed else None)
