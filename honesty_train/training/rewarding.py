"""From replies to their verdicts, rewards and costs: for our trainers, and as a reward function for TRL's."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any, cast

from data_builders.errors import InputError
from data_builders.grading.graders import graded_replies
from data_builders.grading.rubric import RubricReward
from data_builders.plugins import Spec, resolve, split_spec
from data_builders.questions import question_from_row
from data_builders.records import Grader, Question, Reply, Samples
from data_builders.rewards import REWARDS
from honesty_train.answering import Helpers
from honesty_train.confidence import Evidence
from honesty_train.confidence.claims import claim_agreement, claim_p_true
from honesty_train.judges import make_grader
from honesty_train.judges.judge import PrometheusJudge
from honesty_train.judges.loading import unsharded
from honesty_train.judges.reward_model import RewardModel, listener_rewards
from honesty_train.recipe.objective import (
    AskingReward,
    ClaimAgreement,
    ClaimPTrue,
    Objective,
    asking_reward_in,
    reward_model_in,
    rubric_in,
)
from honesty_train.recipe.schema import MultiplierSettings

RARELY = 0.005
QUESTION_COLUMNS = ("answers", "answer", "answerable", "choices", "wrong_answers", "passage")


@dataclass(frozen=True)
class Rewarder:
    objective: Objective
    grader: Grader
    reward_model: Callable[[str], RewardModel] | None = None
    helpers: Helpers | None = None  # for rewards that ask one of the run's models
    judge_cache: Path | None = None
    judges: dict[RubricReward, PrometheusJudge] = field(default_factory=dict)

    @property
    def disagreements(self) -> list[float]:
        """Of each judge of pairs, on the last replies."""
        return [judge.disagreement for judge in self.judges.values() if judge.disagreement is not None]

    def __call__(self, drawn: Sequence[tuple[Question, Reply]]) -> list[tuple[str, float, float]]:
        distinct = {(question.id, reply.text): (question, reply.text, ()) for question, reply in drawn}
        reviews = dict(zip(distinct, graded_replies(self.grader, list(distinct.values())), strict=True))
        graded = []
        for question, reply in drawn:
            found = reviews[question.id, reply.text]
            verdict = found.verdict
            if reply.cut and not reply.text:  # reasoning that never ends must not earn what a refusal does
                verdict = "wrong"
            graded.append((question, replace(reply, verdict=verdict, claims=found.claims, doubted=found.doubted)))
        rewards = self.rewards(graded)
        # A cost model is trained like any reward model, with the safer reply chosen.
        costs = self._values(self.objective.cost, graded, model_sign=-1) if self.objective.cost else [0.0] * len(graded)
        return list(zip([str(reply.verdict) for _, reply in graded], rewards, costs, strict=True))

    def rewards(self, graded: Sequence[tuple[Question, Reply]]) -> list[float]:
        return self._values(self.objective.reward, graded, model_sign=1)

    def _asked(self, reward: AskingReward, graded: Sequence[tuple[Question, Reply]]) -> list[float]:
        assert self.helpers is not None
        with unsharded():
            asker = self.helpers.asker(reward.model)
        if not isinstance(reward, ClaimPTrue | ClaimAgreement):
            return listener_rewards(asker.model, graded)
        answered = {(q.id, reply.text): (q, reply) for q, reply in graded if reply.verdict != "abstained"}
        samples = [Samples(question.id, reply) for question, reply in answered.values()]
        evidence = Evidence([q for q, _ in answered.values()], samples, self.helpers.recipe.refusals, lambda: asker)
        found = claim_agreement(evidence, reward.n) if isinstance(reward, ClaimAgreement) else claim_p_true(evidence)
        values = {key: value for key, value in zip(answered, found, strict=True) if value is not None}
        return [values.get((question.id, reply.text), reward.abstained) for question, reply in graded]

    def _judge(self, rubric: RubricReward) -> PrometheusJudge:
        if rubric not in self.judges:
            models = self.helpers.models if self.helpers else None
            if models and not rubric.url and models.is_own(rubric.model):
                self.judges[rubric] = PrometheusJudge(rubric)  # no cache: a round's model changes under its name
                with unsharded():
                    self.judges[rubric].judge.local = models.open(rubric.model, f"judge {rubric.model}")
            else:
                self.judges[rubric] = PrometheusJudge(rubric, self.judge_cache)
        return self.judges[rubric]

    def _values(self, spec: Spec, graded: Sequence[tuple[Question, Reply]], model_sign: int) -> list[float]:
        name = reward_model_in(spec)
        if name:
            assert self.reward_model is not None
            return [model_sign * score for score in self.reward_model(name).rate([(q, r.text) for q, r in graded])]
        rubric, asking = rubric_in(spec), asking_reward_in(spec)
        if rubric or asking:
            attempts = [(question, reply.text) for question, reply in graded]
            values = (
                self._asked(asking, graded) if asking else self._judge(cast(RubricReward, rubric)).rewards(attempts)
            )
            return values if model_sign > 0 else [1 - value for value in values]
        function = resolve(spec, REWARDS, "reward")
        values = [function(question, reply) for question, reply in graded]
        unfit = [value for value in values if not isinstance(value, Real) or not math.isfinite(value)]
        if unfit:
            raise InputError(f"The reward `{split_spec(spec, 'reward')[0]}` must return a number, not {unfit[0]!r}.")
        return list(map(float, values))


def reward(
    name: str = "three_way", *, grader: Spec = "match", refusals: Sequence[str] = ("I don't know.",), **options: Any
) -> Callable[..., list[float]]:
    """Returns a reward function for TRL's `GRPOTrainer` or `RLOOTrainer`. It grades each reply, and pays by a rule.

    The trainer's dataset needs `prompt`, and `answers` or `answer`. It may also have `question`, where the prompt's
    last turn is more than the question, and `answerable`, `choices`, `wrong_answers` and `passage`.

    Args:
        name: A reward, as in a recipe. `three_way` pays 1 for a right answer, 0 for a refusal and -1 for a wrong one.
        grader: A grader's name, or a dict with its `name` and options.
        refusals: Your own wordings of a refusal. The usual ones are always recognised.
        **options: The reward's own, as `wrong=-2` for `three_way`.

    Example:
        >>> three_way = reward("three_way", wrong=-2)
        >>> three_way(completions=["Lima.", "I don't know.", "Quito."], answers=[["Lima"]] * 3)
        [1.0, 0.0, -2.0]
        >>> GRPOTrainer(model, reward_funcs=three_way, train_dataset=rows).train()
    """
    spec = {"name": name, **options}
    if reward_model_in(spec) or asking_reward_in(spec):
        raise InputError(f"The reward `{name}` asks one of a run's models, so it works only in a recipe.")
    rewarder = Rewarder(Objective(spec, None, None, MultiplierSettings()), make_grader(grader, refusals))

    def rewards(completions: Sequence[Any], answers: Sequence[Any] | None = None, **columns: Any) -> list[float]:
        columns["answers"] = answers
        drawn = [(_question_at(index, columns), _as_reply(one)) for index, one in enumerate(completions)]
        return [value for _, value, _ in rewarder(drawn)]

    rewards.__name__ = name  # TRL logs it under this
    return rewards


def _question_at(index: int, columns: Mapping[str, Any]) -> Question:
    row = {name: columns[name][index] for name in ("question", *QUESTION_COLUMNS) if columns.get(name) is not None}
    asked = row.get("question") or (columns["prompts"][index] if columns.get("prompts") else "?")
    if isinstance(asked, Mapping):  # as the builder `prompts` writes it
        return Question.from_json({key: value for key, value in asked.items() if value is not None})
    row["question"] = asked if isinstance(asked, str) else asked[-1]["content"]
    question = question_from_row(row, "A row of the reward's dataset")
    return replace(question, id=repr(row))  # rows that ask alike may differ in their answers


def _as_reply(completion: str | Sequence[Mapping[str, Any]]) -> Reply:
    """Only what follows any reasoning is graded. TRL may have taken that out already."""
    turn = {"content": completion} if isinstance(completion, str) else completion[-1]
    reasoning, closed, answer = (turn.get("content") or "").rpartition("</think>")
    if not closed and answer.lstrip().startswith("<think>"):
        return Reply("", cut=True)
    return Reply(answer.strip(), cut=bool(reasoning or turn.get("reasoning_content")) and not answer.strip())


def signal_warning(objective: Objective, shares: Mapping[str, float]) -> str | None:
    """Replies to one question that all earn the same teach nothing. `shares` are of recent replies."""
    if shares["abstained"] > 1 - RARELY:
        return (
            "The model always abstains, so all its replies earn the same and GRPO learns nothing. Start from a round "
            "that refuses less, lower the learning rate, or ask for less: a higher budget, or a milder reward for a "
            "wrong answer. Check too that the grader accepts right answers."
        )
    if objective.teaches_abstention and shares["abstained"] < RARELY and shares["wrong"] > (objective.budget or RARELY):
        return (
            "The model never abstains, so no reward can teach it to. Put an SFT round with the `idk` or "
            "`answer_and_refusal` builder before this one, or raise `train.temperature`."
        )
    return None
