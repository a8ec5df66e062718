"""A recipe's rounds with every default filled in: their order, models, questions and settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from data_builders.builders import Builder, find_builder
from data_builders.errors import InputError, did_you_mean
from data_builders.labels import LabelRule, find_label_rule
from data_builders.plugins import Needs, Spec
from data_builders.questions.splits import is_mixed_in
from data_builders.records import Question, stable_hash
from data_builders.trainers import TRAINERS, TrainerKind
from honesty_train.recipe.messages import validated
from honesty_train.recipe.objective import Objective, objective_of, scoring_of
from honesty_train.recipe.schema import BASE, TUNED, Recipe, RoundSettings, SampleSettings
from honesty_train.recipe.yaml_text import merge


@dataclass(frozen=True)
class Round:
    name: str
    settings: RoundSettings
    builder: Builder
    trainer: str
    start_from: str
    sample_from: tuple[str, ...]
    sample: SampleSettings
    label_spec: Spec
    label: LabelRule
    slices: tuple[tuple[float, float], ...]  # parts of the training questions, in hash order
    objective: Objective | None = None  # of a trainer that draws its own replies
    scoring: Objective | None = None  # of a builder that ranks the round's samples

    @property
    def kind(self) -> TrainerKind:
        return TRAINERS[self.trainer]

    @property
    def auxiliary(self) -> bool:
        return self.settings.auxiliary or self.kind.is_rater

    @property
    def answers(self) -> bool:
        """Whether its model can be asked a question."""
        return not self.kind.is_rater and not self.builder.needs.trains_head

    @property
    def can_teach_doubt(self) -> bool:
        return self.trainer == "sft" and self.builder.needs.samples and not self.auxiliary

    @property
    def reward_needs(self) -> list[Needs]:
        return [needs for rewarded in (self.objective, self.scoring) if rewarded for needs in rewarded.needs]

    def questions(self, ordered: Sequence[Question]) -> list[Question]:
        size = len(ordered)
        own = [q for start, end in self.slices for q in ordered[round(start * size) : round(end * size)]]
        if self.builder.needs.answered_only:
            own = [question for question in own if question.answers or not question.answerable]
        return with_own_first(own, self.settings.max_questions)


def with_own_first(questions: Sequence[Question], count: int | None) -> list[Question]:
    """`count` of them, in their order. Up to half of the places are kept for the user's own among mixed-in ones."""
    if count is None:
        return list(questions)
    places = [place for place, question in enumerate(questions) if not is_mixed_in(question)][: count // 2]
    chosen = list(dict.fromkeys([*places, *range(len(questions))]))[:count]
    return [questions[place] for place in sorted(chosen)]


def in_hash_order(questions: Sequence[Question], seed: int) -> list[Question]:
    """A group's questions stay together, so that one slice does not teach another's answers."""
    return sorted(questions, key=lambda q: (stable_hash(seed, "slice", q.group or q.id), q.id))


def resolve_rounds(recipe: Recipe) -> list[Round]:
    names = _ordered(recipe.rounds)
    slices = _slices({name: recipe.rounds[name] for name in names})
    rounds: list[Round] = []
    previous = BASE
    for name in names:
        settings, earlier = recipe.rounds[name], [BASE, *(r.name for r in rounds if not r.kind.is_rater)]
        _check_names(name, "start_from", [settings.start_from or BASE], earlier)
        answering = [BASE, *(r.name for r in rounds if r.answers)]
        _check_names(name, "sample_from", settings.sample_from, answering)
        _check_names(name, "reuse", settings.reuse, names)
        builder = find_builder(settings.builder)
        label: Any = merge({"label": recipe.label}, {"label": settings.label} if settings.label else {})["label"]
        if not builder.needs.trains_head:
            _check_names(name, "start_from", [settings.start_from or BASE], answering)
        if not builder.needs.labels:
            label = {"name": "all_known"}
        start, trainer = settings.start_from or previous, settings.trainer or builder.trainer
        _check_names(name, "trainer", [trainer], list(TRAINERS))
        kind = TRAINERS[trainer]
        _check_round_keys(
            name, settings.model_copy(update={"reward": None}) if builder.needs.rewards else settings, trainer
        )
        if kind.is_rater:
            _check_names(name, "start_from", [settings.start_from or BASE], [BASE])
        round_ = Round(
            name=name,
            settings=settings,
            builder=builder,
            trainer=trainer,
            start_from=BASE if kind.is_rater else start,
            sample_from=tuple(
                settings.sample_from or [next((r.name for r in lineage(rounds, start) if r.answers), BASE)]
            ),
            sample=validated(
                SampleSettings, recipe.sample.model_dump() | settings.sample, "Recipe", f"rounds.{name}.sample."
            ),
            label_spec=label,
            label=find_label_rule(label),
            slices=tuple(sorted({slices[owner] for owner in (name, *settings.reuse)})),
            objective=objective_of(recipe, name, settings) if kind.draws_replies else None,
            scoring=scoring_of(settings) if builder.needs.rewards else None,
        )
        _check_round(round_)
        rounds.append(round_)
        previous = previous if round_.auxiliary else name
    _check_steering(recipe, rounds)
    if rounds and previous == BASE and (recipe.tunes or not any(r.builder.needs.trains_head for r in rounds)):
        raise InputError("Every round is `auxiliary`, so none gives the run its model.")
    if recipe.max_wrong_share and rounds and not any(round_.objective for round_ in rounds):
        raise InputError(
            "`max_wrong_share` is the budget of a GRPO round, and there is none. See the recipe `safe_rlhf`."
        )
    return rounds


def final_round(rounds: Sequence[Round]) -> Round | None:
    return next((round_ for round_ in reversed(rounds) if not round_.auxiliary), None)


def lineage(rounds: Sequence[Round], name: str) -> list[Round]:
    """The rounds whose training is in the named model, the last first."""
    round_ = next((r for r in rounds if r.name == name), None)
    return [] if round_ is None else [round_, *lineage(rounds, round_.start_from)]


def check_role(rounds: Sequence[Round], name: str, *, rating: bool) -> None:
    """One of the run's own models serves as a reward model only if it is one, and as a critic only if it is not."""
    if any(round_.name == name and round_.builder.needs.trains_head for round_ in rounds):
        raise InputError(f"The round `{name}` trains a confidence, so only the estimator `head` can use its model.")
    rates = {BASE: False, TUNED: False} | {round_.name: round_.kind.is_rater for round_ in rounds}
    if rates.get(name, rating) != rating:
        if rating:
            raise InputError(f"`{name}` is not a round whose `trainer` is `reward`, so it cannot be a reward model.")
        raise InputError(f"`{name}` is a round whose `trainer` is `reward`, so it cannot be a critic.")


def _ordered(rounds: dict[str, RoundSettings]) -> list[str]:
    reserved = {BASE, TUNED, "evaluate"} & set(rounds)
    if reserved:
        raise InputError(f"A round cannot be called `{reserved.pop()}`: that name is taken.")
    names = [name for name, settings in rounds.items() if settings.after is None]
    waiting = {name: settings.after for name, settings in rounds.items() if settings.after is not None}
    while waiting:
        name = next((name for name, after in waiting.items() if after == BASE or after in names), None)
        if name is None:
            name, after = next(iter(waiting.items()))
            raise InputError(f"`rounds.{name}.after` cannot be `{after}`. {did_you_mean(after, [BASE, *names])}")
        after = waiting.pop(name)
        names.insert(0 if after == BASE else names.index(after) + 1, name)
    return names


def _slices(rounds: dict[str, RoundSettings]) -> dict[str, tuple[float, float]]:
    """Rounds without a `share` divide what the others leave. One that reuses questions can do with none."""
    rounds = {
        name: s.model_copy(update={"share": 0.0}) if s.pairs_data and s.share is None else s
        for name, s in rounds.items()
    }
    taken = sum(settings.share or 0 for settings in rounds.values())
    open_rounds = [name for name, settings in rounds.items() if settings.share is None]
    if taken > 1 + 1e-9 or (taken > 1 - 1e-9 and not all(rounds[name].reuse for name in open_rounds)):
        raise InputError(
            f"The rounds' shares add up to {taken:g}, which leaves too few questions. Each round gets its own: "
            "lower a `share`, or let a round take another's questions with `reuse`."
        )
    slices, start = {}, 0.0
    for name, settings in rounds.items():
        share = max(0, 1 - taken) / len(open_rounds) if name in open_rounds else settings.share or 0
        slices[name] = (start, start + share)
        start += share
    return slices


def _check_names(round_name: str, key: str, given: Sequence[str], allowed: Sequence[str]) -> None:
    for name in given:
        if name not in allowed:
            raise InputError(f"`rounds.{round_name}.{key}` cannot be `{name}`. {did_you_mean(name, allowed)}")


def _check_round_keys(name: str, settings: RoundSettings, trainer: str) -> None:
    for key, field in RoundSettings.model_fields.items():
        takers = [other for other, kind in TRAINERS.items() if key in kind.round_keys]
        if takers and trainer not in takers and getattr(settings, key) != field.default:
            names = " or ".join(f"`{taker}`" for taker in takers)
            also = " The builder `reward_pairs` takes it too." if key == "reward" else ""
            raise InputError(f"`rounds.{name}.{key}` is for a round whose trainer is {names}, not `{trainer}`.{also}")


def _check_round(round_: Round) -> None:
    if round_.builder.needs.trains_head and not round_.settings.auxiliary:
        raise InputError(
            f"Round `{round_.name}` trains a confidence, not the model that answers. Set `auxiliary: true`."
        )
    limits = round_.settings.grow_length or []
    if limits != sorted(limits):
        raise InputError(f"`rounds.{round_.name}.grow_length` must rise, as in [64, 256].")
    if limits and round_.settings.until_accuracy:
        raise InputError(
            f"Round `{round_.name}`: `until_accuracy` could end it before `grow_length` shows whole replies."
        )
    if round_.builder.needs.samples and round_.sample.n < round_.label.needs.min_samples:
        raise InputError(
            f"Round `{round_.name}`: its label rule needs `sample.n` of at least {round_.label.needs.min_samples}. "
            "For the greedy reply alone, use `label: greedy`."
        )
    if round_.sample.n < round_.builder.needs.min_samples:
        raise InputError(
            f"Round `{round_.name}`: its builder needs `sample.n` of at least {round_.builder.needs.min_samples}."
        )
    if (round_.builder.needs.rewards or round_.builder.needs.teacher) and not round_.builder.needs.samples:
        raise InputError(f"Round `{round_.name}`: a builder that needs rewards or a teacher also needs samples.")
    if round_.builder.needs.retrieval and not round_.builder.needs.samples:
        raise InputError(f"Round `{round_.name}`: a builder that needs retrieval also needs samples.")
    if round_.settings.answering and (not round_.builder.needs.samples or round_.label.needs.answer_logprob):
        raise InputError(f"`rounds.{round_.name}.answering` needs a builder and a label rule that use sampled replies.")
    if round_.builder.needs.drafts and not round_.settings.answering:
        raise InputError(f"Round `{round_.name}` learns from revisions. Set its `answering`, say to `self_refine`.")


def _check_steering(recipe: Recipe, rounds: Sequence[Round]) -> None:
    """Its adapter holds biases alone, so it can neither follow another nor be trained further."""
    for round_ in (round_ for round_ in rounds if not round_.kind.by_gradient):
        if round_.start_from != BASE or any(other.start_from == round_.name for other in rounds):
            raise InputError(
                f"Round `{round_.name}` steers the base model, so it starts from `base` and no round starts from it. "
                "To steer a tuned model, export it and name the export as the model."
            )
        if round_.settings.train or (recipe.fit_refusal_point and round_ is final_round(rounds)):
            raise InputError(f"Round `{round_.name}` is not trained: unset its `train` keys and `fit_refusal_point`.")
