"""What a round with a reward maximises, and under which budget."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from data_builders.errors import InputError
from data_builders.grading.rubric import RubricReward
from data_builders.plugins import Needs, Spec, needs, needs_of, resolve, split_spec
from data_builders.rewards import REWARDS
from honesty_train.recipe.schema import BASE, MultiplierSettings, Recipe, RoundSettings


@needs(models=lambda options: [options["model"]])
@dataclass(frozen=True, kw_only=True)
class AskingReward:
    """The options of a reward that puts questions to a language model."""

    model: str = BASE


@needs(answers=True)
@dataclass(frozen=True, kw_only=True)
class Listener(AskingReward):
    pass


@dataclass(frozen=True, kw_only=True)
class ClaimPTrue(AskingReward):
    abstained: float = 0.5


@dataclass(frozen=True, kw_only=True)
class ClaimAgreement(AskingReward):
    abstained: float = 0.5
    n: Annotated[int, Field(ge=2)] = 20


@needs(models=lambda options: [options["model"]])
@dataclass(frozen=True, kw_only=True)
class RewardByModel:
    """The options of a reward that a reward model gives."""

    model: str


ASKING_REWARDS = {"listener": Listener, "claim_p_true": ClaimPTrue, "claim_agreement": ClaimAgreement}


@dataclass(frozen=True)
class Objective:
    reward: Spec
    cost: Spec | None
    budget: float | None  # for the mean cost of a sampled reply
    multiplier: MultiplierSettings

    @property
    def specs(self) -> list[Spec]:
        return [spec for spec in (self.reward, self.cost) if spec]

    @property
    def models(self) -> list[str]:
        """The reward models."""
        return list(filter(None, map(reward_model_in, self.specs)))

    @property
    def asked_models(self) -> list[str]:
        """The language models that its rewards put questions to."""
        judges = [rubric.model for rubric in map(rubric_in, self.specs) if rubric and not rubric.url]
        return judges + [reward.model for reward in map(asking_reward_in, self.specs) if reward]

    @property
    def needs(self) -> list[Needs]:
        return [needs_of(_find_reward(spec)) for spec in self.specs]

    @property
    def teaches_abstention(self) -> bool:
        return any(split_spec(spec, "reward")[0] in ("three_way", "wrong") for spec in self.specs)


def reward_model_in(spec: Spec) -> str | None:
    """The model that `{name: model, model: ...}` names. Any other reward is only checked."""
    function = _find_reward(spec)
    return function.keywords["model"] if function.func is RewardByModel else None


def rubric_in(spec: Spec) -> RubricReward | None:
    function = _find_reward(spec)
    return function() if function.func is RubricReward else None


def asking_reward_in(spec: Spec) -> AskingReward | None:
    function = _find_reward(spec)
    return function() if function.func in ASKING_REWARDS.values() else None


def scoring_of(settings: RoundSettings) -> Objective:
    """For a builder that is given the rewards of the round's samples."""
    scoring = Objective(settings.reward or "three_way", None, None, settings.multiplier)
    _find_reward(scoring.reward)
    return scoring


def objective_of(recipe: Recipe, name: str, settings: RoundSettings) -> Objective:
    if (settings.cost is None) != (settings.max_cost is None) or (settings.cost and settings.max_wrong_share):
        raise InputError(f"Round `{name}`: a budget is either `max_wrong_share`, or `cost` together with `max_cost`.")
    share = None if settings.cost else settings.max_wrong_share or recipe.max_wrong_share
    cost, budget = ("wrong", share) if share else (settings.cost, settings.max_cost)
    objective = Objective(settings.reward or ("correct" if cost else "three_way"), cost, budget, settings.multiplier)
    for spec in objective.specs:
        reward_model_in(spec)
    rubric = rubric_in(cost) if cost else None
    if rubric and rubric.pairs:
        raise InputError(f"Round `{name}`: wins among pairs always average a half, so they cannot be a `cost`.")
    return objective


def _find_reward(spec: Spec) -> "partial[Any]":
    return resolve(spec, REWARDS | ASKING_REWARDS | {"model": RewardByModel, "rubric": RubricReward}, "reward")
