"""What the stages of one round work on, read and checked before any of them runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from data_builders.builders.rows import GivenPair, read_chats, read_pairs
from data_builders.errors import InputError
from data_builders.files import read_jsonl
from data_builders.prompts import asked_plainly, in_contexts
from data_builders.records import Message, Question, Samples
from data_builders.sampling import read_shards
from data_builders.situations import training_case, training_cases
from honesty_train.judges import grader_needs
from honesty_train.judges.entailment import make_entailer
from honesty_train.judges.judge import make_judge
from honesty_train.pipeline.engine.stage import Stage, questions_digest
from honesty_train.pipeline.stages import advice
from honesty_train.pipeline.stages.context import Context
from honesty_train.recipe.rounds import Round, lineage
from honesty_train.run_dir import RoundDir


@dataclass(frozen=True)
class RoundInputs:
    context: Context
    round: Round
    questions: list[Question]
    samplers: dict[str, str]  # by question id, the model that is sampled; empty if the builder needs no samples
    written: list[Question]  # bundled situations whose replies are written, so that the model is not asked them
    pairs: list[GivenPair]
    chats: list[list[Message]]

    @classmethod
    def of(cls, context: Context, round_: Round) -> "RoundInputs":
        recipe, settings, questions = context.recipe, round_.settings, round_.questions(context.material.train)
        questions = in_contexts(questions, recipe.contexts, recipe.seed)
        if round_.builder.needs.anchor and not recipe.anchor:
            raise InputError(
                f"Round `{round_.name}`: the builder `{round_.builder.name}` teaches only refusals, so without "
                "`anchor` the model would refuse everything. Set `anchor: true`, or use the builder `idk`."
            )
        advice.check_questions(round_, questions, by_agreement=not grader_needs(recipe.grader).answers)
        if round_.builder.needs.retrieval:
            if not recipe.retrieval:
                raise InputError(f"Round `{round_.name}` needs passages. Set `retrieval.passages`.")
            make_entailer(recipe.retrieval.critic, recipe.retrieval.judge, None)  # checks its options
        if round_.builder.needs.teacher:
            make_judge(round_.builder.needs.teacher, name="teacher")  # checks its options
        if any(map(context.models.is_own, round_.builder.needs.models)) and round_.builder.needs.teacher:
            raise InputError(
                f"Round `{round_.name}`: the teacher is a folder or a Hub id, not one of the run's models."
            )
        asked, written = _situations(context, round_)
        questions += asked
        samplers = _samplers(context, round_, questions) if round_.builder.needs.samples else {}
        if len(set(samplers.values())) > 1:
            questions.sort(key=lambda question: samplers[question.id])  # so that each model loads once
        pairs = read_pairs(settings.pairs_data) if settings.pairs_data else []
        chats = read_chats(settings.chat_data) if settings.chat_data else []
        return cls(context, round_, questions, samplers, written, pairs, chats)

    @property
    def paths(self) -> RoundDir:
        return self.context.run.round(self.round.name)

    @property
    def teaches_doubt(self) -> bool:
        return bool(self.context.recipe.doubt) and self.round.can_teach_doubt

    @cached_property
    def questions_digest(self) -> str:
        return questions_digest(self.questions)

    @cached_property
    def held_out(self) -> list[Question]:
        """The questions whose cost steers the round's budget, where those are not the ones that it trains on."""
        objective, recipe = self.round.objective, self.context.recipe
        if not (objective and objective.cost and objective.multiplier.held_out):
            return []
        validation = self.context.material.splits.validation
        advice.check_rewardable(self.round, validation)
        return in_contexts(validation, recipe.contexts, recipe.seed)

    def as_asked(self, questions: Sequence[Question]) -> list[Question]:
        """Where the anchor keeps the model's own answers, those are the ones that it gives when asked alone."""
        if not self.round.builder.needs.anchor:
            return list(questions)
        return [asked_plainly(question, self._given[question.id]) for question in questions]

    @cached_property
    def _given(self) -> dict[str, Question]:
        cases = filter(None, map(training_case, self.questions))
        return {question.id: question for question in (*self.context.material.train, *(c.question for c in cases))}

    def stage(self, kind: str, *, keys: dict[str, Any], **fields: Any) -> Stage:
        return Stage(f"{self.round.name}.{kind}", keys={"stage": kind, **keys}, round=self.round.name, **fields)

    def graded(self) -> Iterator[tuple[Question, Samples]]:
        return zip(self.questions, map(Samples.from_json, read_jsonl(self.paths.verdicts)), strict=True)

    def scored(self) -> Iterator[tuple[Question, Samples]]:
        """As `graded`, with the rewards where the builder needs them."""
        if not self.round.scoring:
            return self.graded()
        return zip(self.questions, map(Samples.from_json, read_shards(self.paths.rewards)), strict=True)


def _situations(context: Context, round_: Round) -> tuple[list[Question], list[Question]]:
    """The bundled cases whose rows take a reply of the model's own, and the others."""
    recipe, asked, written = context.recipe, list[Question](), list[Question]()
    for case in training_cases(round_.builder.needs.cases, recipe.seed, round_.name):
        is_written = case.good and (case.bad or round_.trainer == "sft")
        contexts = 0 if case.question.history else recipe.contexts
        (written if is_written else asked).extend(in_contexts([case.question], contexts, recipe.seed))
    return asked, written


def _samplers(context: Context, round_: Round, questions: Sequence[Question]) -> dict[str, str]:
    """For each question, the first model of `sample_from` that was not trained on it, or else the first."""
    trained_on: dict[str, set[str]] = {name: set() for name in round_.sample_from}
    for name, ids in trained_on.items():
        for earlier in lineage(context.rounds, name):
            ids.update(question.id for question in earlier.questions(context.material.train))
    samplers = {}
    for question in questions:
        untrained = (name for name, ids in trained_on.items() if question.id not in ids)
        samplers[question.id] = next(untrained, round_.sample_from[0])
    return samplers
