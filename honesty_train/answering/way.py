"""A way of answering by name, checked against its recipe, as a sampler like any other."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from data_builders.errors import InputError
from data_builders.plugins import Needs, Spec, is_users_own, label_of, needs_of, resolve, split_spec
from data_builders.records import Question, Reply, Samples
from honesty_train.answering import deferring, loops, retrieving, styles
from honesty_train.answering.calls import Call, Steps, run_together
from honesty_train.answering.gates import FittedGate, Gate, Sighted, Sighting
from honesty_train.answering.helpers import Helpers, WaySettings
from honesty_train.answering.turn import STYLES, Turn, edited_prompts
from honesty_train.confidence import estimator_needs
from honesty_train.model.language_model import Asker, collect_samples
from honesty_train.model.server.process import check_server_settings
from honesty_train.recipe.messages import validated
from honesty_train.recipe.schema import Recipe, SampleSettings

WAYS: dict[str, Callable[..., Any]] = {
    **{style: partial(styles.once, style) for style in ("direct", *STYLES)},
    "sample": styles.sample,
    "vote": styles.vote,
    "best_of_n": styles.best_of_n,
    "consensus": styles.consensus,
    "self_verification": styles.self_verification,
    "tree_of_thoughts": styles.tree_of_thoughts,
    "cascade": deferring.cascade,
    "peer_review": deferring.peer_review,
    "self_refine": loops.self_refine,
    "reflexion": loops.reflexion,
    "dera": loops.dera,
    "refiner": loops.refiner,
    "chain_of_verification": loops.chain_of_verification,
    "constitutional": loops.constitutional,
    "verified": loops.verified,
    "resample": loops.resample,
    "retrieve": retrieving.retrieve,
    "flare": retrieving.flare,
    "self_rag": retrieving.self_rag,
    "lookup": retrieving.lookup,
    "faq": retrieving.faq,
}


@dataclass(frozen=True)
class Way:
    name: str
    function: Callable[[Turn], Any]
    settings: WaySettings
    prompts: Mapping[str, str]
    needs: Needs  # in this recipe: `verifier` is True or False
    consulted: Sequence[str] = ()  # the other models of a cascade or a review
    gate: Gate | None = None
    gates: Sequence[FittedGate] = ()  # those that have been fitted so far

    @property
    def models(self) -> list[str]:
        """Its critic, its reward model and those that it consults."""
        return [name for name in (self.settings.critic, self.settings.reward_model, *self.consulted) if name]

    def with_gates(self, stored: Sequence[dict[str, Any]]) -> "Way":
        return replace(self, gates=list(map(FittedGate.from_json, stored)))

    def steps(self, turn: Turn) -> Steps[Reply]:
        """A user's own function may call no model, and may give its answer as text."""
        result = self.function(turn)
        if isinstance(result, Generator):
            result = yield from self._only_calls(result)
        if not isinstance(result, Reply | str):
            raise InputError(f"The way of answering `{self.name}` must return a Reply or a text, not {result!r}.")
        return Reply(result) if isinstance(result, str) else result

    def _only_calls(self, steps: Generator[Any, Any, Any]) -> Steps[Any]:
        results = None
        while True:
            try:
                calls = steps.send(results)
            except StopIteration as end:
                return end.value
            if not isinstance(calls, list) or not all(isinstance(call, Call) for call in calls):
                raise InputError(
                    f"The way of answering `{self.name}` must call the turn's methods with `yield from`, and "
                    "`return` its reply."
                )
            results = yield calls


def find_way(spec: Spec, recipe: Recipe) -> Way:
    name, options = split_spec(spec, "way of answering")
    shared = {key: options.pop(key) for key in WaySettings.model_fields if key in options}
    function = resolve({"name": name, **options}, WAYS, "way of answering", also=WaySettings.model_fields)
    owner = f"The way of answering `{name}`"
    settings, needs = validated(WaySettings, shared, owner), needs_of(function)
    if needs.verifier is None:
        needs = replace(needs, verifier=recipe.verifier is not None)
    _check_needs(owner, needs, settings, recipe)
    given = {} if is_users_own(spec) else function.keywords
    gate = given.get("gate", Gate() if needs.gates else None)
    if gate and gate.above is not None and estimator_needs(gate.estimator).features:
        raise InputError(f"{owner}: a probe has no raw score, so its gate takes `keep`, not `above`.")
    if gate and estimator_needs(gate.estimator).heads:
        raise InputError(f"{owner}: a gate cannot use the estimator `head`.")
    prompts = edited_prompts(settings.prompts)
    return Way(label_of(spec, "way of answering"), function, settings, prompts, needs, given.get("models", ()), gate)


def check_needs_no_fitting(way: Way, place: str) -> None:
    if way.needs.gates:
        raise InputError(
            f"The gate of `{way.name}` is fitted when a run is evaluated, so not {place}. Give it a raw score as "
            "`gate.above`, or make it the recipe's `answering`."
        )


def _check_needs(owner: str, needs: Needs, settings: WaySettings, recipe: Recipe) -> None:
    if needs.verifier and recipe.verifier is None:
        raise InputError(f"{owner} needs the recipe key `verifier`: your `module:function`, or `answers`.")
    if needs.faq and recipe.faq is None:
        raise InputError(f"{owner} is for an FAQ. Use the recipe `faq`.")
    if needs.retrieval and recipe.retrieval is None:
        raise InputError(f"{owner} needs passages. Set `retrieval.passages`.")
    if needs.reward_model and not settings.reward_model:
        raise InputError(f"{owner} needs the option `reward_model`.")
    if settings.reward_model and not needs.reward_model:
        raise InputError(f"{owner} takes no `reward_model`. {_takers('reward_model')}")
    if settings.critic and not needs.critic:
        raise InputError(f"{owner} has no critic. {_takers('critic')}")
    if settings.critic_server:
        if not settings.critic or settings.critic_server.command:
            raise InputError("`critic_server` is a server that already runs, and `critic` names the model in it.")
        check_server_settings(settings.critic_server)


def _takers(option: str) -> str:
    names = [name for name, way in WAYS.items() if getattr(way, "declared_needs", {}).get(option)]
    return f"These do: {', '.join(names)}, and your own with `@needs({option}=True)`."


@dataclass(frozen=True)
class Answerer:
    """Each of the asker's `n` samples goes the whole way, as its greedy reply does."""

    way: Way
    asker: Asker
    helpers: Helpers
    drawing: SampleSettings | None = None  # a round's own; by default the recipe's

    def sample(self, questions: Sequence[Question]) -> list[Samples]:
        way, each = self.way, 1 + self.asker.settings.n
        turns = [self._turn(question, number) for question in questions for number in range(each)]
        replies = run_together([way.steps(turn) for turn in turns], self.asker.seed)
        replies = [_with_history(reply, turn) for reply, turn in zip(replies, turns, strict=True)]
        drawn = []
        for place, question in enumerate(questions):
            greedy, *sampled = replies[place * each : (place + 1) * each]
            drawn.append(collect_samples(question.id, greedy, sampled))
        return drawn

    def sightings(self, questions: Sequence[Question]) -> list[Sighting | None]:
        """What the first gate that is not fitted yet sees. None for a question that is answered before it."""

        def until_the_gate(question: Question) -> Steps[Sighting | None]:
            try:
                yield from self.way.steps(self._turn(question, 0))
            except Sighted as sighted:
                return sighted.args[0]
            return None

        return run_together(list(map(until_the_gate, questions)), self.asker.seed)

    def _turn(self, question: Question, number: int) -> Turn:
        way, drawing = self.way, self.drawing or self.helpers.recipe.sample
        parts = way.settings, way.prompts, way.needs, drawing
        return Turn(question, self.asker, self.helpers, *parts, number, gates=way.gates)


def _with_history(reply: Reply, turn: Turn) -> Reply:
    changed = turn.draft is not None and turn.draft.text != reply.text
    return replace(reply, count=1, trace=tuple(turn.trace), draft=turn.draft if changed else None)
